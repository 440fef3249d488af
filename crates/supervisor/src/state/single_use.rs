//! A node that takes one job, ever.

use super::directory::{StateDir, USED};
use anyhow::{Result, bail};
use egress_policy::SandboxName;
use std::path::Path;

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
