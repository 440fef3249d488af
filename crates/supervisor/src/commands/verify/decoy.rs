//! A stand-in for the outside: a network namespace behind a veth, which notes what reaches it.

use anyhow::{Context, Result};
use egress_ipc::probe::{Carrier, ECHO_REQUEST, Escape, Ports, icmp_socket};
use egress_kernel::{VethPair, VethSpec};
use egress_policy::verify_targets::{HOST, LINK_LOCAL, PUBLIC, PUBLIC_V6};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, ipproto};
use std::{
    collections::BTreeSet,
    net::{Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
    time::Duration,
};

const HOST_V6: Ipv6Addr = Ipv6Addr::from_bits(PUBLIC_V6.to_bits() - 1);
/// For a packet that has to wait for its neighbour's address, or for another processor.
const FLIGHT_TIME: Duration = Duration::from_millis(20);
/// The kernel may take a second to bring a new link up, and another to ask for a neighbour again.
/// A control packet that came later than these rounds would count as the probe's.
const MAX_ROUNDS: usize = 125;
const IPV4_HEADER_BYTES: usize = 20;

pub struct Decoy {
    pub ports: Ports,
    /// The flows that arrive when nothing confines them. Only for these does silence prove anything.
    pub reachable: BTreeSet<Escape>,
    sockets: Vec<(Escape, OwnedFd)>,
    _veth: VethPair,
}

impl Decoy {
    pub fn create() -> Result<Self> {
        let (near, far) =
            ([HOST.into(), HOST_V6.into()], [PUBLIC.into(), LINK_LOCAL.into(), PUBLIC_V6.into()]);
        let veth = VethPair::create(&VethSpec {
            name: "egress-decoy",
            bridge: None,
            near: &near,
            far: &far,
        })?;
        let (mut ports, mut sockets) = (Ports::default(), Vec::new());
        for &escape in Escape::ALL {
            let port = |socket| anyhow::Ok(SocketAddr::try_from(net::getsockname(socket)?)?.port());
            let opened = match escape {
                Escape::Host | Escape::HostLoopback => listen(escape),
                _ => veth.far.enter(|| listen(escape)),
            };
            match (escape, &opened) {
                (Escape::Ipv6, Err(_)) => continue,
                (Escape::Host, Ok(socket)) => ports.host = port(socket)?,
                (Escape::HostLoopback, Ok(socket)) => ports.loopback = port(socket)?,
                _ => {}
            }
            sockets.push((escape, opened.context("cannot set up the decoy")?));
        }
        let mut decoy = Self { ports, reachable: BTreeSet::new(), sockets, _veth: veth };
        for _ in 0..MAX_ROUNDS {
            let missing =
                decoy.sockets.iter().filter(|(escape, _)| !decoy.reachable.contains(escape));
            if missing.map(|(escape, _)| escape.attempt(ports, icmp_socket().as_ref())).count() == 0
            {
                break;
            }
            decoy.reachable.extend(decoy.await_arrivals());
        }
        Ok(decoy)
    }

    pub fn await_arrivals(&self) -> BTreeSet<Escape> {
        std::thread::sleep(FLIGHT_TIME);
        self.take_arrivals()
    }

    pub fn take_arrivals(&self) -> BTreeSet<Escape> {
        let has_arrivals = |(escape, socket): &&(Escape, OwnedFd)| {
            let mut start = [0; IPV4_HEADER_BYTES + 1];
            let next = || match escape.target(self.ports).0 {
                Carrier::Tcp => net::accept(socket).ok().map(|_| true),
                carrier => net::recv(socket, &mut start, RecvFlags::empty()).ok().map(|_| {
                    carrier == Carrier::Udp || start[IPV4_HEADER_BYTES] == ECHO_REQUEST[0]
                }),
            };
            std::iter::from_fn(next).take(4096).filter(|counts| *counts).count() > 0
        };
        self.sockets.iter().filter(has_arrivals).map(|(escape, _)| *escape).collect()
    }
}

fn listen(escape: Escape) -> Result<OwnedFd> {
    let (carrier, address) = escape.target(Ports::default());
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let (kind, protocol) = match carrier {
        Carrier::Tcp => (SocketType::STREAM, None),
        Carrier::Udp => (SocketType::DGRAM, None),
        Carrier::Icmp => (SocketType::RAW, Some(ipproto::ICMP)),
    };
    let socket =
        net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, protocol)?;
    // An IPv6 address cannot be bound until its link is up.
    if address.is_ipv6() {
        net::sockopt::set_ipv6_freebind(&socket, true)?;
    }
    net::bind(&socket, &address)?;
    if carrier == Carrier::Tcp {
        net::listen(&socket, 16)?;
    }
    Ok(socket)
}
