//! The config, with all that it refers to read and checked.

use crate::{
    config::{self, Config, Document, PolicyFlags, SandboxName, VariableName},
    credentials::{self, Key},
    net::{self, HostDns, SystemRoots},
    proxy::{NodeSetup, SandboxSetup},
    sys::{self, Environment},
};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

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
    keys: Vec<Key>,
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
        if self.has_config() {
            return Config::parse(&Document::read(self.config_path())?);
        }
        Ok(Config {
            credentials: credentials::discover(environment),
            ..Config::parse(&Document::default())?
        })
    }
}

impl Settings {
    /// Fetches the credentials that `only` names, or all if it is empty.
    pub fn new(config: Config, only: &[VariableName], environment: &Environment) -> Result<Self> {
        let chosen =
            credentials::choose(&config.credentials, |credential| &credential.value.name, only)?;
        let keys: Vec<_> = chosen
            .into_iter()
            .map(|credential| credentials::fetch(credential, environment))
            .collect::<Result<_>>()?;
        let system_roots = SystemRoots::read()?;
        let node = NodeSetup {
            ranges: config.ranges.clone(),
            resolvers: Vec::new(),
            search: Vec::new(),
            roots: roots(&system_roots, &config, environment)?,
            secrets: keys.iter().map(|key| key.secret.clone()).collect(),
        };
        let mut settings = Self { config, node, system_roots, keys };
        settings.follow_host_dns()?;
        Ok(settings)
    }

    /// Returns whether that changed anything.
    pub fn follow_host_dns(&mut self) -> Result<bool> {
        let HostDns { resolvers, search, .. } = HostDns::read()?;
        let resolvers = if self.config.resolvers.is_empty() {
            resolvers
        } else {
            self.config.resolvers.clone()
        };
        let has_changed = (&resolvers, &search) != (&self.node.resolvers, &self.node.search);
        (self.node.resolvers, self.node.search) = (resolvers, search);
        Ok(has_changed)
    }

    /// `salt` determines the placeholders.
    pub fn sandbox(
        &self,
        id: u32,
        name: &SandboxName,
        flags: &PolicyFlags,
        salt: &str,
    ) -> Result<SandboxSetup> {
        let keys = credentials::choose(&self.keys, |key| &key.name, &flags.credentials)?;
        let mut rules = self.config.rules_for(flags)?;
        rules.credentials = keys.iter().map(|key| key.scope.clone()).collect();
        Ok(SandboxSetup {
            id,
            name: name.clone(),
            rules,
            credentials: keys.iter().map(|key| key.issue(salt)).collect(),
        })
    }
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
