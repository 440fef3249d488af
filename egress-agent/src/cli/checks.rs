//! `egress doctor` and `egress verify`.

use super::{flags::Output, paint, print};
use crate::{
    config::SandboxName,
    report::{Finding, counted},
    supervisor::{Locations, doctor, verify},
};
use anyhow::Result;
use clap::Args;
use serde_json::json;
use std::process::ExitCode;

/// Check that this host has all that egress needs; exits 0 only if it has
#[derive(Args)]
#[command(after_help = "Examples:\n  egress doctor\n  egress doctor --json")]
pub struct Doctor {
    #[command(flatten)]
    output: Output,
}

/// Prove the boundary from inside a sandbox; exits 0 only if it holds
#[derive(Args)]
#[command(
    after_help = "Nothing is sent beyond this host.\n\nExamples:\n  egress verify\n  egress verify ci --json"
)]
pub struct Verify {
    /// The sandbox [default: all of them, or else a new run]
    name: Option<SandboxName>,
    #[command(flatten)]
    output: Output,
}

impl Doctor {
    pub fn execute(self, locations: &Locations) -> Result<ExitCode> {
        conclude(&doctor::examine(locations), self.output, "This host is ready.")
    }
}

impl Verify {
    pub fn execute(self, locations: &Locations) -> Result<ExitCode> {
        conclude(
            &verify::verify(locations, self.name.as_ref())?,
            self.output,
            "The boundary holds.",
        )
    }
}

fn conclude(findings: &[Finding], Output { json }: Output, if_well: &str) -> Result<ExitCode> {
    let failures = findings.iter().filter(|finding| finding.is_failure()).count() as u64;
    let verdict = if failures == 0 {
        if_well.into()
    } else {
        format!("{} failed.", counted(failures, "check"))
    };
    print(match json {
        true => serde_json::to_string_pretty(&json!({"ok": failures == 0, "checks": findings}))?,
        false => format!("{}\n{verdict}", Finding::list(findings, paint(&std::io::stdout()))),
    })?;
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
