//! Keeps certain files of the host from the worker, by mounting something over them.

use super::Spec;
use crate::kernel::mount;
use anyhow::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use rustix::fs::{AtFlags, StatxAttributes, StatxFlags};
use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

/// Reads as readable when a directory with a hidden file in it has gained an entry.
pub struct Guards {
    hidden: Vec<PathBuf>,
    closed_file: PathBuf,
    closed_directory: PathBuf,
    changes: Inotify,
    watches: Vec<WatchDescriptor>,
}

impl Guards {
    /// `hidden` is what is to be hidden of [`Spec::key_files`] and [`Spec::hidden`].
    pub fn place(spec: &Spec, hidden: &[PathBuf], staging: &Path) -> Result<Self> {
        // What lay in a private directory is gone already, and the worker may use its name.
        // A device or a pipe, as in `--config /dev/null`, holds nothing to guard.
        let is_shown = |path: &&PathBuf| {
            path.metadata().is_ok_and(|found| {
                found.is_file() || found.is_dir() || found.file_type().is_socket()
            })
        };
        let shown = |paths: &[PathBuf]| paths.iter().filter(is_shown).cloned().collect::<Vec<_>>();
        let (hidden, read_only) = (shown(hidden), shown(&spec.read_only));
        // A mount point cannot be renamed. If a parent could, the worker would put a config of its
        // own in the real one's place, for the next run to read.
        let parents = hidden.iter().chain(&read_only).flat_map(|path| path.ancestors().skip(1));
        let writable = || {
            spec.trees
                .iter()
                .filter(|tree| tree.is_writable)
                .map(|tree| &tree.target)
                .chain([&spec.workspace])
        };
        let inside = parents.filter(|parent| {
            parent.parent().is_some_and(|above| writable().any(|tree| above.starts_with(tree)))
        });
        for parent in inside.collect::<BTreeSet<_>>() {
            let place = mount::locate(parent)?;
            mount::attach(mount::copy(&place)?, &place)?;
        }
        for path in read_only {
            let place = mount::locate(&path)?;
            mount::cover(&place, &place)
                .with_context(|| format!("cannot make {} read-only", path.display()))?;
        }
        let mut guards = Self {
            hidden,
            watches: Vec::new(),
            closed_file: staging.join("closed-file"),
            closed_directory: staging.join("closed-directory"),
            changes: Inotify::init(InitFlags::IN_CLOEXEC)
                .context("cannot watch files; raise fs.inotify.max_user_instances")?,
        };
        File::options().write(true).create_new(true).mode(0o000).open(&guards.closed_file)?;
        fs::DirBuilder::new().mode(0o000).create(&guards.closed_directory)?;
        for parent in guards.hidden.iter().filter_map(|path| path.parent()) {
            guards.watches.push(
                guards
                    .changes
                    .add_watch(parent, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO)?,
            );
        }
        guards.hide_all(true)?;
        Ok(guards)
    }

    /// When the host replaces a file, as editors and daemons do, the mount on the old one goes with it.
    pub fn renew(&self) -> Result<()> {
        let is_ours = |name| self.hidden.iter().any(|path| path.file_name() == Some(name));
        // An event without a name says that some were lost.
        match self
            .changes
            .read_events()?
            .iter()
            .any(|event| event.name.as_deref().is_none_or(is_ours))
        {
            true => self.hide_all(false),
            false => Ok(()),
        }
    }

    fn hide_all(&self, even_mount_points: bool) -> Result<()> {
        for path in &self.hidden {
            match self.hide(path, even_mount_points) {
                // It has been removed, or lies in a directory that is hidden.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                hidden => hidden
                    .with_context(|| format!("cannot hide {} from the worker", path.display()))?,
            }
        }
        Ok(())
    }

    fn hide(&self, path: &Path, even_mount_points: bool) -> io::Result<()> {
        let place = File::from(mount::locate(path)?);
        let attributes =
            rustix::fs::statx(&place, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?.stx_attributes;
        if attributes.contains(StatxAttributes::MOUNT_ROOT) && !even_mount_points {
            return Ok(());
        }
        let closed =
            if place.metadata()?.is_dir() { &self.closed_directory } else { &self.closed_file };
        mount::cover(mount::locate(closed)?, place)
    }
}

impl AsFd for Guards {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}

/// Closing it with its watches starts two of the kernel's grace periods at once, which takes 6 to
/// 14 ms. One after the other, each is expedited.
impl Drop for Guards {
    fn drop(&mut self) {
        self.watches.drain(..).for_each(|watch| _ = self.changes.rm_watch(watch));
        std::thread::sleep(std::time::Duration::from_micros(200));
    }
}
