//! Finds which of a profile's logins the user has, and makes credentials of them.

use super::{host::HostFiles, key_end};
use crate::run::Job;
use egress_config::{
    self as config, Config, Credential, Located,
    profile::{KeyPlace, Login, LoginFile, Profile},
};
use egress_sys::{self as sys, Environment};
use std::collections::BTreeSet;
use zeroize::Zeroizing;

pub struct Chosen<'p> {
    pub login: &'p Login,
    pub credential: Credential,
    /// Where it is from, in words.
    pub source: String,
    /// It is the user's, and not the config's.
    pub is_own: bool,
    /// No file of the job's may hold these.
    pub secrets: Vec<Zeroizing<String>>,
}

/// A key that the user has.
struct Found {
    source: String,
    key: Zeroizing<String>,
    refresh_token: Option<Zeroizing<String>>,
    /// It is here if the key is to be renewed.
    file: Option<LoginFile>,
}

/// Adds the user's own to `config`, and the keys of those that are not renewed to `keys`.
pub fn choose<'p>(
    job: &Job,
    profile: &'p Profile,
    host: &HostFiles,
    config: &mut Config,
    keys: &mut Environment,
) -> Vec<Chosen<'p>> {
    let (only, has_config) = (&job.policy.credentials, job.locations.has_config());
    let is_offered = |credential: &Credential| {
        only.is_empty() || credential.names().any(|name| only.contains(name))
    };
    let is_it = |one: &Located<Credential>, login: &Login| {
        one.value.names().any(|name| *name == login.name)
    };
    let (mut chosen, mut settled) = (Vec::new(), BTreeSet::new());
    // The config's own come first, with the limits that it sets. Of the logins with one name, the last is the usual one.
    for login in profile.login.iter().rev().filter(|_| has_config) {
        let named = config.credentials.iter().find(|one| is_it(one, login));
        if let Some(named) = named.filter(|one| is_offered(&one.value))
            && settled.insert(&login.group)
        {
            let (credential, source) =
                (named.value.clone(), format!("the config's {}", login.name));
            chosen.push(Chosen { login, credential, source, is_own: false, secrets: Vec::new() });
        }
    }
    for login in &profile.login {
        // A config says which of the providers' keys there are.
        let is_providers = config::providers().any(|(_, names)| names.contains(&login.name));
        let is_left_out =
            has_config && is_providers || !only.is_empty() && !only.contains(&login.name);
        if is_left_out || settled.contains(&login.group) {
            continue;
        }
        let found = login.from.iter().find_map(|place| find(place, login, profile, job, host));
        let Some(found) = found.filter(|found| !is_skipped(login, &found.key, host)) else {
            continue;
        };
        // If it cannot be used, no other takes its place, which might be another account's.
        settled.insert(&login.group);
        let Found { source, key, refresh_token, file } = found;
        if file.is_none() {
            keys.0.insert(0, (login.name.as_str().into(), key.as_str().into()));
        }
        let credential = match login.credential(file, config, keys) {
            Ok(credential) => credential,
            Err(error) => {
                sys::warn(format_args!("{source} is not used: {error}"));
                continue;
            }
        };
        config.credentials.retain(|one| !is_it(one, login));
        config.credentials.push(Located { value: credential.clone(), place: source.clone() });
        let secrets = [key].into_iter().chain(refresh_token);
        let secrets = secrets.filter(|one| one.len() >= egress_scan::MIN_SECRET_BYTES).collect();
        chosen.push(Chosen { login, credential, source, is_own: true, secrets });
    }
    chosen
}

fn find(
    place: &KeyPlace,
    login: &Login,
    profile: &Profile,
    job: &Job,
    host: &HostFiles,
) -> Option<Found> {
    let secret = |text: &str| Zeroizing::new(text.trim().to_owned());
    match place {
        KeyPlace::Variable { env } => {
            let key = job.environment.get(env.as_str())?.to_str().filter(|key| !key.is_empty())?;
            Some(Found {
                source: format!("${env}"),
                key: secret(key),
                refresh_token: None,
                file: None,
            })
        }
        KeyPlace::File { file, field } => {
            let (path, settings) = (host.find(file)?, host.settings(file)?);
            let renewal = login.renewal.as_ref();
            Some(Found {
                source: format!("the login in {}", path.display()),
                key: secret(settings.text(field)?),
                refresh_token: renewal
                    .and_then(|own| settings.text(&own.refresh_token))
                    .map(secret),
                file: renewal.map(|renewal| LoginFile {
                    path,
                    owner: host.owner,
                    field: field.clone(),
                    renewal: renewal.clone(),
                    how_to_log_in: profile.how_to_log_in.clone(),
                }),
            })
        }
    }
}

fn is_skipped(login: &Login, key: &str, host: &HostFiles) -> bool {
    login.skip_if.as_ref().is_some_and(|condition| {
        let settings = host.settings(&condition.file).unwrap_or_default();
        let mut texts = condition.holds.iter().map(|text| text.replace("{key_end}", key_end(key)));
        settings.get(&condition.field).is_some_and(|value| texts.any(|text| value.holds(&text)))
    })
}
