//! The config, with all that it refers to read and checked.

use super::sources::{Board, Feed, Job, Surroundings, Tap};
use crate::{
    config::{
        self, Config, Credential, Document, Located, PolicyFlags, SandboxName, Scheme, SourceKind,
        VariableName,
    },
    credentials::Issued,
    net::{self, HostDns, SystemRoots},
    policy::{CredentialScope, RepositoryLimit},
    proxy::{NodeSetup, SandboxSetup},
    sys::{self, Environment},
};
use anyhow::{Context, Error, Result, bail};
use egress_scan::MIN_SECRET_BYTES;
use serde::{Deserialize, Serialize};
use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

const MAX_ROOTS_BYTES: u64 = 4 << 20;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Locations {
    /// `None` for the default file, which need not exist.
    pub config: Option<PathBuf>,
    pub state_dir: PathBuf,
}

pub struct Settings {
    pub config: Config,
    pub node: NodeSetup,
    pub system_roots: SystemRoots,
    /// What an operator should know of a config that works.
    pub notes: Vec<String>,
    pub board: Arc<Board>,
    /// Each with its feed, unless every sandbox gets its own.
    credentials: Vec<(Credential, Option<Feed>)>,
    around: Arc<Surroundings>,
}

/// A sandbox as the proxy is told of it, and the values that are leased for as long as it lasts.
#[derive(Clone)]
pub struct Tenancy {
    pub setup: SandboxSetup,
    pub notes: Vec<String>,
    leases: Vec<Arc<Lease>>,
}

struct Lease {
    credential: Credential,
    job: Job,
    feed: Feed,
}

impl Locations {
    pub fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(config::DEFAULT_PATH))
    }

    pub fn has_config(&self) -> bool {
        self.config.is_some() || self.config_path().symlink_metadata().is_ok()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        real(self.config_path()) == real(other.config_path())
            && real(&self.state_dir) == real(&other.state_dir)
    }

    /// Without a file, the providers' keys in `environment` are the credentials.
    pub fn read_config(&self, environment: &Environment) -> Result<Config> {
        match self.has_config() {
            true => Config::parse(&Document::read(self.config_path())?, environment),
            false => Config::discover(environment),
        }
    }

    pub fn surroundings(&self, environment: Environment) -> Surroundings {
        let (config_file, state_dir) = (self.config_path().into(), self.state_dir.clone());
        Surroundings { environment, config_file, state_dir, ..Surroundings::default() }
    }
}

impl Settings {
    /// Fetches the credentials that `only` names, or all if it is empty.
    pub fn new(
        config: Config,
        only: &[VariableName],
        mut around: Surroundings,
        board: Arc<Board>,
    ) -> Result<Self> {
        let system_roots = SystemRoots::read()?;
        around.roots = roots(&system_roots, &config, &around.environment)?;
        around.resolvers = config.resolvers.clone();
        let node = NodeSetup {
            ranges: config.ranges.clone(),
            resolvers: Vec::new(),
            search: Vec::new(),
            roots: around.roots.clone(),
        };
        let around = Arc::new(around);
        let chosen = choose(&config.credentials, |credential| &credential.value, only)?;
        let taps: Vec<_> =
            chosen.iter().map(|one| Tap::new(one.value.clone(), None, around.clone())).collect();
        // All are started before any is waited for.
        let start = |(tap, one): (Tap, &&Located<Credential>)| {
            let feed = match one.value.source.is_leased() {
                true => tap.parents().map(|_| None),
                false => Feed::start(tap, &board).map(Some),
            };
            Ok((one.value.clone(), feed.with_context(|| one.describe())?))
        };
        let credentials: Vec<_> =
            taps.into_iter().zip(&chosen).map(start).collect::<Result<_>>()?;
        let mut notes = Vec::new();
        for (one, feed) in chosen
            .iter()
            .zip(&credentials)
            .filter_map(|(one, (_, feed))| Some((one, feed.as_ref()?)))
        {
            let value =
                board.first_value(feed.id).map_err(Error::msg).with_context(|| one.describe())?;
            if value.secret.expose().len() < MIN_SECRET_BYTES {
                notes.push(format!(
                    "{}: the guards cannot look for a key of under {MIN_SECRET_BYTES} characters",
                    one.describe()
                ));
            }
        }
        let mut settings = Self { config, node, system_roots, notes, board, credentials, around };
        settings.follow_host_dns()?;
        Ok(settings)
    }

