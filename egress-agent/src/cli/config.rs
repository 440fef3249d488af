//! `egress config`.

use super::{flags::Output, print};
use anyhow::Result;
use clap::Subcommand;
use egress_config::{Config, HostDns, SCHEMA};
use egress_supervisor::{
    commands::setup,
    state::{Locations, read_config},
};
use serde_json::{Value, json};
use std::{collections::BTreeMap, process::ExitCode};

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
                let shown = describe(&read_config(locations)?.0)?;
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
            Self::Schema => print(SCHEMA.into()),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(config: &Config) -> Result<Value> {
    let credentials: BTreeMap<_, _> =
        config.credentials.iter().map(|one| (&one.value.name, &one.value)).collect();
    let resolvers = HostDns::read()?.unless(&config.resolvers);
    let mut upstream =
        json!({"ca_files": config.ca_files.iter().map(|file| &file.value).collect::<Vec<_>>()});
    if let Some(proxy) = &config.upstream {
        upstream["proxy"] = format!("http://{}", proxy.address).into();
        upstream["proxy_target"] = json!(proxy.target);
        proxy.login.iter().for_each(|login| upstream["proxy_login"] = json!(login.value));
    }
    let (rules, ranges) = (&config.rules, &config.ranges);
    let listen =
        |address: Option<_>| address.map_or(json!({}), |address| json!({"listen": address}));
    let mut shown = json!({
        "single_use": config.single_use,
        "teardown": config.hook.as_ref().map_or(json!({}), |hook| json!({"hook": hook.value})),
        "mode": rules.mode,
        "metrics": listen(config.metrics),
        "audit": config.rotation,
        "limits": config.limits,
        "http": {"read": rules.read, "write": rules.write, "deny": rules.deny, "passthrough": rules.passthrough},
        "presets": config.presets,
        "network": {"tcp": rules.tcp, "private": ranges.private, "deny_cidrs": ranges.added, "builtin_deny_cidrs": ranges.built_in},
        "dns": {"resolvers": resolvers},
        "upstream": upstream,
        "proxy": listen(config.listen),
        "credentials": credentials,
    });
    config.publish.iter().for_each(|publish| shown["publish"] = json!(publish));
    Ok(shown)
}
