//! The counters as people and programs are shown them.

use crate::{Counts, Flow, Protocol, Rows, Verdict};
use egress_policy::SandboxName;
use schemars::JsonSchema;
use serde::Serialize;

pub struct Row<'a> {
    pub sandbox: &'a SandboxName,
    pub flow: &'a Flow,
    pub counts: Counts,
}

/// Denials first, and look-ups last. Rows that differ only in what is not shown are one.
pub fn rows<'a>(sandbox: &'a SandboxName, counted: &'a Rows) -> Vec<Row<'a>> {
    let mut rows: Vec<Row> = Vec::with_capacity(counted.len());
    for (flow, counts) in counted {
        match rows.last_mut() {
            Some(last) if last.flow.shares_row_with(flow) => last.counts += *counts,
            _ => rows.push(Row { sandbox, flow, counts: *counts }),
        }
    }
    rows.sort_by_key(|row| (row.flow.verdict, row.flow.protocol == Protocol::Dns));
    rows
}

/// The counters of one sandbox, destination and verdict.
#[derive(Serialize, JsonSchema)]
pub struct FlowRow<'a> {
    sandbox: &'a SandboxName,
    host: Option<&'a str>,
    port: Option<u16>,
    protocol: &'static str,
    verdict: Verdict,
    reason: Option<&'static str>,
    #[serde(flatten)]
    counts: Counts,
}

impl<'a> From<Row<'a>> for FlowRow<'a> {
    fn from(Row { sandbox, flow, counts }: Row<'a>) -> Self {
        Self {
            sandbox,
            host: flow.host.as_deref(),
            port: flow.port,
            protocol: flow.protocol.into(),
            verdict: flow.verdict,
            reason: flow.reason.map(|reason| reason.code()),
            counts,
        }
    }
}
