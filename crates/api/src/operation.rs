//! What an operator can ask for, and what comes back.

use crate::{
    Answer, ApiError, Finding, Grant, GrantSpec, ListedRule, Question, Sandbox, SandboxSpec,
    SandboxStatus, Status,
};
use egress_audit::{Cursor, Rows};
use egress_policy::SandboxName;
use egress_sys::Channel;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The caller's end of a connection to whoever carries out operations for it.
pub type Session = Channel<Operation, Result<Reply, ApiError>>;

#[derive(Serialize, Deserialize)]
pub enum Operation {
    Status,
    Sandboxes,
    Sandbox(SandboxName),
    Attach(SandboxName, Box<SandboxSpec>),
    Detach(SandboxName),
    Teardown(SandboxName),
    Variables(SandboxName),
    Grants(SandboxName),
    Allow(SandboxName, GrantSpec),
    /// Takes back the grant with this ID.
    Revoke(SandboxName, String),
    Pending(SandboxFilter),
    /// Answers the question with this ID.
    Answer(String, Answer),
    Flows(SandboxFilter),
    /// Its replies are batches, up to one that has `is_last`.
    Records(RecordQuery),
    /// The records that have come since those, in the same way.
    MoreRecords,
}

#[derive(Serialize, Deserialize, strum::EnumTryAs)]
#[serde(tag = "kind", content = "body")]
pub enum Reply {
    Done,
    Status(Status),
    Sandboxes(Vec<SandboxStatus>),
    Sandbox(Sandbox),
    Attached(Attached),
    Teardown(Checks),
    Variables(BTreeMap<String, String>),
    Grants(Vec<Grant>),
    Pending(Vec<Question>),
    Answered(Question),
    Flows(BTreeMap<SandboxName, Rows>),
    Records(RecordBatch),
}

/// A sandbox that is being enforced.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Attached {
    pub name: SandboxName,
    /// What its workers need in their environment: placeholders, and trust in the CA.
    pub variables: BTreeMap<String, String>,
    /// The rules that it had, and has no more.
    pub dropped: Vec<ListedRule>,
    /// What its operator should know.
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Checks {
    /// Whether every step worked.
    pub ok: bool,
    pub checks: Vec<Finding>,
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxFilter {
    /// Only this sandbox's.
    pub sandbox: Option<SandboxName>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RecordQuery {
    /// Only this sandbox's.
    pub sandbox: Option<SandboxName>,
    /// Only what was denied, or would have been if the sandbox were not learning.
    pub denied: bool,
    /// Only those from this time on.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub since: Option<Timestamp>,
    /// Only those after the record that has this `cursor`.
    pub after: Option<Cursor>,
    /// Begin about this many bytes before the end of the log. With 0, only new records come.
    pub tail_bytes: Option<u64>,
    /// Go on sending records as they come.
    pub follow: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct RecordBatch {
    pub lines: Vec<(Cursor, String)>,
    /// There are no more for now.
    pub is_last: bool,
    /// What has had to be passed over.
    pub warnings: Vec<String>,
}

impl Operation {
    /// Whether it changes nothing, and its reply holds nothing that would let a reader do more.
    pub fn only_reads(&self) -> bool {
        use Operation::*;
        match self {
            Status | Sandboxes | Sandbox(_) | Grants(_) | Pending(_) | Flows(_) | Records(_)
            | MoreRecords => true,
            Attach(..) | Detach(_) | Teardown(_) | Variables(_) | Allow(..) | Revoke(..)
            | Answer(..) => false,
        }
    }

    /// Returns the one sandbox that it is about, if it names one.
    pub fn sandbox(&self) -> Option<&SandboxName> {
        use Operation::*;
        match self {
            Sandbox(name)
            | Attach(name, _)
            | Detach(name)
            | Teardown(name)
            | Variables(name)
            | Grants(name)
            | Allow(name, _)
            | Revoke(name, _) => Some(name),
            Pending(filter) | Flows(filter) => filter.sandbox.as_ref(),
            Records(query) => query.sandbox.as_ref(),
            Status | Sandboxes | Answer(..) | MoreRecords => None,
        }
    }
}

impl From<Vec<Finding>> for Checks {
    fn from(checks: Vec<Finding>) -> Self {
        Self { ok: !checks.iter().any(Finding::is_failure), checks }
    }
}
