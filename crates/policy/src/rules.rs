//! One sandbox's lists of rules, and the combinations of them that cannot work.

use crate::{HostPattern, McpRule, RepositoryLimit, Rule};
use egress_common::{ANY_PORT, ON_HOST};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, fmt};
use strum::{EnumString, IntoStaticStr};

/// With presets expanded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rules {
    pub mode: Mode,
    pub read: Vec<Rule>,
    pub write: Vec<Rule>,
    pub deny: Vec<Rule>,
    /// These refuse like `deny`, with a reason of their own.
    pub quiet: Vec<Rule>,
    pub passthrough: Vec<Rule>,
    pub tcp: Vec<Rule>,
    pub mcp: Vec<McpRule>,
    pub credentials: Vec<CredentialScope>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// What only lacks a `read` or `write` rule is recorded, and allowed.
    Learn,
    /// What only lacks a rule is held, until a person allows or rejects it.
    Ask,
}

/// The lists that allow something.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    EnumString,
    IntoStaticStr,
    strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum List {
    Read,
    Write,
    Passthrough,
    Tcp,
    Mcp,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CredentialScope {
    pub hosts: Vec<Rule>,
    pub write: bool,
    /// It allows nothing, and is only added to requests that a rule allows.
    pub follows_rules: bool,
    /// Endpoints that would turn the key into another. `*` stands for each of `hosts`.
    pub refuse: Vec<Rule>,
    pub limit: Option<RepositoryLimit>,
}

/// A flow that is relayed as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tunnel {
    /// TLS, by the name in its ClientHello.
    Passthrough,
    /// Anything, by the name that was resolved.
    Tcp,
}

impl Rules {
    /// Adds the lists of `other`.
    pub fn extend(&mut self, other: Self) {
        self.read.extend(other.read);
        self.write.extend(other.write);
        self.deny.extend(other.deny);
        self.quiet.extend(other.quiet);
        self.passthrough.extend(other.passthrough);
        self.tcp.extend(other.tcp);
        self.mcp.extend(other.mcp);
    }

    pub fn denying(&self) -> impl Iterator<Item = &Rule> {
        self.deny.iter().chain(&self.quiet)
    }

    /// Returns the ports that the kernel must send to the proxy, besides 80 and 443. Those of the host have `ON_HOST` added.
    pub fn named_ports(&self) -> Vec<u32> {
        let elsewhere =
            self.allowing().filter(|rule| !rule.host.is_localhost()).filter_map(|rule| rule.port);
        let elsewhere = if self.mode == Mode::Enforce {
            elsewhere.collect()
        } else {
            BTreeSet::from([ANY_PORT])
        };
        let on_host = self.host_ports().into_iter().map(|port| u32::from(port) | ON_HOST);
        elsewhere.into_iter().map(u32::from).chain(on_host).collect()
    }

    /// Returns the ports of the host's loopback that rules name.
    pub fn host_ports(&self) -> BTreeSet<u16> {
        self.allowing()
            .filter(|rule| rule.host.is_localhost())
            .filter_map(|rule| rule.port)
            .collect()
    }

    /// Returns the rules that allow something.
    pub fn allowing(&self) -> impl Iterator<Item = &Rule> {
        self.web_rules().chain(&self.tcp)
    }

    /// Those that allow HTTP or TLS.
    pub(super) fn web_rules(&self) -> impl Iterator<Item = &Rule> {
        let for_keys = self.credentials.iter().map(|scope| &scope.hosts);
        [&self.read, &self.write, &self.passthrough]
            .into_iter()
            .chain(for_keys)
            .flatten()
            .chain(self.mcp.iter().map(|rule| &rule.server.0))
    }

    pub fn tunnels(&self) -> impl Iterator<Item = (Tunnel, &Rule)> {
        let passthrough = self.passthrough.iter().map(|rule| (Tunnel::Passthrough, rule));
        passthrough.chain(self.tcp.iter().map(|rule| (Tunnel::Tcp, rule)))
    }

    /// Nothing in a tunnel is read, so neither a key nor a deny rule's method or path can apply there.
    pub fn check_tunnels<'a>(
        &self,
        credentials: impl Iterator<Item = (&'a str, &'a [Rule])> + Clone,
    ) -> Result<(), String> {
        let partial: Vec<_> = self.denying().filter(|rule| !rule.is_bare()).collect();
        for (kind, tunnel) in self.tunnels() {
            let port = tunnel.port.unwrap_or(443);
            let is_web = kind == Tunnel::Passthrough || matches!(port, 80 | 443);
            let shares_host = |other: &Rule| other.host.overlaps(&tunnel.host);
            let unread = format!("the {kind} rule \"{tunnel}\" is relayed unread");
            let takes_key = |host: &Rule| shares_host(host) && host.port.unwrap_or(443) == port;
            if let Some((name, _)) =
                credentials.clone().find(|(_, hosts)| hosts.iter().any(takes_key))
            {
                return Err(format!(
                    "{unread}, so the credential {name} could not be put in; remove one of them"
                ));
            }
            if let Some(rule) = self.mcp.iter().find(|rule| takes_key(&rule.server.0)) {
                return Err(format!(
                    "{unread}, so the tools of \"{}\" could not be limited; remove one of them",
                    rule.server
                ));
            }
            if let Some(rule) = partial
                .iter()
                .find(|rule| shares_host(rule) && rule.port.map_or(is_web, |own| own == port))
            {
                return Err(format!(
                    "{unread}, so the deny rule \"{rule}\" could not be enforced; remove one of them"
                ));
            }
        }
        Ok(())
    }
}

impl CredentialScope {
    pub(super) fn minting_rules(&self) -> Vec<Rule> {
        let hosts = |rule: &Rule| match rule.host {
            HostPattern::Any => self.hosts.iter().map(|own| own.host.clone()).collect(),
            _ => vec![rule.host.clone()],
        };
        let on_each =
            |rule: &Rule| -> Vec<_> { hosts(rule).into_iter().map(|host| rule.on(host)).collect() };
        self.refuse.iter().flat_map(on_each).collect()
    }
}

impl Tunnel {
    /// Why `rule` cannot stand in this list, if it cannot.
    pub fn objection(self, rule: &Rule) -> Option<&'static str> {
        match (self, rule.port, &rule.host) {
            _ if !rule.is_bare() => Some("it is relayed unread, so it takes no method or path"),
            (Self::Tcp, None, _) => Some("it needs a port, as in db.example.com:5432"),
            (Self::Tcp, _, HostPattern::Any) => {
                Some("`*` would open that port to anyone; name the host")
            }
            _ => None,
        }
    }
}

impl fmt::Display for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(List::from(*self).into())
    }
}

impl From<Tunnel> for List {
    fn from(tunnel: Tunnel) -> Self {
        match tunnel {
            Tunnel::Passthrough => Self::Passthrough,
            Tunnel::Tcp => Self::Tcp,
        }
    }
}
