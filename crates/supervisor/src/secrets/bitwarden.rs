//! Bitwarden Secrets Manager, through its `bws` program.

use super::{SourceContext, command, stored};
use anyhow::{Context, Result, anyhow};
use egress_config::{Bitwarden, Credential};
use egress_ipc::{Fetched, fetcher::FetchError};
use egress_policy::VariableName;
use egress_sys::{self as sys, SecretText};
use serde::Deserialize;
use std::{
    sync::{Arc, Mutex},
    time::{Instant, SystemTime},
};

/// The last listing of each project, and when it came. Credentials that ask together share one.
#[derive(Default)]
pub struct Listings(Mutex<Vec<Listed>>);

type Listed = (Bitwarden, Instant, Result<Listing, String>);

pub type Listing = Arc<[Item]>;

#[derive(Deserialize)]
pub struct Item {
    pub key: String,
    value: SecretText,
}

/// A listing that came after `since` will do.
pub fn fetch(
    source: &Bitwarden,
    credential: &Credential,
    since: Instant,
    context: &SourceContext,
) -> Result<Fetched, FetchError> {
    let listing = context.listings.get(source, &credential.source.pass_env, since, context)?;
    let keys: Vec<_> = match &source.key {
        Some(key) => vec![key.as_str()],
        None => credential.names().map(VariableName::as_str).collect(),
    };
    let named = |key: &&str| listing.iter().filter(|item| item.key == *key).collect::<Vec<_>>();
    let (project, key) = (&source.project, keys[0]);
    let fetched = match keys.iter().map(named).find(|items| !items.is_empty()).as_deref() {
        Some([item]) => Fetched::parse(item.value.expose(), SystemTime::now())
            .with_context(|| format!("cannot use {key} of the Bitwarden project {project}")),
        Some(_) => Err(anyhow!(
            "the Bitwarden project {project} has several secrets called {key}; rename all but one"
        )),
        None => Err(anyhow!(
            "the Bitwarden project {project} has no secret called {key}; add it, or set `key`"
        )),
    };
    fetched.map_err(|error| FetchError::from(error).withdrawing(true))
}

pub fn list(
    source: &Bitwarden,
    passed: &[VariableName],
    context: &SourceContext,
) -> Result<Listing> {
    let token = stored::secret(&source.access_token, &context.environment)
        .context("there is no Bitwarden access token")?;
    let words = ["bws", "secret", "list", source.project.as_str(), "--output", "json"];
    let mut command = command::prepare(&words, passed, context)?;
    command.env("BWS_ACCESS_TOKEN", token.expose());
    command.envs(source.server_url.iter().map(|url| ("BWS_SERVER_URL", url.as_str())));
    // The parser's own message could quote a secret. With a token of no organisation, bws prints nothing.
    let listing = command::output(&mut command).and_then(|json| {
        serde_json::from_str(json.expose())
            .ok()
            .context("bws printed no list; check the access token")
    });
    listing.with_context(|| format!("cannot list the Bitwarden project {}", source.project))
}

impl Listings {
    fn get(
        &self,
        source: &Bitwarden,
        passed: &[VariableName],
        since: Instant,
        context: &SourceContext,
    ) -> Result<Listing> {
        let project = Bitwarden { key: None, allow_env_fallback: false, ..source.clone() };
        let mut known = sys::lock(&self.0);
        known.retain(|(other, listed, _)| *other != project || *listed > since);
        let found = known.iter().position(|(other, ..)| *other == project).unwrap_or_else(|| {
            let listing = list(source, passed, context).map_err(|error| format!("{error:#}"));
            known.push((project, Instant::now(), listing));
            known.len() - 1
        });
        known[found].2.clone().map_err(anyhow::Error::msg)
    }
}
