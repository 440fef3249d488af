//! `egress config`.

use super::{flags::Output, print};
use anyhow::Result;
use clap::Subcommand;
use egress_supervisor::{
    commands::setup,
    state::{Locations, read_config},
};
use serde_json::json;
use std::process::ExitCode;

#[derive(Subcommand)]
pub enum Action {
    /// Print the config with its defaults and presets filled in, and no secret
    #[command(after_help = "Examples:\n  egress config show")]
    Show(Output),
    /// Check the config and all that it refers to; exits 0 if the agent could start with it
    #[command(after_help = "Examples:\n  egress config check --config new.toml")]
    Check(Output),
    /// Print a JSON Schema for editors
    #[command(after_help = "Examples:\n  egress config schema > egress.schema.json")]
    Schema,
}

impl Action {
    pub fn execute(self, locations: &Locations) -> Result<ExitCode> {
        match self {
            Self::Show(Output { json }) => {
                let shown = read_config(locations)?.0.describe()?;
                print(if json {
                    serde_json::to_string_pretty(&shown)?
                } else {
                    toml::to_string_pretty(&shown)?
                })
            }
            Self::Check(Output { json: true }) => {
                let (notes, error) = match setup::check(locations) {
                    Ok(notes) => (notes, None),
                    Err(error) => (Vec::new(), Some(format!("{error:#}"))),
                };
                print(
                    json!({"valid": error.is_none(), "errors": error.as_slice(), "notes": notes})
                        .to_string(),
                )?;
                return Ok(if error.is_none() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
            }
            Self::Check(_) => setup::check(locations).and_then(|notes| {
                let verdict = if locations.has_config() {
                    "is valid"
                } else {
                    "does not exist, so the defaults apply"
                };
                let notes: String = notes.iter().map(|note| format!("\nnote: {note}")).collect();
                print(format!("{} {verdict}{notes}", locations.config_path().display()))
            }),
            Self::Schema => print(serde_json::to_string_pretty(&egress_config::schema())?),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
