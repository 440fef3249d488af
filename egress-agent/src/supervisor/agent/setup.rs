//! `egress setup`, and the check of a config.

use super::{Connection, Request, attachment::Attachment};
use crate::{
    config::{Config, Source},
    credentials,
    supervisor::{Locations, Settings, state::StateDir},
    sys::{self, Environment},
};
use anyhow::{Context, Result};
use std::{fmt::Write, fs};

/// Returns what it did, a line each.
pub fn run(locations: &Locations, rotate_tokens: bool) -> Result<Vec<String>> {
    let (own, path) = (Environment::own(), locations.config_path());
    let state = StateDir::open(&locations.state_dir)?;
    state.ca()?;
    let mut said = vec![format!("the CA is {}", locations.state_dir.join("ca.crt").display())];
    let found = credentials::discover(&own);
    if path.symlink_metadata().is_err() {
        let mut text = include_str!("egress.toml").to_owned();
        for name in found.iter().map(|credential| &credential.value.name) {
            write!(text, "\n[credentials.{name}]\nsource = {{ env = \"{name}\" }}\n")?;
        }
        path.parent().map(fs::create_dir_all).transpose()?;
        sys::write_atomically(path, text.as_bytes(), 0o600)
            .with_context(|| format!("cannot write {}", path.display()))?;
        said.push(format!("wrote {}", path.display()));
    }
    let config = locations.read_config(&own)?;
    let unused = found
        .iter()
        .map(|found| &found.value.name)
        .filter(|name| config.credentials.iter().all(|known| known.value.name != **name));
    said.extend(unused.map(|name| format!("${name} is set but not in the config; to use it, add [credentials.{name}] and run setup again")));
    said.extend(
        store_keys(&config, &own, &state)?
            .into_iter()
            .map(|name| format!("stored ${name} for the agent")),
    );

    if rotate_tokens {
        for (name, attachment) in Attachment::load_all(&state)? {
            Attachment::store(
                &state,
                &name,
                Some(&Attachment { salt: sys::random_hex::<16>()?, ..attachment }),
            )?;
            said.push(format!(
                "{name} has new placeholders; give its workers the output of `egress env {name}`"
            ));
        }
    }
    drop(state);
    if let Some(agent) = Connection::open()? {
        match rotate_tokens {
            true => drop(agent.ask(&Request::Reload, &[])?),
            false => said.push("the agent is running; `egress reload` applies changes".into()),
        }
    }
    Ok(said)
}

/// The config as the agent would see it, with the keys that `setup` has stored.
pub fn read_config(locations: &Locations) -> Result<(Config, Environment)> {
    let is_usable = locations.state_dir.exists() && rustix::process::geteuid().is_root();
    let stored =
        is_usable.then(|| StateDir::open(&locations.state_dir)?.environment()).transpose()?;
    let environment = Environment::own().or(&stored.unwrap_or_default());
    Ok((locations.read_config(&environment)?, environment))
}

/// Fails where `egress start` would fail on the config.
pub fn check(locations: &Locations) -> Result<()> {
    let (config, environment) = read_config(locations)?;
    Settings::new(config, &[], &environment).map(drop)
}

/// systemd starts the agent without this environment. A key that is not set now keeps its stored value.
fn store_keys(config: &Config, own: &Environment, state: &StateDir) -> Result<Vec<String>> {
    let (mut stored, mut names) = (state.environment()?, Vec::new());
    for credential in &config.credentials {
        if let Source::Env(name) = &credential.value.source
            && let Some(value) = own.get(name.as_str()).filter(|value| !value.is_empty())
        {
            credentials::fetch(credential, own)?;
            stored.0.retain(|(other, _)| other != name.as_str());
            stored.0.push((name.as_str().into(), value.into()));
            names.push(name.to_string());
        }
    }
    if !names.is_empty() {
        state.store_environment(&stored)?;
    }
    Ok(names)
}
