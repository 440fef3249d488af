//! A sandbox's listening sockets, on their way to the proxy.

use anyhow::Result;
use egress_common::{
    DNS_PORT, DNS_SLOTS, HubService, Ipv4, PROXY_PORT, Role, Sandbox, gateway, hub_address,
};
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::{
    net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

/// How traffic comes to a set of listeners, and so where its real destination is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Redirection {
    /// By the eBPF programs, to loopback.
    Ebpf,
    /// By NAT from an interface, to the sandbox's gateway address.
    Nat,
    /// By the programs on a container's veth, to the hub.
    Capture,
}

pub struct Listeners {
    pub redirection: Redirection,
    pub proxy: TcpListener,
    pub dns_tcp: TcpListener,
    pub dns_udp: Vec<UdpSocket>,
    /// For interfaces: what nftables has rejected.
    pub rejections: Option<OwnedFd>,
}

impl Redirection {
    pub fn proxy_address(self, id: u32) -> SocketAddrV4 {
        match self {
            // Each address of the hub stands for a port.
            Self::Capture => SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, HubService::Proxy.port(id)),
            _ => SocketAddrV4::new(*self.dns_addresses(id)[0].ip(), PROXY_PORT),
        }
    }

    pub fn dns_addresses(self, id: u32) -> Vec<SocketAddrV4> {
        let sandbox = Sandbox::new(id, Role::Alone, 0, Ipv4::default());
        let at = |ip: Ipv4, port| SocketAddrV4::new(ip.0.into(), port);
        match self {
            Self::Ebpf => (0..DNS_SLOTS).map(|slot| at(sandbox.listener(slot), DNS_PORT)).collect(),
            Self::Nat => vec![at(gateway(id), DNS_PORT)],
            Self::Capture => vec![at(hub_address(53), HubService::Dns.port(id))],
        }
    }
}

impl Listeners {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.proxy.as_fd(), self.dns_tcp.as_fd()]
            .into_iter()
            .chain(self.dns_udp.iter().map(AsFd::as_fd))
            .chain(self.rejections.iter().map(AsFd::as_fd))
    }

    pub fn from_descriptors(
        redirection: Redirection,
        descriptors: &mut impl Iterator<Item = OwnedFd>,
    ) -> Result<Self> {
        let [proxy, dns_tcp] = sys::take(&mut *descriptors)?.map(TcpListener::from);
        let dns_udp =
            descriptors.take(redirection.dns_addresses(1).len()).map(UdpSocket::from).collect();
        Ok(Self { redirection, proxy, dns_tcp, dns_udp, rejections: descriptors.next() })
    }
}
