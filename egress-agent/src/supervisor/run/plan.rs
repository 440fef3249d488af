//! Checks a job against the config and the host, and works out what its worker gets.

use super::{
    Job,
    boundary::Boundary,
    environment::{self, Sources},
    identity,
    paths::{self, resolved},
};
use crate::{
    config::Source,
    net::{HostDns, RESOLV_CONF, SystemRoots},
    supervisor::{
        state::StateDir,
        trust::{self, BUNDLE_FILE, CA_FILE},
    },
    sys::Ids,
    worker::{PRIVATE_HOME, Spec},
};
use anyhow::Result;
use std::path::{Path, PathBuf};

pub fn prepare(job: Job, client: Ids) -> Result<(Boundary, Spec)> {
    let config = job.locations.read_config(&job.environment)?;
    let user = identity::worker(job.user.as_deref(), client, &job.environment)?;
    paths::check_workspace(&job, &user)?;
    let key_variables =
        config.credentials.iter().filter_map(|credential| match &credential.value.source {
            Source::Env(name) => Some(name.to_string()),
            Source::File(_) => None,
        });
    let key_variables = key_variables.collect();

    let state = StateDir::open(&job.locations.state_dir)?;
    let ca = state.ca()?;
    let (files, hidden, read_only) =
        (files(&ca.certificate)?, paths::hidden(&job, &config)?, paths::read_only(&job, &config));
    let boundary = Boundary::raise(&job, config, ca, state)?;

    let home = paths::home(&job, &user, client);
    let environment = environment::for_worker(&Sources {
        caller: &job.environment,
        requested: &job.variables,
        credentials: &boundary.credentials,
        key_variables,
        user: user.name.as_deref(),
        home: home.as_deref().unwrap_or(Path::new(PRIVATE_HOME)),
        search_path: job.environment.get("PATH").map(paths::search_path),
        workspace: &job.workspace,
    })?;
    // This is also the way out where a home's file system cannot be overlaid.
    let is_in_use = |home: &PathBuf| {
        environment.get("HOME") != Some(PRIVATE_HOME.as_ref()) && !home.starts_with(&job.workspace)
    };
    let home = home.filter(is_in_use);
    let (launch, workspace, callers_groups) = (job.launch, job.workspace, user.callers_groups);
    Ok((
        boundary,
        Spec {
            launch,
            environment,
            user: user.ids,
            callers_groups,
            workspace,
            home,
            files,
            hidden,
            read_only,
        },
    ))
}

/// The system's bundle is replaced too, for the clients that read no variable.
fn files(ca: &str) -> Result<Vec<(PathBuf, String)>> {
    let (system, dns) = (SystemRoots::read()?, HostDns::read()?);
    let bundle = trust::bundle(&system, ca);
    let bundles = resolved(system.path)
        .into_iter()
        .chain([BUNDLE_FILE.into()])
        .map(|path| (path, bundle.clone()));
    let resolv_conf =
        resolved([RESOLV_CONF]).into_iter().map(|path| (path, dns.for_worker.clone()));
    Ok(bundles.chain(resolv_conf).chain([(CA_FILE.into(), ca.into())]).collect())
}
