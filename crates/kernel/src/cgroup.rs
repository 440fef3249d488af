//! A sandbox's cgroup, in the v2 hierarchy wherever that is mounted.

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{FileExt, MetadataExt},
    },
    path::Path,
};

/// How long killed processes may take to go. Only one that is stuck in the kernel takes long.
const EMPTYING_TIME: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

pub struct Cgroup(File);

impl Cgroup {
    /// The processes in the cgroup at `path` and beneath it.
    pub fn processes(path: &Path) -> Vec<u32> {
        let own = fs::read_to_string(path.join("cgroup.procs")).unwrap_or_default();
        let children = fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        own.lines()
            .filter_map(|pid| pid.parse().ok())
            .chain(children.flat_map(|child| Self::processes(&child.path())))
            .collect()
    }

    /// Opens it, and makes it first if it is missing.
    pub fn create(path: &Path) -> Result<Self> {
        (fs::create_dir_all(path).and_then(|()| File::open(path)).map(Self)).with_context(|| {
            format!(
                "cannot make the cgroup {}; egress needs cgroup v2 mounted writable",
                path.display()
            )
        })
    }

    pub fn id(&self) -> io::Result<u64> {
        Ok(self.0.metadata()?.ino())
    }

    /// Kills what is in the cgroup at `path` and removes it, if it exists.
    pub fn remove(path: &Path) -> io::Result<()> {
        match fs::remove_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            removed => return removed,
        }
        Self::kill(path)?;
        let children = fs::read_dir(path)?
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        children.collect::<Vec<_>>().iter().try_for_each(|child| Self::remove(&child.path()))?;
        fs::remove_dir(path)
    }

    /// Returns once nothing is left in the cgroup at `path` or beneath it.
    pub fn kill(path: &Path) -> io::Result<()> {
        if !path.exists() {
            return Ok(());
        }
        fs::write(path.join("cgroup.kill"), "1")?;
        let events = File::open(path.join("cgroup.events"))?;
        let mut state = [0; b"populated 0".len()];
        while events.read_exact_at(&mut state, 0).is_ok() && state != *b"populated 0" {
            if rustix::event::poll(
                &mut [PollFd::new(&events, PollFlags::PRI)],
                Some(&EMPTYING_TIME),
            )? == 0
            {
                return Err(io::Error::other("a process in it is stuck in the kernel"));
            }
        }
        Ok(())
    }
}

impl From<std::os::fd::OwnedFd> for Cgroup {
    fn from(directory: std::os::fd::OwnedFd) -> Self {
        Self(directory.into())
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
