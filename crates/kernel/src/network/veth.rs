//! A veth from the host to a network namespace that is made for it.

use super::{
    NetNs,
    netlink::{self, Link},
};
use anyhow::{Context, Result};
use rtnetlink::{
    Handle, LinkUnspec, LinkVeth, RouteMessageBuilder,
    packet_route::{
        AddressFamily,
        address::{AddressAttribute, AddressFlags},
        route::{RouteMessage, RouteScope},
    },
};
use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::{AsFd, AsRawFd},
};

/// A bridge takes the lowest address among its ports, and must keep the one that it has.
const HIGHEST_HARDWARE_ADDRESS: [u8; 6] = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xfe];
/// Always the same, since a bridge remembers it for the next cable with the same addresses.
const FAR_HARDWARE_ADDRESS: [u8; 6] = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xfd];
/// Nobody has these. The far end is told that they are at the host's hardware address.
const ROUTERS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 8)),
    IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1)),
];
const FAR_NAME: &str = "egress-far";

/// Dropping it removes the link and its routes. If the process dies, the link goes with the namespace.
pub struct VethPair {
    pub far: NetNs,
    index: u32,
    routes: Vec<RouteMessage>,
}

/// IPv6 addresses are left out where the host has IPv6 turned off.
pub struct VethSpec<'a> {
    pub name: &'a str,
    /// Makes the host's end a port of it.
    pub bridge: Option<&'a Link>,
    pub near: &'a [IpAddr],
    pub far: &'a [IpAddr],
}

impl VethPair {
    pub fn create(plan: &VethSpec) -> Result<Self> {
        Self::try_lay(plan).with_context(|| format!("cannot make the veth {}", plan.name))
    }

    fn try_lay(&VethSpec { name, bridge, near, far }: &VethSpec) -> Result<Self> {
        let network = NetNs::create_empty()?;
        // Made at the far end, so that only one of its two names has to be free on the host.
        let host = NetNs::open("/proc/self/ns/net")?;
        let mtu = bridge.map_or(1500, |bridge| bridge.mtu);
        network.enter(|| {
            netlink::with(async |netlink| {
                netlink.link().add(LinkVeth::new(FAR_NAME, name).build()).execute().await?;
                let near = LinkUnspec::new_with_name(name)
                    .mtu(mtu)
                    .address(HIGHEST_HARDWARE_ADDRESS.into());
                netlink.link().set(near.build()).execute().await?;
                let moved = LinkUnspec::new_with_name(name).setns_by_fd(host.as_fd().as_raw_fd());
                Ok(netlink.link().set(moved.build()).execute().await?)
            })
        })?;
        let mut pair = Self { far: network, index: find(name)?.index, routes: Vec::new() };
        netlink::with(async |netlink| {
            let link = LinkUnspec::new_with_index(pair.index).up();
            let link = link.controller(bridge.map_or(0, |bridge| bridge.index));
            netlink.link().set(link.build()).execute().await?;
            for &ip in near {
                unless_ipv6(ip, add_address(&netlink, pair.index, ip).await)?;
            }
            for &ip in far {
                let route = route_to(ip, full_length(ip))?;
                let route =
                    route.output_interface(bridge.map_or(pair.index, |bridge| bridge.index));
                let route = route.scope(RouteScope::Link).build();
                unless_ipv6(ip, netlink.route().add(route.clone()).replace().execute().await)?;
                pair.routes.push(route);
            }
            Ok(())
        })?;
        let router = find(bridge.map_or(name, |bridge| &bridge.name))?.hardware_address;
        pair.far.enter(|| set_up_far_end(far, &router))?;
        Ok(pair)
    }
}

fn set_up_far_end(addresses: &[IpAddr], router: &[u8]) -> Result<()> {
    let index = find(FAR_NAME)?.index;
    netlink::with(async |netlink| {
        netlink
            .link()
            .set(
                LinkUnspec::new_with_index(index).address(FAR_HARDWARE_ADDRESS.into()).up().build(),
            )
            .execute()
            .await?;
        for &ip in addresses {
            unless_ipv6(ip, add_address(&netlink, index, ip).await)?;
        }
        for (ip, anywhere) in
            ROUTERS.into_iter().zip([Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()])
        {
            let neighbour = netlink.neighbours().add(index, ip).link_layer_address(router);
            unless_ipv6(ip, neighbour.execute().await)?;
            let route = route_to(anywhere, 0)?.gateway(ip)?.output_interface(index).onlink();
            unless_ipv6(ip, netlink.route().add(route.build()).execute().await)?;
        }
        Ok(())
    })
}

async fn add_address(netlink: &Handle, link: u32, ip: IpAddr) -> Result<(), rtnetlink::Error> {
    let mut request = netlink.address().add(link, ip, full_length(ip));
    request.message_mut().attributes.push(AddressAttribute::Flags(AddressFlags::Nodad));
    request.execute().await
}

fn route_to(ip: IpAddr, length: u8) -> Result<RouteMessageBuilder<IpAddr>> {
    let mut route = RouteMessageBuilder::<IpAddr>::new();
    route.get_mut().header.address_family =
        if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    Ok(route.destination_prefix(ip, length)?)
}

fn unless_ipv6(ip: IpAddr, outcome: Result<(), rtnetlink::Error>) -> Result<(), rtnetlink::Error> {
    if ip.is_ipv6() { Ok(()) } else { outcome }
}

fn full_length(ip: IpAddr) -> u8 {
    if ip.is_ipv4() { 32 } else { 128 }
}

fn find(name: &str) -> Result<Link> {
    netlink::links()?.into_iter().find(|link| link.name == name).context("it has gone")
}

impl Drop for VethPair {
    fn drop(&mut self) {
        // Each fails only if that part is gone already.
        let _ = netlink::with(async |netlink| {
            for route in self.routes.drain(..) {
                let _ = netlink.route().del(route).execute().await;
            }
            Ok(netlink.link().del(self.index).execute().await?)
        });
    }
}
