//! A node that takes one job, ever.

use super::{
    sources::{Surroundings, command},
    state::{StateDir, USED},
};
use crate::config::{Config, SandboxName};
use anyhow::{Result, bail};
use std::{path::Path, process::Command};

/// The operator's program that asks for the node's deletion.
pub struct Hook {
    words: Vec<String>,
    around: Surroundings,
}

/// The record counts whatever the config says now, so that no other config gets round it.
pub fn check(state: &StateDir) -> Result<()> {
    match job_of(state)? {
        Some(job) => {
            bail!("this node is single-use, and has had its job ({job}); use another node")
        }
        None => Ok(()),
    }
}

pub fn job_of(state: &StateDir) -> Result<Option<String>> {
    Ok(state.read_private(USED)?.map(|name| name.trim().into()))
}

/// The record is on disk before the job can start.
pub fn take(state_dir: &Path, job: &SandboxName, is_single_use: bool) -> Result<()> {
    let state = StateDir::open(state_dir)?;
    check(&state)?;
    if is_single_use { state.write_private(USED, &format!("{job}\n")) } else { Ok(()) }
}

impl Hook {
    pub fn of(config: &Config, around: &Surroundings) -> Option<Self> {
        let words = config.hook.as_ref()?.value.clone();
        let (environment, config_file, workspace) =
            (around.environment.clone(), around.config_file.clone(), around.workspace.clone());
        Some(Self {
            words,
            around: Surroundings { environment, config_file, workspace, ..Surroundings::default() },
        })
    }

    pub fn run(&self, job: &SandboxName, is_clean: bool) -> Result<()> {
        let mut command: Command = command::prepare(&self.words, &[], &self.around)?;
        command
            .env("EGRESS_SANDBOX", job.as_str())
            .env("EGRESS_TEARDOWN", if is_clean { "ok" } else { "failed" });
        command::output(&mut command).map(drop)
    }
}
