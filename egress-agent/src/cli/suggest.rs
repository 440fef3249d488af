//! `egress suggest`.

use super::{flags::Output, print, records::Records};
use crate::report::Suggestion;
use anyhow::{Result, ensure};
use clap::Args;
use egress_audit::Kind;
use egress_config::{Config, Credential, providers};
use egress_policy::SandboxName;
use egress_supervisor::state::{Locations, read_config};
use egress_sys::warn as say;

const EXAMPLES: &str = "\
Examples:
  egress run --name build --learn -- ./build.sh
  egress suggest --sandbox build > build.toml
  egress run --policy build.toml --fail-on-denial -- ./build.sh";

/// Print a policy file that allows what was recorded
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Suggest {
    /// Only what this sandbox did
    #[arg(long, value_name = "NAME")]
    sandbox: Option<SandboxName>,
    #[command(flatten)]
    output: Output,
}

impl Suggest {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        let whose = self.sandbox.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        let mut records = Records::new(&locations.state_dir, self.sandbox, false);
        let (mut suggestion, mut is_known) = (Suggestion::default(), false);
        records.read(|record, _| {
            is_known = true;
            (record.kind != Some(Kind::Agent)).then(|| suggestion.add(record));
            Ok(())
        })?;
        records.own_up();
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
