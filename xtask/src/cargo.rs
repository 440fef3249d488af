//! Asks cargo for executables, wherever its target directory is.

use crate::shell;
use anyhow::{Context, Result};
use serde_json::Value;
use std::{path::PathBuf, process::Command};

pub fn command() -> Command {
    Command::new(env!("CARGO"))
}

/// The executables that one cargo command built.
pub struct Built(Vec<Value>);

impl Built {
    pub fn by(cargo: &mut Command) -> Result<Self> {
        let messages = shell::output(cargo.arg("--message-format=json-render-diagnostics"))?;
        Ok(Self(messages.lines().map(serde_json::from_str).collect::<Result<_, _>>()?))
    }

    pub fn program(&self, name: &str) -> Result<PathBuf> {
        self.executable(name, false)
    }

    pub fn test(&self, name: &str) -> Result<PathBuf> {
        self.executable(name, true)
    }

    fn executable(&self, name: &str, is_test: bool) -> Result<PathBuf> {
        (self.0.iter())
            .filter(|built| built["target"]["name"] == name && built["profile"]["test"] == is_test)
            .find_map(|built| built["executable"].as_str().map(PathBuf::from))
            .with_context(|| format!("cargo built no executable called {name}"))
    }
}
