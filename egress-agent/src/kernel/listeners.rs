//! A sandbox's listening sockets. None is ever on 0.0.0.0 or `::`.

use crate::sys;
use anyhow::{Context, Result};
use egress_common::{DNS_PORT, DNS_SLOTS, Ipv4, PROXY_PORT, Role, Sandbox, gateway};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};
use std::{
    io,
    net::{SocketAddr, TcpListener, UdpSocket},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

const BACKLOG: i32 = 4096;

/// How traffic comes to a set of listeners, and so where its real destination is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
    /// By the eBPF programs, to loopback.
    Redirected,
    /// By NAT from an interface, to the sandbox's gateway address.
    Translated,
}

pub struct Listeners {
    pub way: Way,
    pub proxy: TcpListener,
    pub dns_tcp: TcpListener,
    pub dns_udp: Vec<UdpSocket>,
    /// For interfaces: what nftables has rejected.
    pub rejections: Option<OwnedFd>,
}

impl Way {
    fn addresses(self, id: u32) -> Vec<Ipv4> {
        let sandbox = Sandbox::new(id, Role::Alone, 0, Ipv4::default());
        match self {
            Self::Redirected => (0..DNS_SLOTS).map(|slot| sandbox.listener(slot)).collect(),
            Self::Translated => vec![gateway(id)],
        }
    }
}

impl Listeners {
    /// In the calling thread's network namespace.
    pub fn bind(way: Way, sandbox: u32) -> Result<Self> {
        let addresses = way.addresses(sandbox);
        let dns_udp =
            addresses.iter().map(|ip| open(SocketType::DGRAM, *ip, DNS_PORT).map(UdpSocket::from));
        let proxy = open(SocketType::STREAM, addresses[0], PROXY_PORT)?;
        // These connections never leave the machine, so the pacing of a default such as BBR is waste.
        sockopt::set_tcp_congestion(&proxy, "reno")?;
        Ok(Self {
            way,
            proxy: proxy.into(),
            dns_tcp: open(SocketType::STREAM, addresses[0], DNS_PORT)?.into(),
            dns_udp: dns_udp.collect::<Result<_>>()?,
            rejections: (way == Way::Translated)
                .then(|| super::rejections::subscribe(sandbox))
                .transpose()?,
        })
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.proxy.as_fd(), self.dns_tcp.as_fd()]
            .into_iter()
            .chain(self.dns_udp.iter().map(AsFd::as_fd))
            .chain(self.rejections.iter().map(AsFd::as_fd))
    }

    pub fn from_descriptors(
        way: Way,
        descriptors: &mut impl Iterator<Item = OwnedFd>,
    ) -> Result<Self> {
        let [proxy, dns_tcp] = sys::take(&mut *descriptors)?.map(TcpListener::from);
        let dns_udp = descriptors.take(way.addresses(1).len()).map(UdpSocket::from).collect();
        Ok(Self { way, proxy, dns_tcp, dns_udp, rejections: descriptors.next() })
    }
}

/// For the explicit proxy, and for metrics.
pub fn listen_on(address: SocketAddr) -> Result<TcpListener> {
    Ok(open_at(SocketType::STREAM, address)?.into())
}

fn open(kind: SocketType, ip: Ipv4, port: u16) -> Result<OwnedFd> {
    open_at(kind, (ip.0, port).into())
}

fn open_at(kind: SocketType, address: SocketAddr) -> Result<OwnedFd> {
    let (port, family) = (
        address.port(),
        if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 },
    );
    let open = || {
        let socket =
            net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        // A gateway address is local only by a route, and a bridge's only once it is up.
        sockopt::set_ip_freebind(&socket, true)?;
        // The connections of the last proxy may linger.
        sockopt::set_socket_reuseaddr(&socket, kind == SocketType::STREAM)?;
        net::bind(&socket, &address)?;
        if kind == SocketType::STREAM {
            net::listen(&socket, BACKLOG)?;
        }
        io::Result::Ok(socket)
    };
    open().with_context(|| {
        format!("cannot listen on {address}; no other program may use port {port}")
    })
}
