//! The veth by which a container's network namespace is joined to the host's.

use super::{
    NetNs,
    netlink::{self, Link},
};
use anyhow::{Context, Result, bail, ensure};
use egress_sys as sys;
use futures_util::TryStreamExt;
use rtnetlink::{Handle, packet_route::address::AddressAttribute};
use std::{
    net::{IpAddr, Ipv4Addr},
    os::unix::net::UnixDatagram,
};

pub struct Uplink {
    pub host_end: Link,
    pub container_end: Link,
    /// The container's.
    pub address: Option<Ipv4Addr>,
}

impl Uplink {
    /// Fails unless a veth to the calling thread's namespace is the only way out of `network`.
    pub fn of(network: &NetNs) -> Result<Self> {
        let cookie = || Ok(sys::namespace_cookie(UnixDatagram::unbound()?)?);
        let inside = network.enter(cookie).context("it is not a network namespace")?;
        ensure!(inside != cookie()?, "it is the host's own network; attach a cgroup instead");
        let host = NetNs::open("/proc/thread-self/ns/net")?;
        let (container_end, address) = network.enter(|| {
            // Listing the links gives the host's namespace its ID here, so that comes first.
            let link = only_way_out(netlink::links()?, host.id()?)?;
            let address = netlink::with(async |netlink| first_address(&netlink, link.index).await)?;
            Ok((link, address))
        })?;
        let host_end = container_end.foreign_peer.map(netlink::link).transpose()?.flatten();
        Ok(Self { host_end: host_end.context("its veth has gone")?, container_end, address })
    }
}

/// `host` is the ID of the host's namespace among `links`.
fn only_way_out(links: Vec<Link>, host: i32) -> Result<Link> {
    // The ports of its own bridges lead to the containers that are nested in it.
    let leads_out = |link: &Link| match link.foreign_namespace {
        Some(namespace) => namespace == host || link.controller.is_none() && link.has_carrier,
        None => link.kind.is_none() && !link.is_loopback,
    };
    let mut ways = links.into_iter().filter(leads_out);
    match (ways.next(), ways.next()) {
        (None, _) => bail!("it has no link to the host; attach it once it has its network"),
        (Some(one), Some(other)) => bail!(
            "both {} and {} lead out of it; give it one veth and no other link",
            one.name.escape_debug(),
            other.name.escape_debug()
        ),
        (Some(link), None) => {
            ensure!(
                link.kind.as_deref() == Some("veth") && link.foreign_namespace == Some(host),
                "its link {} is not a veth that ends on the host; give it one that is",
                link.name.escape_debug()
            );
            Ok(link)
        }
    }
}

async fn first_address(netlink: &Handle, link: u32) -> Result<Option<Ipv4Addr>> {
    let all: Vec<_> =
        netlink.address().get().set_link_index_filter(link).execute().try_collect().await?;
    Ok(all.iter().flat_map(|address| &address.attributes).find_map(|attribute| match attribute {
        AddressAttribute::Local(IpAddr::V4(address)) => Some(*address),
        _ => None,
    }))
}
