//! `egress setup`.

use anyhow::{Result, anyhow};
use clap::Args;
use egress_policy::ProjectId;
use egress_supervisor::{
    commands::setup::{self, Keys},
    state::Locations,
};
use egress_sys::warn as say;

const OTHER_STEPS: [&str; 3] = ["from_bitwarden", "no_bitwarden", "rotate_tokens"];

/// Make the CA and a config, and store the keys in the environment for the agent
#[derive(Args)]
#[command(after_help = "\
Examples:
  OPENAI_API_KEY=... egress setup
  BWS_ACCESS_TOKEN=... egress setup --from-bitwarden --bitwarden-project ID
  egress setup --rotate-tokens
  egress setup --rotate-ca")]
pub struct Setup {
    /// Take the keys from a Bitwarden project, with the token in $BWS_ACCESS_TOKEN
    #[arg(long, conflicts_with = "no_bitwarden")]
    from_bitwarden: bool,
    /// That project [default: $BWS_PROJECT_ID, or the one in the config]
    #[arg(long, value_name = "ID", requires = "from_bitwarden")]
    bitwarden_project: Option<ProjectId>,
    /// Take the keys that came from Bitwarden from the environment instead
    #[arg(long)]
    no_bitwarden: bool,
    /// Give every attached sandbox new placeholders
    #[arg(long)]
    rotate_tokens: bool,
    /// Make a new CA; the old one goes on signing for the sandboxes that exist
    #[arg(long, conflicts_with = "retire_ca", conflicts_with_all = OTHER_STEPS)]
    rotate_ca: bool,
    /// Finish a rotation: remove the old CA, and have the new one sign for all
    #[arg(long, conflicts_with_all = OTHER_STEPS)]
    retire_ca: bool,
}

impl Setup {
    pub fn execute(self, locations: &Locations) -> Result<()> {
        if self.rotate_ca || self.retire_ca {
            let step = if self.rotate_ca { setup::rotate_ca } else { setup::retire_ca };
            return step(locations).map(say);
        }
        let keys = match (self.from_bitwarden, self.no_bitwarden, self.bitwarden_project) {
            (true, _, None) => {
                let stated = std::env::var("BWS_PROJECT_ID").ok().map(|id| id.parse());
                Keys::FromBitwarden(
                    stated.transpose().map_err(|error| anyhow!("$BWS_PROJECT_ID: {error}"))?,
                )
            }
            (true, _, project) => Keys::FromBitwarden(project),
            (_, true, _) => Keys::NotFromBitwarden,
            _ => Keys::AsTheyAre,
        };
        setup::run(locations, keys, self.rotate_tokens).map(|said| said.iter().for_each(say))
    }
}
