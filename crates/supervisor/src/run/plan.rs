//! Checks a job against the config and the host, and works out what its worker gets.

use super::{
    Job, RunOptions,
    boundary::{Boundary, BoundarySpec},
    environment::{self, Sources},
    files::Files,
    identity,
    limits::Limits,
    profile::{self, Applied},
    saved,
    view::{
        Given, Withheld,
        paths::{self, Named, resolved},
        registries,
        toolchains::{Places, is_within},
    },
};
use crate::{
    pki::{CaSet, Roots, run_trust, trust},
    secrets::{SecretStore, SourceContext},
    state::{directory::StateDir, single_use},
    teardown::Hook,
};
use anyhow::Result;
use egress_config::{
    self as config, Config, HOSTS, HostDns, HostsFile, PolicyFlags, RESOLV_CONF, SavedOptions,
    profile::Profile,
};
use egress_init::{PRIVATE_HOME, Spec};
use egress_ipc::docker;
use egress_kernel::{NetNs, UserMode};
use egress_policy::{Rules, names_a_key};
use egress_sys::{self as sys, Environment, Ids};
use std::{
    collections::BTreeMap,
    fs::File,
    os::fd::BorrowedFd,
    path::{Path, PathBuf},
    sync::Arc,
};

pub struct Plan {
    pub boundary: Boundary,
    pub files: Files,
    /// The namespace that the worker's mounts are taken from.
    pub mounts: File,
    pub worker: Spec,
    pub writable: Vec<PathBuf>,
    pub options: RunOptions,
    pub is_single_use: bool,
    pub hook: Option<Hook>,
    /// To be said if the job fails.
    pub hints: Vec<String>,
}

pub fn prepare(
    mut job: Job,
    client: (Ids, BorrowedFd),
    secrets: &Arc<SecretStore>,
) -> Result<Plan> {
    let user = identity::worker(job.user.as_deref(), client.0, &job.environment)?;
    let homes = paths::homes(&job, &user)?;
    paths::check_workspace(&job, &homes)?;
    // Without a config, only the caller's own keys count.
    let stored = || StateDir::open(&job.locations.state_dir)?.environment();
    let stored = job.locations.has_config().then(stored).transpose()?;
    let mut with_stored = config::with_stored(&job.environment, &stored.unwrap_or_default());
    let mut config = job.locations.read_config(&with_stored)?;
    let (home, home_owner) =
        paths::home(&job, &user, client.0).unwrap_or((PRIVATE_HOME.into(), user.ids));
    let profile = add_saved(&mut job, &config, &home)?;
    let (named, limits) = (Named::read(&job, &user)?, Limits::choose(job.options.limits)?);
    let mut given = Given::find(&job, &user, client.0, named, &homes);
    given.settings.problems.iter().for_each(sys::warn);
    let state = StateDir::open(&job.locations.state_dir)?;
    single_use::check(&state)?;
    // A program may note a placeholder in its home, and ask about another.
    let salt = match job.options.keeps_home {
        Some(true) => egress_ipc::derive(
            &state.placeholder_key()?,
            &format!("{} {:?}", user.ids.uid, job.workspace),
        ),
        _ => sys::random_hex::<16>()?,
    };
    let applied = match &profile {
        Some((name, profile)) => {
            let target = profile::Target {
                given: &mut given,
                config: &mut config,
                keys: &mut with_stored,
                salt: &salt,
            };
            profile::apply(&job, name, profile, home_owner, target)?
        }
        None => Applied::default(),
    };
    job.variables.splice(0..0, applied.variables);
    paths::check_commands(&job, &config, &given.named.writable)?;
    let key_variables = key_variables(&config);
    // Keys that were found in the caller's environment or files are not the agent's.
    let has_callers_keys = !job.locations.has_config() && !config.credentials.is_empty();
    let (has_logins, unused) =
        registries::add(&given.settings.logins, &job.policy, &mut config, &mut with_stored)?;
    let mut context = SourceContext::new(&job.locations, with_stored);
    context.workspace = Some(job.workspace.clone());

    let (ca, roots) = (CaSet::load(&state)?.current, Roots::read(&config, &context.environment)?);
    let trusted = trust::files(&roots, &[&ca.certificate])?;
    let hidden = paths::hidden(&job, &config, &context.environment, &applied.hidden);
    let guarded = [hidden.clone(), paths::read_only(&job, &config, &given.named)];
    let name = match &job.name {
        Some(name) => name.clone(),
        None => format!("run-{}", sys::random_hex::<4>()?).parse().map_err(anyhow::Error::msg)?,
    };
    // It works while the boundary is made.
    let mut files = Files::prepare(
        given.setup(&job, &name, &user, &trusted[trust::NSS_FILE], guarded)?,
        client.1,
    )?;
    let hosts = hosts_for_worker(&config, &job.policy)?;
    let (is_single_use, hook) = (config.single_use, Hook::of(&config, &context));
    let replaced = replaced_files(&trusted[trust::BUNDLE_FILE], &roots)?;
    // Containers get copies of these files, which no grant could add to.
    let (fixed, trusted) =
        if job.options.has_docker { (trusted, None) } else { (BTreeMap::new(), Some(trusted)) };
    let fixed = fixed.into_iter().map(|(path, bytes)| (path.into(), bytes));
    let shown = trusted.as_ref().map(|_| (run_trust::directory_of(&name), trust::DIRECTORY.into()));
    let spec = BoundarySpec {
        name,
        config,
        context,
        limits,
        may_join: !has_callers_keys && !has_logins && !applied.has_own_key,
        salt,
        owner: user.caller.uid,
        trusted,
    };
    let boundary = Boundary::create(&job, spec, &ca, state, &roots, secrets)?;
    environment::unused_keys(&job, &boundary.terms).into_iter().for_each(sys::warn);

    let environment = environment::for_worker(&Sources {
        caller: &job.environment,
        requested: &job.variables,
        unset: &applied.unset,
        terms: &boundary.terms,
        key_variables,
        settings: &given.settings.variables,
        user: if job.options.is_root { Some("root") } else { user.name.as_deref() },
        docker_socket: job.options.has_docker.then_some(docker::SOCKET),
        home: &given.home,
        workspace: &job.workspace,
    })?;
    let hints = [hints(&job, &given, &hidden, &applied.copied, &environment), unused].concat();
    let (prepared, mounts) = files.await_prepared()?;
    let worker = Spec {
        ways: given.ways(&job.workspace),
        launch: job.launch,
        environment,
        user: user.ids,
        user_mode: if job.options.is_root { UserMode::Root } else { UserMode::User },
        workspace: job.workspace,
        mounts: prepared.mounts,
        links: given.toolchains.links.into_iter().collect(),
        scratch: prepared.scratch,
        files: fixed.chain(replaced).chain(hosts).collect(),
        shown,
        writes_as_another: prepared.writes_as_another,
        shared_memory_bytes: boundary.limits.memory_bytes / 2,
    };
    let writable =
        given.trees.into_iter().filter(|tree| tree.is_writable).map(|tree| tree.path).collect();
    Ok(Plan {
        boundary,
        files,
        mounts,
        worker,
        writable,
        options: job.options,
        is_single_use,
        hook,
        hints,
    })
}

