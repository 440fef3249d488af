//! The network namespace in which the proxy listens for containers. `egress-common` has its addresses.

use super::Programs;
use crate::{
    NetNs,
    netlink::{self, LOOPBACK_INDEX},
};
use anyhow::{Context, Result};
use egress_common::{HUB_INDEX, HUB_PREFIX_BITS, hub_address};
use rtnetlink::{
    Handle, LinkUnspec, LinkVeth, RouteMessageBuilder,
    packet_route::route::{RouteScope, RouteType},
};
use std::{
    net::Ipv4Addr,
    os::fd::{AsFd, AsRawFd},
};

const HOST_END: &str = "egress-hub";
const FAR_END: &str = "far";
/// Larger than any container's, so that theirs decides.
const MTU: u32 = 65_000;
/// Nobody has it. Without a router, each destination would take a place in the kernel's table of neighbours.
const ROUTER: Ipv4Addr = Ipv4Addr::new(240, 1, 0, 1);

/// It ends with the agent. The containers' packets then have nowhere to go.
///
/// With ARP off, the far end addresses its frames to itself. So the host takes none of them for its own.
pub struct Hub(pub NetNs);

impl Hub {
    pub fn create(programs: &mut Programs) -> Result<Self> {
        Self::try_create(programs).with_context(|| format!("cannot make the veth {HOST_END}"))
    }

    fn try_create(programs: &mut Programs) -> Result<Self> {
        // A killed agent's lasts until its connections have timed out.
        Self::remove_link();
        let (hub, host) = (Self(NetNs::create_empty()?), NetNs::open("/proc/self/ns/net")?);
        hub.0.enter(|| netlink::with(async |netlink| set_up(netlink, &host).await))?;
        programs.serve_hub(&netlink::link(HUB_INDEX)?.context("it has gone")?)?;
        netlink::with(async |netlink| {
            let link = LinkUnspec::new_with_index(HUB_INDEX).up();
            Ok(netlink.link().set(link.build()).execute().await?)
        })?;
        Ok(hub)
    }

    pub fn remove_link() {
        // It fails if there is none.
        let _ = netlink::with(async |netlink| Ok(netlink.link().del(HUB_INDEX).execute().await?));
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        Self::remove_link();
    }
}

async fn set_up(netlink: Handle, host: &NetNs) -> Result<()> {
    let links = || netlink.link();
    let pair = LinkVeth::new(HOST_END, FAR_END).index(HUB_INDEX).mtu(MTU).arp(false);
    links().add(pair.build()).execute().await?;
    let moved = LinkUnspec::new_with_index(HUB_INDEX).setns_by_fd(host.as_fd().as_raw_fd());
    links().set(moved.build()).execute().await?;
    links().set(LinkUnspec::new_with_index(LOOPBACK_INDEX).up().build()).execute().await?;
    links()
        .set(LinkUnspec::new_with_name(FAR_END).mtu(MTU).arp(false).up().build())
        .execute()
        .await?;

    let route = RouteMessageBuilder::<Ipv4Addr>::new;
    let own = route()
        .destination_prefix(hub_address(0).0.into(), HUB_PREFIX_BITS)
        .output_interface(LOOPBACK_INDEX)
        .table_id(libc::RT_TABLE_LOCAL.into())
        .kind(RouteType::Local)
        .scope(RouteScope::Host);
    let far = nix::net::if_::if_nametoindex(FAR_END)?;
    for route in [own, route().gateway(ROUTER).output_interface(far).onlink()] {
        netlink.route().add(route.build()).execute().await?;
    }
    Ok(())
}
