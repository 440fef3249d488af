//! What runs keep in the state directory: the files of each job, and the homes that are kept.

use anyhow::{Context, Result};
use aws_lc_rs::digest;
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

pub const JOBS: &str = "jobs";
pub const HOMES: &str = "homes";
const OWNER: &str = "owner.json";

/// A directory that no other process takes away for as long as this lives.
pub struct Claimed {
    pub path: PathBuf,
    _lock: File,
}

/// Whom a kept home is for.
#[derive(Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub project: PathBuf,
}

pub struct KeptHome {
    pub owner: Owner,
    pub last_used: SystemTime,
    pub path: PathBuf,
}

pub fn new_job(state_dir: &Path, name: &str) -> Result<Claimed> {
    let claim = || {
        let jobs = lock(&state_dir.join(JOBS))?;
        lock(&jobs.path.join(name))
    };
    claim().with_context(|| format!("cannot write in {}", state_dir.display()))
}

/// Those whose runs were killed.
pub fn abandoned_jobs(state_dir: &Path) -> io::Result<Vec<Claimed>> {
    let jobs = lock(&state_dir.join(JOBS))?;
    Ok(fs::read_dir(&jobs.path)?.flatten().filter_map(|entry| try_lock(&entry.path())).collect())
}

/// Several runs may hold one at once.
pub fn kept_home(state_dir: &Path, owner: &Owner) -> Result<Claimed> {
    let claim = || {
        let (homes, text) = (lock(&state_dir.join(HOMES))?, serde_json::to_vec(owner)?);
        let path = homes.path.join(format!("{}-{}", owner.uid, name_for(&owner.project)));
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        let directory = File::open(&path)?;
        directory.lock_shared()?;
        sys::write_atomically(&path.join(OWNER), &text, 0o600)?;
        io::Result::Ok(Claimed { path, _lock: directory })
    };
    claim().with_context(|| format!("--keep-home: cannot write in {}", state_dir.display()))
}

pub fn kept_homes(state_dir: &Path) -> io::Result<Vec<KeptHome>> {
    let read = |path: PathBuf| {
        let note = path.join(OWNER);
        let owner = serde_json::from_slice(&fs::read(&note).ok()?).ok()?;
        Some(KeptHome { owner, last_used: note.metadata().ok()?.modified().ok()?, path })
    };
    let entries = sys::if_found(fs::read_dir(state_dir.join(HOMES)))?.into_iter().flatten();
    Ok(entries.flatten().filter_map(|entry| read(entry.path())).collect())
}

impl KeptHome {
    /// Returns false, and removes nothing, if a run is using it.
    pub fn remove(&self, state_dir: &Path) -> Result<bool> {
        // As a job's directory, it is out of every new run's way, and is removed even after a kill.
        let doomed = new_job(state_dir, &format!("home-{}", sys::random_hex::<4>()?))?;
        let homes = lock(&state_dir.join(HOMES))?;
        let unused = try_lock(&self.path);
        if unused.is_some() {
            fs::rename(&self.path, doomed.path.join("home"))?;
        }
        drop(homes);
        doomed.remove().map(|()| unused.is_some())
    }
}

impl Claimed {
    pub fn remove(self) -> Result<()> {
        sys::remove_tree(&self.path)
            .with_context(|| format!("cannot remove {}", self.path.display()))
    }
}

/// `None` if another process has it.
pub(super) fn try_lock(path: &Path) -> Option<Claimed> {
    let directory = File::open(path).ok()?;
    directory.try_lock().ok().map(|()| Claimed { path: path.into(), _lock: directory })
}

fn lock(path: &Path) -> io::Result<Claimed> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let directory = File::open(path)?;
    directory.lock()?;
    Ok(Claimed { path: path.into(), _lock: directory })
}

/// A file's name that stands for all of `path`.
pub(super) fn name_for(path: &Path) -> String {
    let sum = digest::digest(&digest::SHA256, path.as_os_str().as_encoded_bytes());
    sys::hex(&sum.as_ref()[..12])
}
