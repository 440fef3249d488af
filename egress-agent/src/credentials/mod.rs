//! Keys that the worker uses and never sees.

mod keyring;
mod presentation;
mod source;

pub use keyring::Keyring;
pub use source::Secret;

use crate::{
    config::{self, HeaderName, Located, Source, VariableName},
    policy::{CredentialScope, Rule},
    sys::{self, Environment},
};
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::LazyLock};

static PROVIDERS: LazyLock<BTreeMap<VariableName, Provider>> =
    LazyLock::new(|| toml::from_str(include_str!("providers.toml")).expect("the providers parse"));

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Provider {
    hosts: Vec<Rule>,
    headers: Vec<HeaderName>,
    write: bool,
    prefix: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    pub name: VariableName,
    pub placeholder: String,
    pub secret: Secret,
    pub headers: Vec<HeaderName>,
    pub scope: CredentialScope,
}

/// What stands in for a config file's credentials where there is no file: the providers' keys
/// that `environment` holds.
pub fn discover(environment: &Environment) -> Vec<Located<config::Credential>> {
    let found = PROVIDERS
        .keys()
        .filter(|name| environment.get(name.as_str()).is_some_and(|key| !key.is_empty()));
    found
        .map(|name| {
            let source = Source::Env(name.clone());
            let value = config::Credential {
                name: name.clone(),
                hosts: None,
                headers: None,
                write: None,
                source,
            };
            Located { value, place: "the environment".into() }
        })
        .collect()
}

/// Fetches the credentials that `only` names, or all if it is empty, and gives each a new placeholder.
pub fn fetch(
    configured: &[Located<config::Credential>],
    only: &[VariableName],
    environment: &Environment,
) -> Result<Vec<Credential>> {
    if let Some(unknown) =
        only.iter().find(|name| configured.iter().all(|c| c.value.name != **name))
    {
        bail!(
            "--credential: there is no credential {unknown}; add [credentials.{unknown}] to the config"
        );
    }
    (configured.iter().filter(|c| only.is_empty() || only.contains(&c.value.name)))
        .map(|Located { value, place }| {
            fetch_one(value, environment)
                .with_context(|| format!("{place}: credential {}", value.name))
        })
        .collect()
}

fn fetch_one(written: &config::Credential, environment: &Environment) -> Result<Credential> {
    let provider = PROVIDERS.get(&written.name).cloned().unwrap_or_else(|| Provider {
        hosts: Vec::new(),
        headers: vec![HeaderName(http::header::AUTHORIZATION)],
        write: false,
        prefix: String::new(),
    });
    let hosts = written.hosts.clone().unwrap_or(provider.hosts);
    let headers = written.headers.clone().unwrap_or(provider.headers);
    if hosts.is_empty() {
        bail!("it has no hosts; add `hosts = [\"api.example.com\"]`");
    }
    if headers.is_empty() {
        bail!("it has no headers; name one, or remove `headers` to use the default");
    }
    Ok(Credential {
        name: written.name.clone(),
        placeholder: format!("{}egress-{}", provider.prefix, sys::random_hex::<20>()?),
        secret: source::read(&written.source, environment)?,
        headers,
        scope: CredentialScope { hosts, write: written.write.unwrap_or(provider.write) },
    })
}
