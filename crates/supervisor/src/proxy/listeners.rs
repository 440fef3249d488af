//! A sandbox's listening sockets. On the host's network, none is ever on 0.0.0.0 or `::`.

use anyhow::{Context, Result};
use egress_ipc::{Listeners, Redirection};
use egress_kernel::log_group;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use std::{
    io,
    net::{SocketAddr, TcpListener, UdpSocket},
    os::fd::OwnedFd,
};

const BACKLOG: i32 = 4096;

/// In the calling thread's network namespace.
pub fn bind_listeners(redirection: Redirection, sandbox: u32) -> Result<Listeners> {
    let dns = redirection.dns_addresses(sandbox);
    let dns_udp = dns
        .iter()
        .map(|address| open_at(SocketType::DGRAM, (*address).into()).map(UdpSocket::from));
    let proxy = open_at(SocketType::STREAM, redirection.proxy_address(sandbox).into())?;
    // These connections never leave the machine, so the pacing of a default such as BBR is waste.
    sockopt::set_tcp_congestion(&proxy, "reno")?;
    Ok(Listeners {
        redirection,
        proxy: proxy.into(),
        dns_tcp: open_at(SocketType::STREAM, dns[0].into())?.into(),
        dns_udp: dns_udp.collect::<Result<_>>()?,
        rejections: (redirection == Redirection::Nat)
            .then(|| log_group::subscribe(sandbox))
            .transpose()?,
    })
}

/// For the explicit proxy, and for metrics.
pub fn listen_on(address: SocketAddr) -> Result<TcpListener> {
    Ok(open_at(SocketType::STREAM, address)?.into())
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
