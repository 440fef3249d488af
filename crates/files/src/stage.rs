//! Where mounts wait, in this process's namespace, until a process 1 takes copies of them.

use anyhow::{Context, Result};
use egress_kernel::mount;
use nix::sched::{self, CloneFlags};
use rustix::{
    fs::{CWD, FileType, Mode},
    mount::{MountPropagationFlags, UnmountFlags},
};
use std::{
    fs::{self, File},
    os::{
        fd::OwnedFd,
        unix::fs::{DirBuilderExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

/// In this namespace it is an empty file system.
const DIRECTORY: &str = "/run/egress";

#[derive(Default)]
pub struct Stage {
    places: usize,
}

impl Stage {
    /// Moves this process to a mount namespace of its own. It must have one thread.
    pub fn enter() -> Result<Self> {
        sched::unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
        // A mount that the host made later would arrive unguarded.
        rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?;
        fs::create_dir_all(DIRECTORY)?;
        mount::empty_directory(DIRECTORY.as_ref(), 0o755)?;
        File::create(Self::empty_file())?;
        File::options().write(true).create_new(true).mode(0o0).open(Self::closed(false))?;
        fs::DirBuilder::new().mode(0o0).create(Self::closed(true))?;
        rustix::fs::mknodat(CWD, Self::no_file(), FileType::Socket, Mode::empty(), 0)?;
        Ok(Self::default())
    }

    pub fn has(path: &Path) -> bool {
        path.starts_with(DIRECTORY)
    }

    pub fn empty_file() -> &'static Path {
        Path::new("/run/egress/empty")
    }

    /// One that nobody may open.
    pub fn closed(is_directory: bool) -> &'static Path {
        Path::new(if is_directory {
            "/run/egress/closed-directory"
        } else {
            "/run/egress/closed-file"
        })
    }

    /// The nearest that a mount can come to no file: git ignores a socket, and nothing can open one.
    pub fn no_file() -> &'static Path {
        Path::new("/run/egress/no-file")
    }

    /// A path at which there is nothing yet.
    pub fn place(&mut self) -> PathBuf {
        self.places += 1;
        Path::new(DIRECTORY).join(self.places.to_string())
    }

    pub fn add(&mut self, tree: OwnedFd) -> Result<PathBuf> {
        let place = self.place();
        mount::attach_at(tree, &place)?;
        Ok(place)
    }

    /// What is mounted in this one later on shows in the sandbox too.
    pub fn add_shared(&mut self, tree: OwnedFd) -> Result<PathBuf> {
        let place = self.add(tree)?;
        mount::share(mount::locate(&place)?)?;
        Ok(place)
    }

    /// No directory can be removed while something is mounted on it.
    pub fn clear(self) -> Result<()> {
        Ok(rustix::mount::unmount(DIRECTORY, UnmountFlags::DETACH)?)
    }
}
