//! What the supervisor tells the proxy.

use crate::{Issued, Keys, Redirection, Route, ca::Ca};
use egress_api::Question;
use egress_policy::{
    ContainerRules, DenyRanges, HostName, Limits, Openings, Rules, SandboxName, Topic,
};
use egress_sys::{Channel, Ids};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, net::Ipv4Addr, sync::Arc};

/// The eBPF maps that come with [`ProxyCommand::Start`]. None of them can widen what a sandbox reaches.
pub const PROXY_MAPS: [&str; 9] = [
    "ORIGINS",
    "ACCEPTED",
    "ASKERS",
    "ANCESTORS",
    "RECORDED",
    "SYNTHETIC",
    "DENIALS",
    "OVERFLOW",
    "LAST_RESORT",
];

/// The supervisor's end. Each command is answered once it is in force.
pub type CommandChannel = Channel<ProxyCommand, ProxyAnswer>;

/// It has questions only in answer to [`ProxyCommand::Questions`].
pub type ProxyAnswer = Result<Vec<Question>, String>;

#[derive(Serialize, Deserialize)]
pub enum ProxyCommand {
    /// The first. It comes with the journal and the eBPF maps.
    Start { user: Ids },
    /// The second, and whenever a value changes.
    Keys(Keys),
    /// The third, and each reload. It applies to each sandbox from its next `Put`.
    Configure(Box<NodeSetup>),
    /// Adds a sandbox, or changes its terms.
    Put(Box<SandboxSetup>, RuleSource),
    /// A new proxy has been told of all the sandboxes that there are.
    Begin,
    /// Comes with the listeners.
    Listen { sandbox: u32, redirection: Redirection },
    /// Comes with its listener, or with none to close it.
    Open(Port),
    /// When the proxy has asked for one.
    Report(Report),
    /// Asks for the open questions of one sandbox, or of all.
    Questions(Option<u32>),
    /// Lets the request of this question pass.
    ApproveOnce { sandbox: u32, question: String },
    /// It is answered once all that the sandbox did is on record.
    Remove(u32),
    /// The last, which gets no answer. The proxy records what is open, and ends.
    Stop,
}

/// Sandboxes with the same flags share theirs, which may be large.
#[derive(Serialize, Deserialize)]
pub enum RuleSource {
    Own(Arc<Rules>),
    SameAs(u32),
}

/// The listeners that belong to no sandbox.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Port {
    Explicit,
    Metrics,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// In Prometheus's text format.
    pub metrics: String,
    pub is_healthy: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NodeSetup {
    pub ranges: DenyRanges,
    pub route: Route,
    pub limits: Limits,
    /// The addresses that the host's own file gives to names.
    pub hosts: BTreeMap<HostName, Vec<Ipv4Addr>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxSetup {
    pub id: u32,
    pub name: SandboxName,
    /// The one that signs for it.
    pub ca: Ca,
    pub credentials: Vec<Issued>,
    /// For a sandbox that comes to the explicit proxy.
    pub proxy_token: Option<String>,
    /// Its budget, for all of its credentials together.
    pub max_tokens: Option<u64>,
    /// The tokens that it has used with each credential. A proxy that knows the sandbox keeps its own count.
    pub spent: BTreeMap<String, u64>,
    /// What a person has rejected, and is not to be asked about again.
    pub rejected: Vec<Topic>,
    /// What it may reach in the denied ranges, and its search domains.
    pub openings: Openings,
    pub container: ContainerRules,
}
