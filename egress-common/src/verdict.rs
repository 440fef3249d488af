//! What the kernel does with a destination.

use crate::{Endpoint, Ipv4, Sandbox};

#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Other = 0,
    Icmp = 1,
    Tcp = 6,
    Udp = 17,
    Raw = 255,
}

impl Protocol {
    /// From an IP protocol number.
    #[inline(always)]
    pub const fn from_number(number: u32) -> Self {
        match number {
            1 | 58 => Self::Icmp,
            6 => Self::Tcp,
            17 => Self::Udp,
            255 => Self::Raw,
            _ => Self::Other,
        }
    }
}

#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Protocol = 0,
    Address = 1,
    Port = 2,
    Ipv6 = 3,
    /// Refusals came too fast, and to too many places, to be told apart.
    Overflow = 4,
}

impl Reason {
    pub const fn from_number(number: u16) -> Self {
        match number {
            1 => Self::Address,
            2 => Self::Port,
            3 => Self::Ipv6,
            4 => Self::Overflow,
            _ => Self::Protocol,
        }
    }
}

#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Dns,
    Proxy,
    /// It stays on this host. Whose server is there is for the caller to check.
    Local,
    /// A rule names this port of the host's loopback, so a new connection goes to the proxy.
    HostPort,
    Refuse(Reason),
}

/// The look-ups behind a verdict: eBPF maps in the kernel, plain collections in tests.
pub trait Tables {
    fn is_synthetic(&self, sandbox: &Sandbox, ip: Ipv4) -> bool;
    fn is_denied(&self, ip: Ipv4) -> bool;
    fn is_named_port(&self, sandbox: &Sandbox, port: u32) -> bool;
    fn is_host_port(&self, sandbox: &Sandbox, port: u32) -> bool;
}

#[inline(always)]
pub fn decide(
    sandbox: &Sandbox,
    protocol: Protocol,
    to: &Endpoint,
    tables: &impl Tables,
) -> Verdict {
    if protocol == Protocol::Tcp && to.ip.is_localhost() && tables.is_host_port(sandbox, to.port) {
        return Verdict::HostPort;
    }
    let Some(ip) = to.ip.ipv4() else {
        return if to.ip.is_ipv6_loopback() {
            Verdict::Local
        } else {
            Verdict::Refuse(Reason::Ipv6)
        };
    };
    if to.port == 53 && matches!(protocol, Protocol::Tcp | Protocol::Udp) {
        return Verdict::Dns;
    }
    // Only a redirect leads to a listener, so every connection there has a known origin.
    if sandbox.slot_of(ip).is_some() {
        return Verdict::Refuse(Reason::Address);
    }
    if ip.is_loopback() || ip == sandbox.own_address {
        return Verdict::Local;
    }
    if !tables.is_synthetic(sandbox, ip) && tables.is_denied(ip) {
        return Verdict::Refuse(Reason::Address);
    }
    if protocol != Protocol::Tcp {
        return Verdict::Refuse(Reason::Protocol);
    }
    if to.port == 80 || to.port == 443 || tables.is_named_port(sandbox, to.port) {
        Verdict::Proxy
    } else {
        Verdict::Refuse(Reason::Port)
    }
}

#[cfg(test)]
mod tests {
    use super::{Protocol::*, Verdict::*, *};
    use core::net::SocketAddr;

    const SANDBOX: Sandbox = Sandbox::new(1, crate::Role::Alone, 0, Ipv4([192, 0, 0, 8]));

    struct Fixed;

    impl Tables for Fixed {
        fn is_synthetic(&self, _: &Sandbox, ip: Ipv4) -> bool {
            ip == Ipv4([198, 18, 0, 1])
        }
        fn is_denied(&self, ip: Ipv4) -> bool {
            matches!(ip.0, [10 | 127, ..] | [169, 254, ..] | [198, 18, ..])
        }
        fn is_named_port(&self, _: &Sandbox, port: u32) -> bool {
            port == 8443
        }
        fn is_host_port(&self, _: &Sandbox, port: u32) -> bool {
            port == 5432
        }
    }

    #[test]
    fn destinations_are_judged_in_order() {
        for (protocol, to, expected) in [
            (Udp, "169.254.169.254:53", Dns),
            (Tcp, "127.0.0.53:53", Dns),
            (Udp, "[::ffff:203.0.113.9]:53", Dns),
            (Tcp, "127.0.0.1:443", Local),
            (Tcp, "127.0.0.1:5432", HostPort),
            (Tcp, "[::1]:5432", HostPort),
            (Tcp, "127.0.0.2:5432", Local),
            (Udp, "127.0.0.1:5432", Local),
            (Tcp, "203.0.113.9:5432", Refuse(Reason::Port)),
            (Tcp, "0.0.0.0:8000", Local),
            (Udp, "192.0.0.8:9000", Local),
            (Tcp, "[::1]:8000", Local),
            (Tcp, "[::]:8000", Local),
            (Tcp, "127.77.0.4:2", Refuse(Reason::Address)),
            (Tcp, "127.77.0.8:2", Local),
            (Tcp, "198.18.0.1:443", Proxy),
            (Tcp, "198.18.0.1:22", Refuse(Reason::Port)),
            (Tcp, "198.18.0.2:443", Refuse(Reason::Address)),
            (Tcp, "169.254.169.254:80", Refuse(Reason::Address)),
            (Tcp, "[::ffff:10.0.0.1]:443", Refuse(Reason::Address)),
            (Tcp, "10.0.0.1:8443", Refuse(Reason::Address)),
            (Tcp, "203.0.113.9:80", Proxy),
            (Tcp, "[::ffff:203.0.113.9]:443", Proxy),
            (Tcp, "203.0.113.9:8443", Proxy),
            (Tcp, "203.0.113.9:853", Refuse(Reason::Port)),
            (Udp, "203.0.113.9:443", Refuse(Reason::Protocol)),
            (Icmp, "203.0.113.9:53", Refuse(Reason::Protocol)),
            (Tcp, "[2001:db8::1]:443", Refuse(Reason::Ipv6)),
            (Udp, "[2001:db8::1]:53", Refuse(Reason::Ipv6)),
            (Tcp, "[::2]:443", Refuse(Reason::Ipv6)),
        ] {
            let address: SocketAddr = to.parse().unwrap();
            let endpoint = Endpoint::from(address);
            assert_eq!(decide(&SANDBOX, protocol, &endpoint, &Fixed), expected, "{to}");
            assert_eq!(SocketAddr::from(endpoint).ip(), address.ip().to_canonical());
        }
    }
}
