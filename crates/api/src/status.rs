//! What `egress status` reports.

use crate::{Grant, Targets};
use egress_policy::{Mode, SandboxName, VariableName};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, path::PathBuf};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub healthy: bool,
    pub running: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_dir: Option<PathBuf>,
    /// Each names its cause and its fix.
    pub problems: Vec<String>,
    pub credentials: Vec<VariableName>,
    /// Variables that look like secrets and have no credential. No worker gets them from egress.
    pub uncovered: BTreeSet<VariableName>,
    pub sandboxes: Vec<SandboxStatus>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SandboxStatus {
    pub name: SandboxName,
    pub made_by: Maker,
    /// False for one that only chooses to use the explicit proxy.
    pub forced: bool,
    /// It is known only while the sandbox is served.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<Mode>,
    /// It has been torn down, and stays sealed.
    pub ended: bool,
    #[serde(flatten)]
    pub targets: Targets,
    /// At its interfaces, since the nftables table was last applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected_packets: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Maker {
    Attach,
    Run,
}

/// One sandbox, with all of its rules.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Sandbox {
    #[serde(flatten)]
    pub status: SandboxStatus,
    pub rules: Vec<ListedRule>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct ListedRule {
    /// `read`, `write`, `passthrough`, `tcp`, `mcp`, `deny`, `private`, `ingress` or `service`, or `key` for a credential's host.
    pub list: String,
    pub rule: String,
    pub source: RuleSource,
    /// The config or the policy file that it stands in.
    pub file: Option<PathBuf>,
    pub credential: Option<VariableName>,
    /// The grant's ID.
    pub id: Option<String>,
    /// Who gave the grant.
    pub by: Option<String>,
    /// When the grant ends. Without this, it lasts as long as the sandbox.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub until: Option<Timestamp>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RuleSource {
    File,
    Flag,
    Credential,
    Grant,
}

impl Status {
    /// Makes the status of a node whose agent cannot be asked.
    pub fn without_agent(why: &str, sandboxes: Vec<SandboxStatus>) -> Self {
        Self {
            healthy: false,
            running: false,
            pid: None,
            version: None,
            state_dir: None,
            problems: vec![why.into()],
            credentials: Vec::new(),
            uncovered: BTreeSet::new(),
            sandboxes,
        }
    }
}

impl SandboxStatus {
    pub fn of_run(name: SandboxName, mode: Option<Mode>) -> Self {
        Self {
            name,
            made_by: Maker::Run,
            forced: true,
            mode,
            ended: false,
            targets: Targets::default(),
            rejected_packets: None,
        }
    }
}

impl ListedRule {
    pub fn new(list: impl ToString, rule: impl ToString, source: RuleSource) -> Self {
        Self {
            list: list.to_string(),
            rule: rule.to_string(),
            source,
            file: None,
            credential: None,
            id: None,
            by: None,
            until: None,
        }
    }
}

impl From<Grant> for ListedRule {
    fn from(Grant { id, list, rule, by, until }: Grant) -> Self {
        Self { id: Some(id), by: Some(by), until, ..Self::new(list, rule, RuleSource::Grant) }
    }
}
