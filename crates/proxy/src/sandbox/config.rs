//! All that decides the fate of one sandbox's flows. A reload replaces it whole, so no request or
//! query sees a mix of old and new.

use crate::inject::Keyring;
use egress_audit::{Audit, Stalled};
use egress_net::{Dialler, ForwardError, UpstreamErrorKind};
use egress_policy::{ContainerRules, Host, HostName, Limits, Policy, Topic, Tunnel};
use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

pub struct SandboxConfig {
    pub policy: Arc<Policy>,
    pub limits: Limits,
    /// For the bodies that are being unpacked or read whole.
    pub memory_budget: egress_scan::MemoryBudget,
    pub keyring: Keyring,
    /// Its budget, for all of its credentials together.
    pub max_tokens: Option<u64>,
    pub dialler: Arc<Dialler>,
    pub container: ContainerRules,
    /// What a person has rejected.
    pub rejected: Vec<Topic>,
    pub audit: Audit,
}

impl SandboxConfig {
    pub fn search(&self) -> &[HostName] {
        &self.dialler.ranges.private.search
    }

    /// Returns the addresses in denied ranges that it may come to without a look-up: those that are
    /// opened as they are, and those that the host's own file gives to names that may lead there.
    pub fn pinned_addresses(&self) -> io::Result<BTreeSet<Ipv4Addr>> {
        let (Dialler { ranges, hosts, .. }, own) = (&*self.dialler, self.dialler.own_addresses()?);
        let in_file = hosts.iter().flat_map(|(name, addresses)| {
            let is_opened = |ip: &&Ipv4Addr| {
                ranges.private.lets(&Host::Name(name.clone()), (**ip).into(), own.contains(ip))
            };
            addresses.iter().filter(is_opened).copied()
        });
        Ok(in_file.chain(ranges.private.addresses()).filter(|ip| !ip.is_loopback()).collect())
    }

    /// Returns the name that the host's own file has for `address`, if a `tcp` rule has that name and port.
    pub fn tunnel_name(&self, address: IpAddr, port: u16) -> Option<Host> {
        let names = self
            .dialler
            .hosts
            .iter()
            .filter(|(_, addresses)| addresses.iter().any(|own| address == *own));
        names
            .map(|(name, _)| Host::Name(name.clone()))
            .find(|host| self.policy.is_tunnel(Tunnel::Tcp, host, port))
    }
}

/// Why a request or a query that could not be put on record is not sent.
pub fn unrecorded(_: Stalled) -> ForwardError {
    UpstreamErrorKind::Unrecorded.because("the audit log cannot be written").into()
}
