//! `egress status`.

use super::{client::Client, flags::Output, print};
use crate::report;
use anyhow::Result;
use clap::Args;
use egress_api::{Operation, Reply};
use egress_policy::SandboxName;
use egress_supervisor::state::Locations;
use jiff::Timestamp;
use std::process::ExitCode;

/// Show the agent and all sandboxes, and exit 0 only when all is well; or show one sandbox's rules
#[derive(Args)]
#[command(
    after_help = "Examples:\n  egress status\n  egress status job-42\n  egress status --json"
)]
pub struct Status {
    /// The sandbox whose rules to show
    name: Option<SandboxName>,
    #[command(flatten)]
    output: Output,
}

impl Status {
    pub fn execute(self, locations: &Locations) -> Result<ExitCode> {
        let (client, Output { json }) = (Client::new(locations)?, self.output);
        if let Some(name) = self.name {
            let sandbox = client.call(Operation::Sandbox(name), Reply::try_as_sandbox)?;
            print(if json {
                serde_json::to_string_pretty(&sandbox)?
            } else {
                report::sandbox(&sandbox, Timestamp::now())
            })?;
            return Ok(ExitCode::SUCCESS);
        }
        let status = client.call(Operation::Status, Reply::try_as_status)?;
        print(if json { serde_json::to_string_pretty(&status)? } else { report::status(&status) })?;
        Ok(if status.healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
