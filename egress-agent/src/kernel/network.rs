//! A network namespace with no link to the outside, and the listeners inside it.

use crate::sys;
use anyhow::{Context, Result};
use egress_common::{DNS_SLOTS, Ipv4, Sandbox};
use nix::sched::CloneFlags;
use rtnetlink::{LinkUnspec, RouteMessageBuilder, packet_route::route::RouteType};
use std::{
    fs::{self, File},
    net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, TcpListener, UdpSocket},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

const LOOPBACK_INDEX: u32 = 1;
const BACKLOG: i32 = 4096;

pub struct Network {
    pub namespace: File,
    pub listeners: Listeners,
}

pub struct Listeners {
    pub proxy: TcpListener,
    pub dns_tcp: TcpListener,
    /// One for each of the [`DNS_SLOTS`].
    pub dns_udp: Vec<UdpSocket>,
}

impl Network {
    /// The same in every namespace. The ports are privileged, so no worker could have bound them.
    pub const LAYOUT: Sandbox = Sandbox {
        id: 1,
        listeners: Ipv4([127, 77, 0, 4]),
        // The dummy address of RFC 7600. `AI_ADDRCONFIG` finds nothing without a non-loopback address.
        own_address: Ipv4([192, 0, 0, 8]),
        proxy_port: 2,
        dns_port: 53,
    };

    /// Moves the calling thread into a new namespace, so call it on a thread that then ends.
    pub fn create_on_this_thread() -> Result<Self> {
        nix::sched::unshare(CloneFlags::CLONE_NEWNET)
            .context("cannot make a network namespace (egress needs CONFIG_NET_NS, and real root: a container must be privileged)")?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        runtime
            .block_on(route_everything_to_loopback())
            .context("cannot set up the sandbox's network")?;
        // Otherwise a ping socket fails before any hook sees it, and goes unrecorded.
        fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647")?;
        let namespace = File::open("/proc/thread-self/ns/net")?;
        Ok(Self { namespace, listeners: Listeners::bind(&Self::LAYOUT)? })
    }
}

/// With a route, a datagram gets as far as the packet hook, which refuses and records it.
async fn route_everything_to_loopback() -> Result<()> {
    let (connection, netlink, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    let own = Ipv4Addr::from(Network::LAYOUT.own_address.0);
    netlink.link().set(LinkUnspec::new_with_index(LOOPBACK_INDEX).up().build()).execute().await?;
    netlink.address().add(LOOPBACK_INDEX, own.into(), 32).execute().await?;
    let route =
        RouteMessageBuilder::<Ipv4Addr>::new().output_interface(LOOPBACK_INDEX).pref_source(own);
    netlink.route().add(route.build()).execute().await?;
    let switch = Path::new("/proc/sys/net/ipv6/conf/lo/disable_ipv6");
    if switch.exists() {
        fs::write(switch, "0")?;
        // IPv6 turns any other kind of route through loopback into a rejection.
        let route = RouteMessageBuilder::<Ipv6Addr>::new()
            .output_interface(LOOPBACK_INDEX)
            .kind(RouteType::Local);
        netlink.route().add(route.build()).execute().await?;
    }
    Ok(())
}

impl Listeners {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.proxy.as_fd(), self.dns_tcp.as_fd()]
            .into_iter()
            .chain(self.dns_udp.iter().map(AsFd::as_fd))
    }

    pub fn from_descriptors(descriptors: &mut impl Iterator<Item = OwnedFd>) -> Result<Self> {
        let [proxy, dns_tcp] = sys::take(&mut *descriptors)?.map(TcpListener::from);
        Ok(Self {
            proxy,
            dns_tcp,
            dns_udp: sys::take::<DNS_SLOTS>(descriptors)?.map(UdpSocket::from).into(),
        })
    }

    fn bind(layout: &Sandbox) -> Result<Self> {
        let address = |slot, port| SocketAddrV4::new(layout.listener(slot).0.into(), port);
        let listen = |port| {
            let listener = TcpListener::bind(address(0, port))?;
            rustix::net::listen(&listener, BACKLOG)?;
            anyhow::Ok(listener)
        };
        let dns_udp = (0..DNS_SLOTS).map(|slot| UdpSocket::bind(address(slot, layout.dns_port)));
        let listeners = Self {
            proxy: listen(layout.proxy_port)?,
            dns_tcp: listen(layout.dns_port)?,
            dns_udp: dns_udp.collect::<Result<_, _>>()?,
        };
        listeners.descriptors().try_for_each(|socket| rustix::io::ioctl_fionbio(socket, true))?;
        Ok(listeners)
    }
}
