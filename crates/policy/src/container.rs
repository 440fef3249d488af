//! What a container with a network of its own may do besides what the proxy allows.

use crate::{HostName, serde_as_text};
use serde::{Deserialize, Serialize};
use std::{
    fmt,
    net::{Ipv4Addr, SocketAddrV4},
    num::NonZeroU16,
    str::FromStr,
};

/// Of ports and services together, for each sandbox. The kernel's table of 65,536 is shared.
pub const MAX_OPENINGS: usize = 256;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContainerRules {
    /// The TCP ports on which others may connect to it. The host itself may connect to any.
    pub ingress: Vec<NonZeroU16>,
    pub services: Vec<Service>,
    /// The search domains that it has and the host has not.
    pub search: Vec<HostName>,
    /// In this domain only its services have names, and no resolver is asked.
    pub local_domain: Option<HostName>,
}

/// `[NAME=]ADDRESS:PORT`, to which TCP goes by the host's own network, unread and unrecorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub name: Option<HostName>,
    pub address: SocketAddrV4,
}

impl ContainerRules {
    /// Returns the addresses of a name that no resolver is to hear of. With none, it does not exist.
    pub fn local_addresses(&self, name: &HostName) -> Option<Vec<Ipv4Addr>> {
        let named = self.services.iter().filter(|service| service.name.as_ref() == Some(name));
        let mut addresses = Vec::from_iter(named.map(|service| *service.address.ip()));
        addresses.sort();
        addresses.dedup();
        let is_local = self.local_domain.iter().any(|domain| name.is_under(domain.as_str()));
        (is_local || !addresses.is_empty()).then_some(addresses)
    }

    pub fn check(&self) -> Result<(), String> {
        if self.ingress.len() + self.services.len() > MAX_OPENINGS {
            return Err(format!(
                "at most {MAX_OPENINGS} ingress ports and services fit; name fewer"
            ));
        }
        Ok(())
    }
}

impl FromStr for Service {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, address) =
            text.split_once('=').map_or((None, text), |(name, rest)| (Some(name), rest));
        let is_usable = |address: &SocketAddrV4| {
            let ip = address.ip();
            address.port() != 0
                && !(ip.is_unspecified()
                    || ip.is_loopback()
                    || ip.is_multicast()
                    || ip.is_broadcast())
        };
        let address = (address.trim().parse().ok().filter(is_usable))
            .ok_or("expected [NAME=]ADDRESS:PORT with another machine's IPv4 address, as in db=172.17.0.3:5432")?;
        let name = name.map(|name| name.trim().parse().map_err(|error| format!("{error}")));
        Ok(Self { name: name.transpose()?, address })
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.name {
            Some(name) => write!(f, "{name}={}", self.address),
            None => self.address.fmt(f),
        }
    }
}

serde_as_text!(Service);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_service_has_an_address_in_the_local_domain() {
        let services =
            ["web.ci.svc.local=192.0.2.1:80", "web.ci.svc.local=192.0.2.1:81", "db=192.0.2.2:1"];
        let rules = ContainerRules {
            services: services.map(|service| service.parse().unwrap()).into(),
            local_domain: "local".parse().ok(),
            ..ContainerRules::default()
        };
        let count = |name: &str| rules.local_addresses(&name.parse().unwrap()).map(|all| all.len());
        assert_eq!(
            ["web.ci.svc.local", "db", "a.example.svc.local", "a.example"].map(count),
            [Some(1), Some(1), Some(0), None]
        );
        for bad in
            ["db", "db=192.0.2.2", "0.0.0.0:80", "127.0.0.1:80", "192.0.2.2:0", "a b=192.0.2.2:1"]
        {
            assert!(bad.parse::<Service>().is_err(), "{bad}");
        }
    }
}
