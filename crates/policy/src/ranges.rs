//! The addresses that no sandbox may reach.

use crate::{
    Host, HostPattern, Openings, Reason, Refusal, Rule, private::STAND_INS, serde_as_text,
};
use egress_common::{MAX_SANDBOX_ID, gateway};
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};
use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    str::FromStr,
    sync::LazyLock,
};

static BUILT_IN: LazyLock<Vec<Cidr>> = LazyLock::new(|| {
    [
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10", // CGNAT, which holds Alibaba Cloud's metadata
        "127.0.0.0/8",
        "168.63.129.16/32", // Azure's WireServer
        "169.254.0.0/16",   // link-local, which holds most clouds' metadata
        "172.16.0.0/12",
        "192.0.0.0/24", // protocol assignments, which hold Oracle Cloud's older metadata
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3", // multicast, reserved and broadcast
        "64:ff9b:1::/48",
        "2001:2::/48",
        "fc00::/7", // unique local, which holds the IPv6 metadata of AWS and Google
        "fe80::/9", // link-local and site-local
        "ff00::/8",
    ]
    .map(|range| range.parse().expect("the built-in ranges parse"))
    .into()
});

/// A range, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cidr(IpNet);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DenyRanges {
    /// The built-in ranges and the host's own addresses.
    pub built_in: bool,
    pub added: Vec<Cidr>,
    pub private: Openings,
    /// Where metrics are served. On this host it stays closed, whatever else is opened.
    pub metrics_port: Option<u16>,
}

/// An address that passed the check. The dialler accepts nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VettedAddr(SocketAddr);

impl VettedAddr {
    pub fn socket_addr(self) -> SocketAddr {
        self.0
    }
}

impl DenyRanges {
    /// `own` are the host's addresses.
    pub fn denies(&self, ip: IpAddr, own: &[Ipv4Addr]) -> bool {
        let ip = embedded_ipv4(ip).map_or(ip, IpAddr::V4);
        self.listed().any(|range| range.0.contains(&ip))
            || self.built_in && own.iter().any(|own| ip == *own)
    }

    pub fn vet(
        &self,
        host: &Host,
        to: SocketAddr,
        own: &[Ipv4Addr],
    ) -> Result<VettedAddr, Refusal> {
        let ip = to.ip().to_canonical();
        let is_here = ip.is_loopback()
            || ip.is_unspecified()
            || own.iter().any(|own| ip == *own)
            || is_gateway(ip);
        let is_egress = is_gateway(ip) || is_here && self.metrics_port == Some(to.port());
        if host.is_localhost()
            && ip.is_loopback()
            && self.private.host_ports.contains(&to.port())
            && !is_egress
        {
            return Ok(VettedAddr((ip, to.port()).into()));
        }
        if is_egress
            || host.is_localhost()
            || self.denies(ip, own) && !self.private.lets(host, ip, is_here)
        {
            return Err(denied(host, ip));
        }
        match ip {
            IpAddr::V4(_) => Ok(VettedAddr((ip, to.port()).into())),
            IpAddr::V6(_) => Err(Reason::Ipv6NotAllowed.because("IPv6 is not forwarded.")),
        }
    }

    /// Refuses a host whose address is known without a resolver, if that is denied.
    pub fn vet_unresolved(&self, host: &Host, port: u16, own: &[Ipv4Addr]) -> Result<(), Refusal> {
        match host {
            Host::Ip(ip) => self.vet(host, (*ip, port).into(), own).map(drop),
            _ if host.is_localhost() => {
                self.vet(host, (Ipv4Addr::LOCALHOST, port).into(), own).map(drop)
            }
            Host::Name(_) => Ok(()),
        }
    }

    /// Returns why `rule` could never allow anything, if that is so. `own_ports` are egress's on this host.
    pub fn objection(&self, rule: &Rule, own_ports: &[u16]) -> Option<String> {
        let why = match (&rule.host, rule.port) {
            (host, None) if host.is_localhost() => format!("name the port, as in {host}:8080"),
            (host, Some(port)) if host.is_localhost() => {
                own_ports.contains(&port).then_some("that port is egress's own")?.into()
            }
            (host, _) if host.is_at("localhost") => {
                "name the port of `localhost` itself, as in localhost:8080".into()
            }
            (HostPattern::Exact(Host::Ip(IpAddr::V6(_))), _) => "IPv6 is not forwarded".into(),
            (HostPattern::Exact(Host::Ip(ip)), _) if ip.is_loopback() || ip.is_unspecified() => {
                "a service of this host is named as in localhost:8080".into()
            }
            (HostPattern::Exact(host @ Host::Ip(ip)), _)
                if self.denies(*ip, &[]) && !self.private.lets(host, *ip, false) =>
            {
                format!(
                    "that address is in a denied range; remove the rule, or open the address with `--private {ip}` or `network.private`"
                )
            }
            _ => return None,
        };
        Some(format!("the rule \"{rule}\" can never apply: {why}"))
    }

    /// Whether `ip` is in a built-in range, denied here or not, and so on no public network.
    pub fn is_inner(ip: IpAddr) -> bool {
        BUILT_IN.iter().any(|range| range.0.contains(&ip))
    }

    /// What the kernel needs: it refuses IPv6 whatever the address.
    pub fn ipv4(&self, own: &[Ipv4Addr]) -> Vec<Ipv4Net> {
        let listed = self.listed().filter_map(|range| match range.0 {
            IpNet::V4(range) => Some(range),
            IpNet::V6(_) => None,
        });
        listed.chain(own.iter().filter(|_| self.built_in).map(|ip| Ipv4Net::from(*ip))).collect()
    }

