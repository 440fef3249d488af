//! `egress setup`, and the check of a config.

use crate::{
    enforce::Attachment,
    node::{Connection, Request, uncovered},
    pki::{CaSet, Roots},
    proxy::ResolvedConfig,
    secrets::{self, SecretStore, SourceClient, SourceContext, bitwarden},
    state::{Locations, directory::StateDir, read_config},
};
use anyhow::{Context, Error, Result, ensure};
use egress_config::{Bitwarden, Config, Credential, Draft, SourceKind, Stored, providers};
use egress_policy::{ProjectId, VariableName};
use egress_sys::{self as sys, Environment};
use std::{collections::BTreeSet, sync::Arc};

/// Where the providers' keys are to come from.
pub enum Keys {
    AsTheyAre,
    /// Without a project, the one that the config names.
    FromBitwarden(Option<ProjectId>),
    NotFromBitwarden,
}

/// Returns what it did, a line each.
pub fn run(locations: &Locations, keys: Keys, rotate_tokens: bool) -> Result<Vec<String>> {
    let own = Environment::own();
    let state = StateDir::open(&locations.state_dir)?;
    CaSet::load(&state)?;
    let mut said = vec![format!("the CA is {}", locations.state_dir.join("ca.crt").display())];
    let environment = own.or(&state.environment()?);
    let mut draft = Draft::open(locations.config_path())?;
    let before = draft.parse(&environment)?;
    if draft.is_new() {
        for found in &Config::discover(&own)?.credentials {
            draft.read_from_environment(&found.value);
        }
    }
    match keys {
        Keys::AsTheyAre => {}
        Keys::FromBitwarden(project) => {
            said.extend(enter_bitwarden(&mut draft, project, locations, &environment)?)
        }
        Keys::NotFromBitwarden => said.extend(leave_bitwarden(&mut draft, &before)),
    }
    let config = draft.parse(&environment)?;
    let stored = store_variables(&before, &config, &own, &state)?;
    said.extend(draft.save()?.then(|| format!("wrote {}", locations.config_path().display())));
    said.extend(stored.iter().map(|name| format!("stored ${name} for the agent")));
    let uncovered = uncovered(&config, &own);
    state.store_uncovered(&uncovered)?;
    said.extend(uncovered.iter().map(|name| {
        format!("${name} looks like a secret but is not in the config, so no worker gets it; to use it, add [credentials.{name}] and run setup again")
    }));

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
        if rotate_tokens {
            drop(agent.ask(&Request::Reload, &[])?)
        } else {
            said.push("the agent is running; `egress reload` applies changes".into())
        }
    }
    Ok(said)
}

/// Returns what it did. Like the next, it leaves the config alone.
pub fn rotate_ca(locations: &Locations) -> Result<&'static str> {
    let has_old = CaSet::rotate(&StateDir::open(&locations.state_dir)?)?.old.is_some();
    tell_agent_of_cas()?;
    Ok(if has_old {
        "made a new CA; the old one signs for the sandboxes that exist, until their workers have been restarted and you run `egress setup --retire-ca`"
    } else {
        "made the first CA"
    })
}

pub fn retire_ca(locations: &Locations) -> Result<&'static str> {
    CaSet::retire_old(&StateDir::open(&locations.state_dir)?)?;
    tell_agent_of_cas().map(|()| "only the current CA signs and is trusted")
}

fn tell_agent_of_cas() -> Result<()> {
    let told = Connection::open()?.map(|agent| agent.ask(&Request::FollowCas, &[])).transpose();
    told.map(drop)
        .context("the agent has not taken up the change; run `egress stop` and `egress start`")
}

/// Fails where `egress start` would fail on the config. Returns what else is worth knowing.
pub fn check(locations: &Locations) -> Result<Vec<String>> {
    let (config, environment) = read_config(locations)?;
    let roots = Roots::read(&config, &environment)?;
    SecretStore::with(|secrets| {
        Ok(ResolvedConfig::new(
            config,
            &[],
            SourceContext::new(locations, environment),
            &roots,
            secrets,
        )?
        .notes)
    })
}

