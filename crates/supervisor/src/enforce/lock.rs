//! The right to change the node's enforcement. The agent holds it for life.
//!
//! It is a POSIX lock, since the kernel names the holder of one. A PID file could name a stranger.

use crate::state::{RUN_DIR, lock_file};
use anyhow::{Context, Result};
use rustix::{
    fs::FlockOperation,
    io::Errno,
    process::{self, Flock, FlockType, PidfdFlags},
};
use std::{
    fs::File,
    io::{self, Write},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

pub struct Lock(File);

/// The kernel would give the lock to a second thread too, and take it from both when that one was done.
static IS_HELD_HERE: AtomicBool = AtomicBool::new(false);

impl Lock {
    /// Returns `None` while it is held, in this process or another.
    pub fn try_take() -> Result<Option<Self>> {
        if IS_HELD_HERE.load(SeqCst) {
            return Ok(None);
        }
        let file = open()?;
        match rustix::fs::fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => {
                IS_HELD_HERE.store(true, SeqCst);
                Ok(Some(Self(file)))
            }
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// The state directory of the last agent since the host booted.
    pub fn last_state_dir(&self) -> Result<Option<PathBuf>> {
        Ok(Some(io::read_to_string(&self.0)?).filter(|text| !text.is_empty()).map(PathBuf::from))
    }

    pub fn note_state_dir(&self, path: &Path) -> io::Result<()> {
        self.0.set_len(0)?;
        (&self.0).write_all(path.as_os_str().as_encoded_bytes())
    }

    /// A pidfd of the process that has it. The holder itself must not ask: that would release it.
    pub fn holder() -> Result<Option<OwnedFd>> {
        let file = open()?;
        let holder = || {
            anyhow::Ok(
                process::fcntl_getlk(&file, &Flock::from(FlockType::WriteLock))?
                    .map(|lock| lock.pid),
            )
        };
        while let Some(pid) = holder()? {
            let pid = pid.context("the agent runs in another PID namespace; stop it from there")?;
            // If it still has the lock afterwards, the ID was its own when the pidfd was opened.
            match process::pidfd_open(pid, PidfdFlags::empty()) {
                Ok(pidfd) if holder()? == Some(Some(pid)) => return Ok(Some(pidfd)),
                Ok(_) | Err(Errno::SRCH) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        IS_HELD_HERE.store(false, SeqCst);
    }
}

fn open() -> Result<File> {
    lock_file("agent.lock").with_context(|| format!("cannot use {RUN_DIR}"))
}
