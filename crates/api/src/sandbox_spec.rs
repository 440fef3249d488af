//! A sandbox as its operator describes it.

use egress_config::{Document, PolicyFlags};
use egress_policy::{
    ContainerRules, HostName, InterfacePattern, PrivateEntry, Repository, RuleEntry, Service,
    UnitName, VariableName,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{num::NonZeroU16, path::PathBuf};

/// The flags of `egress attach`. Targets add to the sandbox's, and the policy replaces its earlier one.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSpec {
    /// Cgroups, each with all beneath it. One that is missing is made.
    pub cgroups: Vec<PathBuf>,
    /// systemd services. One that is running is restarted.
    pub units: Vec<UnitName>,
    /// The host's ends of bridges, veths and taps. A name may end in `*`.
    pub interfaces: Vec<InterfacePattern>,
    /// The network namespace of one container, by a path such as `/proc/PID/ns/net`.
    pub netns: Option<PathBuf>,
    /// Bridge networks of the host's Docker daemon.
    pub docker_networks: Vec<String>,
    /// Give its workers a filter in front of the Docker daemon at this socket.
    pub docker_socket: Option<PathBuf>,
    /// It is elsewhere, and has a token for the explicit proxy.
    pub explicit: bool,
    /// Where reads may go. A rule is `[METHOD ]HOST[:PORT][/PATH]` or `@preset`.
    pub read: Vec<RuleEntry>,
    /// Where any request may go.
    pub write: Vec<RuleEntry>,
    /// Each `HOST:PORT` to which any protocol may go, unread.
    pub tcp: Vec<RuleEntry>,
    /// Each `NAME=RANGE` lets a name, or `*.DOMAIN`, lead into a denied range. An address alone stands for itself.
    pub private: Vec<PrivateEntry>,
    /// The text of a policy file.
    pub policy: Option<String>,
    /// Refuse what lacks a rule, whatever mode the config has.
    pub enforce: bool,
    /// Allow and record what only lacks a rule.
    pub learn: bool,
    /// Hold what only lacks a rule, until a person answers.
    pub ask: bool,
    /// Offer only these credentials. By default it gets all of them.
    pub credentials: Vec<VariableName>,
    /// `OWNER/NAME`, the only repository that a GitHub token goes to.
    pub repo: Option<Repository>,
    /// The most tokens that models may read and write for it.
    pub max_tokens: Option<u64>,
    /// The text of a file with `[credentials]` tables, which take the place of the node's.
    pub own_credentials: Option<String>,
    /// Sandboxes that are made with the same seed get the same placeholders. By default each has its own.
    pub seed: Option<String>,
    /// For a container: the TCP ports on which others may connect to it.
    pub ingress: Vec<NonZeroU16>,
    /// For a container: each `[NAME=]ADDRESS:PORT` that it reaches without the proxy.
    pub services: Vec<Service>,
    /// For a container: the search domains that it has and the host has not.
    pub search: Vec<HostName>,
    /// For a container: a domain in which only its services have names, such as `cluster.local`.
    pub local_domain: Option<HostName>,
}

impl SandboxSpec {
    pub fn policy_flags(&self) -> PolicyFlags {
        PolicyFlags {
            added: Vec::new(),
            file: self.policy.clone().map(|text| Document::new("policy".into(), text)),
            read: self.read.clone(),
            write: self.write.clone(),
            tcp: self.tcp.clone(),
            private: self.private.clone(),
            enforce: self.enforce,
            learn: self.learn,
            ask: self.ask,
            credentials: self.credentials.clone(),
            repository: self.repo.clone(),
            max_tokens: self.max_tokens,
            own_credentials: (self.own_credentials.clone())
                .map(|text| Document::new("own_credentials".into(), text)),
            container: ContainerRules {
                ingress: self.ingress.clone(),
                services: self.services.clone(),
                search: self.search.clone(),
                local_domain: self.local_domain.clone(),
            },
        }
    }
}
