//! `egress flows`.

use super::{client::Client, flags::Output, paint, print, watch};
use crate::report;
use anyhow::Result;
use clap::Args;
use egress_api::{Operation, Reply, SandboxFilter};
use egress_audit::{self as audit, FlowRow, Row, Rows};
use egress_policy::SandboxName;
use egress_supervisor::state::Locations;
use egress_sys::warn as say;
use std::{collections::BTreeMap, io};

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
pub struct Sample(BTreeMap<SandboxName, Rows>);

impl Flows {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        let (client, filter) = (Client::new(locations)?, SandboxFilter { sandbox: self.sandbox });
        if self.watch && !self.output.json {
            return watch::show(&client, &filter);
        }
        loop {
            let sample = Sample::read(&client, &filter)?;
            match sample.rows() {
                rows if self.output.json => print(serde_json::to_string(&Vec::from_iter(
                    rows.into_iter().map(FlowRow::from),
                ))?)?,
                rows if rows.is_empty() => say(format_args!(
                    "no such flows have been counted in {}",
                    locations.state_dir.display()
                )),
                rows => print(report::table(&rows, paint(&io::stdout())))?,
            }
            if !self.watch || super::reader_leaves_within(watch::INTERVAL)? {
                return Ok(());
            }
        }
    }
}

impl Sample {
    pub fn read(client: &Client, filter: &SandboxFilter) -> Result<Self> {
        client.call(Operation::Flows(filter.clone()), Reply::try_as_flows).map(Self)
    }

    pub fn rows(&self) -> Vec<Row<'_>> {
        self.0.iter().flat_map(|(name, rows)| audit::rows(name, rows)).collect()
    }
}