    fn listed(&self) -> impl Iterator<Item = &Cidr> {
        BUILT_IN.iter().filter(|_| self.built_in).chain(&self.added)
    }
}

impl From<Ipv4Net> for Cidr {
    fn from(range: Ipv4Net) -> Self {
        Self(range.trunc().into())
    }
}

impl Cidr {
    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        self.0.contains(&ip)
    }

    pub(crate) fn is_ipv4(&self) -> bool {
        matches!(self.0, IpNet::V4(_))
    }

    pub(crate) fn is_within(&self, range: Ipv4Net) -> bool {
        IpNet::V4(range).contains(&self.0)
    }
}

/// The sandboxes' own listeners are at these, and so is each server of the host that listens everywhere.
fn is_gateway(ip: IpAddr) -> bool {
    let [first, last] = [0, MAX_SANDBOX_ID].map(|id| IpAddr::from(gateway(id).0));
    (first..=last).contains(&ip)
}

/// The address stays out of the answer, since it would map the inner network for the worker.
fn denied(host: &Host, ip: IpAddr) -> Refusal {
    let fix = match (host, ip) {
        _ if host.is_localhost() => {
            "A rule that names `localhost` with a port opens that port of the host.".into()
        }
        (Host::Name(_), IpAddr::V4(ip)) if STAND_INS.contains(&ip) => {
            format!(
                "If a VPN client answers every name from {STAND_INS}, pass `--private '*={STAND_INS}'`."
            )
        }
        _ => format!(
            "`--private '{host}=RANGE'`, or `network.private` in the config, lets it lead into one."
        ),
    };
    Reason::DeniedAddress
        .because(format!("{host} is in a denied address range. No rule overrides that. {fix}"))
}

/// The IPv4 host that `ip` leads to: mapped, compatible (which `::` and `::1` are), NAT64, 6to4 or Teredo.
fn embedded_ipv4(ip: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(ip) = ip else { return None };
    let bits = match ip.segments() {
        [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => ip.to_bits(),
        [0x2002, ..] => ip.to_bits() >> 80,
        [0x2001, 0, ..] => !ip.to_bits(),
        _ => return None,
    };
    Some(Ipv4Addr::from_bits(bits as u32))
}

impl FromStr for Cidr {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let range = (text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)))
            .map_err(|_| format!("{text:?} is not an address range like 198.51.100.0/24"))?;
        let mapped = match (range.addr().to_canonical(), range) {
            (ip @ IpAddr::V4(_), IpNet::V6(range)) => {
                range.prefix_len().checked_sub(96).and_then(|length| IpNet::new(ip, length).ok())
            }
            _ => None,
        };
        Ok(Self(mapped.unwrap_or(range).trunc()))
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(Cidr);

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(built_in: bool, added: &[&str]) -> DenyRanges {
        let added = added.iter().map(|range| range.parse().unwrap()).collect();
        let entries = vec!["registry.example=10.20.0.0/16".parse().unwrap()];
        DenyRanges {
            built_in,
            added,
            private: Openings { entries, ..Openings::default() },
            metrics_port: None,
        }
    }

    #[test]
    fn metadata_and_inner_networks_are_denied_in_every_spelling() {
        let own = [Ipv4Addr::new(203, 0, 113, 2)];
        let denies = |ip: &str| ranges(true, &[]).denies(ip.parse().unwrap(), &own);
        for ip in "169.254.169.254 169.254.170.2 100.100.100.200 168.63.129.16 192.0.0.192 \
                   fd00:ec2::254 fd20:ce::254 127.0.0.1 0.0.0.0 10.1.2.3 172.31.255.255 192.168.0.1 \
                   198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 ff02::1 ::ffff:10.0.0.1 \
                   ::169.254.169.254 64:ff9b::a9fe:a9fe 2002:a00:1::1 2001::f5ff:fffe 203.0.113.2"
            .split(' ')
        {
            assert!(denies(ip), "{ip}");
        }
        for ip in "203.0.113.9 198.51.100.1 192.0.2.1 172.32.0.1 2001:db8::1 64:ff9b::cb00:7109"
            .split(' ')
        {
            assert!(!denies(ip), "{ip}");
        }
    }

    #[test]
    fn added_ranges_hold_without_the_built_in_ones() {
        let ranges = ranges(false, &["198.51.100.77/24", "::ffff:192.0.2.0/120"]);
        for (ip, denied) in [("198.51.100.1", true), ("192.0.2.9", true), ("10.0.0.1", false)] {
            assert_eq!(ranges.denies(ip.parse().unwrap(), &[]), denied, "{ip}");
        }
        assert_eq!(ranges.ipv4(&[Ipv4Addr::LOCALHOST]).len(), 2);
    }

    #[test]
    fn a_private_range_opens_for_its_name_alone() {
        let vet = |host: &str, to: &str| {
            let vetted = ranges(true, &[]).vet(&host.parse().unwrap(), to.parse().unwrap(), &[]);
            vetted.map(drop).map_err(|refusal| refusal.reason)
        };
        assert_eq!(vet("registry.example", "10.20.0.1:443"), Ok(()));
        assert_eq!(vet("registry.example", "10.21.0.1:443"), Err(Reason::DeniedAddress));
        assert_eq!(vet("other.example", "10.20.0.1:443"), Err(Reason::DeniedAddress));
        assert_eq!(vet("10.20.0.1", "10.20.0.1:443"), Err(Reason::DeniedAddress));
        assert_eq!(vet("[2001:db8::1]", "[2001:db8::1]:443"), Err(Reason::Ipv6NotAllowed));
    }
}
