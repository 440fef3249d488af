//! A run's name and cgroup.
//!
//! The cgroup is the one kernel object that does not end with its process. So each run holds a lock
//! on a file that names it, and whoever finds such a file unlocked removes what it names.

use crate::{
    config::SandboxName,
    kernel::{Cgroup, Hierarchy},
    supervisor::RUN_DIR,
};
use anyhow::{Context, Result, bail};
use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Write},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
};

const EXTENSION: &str = "run";

pub struct Claim {
    pub cgroup: PathBuf,
    record: PathBuf,
    _locked: File,
}

impl Claim {
    pub fn new(name: &SandboxName) -> Result<Self> {
        // Beneath the caller's own cgroup, a sandbox shares the caller's limits.
        let cgroup = Hierarchy::find()?.directory_of("self")?.join(format!("egress-{name}"));
        let _alone = sweep()?;
        let record = Path::new(RUN_DIR).join(format!("{name}.{EXTENSION}"));
        let mut file = match File::options().write(true).create_new(true).mode(0o600).open(&record)
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                bail!("a sandbox called {name} is running; pass another --name")
            }
            file => file.with_context(|| format!("cannot write {}", record.display()))?,
        };
        file.lock()?;
        file.write_all(cgroup.as_os_str().as_bytes())?;
        Ok(Self { cgroup, record, _locked: file })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        release(&self.record, &self.cgroup);
    }
}

/// The name and cgroup of every run there is.
pub fn running() -> Result<Vec<(SandboxName, PathBuf)>> {
    let _alone = sweep()?;
    let read = |record: PathBuf| {
        let name = record.file_stem().filter(|_| record.extension() == Some(EXTENSION.as_ref()))?;
        Some((name.to_str()?.parse().ok()?, OsString::from_vec(fs::read(&record).ok()?).into()))
    };
    Ok(fs::read_dir(RUN_DIR)?.flatten().filter_map(|entry| read(entry.path())).collect())
}

/// Cleans up after runs that were killed. Until the result is dropped, no other run claims a name.
pub fn sweep() -> Result<File> {
    let sweep = || {
        fs::create_dir_all(RUN_DIR)?;
        // Any user could open the directory itself, and hold its lock for ever.
        let alone = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(Path::new(RUN_DIR).join("lock"))?;
        alone.lock()?;
        for entry in fs::read_dir(RUN_DIR)? {
            let record = entry?.path();
            if record.extension().is_some_and(|extension| extension == EXTENSION)
                && let Ok(file) = File::open(&record)
                && file.try_lock().is_ok()
                && let Ok(cgroup) = fs::read(&record)
            {
                release(&record, OsString::from_vec(cgroup).as_ref());
            }
        }
        io::Result::Ok(alone)
    };
    sweep().with_context(|| format!("cannot use {RUN_DIR}"))
}

/// If the cgroup will not go, its record stays for the next sweep.
fn release(record: &Path, cgroup: &Path) {
    if let Err(error) = Cgroup::remove(cgroup).and_then(|()| fs::remove_file(record)) {
        eprintln!(
            "egress: cannot remove the cgroup {}: {error}; the next run tries again",
            cgroup.display()
        );
    }
}