/// Takes from the project each credential that came from a variable, and each provider that it has.
fn enter_bitwarden(
    draft: &mut Draft,
    project: Option<ProjectId>,
    locations: &Locations,
    environment: &Environment,
) -> Result<Vec<String>> {
    let config = draft.parse(environment)?;
    let known = config.credentials.iter().find_map(|one| match &one.value.source.kind {
        SourceKind::Bitwarden(source) => Some(Bitwarden { key: None, ..source.clone() }),
        _ => None,
    });
    let source = match (project, known) {
        (Some(project), Some(known)) => Bitwarden { project, ..known },
        (Some(project), None) => Bitwarden::new(project),
        (None, known) => {
            known.context("name the project with --bitwarden-project ID, or in $BWS_PROJECT_ID")?
        }
    };
    let listing =
        bitwarden::list(&source, &[], &SourceContext::new(locations, environment.clone()))?;
    let mut candidates: Vec<_> = config.credentials.into_iter().map(|one| one.value).collect();
    for (name, names) in providers() {
        if candidates.iter().all(|one| !names.contains(&one.name)) {
            candidates.extend(Credential::of_provider(name, environment));
        }
    }
    candidates.retain(|one| {
        matches!(
            one.source.kind,
            SourceKind::Stored(Stored::Env(_)) | SourceKind::Bitwarden(Bitwarden { key: None, .. })
        ) && one.names().any(|name| listing.iter().any(|item| item.key == name.as_str()))
    });
    ensure!(
        !candidates.is_empty(),
        "no secret of the Bitwarden project {} is named after a provider or a credential; name one like OPENAI_API_KEY",
        source.project
    );
    candidates.iter().try_for_each(|one| draft.read_from_bitwarden(one, &source))?;
    Ok(candidates.iter().map(|one| format!("{} comes from Bitwarden", one.name)).collect())
}

fn leave_bitwarden(draft: &mut Draft, config: &Config) -> Vec<String> {
    let credentials = config.credentials.iter().map(|one| &one.value);
    let leave = |one: &Credential| {
        draft.forget_source(one);
        format!(
            "{0} now comes from ${0}; if that is not set, export it and run setup again",
            one.name
        )
    };
    credentials
        .filter(|one| matches!(one.source.kind, SourceKind::Bitwarden(_)))
        .map(leave)
        .collect()
}

/// systemd starts the agent without this environment. A variable that is not set now keeps its
/// stored value, unless this very run has taken it out of the config.
fn store_variables(
    before: &Config,
    config: &Config,
    own: &Environment,
    state: &StateDir,
) -> Result<BTreeSet<VariableName>> {
    let (wanted, mut stored) = (config.variables(), state.environment()?);
    let dropped = &before.variables() - &wanted;
    let set: BTreeSet<_> = wanted.into_iter().filter(|name| own.is_set(name.as_str())).collect();
    let context =
        Arc::new(secrets::SourceContext { environment: own.clone(), ..Default::default() });
    for one in &config.credentials {
        if matches!(&one.value.source.kind, SourceKind::Stored(Stored::Env(name)) if set.contains(name))
        {
            let fetched = SourceClient::new(one.value.clone(), None, context.clone()).fetch();
            fetched
                .map_err(|failure| Error::msg(failure.message))
                .with_context(|| one.describe())?;
            // A session token that was stored belongs to the key that is being replaced.
            stored.0.retain(|(name, _)| {
                one.value.secret_variables().iter().all(|own| name != own.as_str())
            });
        }
    }
    stored.0.retain(|(name, _)| !set.iter().chain(&dropped).any(|gone| name == gone.as_str()));
    stored.0.extend(
        own.0.iter().filter(|(name, _)| set.iter().any(|one| name == one.as_str())).cloned(),
    );
    if !set.is_empty() || !dropped.is_empty() {
        state.store_environment(&stored)?;
    }
    Ok(set)
}