    /// Returns whether that changed anything.
    pub fn follow_host_dns(&mut self) -> Result<bool> {
        let dns = HostDns::read()?;
        let (search, resolvers) = (dns.search.clone(), dns.unless(&self.config.resolvers));
        let has_changed = (&resolvers, &search) != (&self.node.resolvers, &self.node.search);
        (self.node.resolvers, self.node.search) = (resolvers, search);
        Ok(has_changed)
    }

    /// `salt` determines the placeholders. Of the leases that it had `before`, it keeps those that
    /// are still on the same terms.
    pub fn sandbox(
        &self,
        id: u32,
        name: &SandboxName,
        flags: &PolicyFlags,
        salt: &str,
        before: Option<&Tenancy>,
    ) -> Result<Tenancy> {
        let setup = SandboxSetup {
            id,
            name: name.clone(),
            rules: self.config.rules_for(flags)?,
            credentials: Vec::new(),
        };
        let mut tenancy = Tenancy { setup, notes: Vec::new(), leases: Vec::new() };
        let job = Job { sandbox: name.clone(), repository: flags.repository.clone() };
        for (credential, feed) in
            choose(&self.credentials, |(credential, _)| credential, &flags.credentials)?
        {
            let is_minted = matches!(credential.source.kind, SourceKind::GithubApp(_));
            if is_minted && job.repository.is_none() && flags.credentials.is_empty() {
                tenancy.notes.push(format!(
                    "{} is left out: it is minted for one repository; pass --repo OWNER/NAME",
                    credential.name
                ));
                continue;
            }
            let feed = match feed {
                Some(feed) => feed.id,
                None => tenancy.leases.push_mut(self.lease(credential, &job, before)?).feed.id,
            };
            let Credential { hosts, write, refuse, .. } = credential.clone();
            let repository =
                job.repository.clone().filter(|_| credential.usage.scheme == Scheme::Github);
            let limit = repository
                .map(|repository| RepositoryLimit { repository, allows_graphql: is_minted });
            tenancy.setup.rules.credentials.push(CredentialScope { hosts, write, refuse, limit });
            tenancy.setup.credentials.push(Issued::new(credential, feed, salt));
        }
        Ok(tenancy)
    }

    fn lease(
        &self,
        credential: &Credential,
        job: &Job,
        before: Option<&Tenancy>,
    ) -> Result<Arc<Lease>> {
        let mut earlier = before.into_iter().flat_map(|tenancy| &tenancy.leases);
        if let Some(same) =
            earlier.find(|lease| lease.credential == *credential && lease.job == *job)
        {
            same.feed.move_to(self.around.clone());
            return Ok(same.clone());
        }
        let tap = Tap::new(credential.clone(), Some(job.clone()), self.around.clone());
        let feed = Feed::start(tap, &self.board)
            .with_context(|| format!("credential {}", credential.name))?;
        Ok(Lease { credential: credential.clone(), job: job.clone(), feed }.into())
    }
}

/// Those of `all` that `only` names, or all of them if it is empty.
fn choose<'a, T>(
    all: &'a [T],
    credential: fn(&T) -> &Credential,
    only: &[VariableName],
) -> Result<Vec<&'a T>> {
    let is_called =
        |one: &T, wanted: &VariableName| credential(one).names().any(|name| name == wanted);
    if let Some(unknown) = only.iter().find(|wanted| !all.iter().any(|one| is_called(one, wanted)))
    {
        bail!(
            "--credential: there is no credential {unknown}; add [credentials.{unknown}] to the config"
        );
    }
    Ok(all
        .iter()
        .filter(|one| only.is_empty() || only.iter().any(|wanted| is_called(one, wanted)))
        .collect())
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
