//! The commands that report step by step: `doctor`, `verify` and `teardown`.

use super::{flags::Output, paint, print};
use crate::report::list_findings;
use anyhow::Result;
use clap::Args;
use egress_api::Checks;
use egress_policy::SandboxName;
use egress_supervisor::{
    Finding,
    commands::{doctor, teardown, verify},
    state::Locations,
};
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

/// End a job: revoke its keys, kill its processes and remove what it made; exits 0 only if all of that worked
#[derive(Args)]
#[command(after_help = "It can be run again.\n\nExamples:\n  egress teardown job-42")]
pub struct Teardown {
    /// The run or the attached sandbox
    name: SandboxName,
    #[command(flatten)]
    output: Output,
}

impl Teardown {
    pub fn execute(self, locations: &Locations) -> Result<ExitCode> {
        conclude(teardown::teardown(locations, &self.name)?, self.output, "The job is over.")
    }
}

impl Doctor {
    pub fn execute(self, locations: &Locations) -> Result<ExitCode> {
        conclude(doctor::examine(locations), self.output, "This host is ready.")
    }
}

impl Verify {
    pub fn execute(self, locations: &Locations) -> Result<ExitCode> {
        conclude(verify::verify(locations, self.name.as_ref())?, self.output, "The boundary holds.")
    }
}

fn conclude(findings: Vec<Finding>, Output { json }: Output, if_well: &str) -> Result<ExitCode> {
    let failures = findings.iter().filter(|finding| finding.is_failure()).count();
    let verdict = if failures == 0 { if_well.into() } else { format!("{failures} failed.") };
    print(if json {
        serde_json::to_string_pretty(&Checks::from(findings))?
    } else {
        format!("{}\n{verdict}", list_findings(&findings, paint(&std::io::stdout())))
    })?;
    Ok(if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
