//! `egress logs`.

use super::{
    client::Client,
    flags::{Output, parse_since},
    paint,
};
use crate::report;
use anyhow::Result;
use clap::Args;
use egress_api::RecordQuery;
use egress_policy::SandboxName;
use egress_supervisor::state::Locations;
use egress_sys::warn as say;
use jiff::Timestamp;
use std::{
    io::{self, BufWriter, Write},
    time::Duration,
};

const EXAMPLES: &str = "\
Examples:
  egress logs --sandbox job-42 --denied
  egress logs --since 10m --follow
  egress logs --json";

const FOLLOW_INTERVAL: Duration = Duration::from_millis(50);

/// Show the audit log, oldest first: each decision, and the process behind it
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Logs {
    /// Only this sandbox's
    #[arg(long, value_name = "NAME")]
    sandbox: Option<SandboxName>,
    /// Only what was denied, or would have been without --learn
    #[arg(long)]
    denied: bool,
    /// Only those since this time, or of the last DURATION, such as 10m
    #[arg(long, value_name = "TIME|DURATION", value_parser = parse_since)]
    since: Option<Timestamp>,
    /// Go on showing records as they come
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    output: Output,
}

impl Logs {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        let client = Client::new(locations)?;
        let mut records = client.records(RecordQuery {
            sandbox: self.sandbox,
            denied: self.denied,
            since: self.since,
            ..RecordQuery::default()
        })?;
        let (paint, mut text, mut shown) = (paint(&io::stdout()), String::new(), 0u64);
        let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        loop {
            records.read(|record, line| {
                text.clear();
                shown += 1;
                if self.output.json {
                    report::push_json(line, &mut text)
                } else {
                    report::write_line(record, paint, &mut text)
                }
                Ok(out.write_all(text.as_bytes())?)
            })?;
            out.flush()?;

            if !self.follow {
                (shown == 0).then(|| {
                    say(format_args!(
                        "there are no such records in {}",
                        locations.state_dir.display()
                    ))
                });
                return Ok(());
            }
            if super::reader_leaves_within(FOLLOW_INTERVAL)? {
                return Ok(());
            }
        }
    }
}
