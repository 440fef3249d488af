//! `egress flows`.

use super::{
    flags::Output,
    paint, print,
    records::{catch_up, unreadable},
    watch,
};
use crate::report::{self, Row};
use anyhow::Result;
use clap::Args;
use egress_audit::{self as audit, Rows};
use egress_policy::SandboxName;
use egress_supervisor::state::Locations;
use egress_sys::warn as say;
use std::{collections::BTreeMap, io, path::Path};

const EXAMPLES: &str = "\
Examples:
  egress flows --sandbox job-42
  egress flows --watch
  egress flows --json";

/// Count connections, requests and bytes by sandbox, destination and verdict
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flows {
    /// Only this sandbox's; it may have ended
    #[arg(long, value_name = "NAME")]
    sandbox: Option<SandboxName>,
    /// A live view; with --json, one array a second
    #[arg(long, short)]
    watch: bool,
    #[command(flatten)]
    output: Output,
}

/// The counters at one moment.
pub struct Sample(pub BTreeMap<SandboxName, Rows>);

impl Flows {
    pub fn execute(self, Locations { state_dir, .. }: &Locations) -> Result<()> {
        if self.watch && !self.output.json {
            return watch::show(state_dir, self.sandbox);
        }
        catch_up(state_dir);
        loop {
            let sample = Sample::read(state_dir, self.sandbox.as_ref())?;
            match &sample.rows()[..] {
                rows if self.output.json => print(serde_json::to_string(rows)?)?,
                [] => {
                    say(format_args!("no such flows have been counted in {}", state_dir.display()))
                }
                rows => print(report::table(rows, paint(&io::stdout())))?,
            }
            if !self.watch || super::reader_leaves_within(watch::INTERVAL)? {
                return Ok(());
            }
        }
    }
}

impl Sample {
    pub fn read(state_dir: &Path, only: Option<&SandboxName>) -> Result<Self> {
        let read = match only {
            Some(name) => {
                audit::read_rows(state_dir, name).map(|rows| [(name.clone(), rows)].into())
            }
            None => audit::read_all_rows(state_dir),
        };
        read.map(Self).map_err(|error| unreadable(state_dir, error))
    }

    pub fn rows(&self) -> Vec<Row<'_>> {
        self.0.iter().flat_map(|(name, rows)| report::rows(name, rows)).collect()
    }
}
