//! A run's name, and what does not end with its process: its cgroups, its Docker data, and what its
//! containers have left in its workspace.
//!
//! Each run holds a lock on a file that names them, and has a socket for `egress teardown`. So
//! whoever finds such a file unlocked removes what it names.

mod nosuid;
mod workspace_cleanup;

pub use workspace_cleanup::WorkspaceCleanup;

use crate::state::{
    OWNER_ENDING, RUN_DIR,
    directory::{self, DECISIONS_ENDING},
    lock_file,
};
use anyhow::{Context, Result, bail};
use egress_kernel::Cgroup;
use egress_policy::SandboxName;
use egress_sys as sys;
use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::OpenOptionsExt, net::UnixListener},
    },
    path::{Path, PathBuf},
};

const EXTENSION: &str = "run";
const CLEANUP_EXTENSION: &str = "aftercare";
const STATE_EXTENSION: &str = "state";
const SOCKET_EXTENSION: &str = "teardown";

pub struct RunLock {
    pub cgroup: PathBuf,
    record: PathBuf,
    /// `None` once it is released.
    locked: Option<File>,
    /// For `egress teardown`.
    listener: UnixListener,
}

impl RunLock {
    /// Its cgroup goes beneath `parent`.
    pub fn new(name: &SandboxName, parent: &Path) -> Result<Self> {
        let cgroup = parent.join(format!("egress-{name}"));
        let (_alone, record) = (sweep_for(name)?, record_of(name));
        let mut file = match File::options().write(true).create_new(true).mode(0o600).open(&record)
        {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                bail!("a sandbox called {name} is running; pass another --name")
            }
            file => file.with_context(|| format!("cannot write {}", record.display()))?,
        };
        file.lock()?;
        file.write_all(cgroup.as_os_str().as_bytes())?;
        let listener = sys::listen_for_root(&socket_of(name))?;
        Ok(Self { cgroup, record, locked: Some(file), listener })
    }

    /// Has a directory or a cgroup of v1 removed with the rest, should the run be killed.
    pub fn add(&mut self, directory: &Path) -> io::Result<()> {
        self.locked.iter_mut().try_for_each(|file| {
            file.write_all(&[b"\0", directory.as_os_str().as_bytes()].concat())
        })
    }

    /// Has the records that it leaves there logged, should the run be killed. It also clears up after a reboot.
    pub fn note_state_dir(&self, state_dir: &Path) -> io::Result<()> {
        WorkspaceCleanup::recover(state_dir)
            .unwrap_or_else(|error| sys::warn(format_args!("{error:#}")));
        let link = self.record.with_extension(STATE_EXTENSION);
        std::os::unix::fs::symlink(std::path::absolute(state_dir)?, link)
    }

    /// Where to note an [`WorkspaceCleanup`].
    pub fn cleanup(&self) -> PathBuf {
        self.record.with_extension(CLEANUP_EXTENSION)
    }

    pub fn accept(&self) -> Option<OwnedFd> {
        self.listener.accept().ok().map(|(caller, _)| caller.into())
    }

    pub fn release(&mut self) -> Result<()> {
        self.locked.take().map_or(Ok(()), |_locked| release(&self.record))
    }
}

/// Reads as readable when `egress teardown` calls.
impl AsFd for RunLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        self.release().unwrap_or_else(|error| sys::warn(format_args!("{error:#}")));
    }
}

pub fn socket_of(name: &SandboxName) -> PathBuf {
    Path::new(RUN_DIR).join(format!("{name}.{SOCKET_EXTENSION}"))
}

/// The name and cgroup of every run there is.
pub fn running() -> Result<Vec<(SandboxName, PathBuf)>> {
    let _alone = sweep()?;
    let read = |record: PathBuf| {
        let name = record.file_stem().filter(|_| record.extension() == Some(EXTENSION.as_ref()))?;
        Some((name.to_str()?.parse().ok()?, paths_in(&record).ok()?.into_iter().next()?))
    };
    Ok(fs::read_dir(RUN_DIR)?.flatten().filter_map(|entry| read(entry.path())).collect())
}

/// Cleans up after runs that were killed. Until the result is dropped, no other run claims a name.
pub fn sweep() -> Result<File> {
    let sweep = || {
        let alone = lock_file("lock")?;
        alone.lock()?;
        let mut abandoned = Vec::new();
        for entry in fs::read_dir(RUN_DIR)? {
            let record = entry?.path();
            if record.extension().is_some_and(|extension| extension == EXTENSION)
                && let Ok(file) = File::open(&record)
                && file.try_lock().is_ok()
            {
                let _ = fs::remove_file(record.with_extension(SOCKET_EXTENSION));
                abandoned.push((record, file));
            }
        }
        // This may take long, and their own locks keep them for this process.
        alone.unlock()?;
        for (record, _locked) in abandoned {
            release(&record).unwrap_or_else(|error| sys::warn(format_args!("{error:#}")));
        }
        alone.lock().map(|()| alone)
    };
    sweep().with_context(|| format!("cannot use {RUN_DIR}"))
}

/// The same, but if another process is clearing away a run called `name`, it waits for that too.
pub fn sweep_for(name: &SandboxName) -> Result<File> {
    let alone = sweep()?;
    let Some(record) = File::open(record_of(name)).ok().filter(|_| !socket_of(name).exists())
    else {
        return Ok(alone);
    };
    drop(alone);
    record.lock()?;
    drop(record);
    sweep()
}

fn record_of(name: &SandboxName) -> PathBuf {
    Path::new(RUN_DIR).join(format!("{name}.{EXTENSION}"))
}

/// The cgroup, and then the directories.
fn paths_in(record: &Path) -> io::Result<Vec<PathBuf>> {
    let bytes = fs::read(record)?;
    Ok(bytes
        .split(|byte| *byte == 0)
        .filter(|path| !path.is_empty())
        .map(|path| OsStr::from_bytes(path).into())
        .collect())
}

/// If anything will not go, its record stays for the next sweep.
fn release(record: &Path) -> Result<()> {
    for extension in [SOCKET_EXTENSION, &OWNER_ENDING[1..], &DECISIONS_ENDING[1..]] {
        // The run may have been killed before it had one.
        let _ = fs::remove_file(record.with_extension(extension));
    }
    if let Ok(state_dir) = fs::read_link(record.with_extension(STATE_EXTENSION)) {
        directory::recover_records(&state_dir);
        fs::remove_file(record.with_extension(STATE_EXTENSION))?;
    }
    let paths = paths_in(record)?;
    let stays = |path: &Path| {
        format!("cannot remove {}, so the next run or teardown tries again", path.display())
    };
    let (cgroup, directories) = paths.split_at(paths.len().min(1));
    for path in cgroup.iter().filter(|path| path.exists()) {
        Cgroup::remove(path).with_context(|| stays(path))?;
    }
    let mended = WorkspaceCleanup::carry_out(&record.with_extension(CLEANUP_EXTENSION))
        .context(workspace_cleanup::NOT_SAFE);
    let remove = |path: &PathBuf| {
        fs::remove_dir(path).or_else(|_| sys::remove_tree(path)).with_context(|| stays(path))
    };
    directories.iter().filter(|path| path.exists()).map(remove).fold(mended, Result::and)?;
    Ok(fs::remove_file(record)?)
}
