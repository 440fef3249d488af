//! Where the config and the state are.

use super::sources::Surroundings;
use crate::{
    config::{self, Config, Document},
    sys::Environment,
};
use anyhow::Result;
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
