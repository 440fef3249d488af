//! `egress suggest`.

use super::{
    client::Client,
    flags::{Output, parse_since},
    print,
};
use crate::report::Suggestion;
use anyhow::{Result, ensure};
use clap::Args;
use egress_api::RecordQuery;
use egress_audit::Kind;
use egress_config::{Config, Credential, providers};
use egress_policy::SandboxName;
use egress_supervisor::state::{Locations, read_config};
use egress_sys::warn as say;
use jiff::Timestamp;

const EXAMPLES: &str = "\
Examples:
  egress run --name build --learn -- ./build.sh
  egress suggest --sandbox build > build.toml
  egress run --policy build.toml --fail-on-denial -- ./build.sh";

/// Print a policy file that allows what was recorded
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Suggest {
    /// Only what the latest sandbox of this name did
    #[arg(long, value_name = "NAME")]
    sandbox: Option<SandboxName>,
    /// Also what the earlier ones of that name did
    #[arg(long, requires = "sandbox")]
    all_runs: bool,
    /// Only what was done since this time, or in the last DURATION, such as 10m
    #[arg(long, value_name = "TIME|DURATION", value_parser = parse_since)]
    since: Option<Timestamp>,
    #[command(flatten)]
    output: Output,
}

impl Suggest {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        let whose = self.sandbox.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        let (client, wants_latest) =
            (Client::new(locations)?, self.sandbox.is_some() && !self.all_runs);
        let mut records = client.records(RecordQuery {
            sandbox: self.sandbox,
            since: self.since,
            ..RecordQuery::default()
        })?;
        let (mut suggestion, mut is_known, mut is_attached) = (Suggestion::default(), false, false);
        records.read(|record, _| {
            is_known = true;
            match (record.kind, &*record.event) {
                // Another `attach` only adds to a sandbox.
                (Some(Kind::Agent), "attach") if is_attached => {}
                (Some(Kind::Agent), event @ ("start" | "attach")) if wants_latest => {
                    (suggestion, is_attached) = (Suggestion::default(), event == "attach")
                }
                (Some(Kind::Agent), "detach") => is_attached = false,
                (Some(Kind::Agent), _) => {}
                _ => suggestion.add(record),
            }
            Ok(())
        })?;

        ensure!(
            is_known,
            "there are no records{whose} in {}; run the job with --learn first",
            locations.state_dir.display()
        );
        if suggestion.is_cut_short {
            say(
                "there are too many destinations, so some are missing; name one sandbox, or write wildcards",
            );
        }
        let (Config { presets, credentials, .. }, environment) = read_config(locations)?;
        // Without a config, a run takes whichever providers' keys its caller has.
        let usual = providers()
            .filter(|_| !locations.has_config())
            .filter_map(|(name, _)| Credential::of_provider(name, &environment));
        let stated =
            credentials.into_iter().filter(|_| locations.has_config()).map(|one| one.value);
        let keys: Vec<_> = stated.chain(usual).collect();
        print(if self.output.json {
            serde_json::to_string_pretty(&suggestion.as_json(&presets))?
        } else {
            suggestion.as_toml(&presets, &keys)
        })
    }
}
