//! A file for each leased key that says how to revoke it, in case its holder is killed.
//!
//! The holder keeps it locked and removes it in the end, so one that is unlocked has been left behind.

use super::{SecretStore, SourceContext, remote};
use crate::state::directory::{LEASE_ENDING, StateDir};
use anyhow::{Context, Result};
use egress_ipc::fetcher::Task;
use egress_policy::{SandboxName, VariableName};
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Instant, SystemTime},
};
use zeroize::Zeroizing;

#[derive(Serialize, Deserialize)]
pub struct Revocation {
    pub credential: VariableName,
    pub sandbox: SandboxName,
    pub expires: Option<SystemTime>,
    pub task: Task,
}

/// Dropping it removes the file.
pub struct LeaseFile {
    path: PathBuf,
    _locked: File,
}

impl LeaseFile {
    pub fn create(state_dir: &Path, revocation: &Revocation) -> Result<Self> {
        // While the directory is locked, nobody can take the new file for one that was left behind.
        let state = StateDir::open(state_dir)?;
        let name = format!("{}{LEASE_ENDING}", sys::random_hex::<8>()?);
        state.write_private(&name, &Zeroizing::new(serde_json::to_string(revocation)?))?;
        Self::lock(&state, &name)?.context("another process has locked its new file")
    }

    /// `None` if its holder is alive, or has just removed it.
    fn lock(state: &StateDir, name: &str) -> Result<Option<Self>> {
        let path = state.shown().join(name);
        let file = sys::if_found(File::open(&path))?.filter(|file| file.try_lock().is_ok());
        Ok(file.map(|file| Self { path, _locked: file }))
    }
}

impl Drop for LeaseFile {
    fn drop(&mut self) {
        // One that stays only leads to a second revocation.
        let _ = fs::remove_file(&self.path);
    }
}

/// Starts to revoke what killed processes had leased. The store hears how each ends.
pub fn revoke_left_behind(context: &Arc<SourceContext>, secrets: &Arc<SecretStore>) -> Result<()> {
    let state = StateDir::open(&context.state_dir)?;
    let mut left = Vec::new();
    for stem in state.names_ending_in(LEASE_ENDING)? {
        let name = format!("{stem}{LEASE_ENDING}");
        let Some(text) = state.read_private(&name)?.map(Zeroizing::new) else { continue };
        let Some(file) = LeaseFile::lock(&state, &name)? else { continue };
        // The parser's own message could quote a key.
        match serde_json::from_str::<Revocation>(&text) {
            Ok(one) if one.expires.is_some_and(|expires| expires <= SystemTime::now()) => {}
            Ok(one) => left.push((one, file)),
            Err(_) => sys::warn(format_args!(
                "{} was damaged, so a leased key stays valid until it expires",
                file.path.display()
            )),
        }
    }
    if left.is_empty() {
        return Ok(());
    }
    let (context, secrets) = (context.clone(), secrets.clone());
    let open = |(one, file): (Revocation, _)| {
        (secrets.open(one.credential, Some(one.sandbox), Vec::new(), true), one.task, file)
    };
    let left: Vec<_> = left.into_iter().map(open).collect();
    std::thread::spawn(move || {
        let deadline = Instant::now() + remote::REVOKING_TIME;
        for (id, task, file) in left {
            let revoked = remote::revoke_by(deadline, &task, &context);
            drop(file);
            secrets.close(id, revoked.map(|()| true));
        }
    });
    Ok(())
}
