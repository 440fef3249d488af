//! A sandbox's cgroup, in the v2 hierarchy wherever that is mounted.

use anyhow::{Context, Result};
use procfs_core::{FromRead, ProcessCGroups, process::MountInfos};
use rustix::event::{PollFd, PollFlags, Timespec};
use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

/// How long killed processes may take to go. Only one that is stuck in the kernel takes long.
const EMPTYING_TIME: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

pub struct Cgroup(File);

impl Cgroup {
    /// The directory of this process's cgroup. Beneath it, a sandbox shares the caller's limits.
    pub fn own_directory() -> Result<PathBuf> {
        let own = ProcessCGroups::from_file("/proc/self/cgroup")?
            .into_iter()
            .find(|cgroup| cgroup.hierarchy == 0);
        let mounts = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo")?).into_owned();
        let mounts = MountInfos::from_read(mounts.as_bytes())?
            .into_iter()
            .filter(|mount| mount.fs_type == "cgroup2");
        // A mount that another has covered is listed all the same.
        (mounts.filter_map(|mount| {
            Some(
                mount
                    .mount_point
                    .join(Path::new(&own.as_ref()?.pathname).strip_prefix(&mount.root).ok()?),
            )
        }))
        .find(|directory| directory.join("cgroup.procs").exists())
        .context("cgroup v2 is not mounted; mount it with `mount -t cgroup2 none /sys/fs/cgroup`")
    }

    pub fn create(path: &Path) -> Result<Self> {
        (fs::create_dir(path).and_then(|()| File::open(path)).map(Self)).with_context(|| {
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
        fs::write(path.join("cgroup.kill"), "1")?;
        let events = File::open(path.join("cgroup.events"))?;
        let mut state = [0; b"populated 0".len()];
        while events.read_exact_at(&mut state, 0).is_ok() && state != *b"populated 0" {
            if rustix::event::poll(
                &mut [PollFd::new(&events, PollFlags::PRI)],
                Some(&EMPTYING_TIME),
            )? == 0
            {
                break;
            }
        }
        fs::remove_dir(path)
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
