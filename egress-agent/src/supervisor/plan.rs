//! Checks a job against the config and the host, before anything is created for it.

use super::{
    Job,
    environment::{self, BUNDLE_FILE, CA_FILE, Sources},
    identity,
    paths::{self, resolved},
    state::StateDir,
};
use crate::{
    audit::Log,
    config::{self, Config, Document, Source},
    credentials,
    kernel::Network,
    net::{self, HostDns, RESOLV_CONF, SystemRoots},
    proxy::Setup,
    sys::{self, Environment, Ids},
    worker::{PRIVATE_HOME, Spec},
};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};

const MAX_ROOTS_BYTES: u64 = 4 << 20;

pub struct Plan {
    pub proxy: Setup,
    pub worker: Spec,
    pub log: Log,
}

impl Plan {
    pub fn new(job: Job, client: Ids) -> Result<Self> {
        let config = load_config(&job)?;
        let mut rules = config.rules_for(&job.policy)?;
        let credentials =
            credentials::fetch(&config.credentials, &job.policy.credentials, &job.environment)?;
        rules.credentials = credentials.iter().map(|credential| credential.scope.clone()).collect();

        let user = identity::worker(job.user.as_deref(), client, &job.environment)?;
        paths::check_workspace(&job, &user)?;
        let home = paths::home(&job, &user, client);
        let key_variables =
            config.credentials.iter().filter_map(|credential| match &credential.value.source {
                Source::Env(name) => Some(name.as_str()),
                Source::File(_) => None,
            });
        let environment = environment::for_worker(&Sources {
            caller: &job.environment,
            requested: &job.variables,
            credentials: &credentials,
            key_variables: key_variables.collect(),
            user: user.name.as_deref(),
            home: home.as_deref().unwrap_or(Path::new(PRIVATE_HOME)),
            search_path: job.environment.get("PATH").map(paths::search_path),
            workspace: &job.workspace,
        })?;
        // This is also the way out where a home's file system cannot be overlaid.
        let is_in_use = |home: &PathBuf| {
            environment.get("HOME") != Some(PRIVATE_HOME.as_ref())
                && !home.starts_with(&job.workspace)
        };
        let home = home.filter(is_in_use);
        let (dns, system) = (HostDns::read()?, SystemRoots::read()?);
        let roots = roots(&system, &config, &job.environment)?;

        let state = StateDir::open(&job.state_dir)?;
        let ca = state.ca()?;
        let worker = Spec {
            files: files(&ca.certificate, system, &dns),
            hidden: paths::hidden(&job, &config)?,
            read_only: paths::read_only(&job, &config),
            launch: job.launch,
            environment,
            user: user.ids,
            callers_groups: user.callers_groups,
            workspace: job.workspace,
            home,
        };
        let proxy = Setup {
            user: identity::proxy()?,
            sandbox: match job.name {
                Some(name) => name,
                None => format!("run-{}", sys::random_hex::<4>()?)
                    .parse()
                    .map_err(anyhow::Error::msg)?,
            },
            sandbox_id: Network::LAYOUT.id,
            rules,
            credentials,
            ranges: config.ranges,
            resolvers: if config.resolvers.is_empty() { dns.resolvers } else { config.resolvers },
            search: dns.search,
            roots,
            ca,
        };
        Ok(Self { proxy, worker, log: state.audit_log()? })
    }
}

fn load_config(job: &Job) -> Result<Config> {
    let default = Path::new(config::DEFAULT_PATH);
    let file =
        job.config.as_deref().or_else(|| default.symlink_metadata().is_ok().then_some(default));
    let mut config = Config::parse(&file.map(Document::read).transpose()?.unwrap_or_default())?;
    if file.is_none() {
        config.credentials = credentials::discover(&job.environment);
    }
    Ok(config)
}

/// The system's bundle is replaced too, for the clients that read no variable.
fn files(ca: &str, system: SystemRoots, dns: &HostDns) -> Vec<(PathBuf, String)> {
    let bundle = format!("{}\n{ca}", system.pem);
    let bundles = resolved(system.path)
        .into_iter()
        .chain([BUNDLE_FILE.into()])
        .map(|path| (path, bundle.clone()));
    let resolv_conf =
        resolved([RESOLV_CONF]).into_iter().map(|path| (path, dns.for_worker.clone()));
    bundles.chain(resolv_conf).chain([(CA_FILE.into(), ca.into())]).collect()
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
