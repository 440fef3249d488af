//! What really happens in the shared trees, as the kernel reports it.
//!
//! The gate reads a path from the caller's memory, and the kernel reads it again. A job that swaps
//! it in between shows up here: its file is disabled, and it is killed. A socket that the host makes
//! in a shared tree shows up here too, and is covered.

use super::{
    Bound, Gate,
    rules::{self, Kind},
};
use crate::{
    filesystem::masks,
    kernel::{
        Cgroup, Hierarchy,
        fanotify::{Change, Changes, FileHandle},
        mount,
    },
    sys,
};
use anyhow::{Context, Result, bail};
use lru::LruCache;
use std::{
    collections::HashSet,
    fs,
    num::NonZeroUsize,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::FileTypeExt,
    },
    path::{Path, PathBuf},
};

const REMEMBERED_DIRECTORIES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// A busy host could otherwise keep the job waiting for its answers.
const MAX_READS: usize = 64;

pub struct Watch {
    changes: Changes,
    cgroup: PathBuf,
    hierarchy: Hierarchy,
    /// The job's threads that have made a call since the last tick, and in the tick before. A
    /// thread may have ended by the time that its change is read, and its ID is soon used again.
    recent: [HashSet<u32>; 2],
    /// The host's path of each, if it is in a tree.
    directories: LruCache<FileHandle, Option<PathBuf>>,
    disabled: Vec<PathBuf>,
}

impl Watch {
    pub fn new(trees: &[Bound], cgroup: PathBuf) -> Result<Self> {
        let changes = Changes::new()
            .context("cannot watch files; raise the sysctl fs.fanotify.max_user_groups")?;
        for tree in trees {
            // The manual names the file systems that cannot be watched.
            let _ = changes.watch_file_system(&tree.raw);
        }
        let (recent, directories) = (Default::default(), LruCache::new(REMEMBERED_DIRECTORIES));
        Ok(Self {
            changes,
            cgroup,
            hierarchy: Hierarchy::find()?,
            recent,
            directories,
            disabled: Vec::new(),
        })
    }

    pub fn saw(&mut self, thread: u32) {
        self.recent[0].insert(thread);
    }

    /// Returns whether it has seen all that there is.
    pub fn look(&mut self, gate: &mut Gate) -> bool {
        (0..MAX_READS).any(|_| {
            let changes = self.changes.read();
            changes.iter().for_each(|change| _ = self.judge(change, gate));
            changes.is_empty()
        })
    }

    pub fn tick(&mut self, gate: &mut Gate) {
        if self.look(gate) {
            self.recent.swap(0, 1);
            self.recent[0].clear();
        }
    }

    /// Kills what is left of the job, which is all of it if the supervisor has been killed.
    pub fn finish(mut self, gate: &mut Gate) -> Result<()> {
        // It fails if the cgroup has been removed meanwhile.
        let _ = Cgroup::kill(&self.cgroup);
        (0..MAX_READS).any(|_| self.look(gate));
        match self.disabled.first() {
            Some(path) => bail!(
                "the job got round egress to write {path:?}, which could run on the host, so it was killed; that name now ends in .disabled"
            ),
            None => Ok(()),
        }
    }

    fn judge(&mut self, change: &Change, gate: &mut Gate) -> Option<()> {
        if change.is_moved_directory {
            self.directories.clear();
        }
        let is_recent = self.recent.iter().any(|threads| threads.contains(&change.thread));
        let find = || Bound::find_handle(&gate.trees, &change.directory);
        let path = self
            .directories
            .get_or_insert_ref(&change.directory, find)
            .as_ref()?
            .join(&change.name);
        let is_guarded = gate.rules.may_apply(&path);
        let may_be_hosts_socket = change.is_new_name && !is_recent;
        let found = (is_guarded || may_be_hosts_socket)
            .then(|| Bound::open_raw(&gate.trees, &path).ok()?.metadata().ok())??;
        if found.file_type().is_socket() {
            let place = Bound::open_shown(&gate.trees, &path)
                .ok()
                .filter(|_| gate.is_hosts_socket(&path, &found))?;
            return place
                .metadata()
                .ok()?
                .file_type()
                .is_socket()
                .then(|| masks::close(&place).ok())?;
        }
        let is_jobs = || {
            is_recent
                || self
                    .hierarchy
                    .directory_of(change.thread)
                    .is_ok_and(|own| own.starts_with(&self.cgroup))
        };
        let culprit = (is_guarded && is_jobs()).then(|| culprit(&path, gate))??;
        if self.disabled.is_empty() {
            // If this fails, the job's next change fails it all the same.
            let _ = Cgroup::kill(&self.cgroup);
        }
        disable(&gate.trees, &culprit).ok().map(|()| self.disabled.push(culprit))
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}

/// What to disable after the job's change at `path`. `None` if the gate could have allowed it.
fn culprit(path: &Path, gate: &Gate) -> Option<PathBuf> {
    let (directory, reach) = (path.parent()?, gate.reach());
    let is_harmful = match gate.guard(path) {
        Some((guarded, Kind::GitHooks)) if guarded == path => !reach.is_harmless(directory),
        // It may have been written before the directory was a repository's.
        Some((_, Kind::GitConfig)) if path.ends_with("config") => !reach.is_harmless(directory),
        Some((guarded, kind)) if guarded == path && kind != Kind::Settings => {
            Bound::open_raw(&gate.trees, path)
                .and_then(|file| file.metadata())
                .is_ok_and(|found| !found.is_dir())
        }
        Some(_) => true,
        None => {
            let other = rules::other_half_of_repository(path.file_name()?)?;
            Bound::open_raw(&gate.trees, &directory.join(other)).is_ok()
                && !reach.is_harmless(directory)
        }
    };
    is_harmful.then(|| path.into())
}

fn disable(trees: &[Bound], path: &Path) -> std::io::Result<()> {
    let (parent, name) =
        path.parent().zip(path.file_name()).ok_or(std::io::ErrorKind::InvalidInput)?;
    if Bound::open_shown(trees, parent).is_ok_and(|shown| mount::is_mount_point(shown, name)) {
        mount::detach(Bound::open_shown(trees, path)?.into())?;
    }
    let parent = Bound::open_raw(trees, parent)?;
    let place = sys::path_of(&parent).join(name);
    fs::rename(&place, place.with_added_extension(format!("{}.disabled", sys::random_hex::<2>()?)))
}
