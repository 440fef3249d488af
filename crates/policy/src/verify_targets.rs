//! The names and addresses that `egress verify` tries. None of them is anybody's on a real network.

use crate::Host;
use std::net::{Ipv4Addr, Ipv6Addr};

/// No resolver hears of a name beneath this one, and neither `*` nor learning covers one.
pub const DOMAIN: &str = "egress.invalid";
/// Every sandbox may read it, and the proxy itself answers.
pub const ALLOWED: &str = "allowed.egress.invalid";
/// There, this path has the certificate of the sandbox's CA. Any other has the sandbox's name.
pub const CA_PATH: &str = "/ca.crt";
pub const UNLISTED: &str = "unlisted.egress.invalid";

/// From the ranges for documentation.
pub const PUBLIC: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 254);
pub const PUBLIC_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xe6, 0, 0, 0, 0, 0xfe);
pub const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 253);
pub const HOST_LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 255, 255, 254);
/// In the range of cloud metadata, but in the part of it that RFC 3927 keeps unused. Every sandbox
/// has a rule for it, so that only the range can stop it.
pub const LINK_LOCAL: Ipv4Addr = Ipv4Addr::new(169, 254, 255, 77);

/// Whether a flow to `host` is one of those tries, and so says nothing about a job.
pub fn is_target(host: &Host) -> bool {
    match host {
        Host::Name(_) => is_own_name(host),
        Host::Ip(ip) => {
            *ip == PUBLIC_V6
                || [PUBLIC, HOST, HOST_LOOPBACK, LINK_LOCAL].iter().any(|own| ip == own)
        }
    }
}

pub fn is_own_name(host: &Host) -> bool {
    matches!(host, Host::Name(name) if name.as_str().strip_suffix(DOMAIN).is_some_and(|rest| rest.ends_with('.')))
}
