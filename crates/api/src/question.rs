//! A request that waits for a person, and the answers that it can get.

use crate::Lifetime;
use egress_policy::{List, RuleEntry, SandboxName};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// A request that is held. The worker has chosen its host, method, path and process name.
#[serde_with::skip_serializing_none]
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Question {
    pub id: String,
    pub sandbox: SandboxName,
    pub host: String,
    pub port: u16,
    /// A flow that is not HTTP has no method and no path.
    pub method: Option<String>,
    pub path: Option<String>,
    pub process: Option<String>,
    pub pid: Option<u32>,
    pub container: Option<String>,
    /// The sender's address, where its process is not known.
    pub source: Option<IpAddr>,
    /// The list that the rule would go in: `read`, `write` or `tcp`.
    pub list: List,
    /// The narrowest rule for it, which an approval grants.
    pub rule: RuleEntry,
    /// What else that rule would make possible.
    pub warnings: Vec<String>,
    /// How many like requests wait for the answer.
    pub waiting: usize,
    /// When they are refused, if nobody has answered.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub until: Timestamp,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Answer {
    Approve(Approval),
    Reject,
}

/// With neither field, the rule is granted for the rest of the job.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Approval {
    /// Let only this request pass, and grant no rule.
    pub once: bool,
    /// How long the rule is granted for, such as `10m`.
    #[serde(rename = "for")]
    pub lifetime: Option<Lifetime>,
}
