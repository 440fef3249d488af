//! Where the config and the state are.

use super::directory::StateDir;
use anyhow::Result;
use egress_config::{self as config, Config, DEFAULT_PATH, Document};
use egress_sys::Environment;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Locations {
    /// `None` for the default file, which need not exist.
    pub config: Option<PathBuf>,
    pub state_dir: PathBuf,
}

impl Locations {
    pub fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_PATH))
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
            Config::parse(&Document::read(self.config_path())?, environment)
        } else {
            Config::discover(environment)
        }
    }
}

/// The config as the agent would see it, with the keys that `setup` has stored.
pub fn read_config(locations: &Locations) -> Result<(Config, Environment)> {
    let is_usable = locations.state_dir.exists() && rustix::process::geteuid().is_root();
    let stored =
        is_usable.then(|| StateDir::open(&locations.state_dir)?.environment()).transpose()?;
    let environment = config::with_stored(&Environment::own(), &stored.unwrap_or_default());
    Ok((locations.read_config(&environment)?, environment))
}
