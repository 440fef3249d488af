//! Checks a job against the config and the host, before anything is created for it.

use super::{
    Job,
    environment::{self, BUNDLE_FILE, CA_FILE, Sources},
    identity::{self, Identity},
    state::StateDir,
    workspace,
};
use crate::{
    audit::Log,
    config::{self, Config, Document, SandboxName, Source},
    credentials,
    net::{self, HostDns, RESOLV_CONF, SystemRoots},
    proxy::Setup,
    sys::{self, Environment, Ids},
    worker::{PRIVATE_DIRECTORIES, PRIVATE_HOME, Spec},
};
use anyhow::{Context, Result, bail};
use nix::unistd::User;
use std::{
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

const MAX_ROOTS_BYTES: u64 = 4 << 20;

pub struct Plan {
    pub proxy: Setup,
    pub worker: Spec,
    pub log: Log,
}

impl Plan {
    pub fn new(job: Job, client: Ids) -> Result<Self> {
        let default = Path::new(config::DEFAULT_PATH);
        let config_file =
            job.config.as_deref().or_else(|| default.symlink_metadata().is_ok().then_some(default));
        let mut config =
            Config::parse(&config_file.map(Document::read).transpose()?.unwrap_or_default())?;
        if config_file.is_none() {
            config.credentials = credentials::discover(&job.environment);
        }
        let mut rules = config.rules_for(&job.policy)?;
        let credentials =
            credentials::fetch(&config.credentials, &job.policy.credentials, &job.environment)?;
        rules.credentials = credentials.iter().map(|credential| credential.scope.clone()).collect();
        let (mut key_variables, mut key_files) = (Vec::new(), Vec::new());
        for credential in &config.credentials {
            match &credential.value.source {
                Source::Env(name) => key_variables.push(name.as_str()),
                Source::File(path) => key_files.push(path.as_path()),
            }
        }

        let user = identity::worker(job.user.as_deref(), client, &job.environment)?;
        check_workspace(&job, &user)?;
        let environment = environment::for_worker(&Sources {
            caller: &job.environment,
            requested: &job.variables,
            credentials: &credentials,
            key_variables,
            user: user.name.as_deref(),
            home: &home(&job, &user, client),
            workspace: &job.workspace,
        })?;
        let (dns, system) = (HostDns::read()?, SystemRoots::read()?);
        let roots = roots(&system, &config, &job.environment)?;

        let state = StateDir::open(&job.state_dir)?;
        let ca = state.ca()?;
        let bundle = format!("{}\n{}", system.pem, ca.certificate);
        let mut files =
            vec![(CA_FILE.into(), ca.certificate.clone()), (BUNDLE_FILE.into(), bundle.clone())];
        files.extend(resolved(system.path).into_iter().map(|path| (path, bundle.clone())));
        files
            .extend(resolved([RESOLV_CONF]).into_iter().map(|path| (path, dns.for_worker.clone())));
        let mut hidden = resolved(
            key_files.into_iter().chain(config_file).chain([job.state_dir.as_path(), default]),
        );
        // The node's own state, should this run keep its own elsewhere.
        hidden.extend(resolved([super::state::DEFAULT_PATH]));
        hidden.extend(host_sockets()?);
        // What the next run would trust, should it lie where the worker can write.
        let trusted = config
            .ca_files
            .iter()
            .map(|file| file.value.as_path())
            .chain(job.policy.file.as_ref().map(Document::path));
        let read_only = resolved(trusted.chain([Path::new("/proc/self/exe")]));

        let name: SandboxName = match job.name {
            Some(name) => name,
            None => {
                format!("run-{}", sys::random_hex::<4>()?).parse().map_err(anyhow::Error::msg)?
            }
        };
        let proxy = Setup {
            user: identity::proxy()?,
            sandbox: name,
            sandbox_id: crate::kernel::Network::LAYOUT.id,
            rules,
            credentials,
            ranges: config.ranges,
            resolvers: if config.resolvers.is_empty() { dns.resolvers } else { config.resolvers },
            search: dns.search,
            roots,
            ca,
        };
        let (workspace, launch) = (job.workspace, job.launch);
        let worker = Spec {
            launch,
            environment,
            user: user.ids,
            is_caller: user.is_caller,
            workspace,
            files,
            hidden,
            read_only,
        };
        Ok(Self { proxy, worker, log: state.audit_log()? })
    }
}

fn check_workspace(job: &Job, user: &Identity) -> Result<()> {
    let shown = job.workspace.display();
    let owner = job
        .workspace
        .metadata()
        .with_context(|| format!("cannot use {shown} as the workspace"))?
        .uid();
    let owners_home = User::from_uid(owner.into())?.map(|owner| owner.dir);
    // A `$HOME` that was made for the job may lie inside its workspace.
    let stated_home =
        resolved(job.environment.get("HOME")).into_iter().filter(|home| *home == job.workspace);
    let homes = resolved(stated_home.chain(owners_home).chain(user.home.clone()));
    let state_dir = job.state_dir.canonicalize().unwrap_or_else(|_| job.state_dir.clone());
    match workspace::objection(&job.workspace, &homes, &state_dir) {
        Some(objection) => bail!(
            "the worker can write the current directory, and {shown} is {objection}; \
             change to the project's own directory, or to a new one"
        ),
        None => Ok(()),
    }
}

/// The user's own, where the sandbox shows it.
fn home(job: &Job, user: &Identity, client: Ids) -> PathBuf {
    let stated =
        job.environment.get("HOME").filter(|_| client.uid == user.ids.uid).map(PathBuf::from);
    let is_shown = |home: &PathBuf| {
        home.starts_with(&job.workspace)
            || !PRIVATE_DIRECTORIES.iter().any(|(private, _)| home.starts_with(private))
    };
    let is_own = |home: &PathBuf| home.metadata().is_ok_and(|found| found.uid() == user.ids.uid);
    stated
        .or_else(|| user.home.clone())
        .filter(|home| is_shown(home) && is_own(home))
        .unwrap_or(PRIVATE_HOME.into())
}

/// What the caller's own tools trust, and what the config adds.
fn roots(system: &SystemRoots, config: &Config, environment: &Environment) -> Result<Vec<String>> {
    let stated = environment
        .get("SSL_CERT_FILE")
        .map(Path::new)
        .filter(|path| path.exists() && Some(*path) != system.path.as_deref());
    let added = config.ca_files.iter().map(|file| (file.place.as_str(), file.value.as_path()));
    let read = |(place, path): (&str, &Path)| {
        (sys::read_text(path, MAX_ROOTS_BYTES).and_then(|pem| net::parse_roots(&pem).map(|_| pem)))
            .with_context(|| format!("{place}: cannot use {}", path.display()))
    };
    let system = system.path.iter().map(|_| Ok(system.pem.clone()));
    added.chain(stated.map(|path| ("$SSL_CERT_FILE", path))).map(read).chain(system).collect()
}

/// The sockets that the host's programs listen on. Most are in `/run` or `/tmp`, but not all.
fn host_sockets() -> Result<Vec<PathBuf>> {
    let table = fs::read("/proc/net/unix").context("cannot list the host's sockets")?;
    let paths = table
        .split(|byte| *byte == b'\n')
        .filter_map(|row| Some(&row[memchr::memmem::find(row, b" /")? + 1..]));
    // Every connection to a socket has a row of its own.
    let paths: std::collections::BTreeSet<_> = paths.map(OsStr::from_bytes).collect();
    let is_socket =
        |path: &PathBuf| path.metadata().is_ok_and(|found| found.file_type().is_socket());
    Ok(resolved(paths).into_iter().filter(is_socket).collect())
}

/// Those of `paths` that exist, without symlinks.
fn resolved(paths: impl IntoIterator<Item: AsRef<Path>>) -> Vec<PathBuf> {
    paths.into_iter().filter_map(|path| path.as_ref().canonicalize().ok()).collect()
}
