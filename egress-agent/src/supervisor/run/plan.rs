//! Checks a job against the config and the host, and works out what its worker gets.

use super::{
    Job, Room,
    boundary::Boundary,
    environment::{self, Sources},
    identity, key_files,
    paths::{self, resolved},
};
use crate::{
    credentials::names_a_key,
    docker,
    net::{HostDns, RESOLV_CONF},
    proxy::Ca,
    supervisor::{
        authorities::Authorities,
        single_use::{self, Hook},
        sources::Board,
        state::StateDir,
        trust::{self, Roots},
    },
    sys::Ids,
    worker::{PRIVATE_HOME, Rank, Spec},
};
use anyhow::Result;
use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

pub struct Plan {
    pub boundary: Boundary,
    pub worker: Spec,
    pub room: Room,
    pub is_single_use: bool,
    pub hook: Option<Hook>,
}

pub fn prepare(job: Job, client: Ids, board: &Arc<Board>) -> Result<Plan> {
    let user = identity::worker(job.user.as_deref(), client, &job.environment)?;
    paths::check_workspace(&job, &user)?;
    let state = StateDir::open(&job.locations.state_dir)?;
    single_use::check(&state)?;
    // Without a config, only the caller's own keys count.
    let stored = job.locations.has_config().then(|| state.environment()).transpose()?;
    let with_stored = crate::config::with_stored(&job.environment, &stored.unwrap_or_default());
    let config = job.locations.read_config(&with_stored)?;
    paths::check_commands(&job, &config)?;
    let key_variables = config.all_credentials().flat_map(|one| {
        let passed = one.value.source.pass_env.iter().filter(|name| names_a_key(name.as_str()));
        one.value.names().chain(passed).cloned().chain(one.value.secret_variables())
    });
    let login = config.proxy_login().and_then(|login| login.value.variable().cloned());
    let key_variables = key_variables.chain(login).map(|name| name.to_string()).collect();
    let mut around = job.locations.surroundings(with_stored);
    around.workspace = Some(job.workspace.clone());

    let (ca, roots) =
        (Authorities::load(&state)?.current, Roots::read(&config, &around.environment)?);
    let (files, hidden, read_only) = (
        files(&roots, &ca)?,
        paths::hidden(&job, &config, &around.environment)?,
        paths::read_only(&job, &config),
    );
    let (trees, is_single_use, hook) =
        (paths::trees(&job)?, config.single_use, Hook::of(&config, &around));
    let boundary = Boundary::raise(&job, config, &ca, state, around, &roots, board)?;

    let home = paths::home(&job, &user, client);
    let environment = environment::for_worker(&Sources {
        caller: &job.environment,
        requested: &job.variables,
        grant: &boundary.grant,
        key_variables,
        user: if job.room.is_root { Some("root") } else { user.name.as_deref() },
        docker_socket: job.room.has_docker.then_some(docker::SOCKET),
        home: home.as_deref().unwrap_or(Path::new(PRIVATE_HOME)),
        search_path: job.environment.get("PATH").map(paths::search_path),
        workspace: &job.workspace,
    })?;
    // This is also the way out where a home's file system cannot be overlaid.
    let is_in_use = |home: &PathBuf| {
        environment.get("HOME") != Some(PRIVATE_HOME.as_ref()) && !home.starts_with(&job.workspace)
    };
    let homes = resolved(
        home.iter()
            .chain(&user.home)
            .map(PathBuf::as_path)
            .chain(job.environment.get("HOME").map(Path::new)),
    );
    let (home, key_files) = (home.filter(is_in_use), key_files::all(&homes, &job.environment));
    let rank = if job.room.is_root { Rank::Root } else { Rank::User };
    let (launch, workspace, callers_groups) = (job.launch, job.workspace, user.callers_groups);
    let (user, nss_database) = (user.ids, trust::NSS_FILE.into());
    let worker = Spec {
        launch,
        environment,
        user,
        rank,
        callers_groups,
        workspace,
        home,
        files,
        nss_database,
        trees,
        key_files,
        hidden,
        read_only,
    };
    Ok(Plan { boundary, worker, room: job.room, is_single_use, hook })
}

/// The system's bundle is replaced too, for the clients that read no variable.
fn files(roots: &Roots, ca: &Ca) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let (own, dns) = (trust::files(roots, &[ca])?, HostDns::read()?);
    let bundle = resolved(&roots.system_path)
        .into_iter()
        .map(|path| (path, own[trust::BUNDLE_FILE].clone()));
    let resolv_conf =
        resolved([RESOLV_CONF]).into_iter().map(|path| (path, dns.for_worker.clone().into()));
    let replaced: Vec<_> = bundle.chain(resolv_conf).collect();
    Ok(own.into_iter().map(|(path, bytes)| (path.into(), bytes)).chain(replaced).collect())
}
