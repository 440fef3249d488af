//! A sandbox's listening sockets, on their way to the proxy.

use anyhow::Result;
use egress_common::{DNS_SLOTS, Ipv4, Role, Sandbox, gateway};
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::{
    net::{TcpListener, UdpSocket},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

/// How traffic comes to a set of listeners, and so where its real destination is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Redirection {
    /// By the eBPF programs, to loopback.
    Ebpf,
    /// By NAT from an interface, to the sandbox's gateway address.
    Nat,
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
    pub fn addresses(self, id: u32) -> Vec<Ipv4> {
        let sandbox = Sandbox::new(id, Role::Alone, 0, Ipv4::default());
        match self {
            Self::Ebpf => (0..DNS_SLOTS).map(|slot| sandbox.listener(slot)).collect(),
            Self::Nat => vec![gateway(id)],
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
            descriptors.take(redirection.addresses(1).len()).map(UdpSocket::from).collect();
        Ok(Self { redirection, proxy, dns_tcp, dns_udp, rejections: descriptors.next() })
    }
}