/// Adds the options and rules of each file that has any for the job, and returns its profile by name.
fn add_saved(job: &mut Job, config: &Config, home: &Path) -> Result<Option<(String, Profile)>> {
    let project = job.project.take();
    for document in job.policy.file.clone().iter().chain(&project) {
        saved::apply(job, &SavedOptions::of_policy(document)?, document.path(), home)?;
    }
    job.policy.added.extend(project);
    let config_path = job.locations.config_path().to_owned();
    saved::apply(job, &config.run, &config_path, home)?;
    let Some(profile::NamedProfile { name, document }) = job.profile.take() else {
        return Ok(None);
    };
    let mut profile = Profile::parse(&document)?;
    // One job of a CI runner must not leave anything to the next.
    profile.run.keep_home = profile.run.keep_home.filter(|_| !job.environment.is_set("CI"));
    saved::apply(job, &profile.run, document.path(), home)?;
    job.policy.added.push(document);
    Ok(Some((name, profile)))
}

/// The variables that any of the node's credentials is read from.
fn key_variables(config: &Config) -> Vec<String> {
    let variables = config.all_credentials().flat_map(|one| {
        let passed = one.value.source.pass_env.iter().filter(|name| names_a_key(name.as_str()));
        one.value.names().chain(passed).cloned().chain(one.value.secret_variables())
    });
    let login = config.proxy_login().and_then(|login| login.value.variable().cloned());
    variables.chain(login).map(|name| name.to_string()).collect()
}

fn hints(
    job: &Job,
    given: &Given,
    hidden: &[PathBuf],
    copied: &[PathBuf],
    environment: &Environment,
) -> Vec<String> {
    let is_settled = |path: &Path| {
        let is_own = given.settings.files.contains_key(path)
            || copied.iter().any(|own| own.starts_with(path))
            || [&given.home, &job.workspace].iter().any(|own| own.starts_with(path));
        let is_private = path.starts_with("/dev") && !path.is_file()
            || job.options.has_docker && path == Path::new(docker::SOCKET)
            || ["/tmp", "/var/tmp"].iter().any(|own| Path::new(own).starts_with(path));
        given.has(path)
            || is_within(path, hidden)
            || paths::is_kernels(path)
            || is_own
            || is_private
    };
    let places = Places { home: &given.home, environment: &job.environment };
    let withheld = Withheld {
        places,
        workspace: &job.workspace,
        workers_environment: environment,
        is_settled: &is_settled,
    };
    let hints = withheld.hints(&job.launch, &given.settings.left_out);
    hints.always.iter().for_each(sys::warn);
    [hints.on_failure, given.repositories.withheld.clone(), given.settings.hints.clone()].concat()
}

/// Returns nothing if the host's own file will do.
fn hosts_for_worker(config: &Config, flags: &PolicyFlags) -> Result<Option<(PathBuf, Vec<u8>)>> {
    let (system, inside) = (rustix::system::uname(), NetNs::OWN_ADDRESS.0.into());
    let openings = config.openings_for(flags, &Rules::default(), &[]);
    let text = HostsFile::read()?.for_worker(
        &system.nodename().to_string_lossy(),
        &sys::own_addresses()?,
        inside,
        &openings,
    );
    Ok(resolved([HOSTS]).into_iter().next().zip(text.map(String::into_bytes)))
}

/// The system's bundle is replaced too, for the clients that read no variable.
fn replaced_files(bundle: &[u8], roots: &Roots) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    let dns = HostDns::read()?;
    let bundle = resolved(&roots.system_path).into_iter().map(|path| (path, bundle.to_vec()));
    let resolv_conf =
        resolved([RESOLV_CONF]).into_iter().map(|path| (path, dns.for_worker.clone().into()));
    Ok(bundle.chain(resolv_conf).collect())
}
