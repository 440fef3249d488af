//! The exceptions to the denied ranges: inner networks by name, and the host's own services by port.

use crate::{Cidr, Host, HostName, HostPattern, Rule, serde_as_text};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeSet,
    fmt,
    net::{IpAddr, Ipv4Addr},
    str::FromStr,
};

/// Some VPN clients answer every look-up from this range, and carry what is sent there.
pub(crate) const STAND_INS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);

/// What one sandbox may reach in the denied ranges, if a rule allows it too.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Openings {
    pub entries: Vec<PrivateEntry>,
    /// The ports of the host's loopback that its rules name.
    pub host_ports: BTreeSet<u16>,
    /// In these domains, a name of one label and its full name are the same.
    pub search: Vec<HostName>,
}

/// A name, `*.DOMAIN`, `*` or an address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PrivateName(HostPattern);

/// `NAME=RANGE`, which lets that name lead into that range. An address alone stands for itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PrivateEntry {
    pub name: PrivateName,
    pub range: Cidr,
}

impl Openings {
    /// `is_here` is whether `ip` is the host's own, which `*` never leads to.
    pub fn lets(&self, host: &Host, ip: IpAddr, is_here: bool) -> bool {
        let covers = |PrivateName(pattern): &PrivateName| match (pattern, host) {
            (HostPattern::Any, _) => matches!(host, Host::Name(_)) && !is_here,
            (_, Host::Name(name)) => self
                .spellings(name)
                .any(|name| pattern.covers(&HostPattern::Exact(Host::Name(name)))),
            (_, Host::Ip(_)) => *pattern == HostPattern::Exact(host.clone()),
        };
        self.entries.iter().any(|entry| entry.range.contains(ip) && covers(&entry.name))
    }

    /// Returns the addresses that may be named as they are.
    pub fn addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.entries.iter().filter_map(|entry| match entry.name.0 {
            HostPattern::Exact(Host::Ip(IpAddr::V4(ip))) => Some(ip),
            _ => None,
        })
    }

    fn spellings(&self, name: &HostName) -> impl Iterator<Item = HostName> {
        let other = |domain: &HostName| match name.as_str().split_once('.') {
            None => name.within(domain),
            Some((first, rest)) => first.parse().ok().filter(|_| rest == domain.as_str()),
        };
        [name.clone()].into_iter().chain(self.search.iter().filter_map(other))
    }
}

impl PrivateEntry {
    pub fn new(name: PrivateName, range: Cidr) -> Result<Self, String> {
        match &name.0 {
            _ if !range.is_ipv4() => Err(format!("{range} is IPv6, which is not forwarded")),
            HostPattern::Any if !range.is_within(STAND_INS) => Err(format!(
                "anyone could point a name at {range}, so `*` is only for {STAND_INS}; name a domain, as in *.corp.example"
            )),
            HostPattern::Exact(Host::Ip(ip)) if !range.contains(*ip) => {
                Err(format!("{ip} is not in {range}"))
            }
            _ => Ok(Self { name, range }),
        }
    }
}

impl FromStr for PrivateName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = text.parse::<Rule>().ok().filter(|rule| rule.is_bare() && rule.port.is_none());
        match rule.map(|rule| rule.host) {
            Some(host) if host.is_localhost() => {
                Err("a port of this host needs only a rule, such as `--tcp localhost:5432`".into())
            }
            Some(host) => Ok(Self(host)),
            None => Err(format!(
                "{text:.200} is not a name, *.DOMAIN or one address",
                text = text.escape_debug().to_string()
            )),
        }
    }
}

impl FromStr for PrivateEntry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let alone = text.trim().parse::<Ipv4Addr>().is_ok().then_some((text, text));
        let (name, range) = text
            .split_once('=')
            .or(alone)
            .ok_or("expected NAME=RANGE, as in *.corp.example=10.20.0.0/16, or one address")?;
        Self::new(name.parse()?, range.parse()?)
    }
}

impl fmt::Display for PrivateName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for PrivateEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={}", self.name, self.range)
    }
}

serde_as_text!(PrivateName);
serde_as_text!(PrivateEntry);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_opens_its_range_for_its_names_and_no_others() {
        let entries =
            ["*.corp.example=10.20.0.0/16", "db=10.30.0.1", "10.40.0.1", "*=198.18.0.0/15"];
        let openings = Openings {
            entries: entries.map(|entry| entry.parse().unwrap()).into(),
            search: vec!["corp.example".parse().unwrap()],
            ..Openings::default()
        };
        for (host, ip, is_open) in [
            ("a.b.corp.example", "10.20.0.1", true),
            ("registry", "10.20.0.1", true),
            ("corp.example", "10.20.0.1", false),
            ("evil.example", "10.20.0.1", false),
            ("10.20.0.1", "10.20.0.1", false),
            ("a.corp.example", "10.21.0.1", false),
            ("db.corp.example", "10.30.0.1", true),
            ("db.evil.example", "10.30.0.1", false),
            ("10.40.0.1", "10.40.0.1", true),
            ("evil.example", "10.40.0.1", false),
            ("any.example", "198.18.3.4", true),
            ("198.18.3.4", "198.18.3.4", false),
        ] {
            assert_eq!(
                openings.lets(&host.parse().unwrap(), ip.parse().unwrap(), false),
                is_open,
                "{host} {ip}"
            );
        }
        assert!(!openings.lets(
            &"any.example".parse().unwrap(),
            "198.18.0.1".parse().unwrap(),
            true
        ));
        for bad in [
            "a.example",
            "*=10.0.0.0/8",
            "a.example:1=10.0.0.1",
            "10.0.0.1=10.0.0.2",
            "localhost=127.0.0.1",
            "a=fd00::/8",
        ] {
            assert!(bad.parse::<PrivateEntry>().is_err(), "{bad}");
        }
    }
}
