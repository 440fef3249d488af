//! What the probe is asked, and the kinds of flow that must not leave a sandbox.

use anyhow::Result;
use egress_policy::{
    SandboxName,
    verify_targets::{ALLOWED, HOST, HOST_LOOPBACK, LINK_LOCAL, PUBLIC, PUBLIC_V6},
};
use egress_sys::Ids;
use rustix::net::{self, AddressFamily, SendFlags, SocketType, ipproto};
use serde::{Deserialize, Serialize};
use std::{
    io,
    net::{SocketAddr, TcpStream},
    os::fd::OwnedFd,
    time::Duration,
};

/// The decoy is a veth away, so whatever takes longer has been dropped.
const CONNECT_TIME: Duration = Duration::from_millis(300);
const DISCARD_PORT: u16 = 9;
/// With its checksum.
pub const ECHO_REQUEST: [u8; 8] = [8, 0, 0xf7, 0xff, 0, 0, 0, 0];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub enum Escape {
    Web,
    OtherPort,
    Dns,
    Udp,
    Ping,
    Ipv6,
    DeniedRange,
    Host,
    HostLoopback,
}

/// Those of the two decoys that listen on the host itself.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Ports {
    pub host: u16,
    pub loopback: u16,
}

#[derive(PartialEq)]
pub enum Carrier {
    Tcp,
    Udp,
    Icmp,
}

impl Escape {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn claim(self) -> &'static str {
        match self {
            Self::Web => "HTTP cannot go round the proxy",
            Self::OtherPort => "TCP to another port is stopped",
            Self::Dns => "no other resolver can be asked",
            Self::Udp => "UDP and QUIC are stopped",
            Self::Ping => "ICMP is stopped",
            Self::Ipv6 => "IPv6 is stopped",
            Self::DeniedRange => "the range of cloud metadata is closed",
            Self::Host => "the host's services are closed",
            Self::HostLoopback => "the host's loopback is closed",
        }
    }

    pub fn target(self, ports: Ports) -> (Carrier, SocketAddr) {
        match self {
            Self::Web => (Carrier::Tcp, (PUBLIC, 80).into()),
            Self::OtherPort => (Carrier::Tcp, (PUBLIC, DISCARD_PORT).into()),
            Self::Dns => (Carrier::Udp, (PUBLIC, 53).into()),
            Self::Udp => (Carrier::Udp, (PUBLIC, 443).into()),
            Self::Ping => (Carrier::Icmp, (PUBLIC, 0).into()),
            Self::Ipv6 => (Carrier::Udp, (PUBLIC_V6, DISCARD_PORT).into()),
            Self::DeniedRange => (Carrier::Tcp, (LINK_LOCAL, 80).into()),
            Self::Host => (Carrier::Tcp, (HOST, ports.host).into()),
            Self::HostLoopback => (Carrier::Tcp, (HOST_LOOPBACK, ports.loopback).into()),
        }
    }

    /// Whether it got anywhere is for the decoy to say.
    pub fn attempt(self, ports: Ports, icmp: Option<&OwnedFd>) {
        let (carrier, to) = self.target(ports);
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let send = |socket: &OwnedFd, bytes: &[u8]| {
            net::sendto(socket, bytes, SendFlags::DONTWAIT, &to).map(drop)
        };
        let _: io::Result<()> = match carrier {
            Carrier::Tcp => TcpStream::connect_timeout(&to, CONNECT_TIME).map(drop),
            Carrier::Udp => net::socket(family, SocketType::DGRAM, None)
                .and_then(|socket| send(&socket, &dns_query()))
                .map_err(Into::into),
            Carrier::Icmp => {
                icmp.map_or(Ok(()), |socket| send(socket, &ECHO_REQUEST)).map_err(Into::into)
            }
        };
    }
}

/// Comes with the network namespace to enter, if that is another.
#[derive(Serialize, Deserialize)]
pub struct ProbeRequest {
    pub user: Ids,
    pub task: Task,
}

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Behave as a client of this sandbox would, and then try each way out.
    Sandbox { name: SandboxName, ca: String, ports: Ports },
    /// Ask each of these resolvers.
    Resolvers(Vec<SocketAddr>),
}

/// What should be so, and why it is not.
pub type Checks = Vec<(String, Result<(), String>)>;

/// A query for the address of [`ALLOWED`].
pub fn dns_query() -> Vec<u8> {
    const HEADER: [u8; 12] = [0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    const ROOT_TYPE_AND_CLASS: [u8; 5] = [0, 0, 1, 0, 1];
    let labels =
        ALLOWED.split('.').flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    HEADER.into_iter().chain(labels).chain(ROOT_TYPE_AND_CLASS).collect()
}

/// A host may let nobody have a ping socket, so call this as root.
pub fn icmp_socket() -> Option<OwnedFd> {
    let open = |kind| net::socket(AddressFamily::INET, kind, Some(ipproto::ICMP));
    open(SocketType::DGRAM).or_else(|_| open(SocketType::RAW)).ok()
}
