//! Keys that the worker uses and never sees.

mod keyring;
mod presentation;
mod source;

pub use keyring::Keyring;
pub use source::Secret;

use crate::{
    config::{self, HeaderName, Located, Source, VariableName},
    policy::{CredentialScope, Rule},
    sys::Environment,
};
use anyhow::{Context, Result, bail};
use aws_lc_rs::hmac;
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

/// A credential of the node's, before it has a placeholder in any sandbox.
pub struct Key {
    pub name: VariableName,
    pub secret: Secret,
    pub headers: Vec<HeaderName>,
    pub scope: CredentialScope,
    prefix: String,
}

impl Key {
    /// The same `salt` gives the same placeholder, and one placeholder tells nothing of another.
    pub fn issue(&self, salt: &str) -> Credential {
        let tag = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, salt.as_bytes()),
            self.name.as_str().as_bytes(),
        );
        Credential {
            name: self.name.clone(),
            placeholder: format!("{}egress-{}", self.prefix, crate::sys::hex(&tag.as_ref()[..20])),
            secret: self.secret.clone(),
            headers: self.headers.clone(),
            scope: self.scope.clone(),
        }
    }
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

/// Those of `all` that `only` names, or all of them if it is empty.
pub fn choose<'a, T>(
    all: &'a [T],
    name: fn(&T) -> &VariableName,
    only: &[VariableName],
) -> Result<Vec<&'a T>> {
    if let Some(unknown) = only.iter().find(|wanted| all.iter().all(|one| name(one) != *wanted)) {
        bail!(
            "--credential: there is no credential {unknown}; add [credentials.{unknown}] to the config"
        );
    }
    Ok(all.iter().filter(|one| only.is_empty() || only.contains(name(one))).collect())
}

pub fn fetch(
    Located { value, place }: &Located<config::Credential>,
    environment: &Environment,
) -> Result<Key> {
    let fetch = || {
        let (scope, headers, prefix) = complete(value)?;
        anyhow::Ok(Key {
            name: value.name.clone(),
            secret: source::read(&value.source, environment)?,
            headers,
            scope,
            prefix,
        })
    };
    fetch().with_context(|| format!("{place}: credential {}", value.name))
}

/// Its scope, headers and placeholder prefix, with what was left out taken from its provider.
pub fn complete(
    written: &config::Credential,
) -> Result<(CredentialScope, Vec<HeaderName>, String)> {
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
    Ok((
        CredentialScope { hosts, write: written.write.unwrap_or(provider.write) },
        headers,
        provider.prefix,
    ))
}
