//! A sandbox as its operator describes it.

use egress_config::{Document, PolicyFlags};
use egress_policy::{
    InterfacePattern, PrivateEntry, Repository, RuleEntry, UnitName, VariableName,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The flags of `egress attach`. Targets add to the sandbox's, and the policy replaces its earlier one.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSpec {
    /// Cgroups, each with all beneath it. One that is missing is made.
    pub cgroups: Vec<PathBuf>,
    /// systemd services. One that is running is restarted.
    pub units: Vec<UnitName>,
    /// The host's ends of bridges, veths and taps. A name may end in `*`.
    pub interfaces: Vec<InterfacePattern>,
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
            learn: self.learn,
            ask: self.ask,
            credentials: self.credentials.clone(),
            repository: self.repo.clone(),
            max_tokens: self.max_tokens,
        }
    }
}
