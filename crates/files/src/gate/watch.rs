//! What really happens in the shared trees, as the kernel reports it.
//!
//! The gate reads the path of an `open` from the caller's memory, and the kernel reads it again. A job
//! that swaps it in between shows up here: it is killed, and its file is disabled. A socket that the
//! host makes in a shared tree shows up here too, and is covered.

use super::{Bound, Gate, aliases::Place, caller::identity, privileges, rules::Kind};
use crate::masks;
use anyhow::{Context, Result, bail};
use egress_kernel::{
    Cgroup,
    fanotify::{self, Change, Changes, FileHandle, Subject},
    mount,
};
use egress_sys::{self as sys, Hierarchy};
use lru::LruCache;
use std::{
    collections::{HashMap, HashSet},
    fs::{self, File, Metadata},
    num::NonZeroUsize,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// A busy host could otherwise keep the job waiting for its answers.
const MAX_READS: usize = 64;
const NO_GROUP: &str = "cannot watch files; raise the sysctl fs.fanotify.max_user_groups";

pub struct Watch {
    names: Changes,
    /// For the file systems whose names cannot be watched, once there is one.
    files: Option<Changes>,
    /// How many of the gate's trees are watched.
    watched: usize,
    cgroup: PathBuf,
    hierarchy: Hierarchy,
    is_frozen: bool,
    /// The host's path of each, if it is in a tree.
    directories: LruCache<FileHandle, Option<PathBuf>>,
    /// The guarded and set-ID files that the job has just opened, which it may have closed in a thread that has ended.
    /// Each has the number of the read that told of it.
    opened: LruCache<PathBuf, u64>,
    reads: u64,
    /// The host's threads that have opened a guarded file.
    hosts_threads: LruCache<u32, ()>,
    /// The files that may be guarded, by their identity, once the trees have had to be searched.
    searched: Option<HashMap<(u64, u64), PathBuf>>,
    disabled: Vec<PathBuf>,
}

impl Watch {
    pub fn new(trees: &[Bound], cgroup: PathBuf) -> Result<Self> {
        let mut watch = Self {
            names: Changes::of_names().context(NO_GROUP)?,
            files: None,
            watched: 0,
            cgroup,
            hierarchy: Hierarchy::find()?,
            is_frozen: false,
            reads: 0,
            directories: LruCache::new(REMEMBERED),
            opened: LruCache::new(REMEMBERED),
            hosts_threads: LruCache::new(REMEMBERED),
            searched: None,
            disabled: Vec::new(),
        };
        watch.extend(trees).map(|()| watch)
    }

    /// Watches the trees that are new. Call it before the job can use them.
    pub fn extend(&mut self, trees: &[Bound]) -> Result<()> {
        for tree in &trees[self.watched..] {
            for top in &tree.mounts {
                let watched = self.watch_file_system(top).with_context(|| {
                    format!(
                        "cannot watch the file system of {:?}; move that to a local disk",
                        tree.path
                    )
                });
                if tree.is_writable {
                    watched?;
                }
            }
            self.forget_directories();
        }
        self.watched = trees.len();
        Ok(())
    }

    /// Each reads as readable when it is time to [look](Self::look).
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.names].into_iter().chain(&self.files).map(AsFd::as_fd)
    }

    /// Returns whether it has seen all that there is. The job is frozen for as long as it has not, so
    /// that no flood of changes buys it time.
    pub fn look(&mut self, gate: &mut Gate) -> bool {
        let is_done = (0..MAX_READS).any(|_| {
            // Root is nobody on a network file system.
            let files = self.files.as_ref().map(|files| sys::as_user(gate.user, || files.read()));
            let batches: Vec<_> = files.into_iter().chain([self.names.read()]).collect();
            self.reads += 1;
            batches
                .iter()
                .flat_map(|batch| &batch.changes)
                .for_each(|change| _ = self.judge(change, gate));
            batches.iter().all(|batch| batch.is_last)
        });
        // What was opened and closed before the last read has been judged by now.
        while is_done && self.opened.peek_lru().is_some_and(|(_, read)| *read < self.reads) {
            self.opened.pop_lru();
        }
        self.searched.take_if(|_| is_done);
        self.set_frozen(!is_done);
        is_done
    }

    fn set_frozen(&mut self, is_frozen: bool) {
        if std::mem::replace(&mut self.is_frozen, is_frozen) != is_frozen {
            // It fails if the cgroup has been removed meanwhile.
            let _ = fs::write(self.cgroup.join("cgroup.freeze"), if is_frozen { "1" } else { "0" });
        }
    }

    pub fn tick(&mut self, gate: &mut Gate) {
        // A thread's ID is soon used again, so it is forgotten once all of its changes have been read.
        let ended: HashSet<_> = gate
            .jobs_threads
            .iter()
            .copied()
            .filter(|id| self.is_in_job(*id) != Some(true))
            .collect();
        if self.look(gate) {
            gate.jobs_threads.retain(|id| !ended.contains(id));
            gate.mapping_threads.retain(|id| !ended.contains(id));
        }
        if self.files.is_some() {
            // No new name is reported there.
            let sockets = masks::host_sockets(&gate.trees).unwrap_or_default();
            for path in &sockets {
                let _ = cover_socket(path, gate);
            }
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

    fn watch_file_system(&mut self, top: &File) -> Result<()> {
        // A Btrfs subvolume can be watched only through the top of its file system.
        let of_btrfs = || anyhow::Ok(self.names.watch_file_system(mount::top_of_btrfs(top)?)?);
        if self.names.watch_file_system(top).is_ok() || of_btrfs().is_ok() {
            return Ok(());
        }
        let files = self.files.take().map_or_else(Changes::of_files, Ok).context(NO_GROUP)?;
        Ok(self.files.insert(files).watch_file_system(top)?)
    }

    fn judge(&mut self, change: &Change, gate: &mut Gate) -> Option<()> {
        let is_caller = gate.jobs_threads.contains(&change.thread);
        let path = self.path_of(change, gate)?;
        if change.is_new_name && !is_caller {
            cover_socket(&path, gate);
        }
        if change.is_new_name && gate.has_unseen_modes && (is_caller || is_gates(change)) {
            gate.clear_set_id(&path);
        }
        if gate.writes_as_another {
            self.guard_privileges(change, &path, gate);
        }
        if !gate.rules.may_apply(&path) {
            return None;
        }
        if change.is_opened && !is_caller {
            self.hosts_threads.put(change.thread, ());
        }
        // Only a thread that has been stopped for it can have opened a file for writing.
        let is_opened = change.is_opened && is_caller && gate.guard(&path).is_some();
        if is_opened {
            self.opened.put(path.clone(), self.reads);
        }
        let is_unseen = || {
            change.is_written
                && self.opened.contains(&path)
                && !self.hosts_threads.contains(&change.thread)
        };
        let is_jobs = || is_caller || self.is_in_job(change.thread).unwrap_or_else(is_unseen);
        // Where names are not reported, this is all that shows of a file that is made and not written.
        let is_empty = |file| sys::path_of(file).metadata().is_ok_and(|found| found.len() == 0);
        let may_be_new = matches!(&change.subject, Subject::File(file) if is_empty(file))
            && gate.reach().is_completed_by(&path);
        let is_breach = (change.is_new_name || change.is_written || may_be_new)
            && is_jobs()
            && is_harmful(&path, gate)?
            || is_opened && self.is_being_written(&path, gate)?;
        if !is_breach {
            return None;
        }
        if self.disabled.is_empty() {
            // If this fails, the job's next change fails it all the same.
            let _ = Cgroup::kill(&self.cgroup);
            // The job may have deleted it since, to have egress put it back at the end.
            sys::as_user(gate.user, || gate.holds.put_back(&mut |_| {})).ok();
        }
        if disable(&gate.trees, &path).is_ok() || self.disabled.is_empty() {
            self.disabled.push(path);
        }
        Some(())
    }

    /// By swapping a path, the job can map a set-ID file that the gate has not seen, and then move it.
    fn guard_privileges(&mut self, change: &Change, path: &Path, gate: &Gate) -> Option<()> {
        let is_opened = change.is_opened && gate.mapping_threads.contains(&change.thread);
        let is_changed = change.is_new_name && is_gates(change)
            || change.is_written && (is_opened || self.opened.contains(path));
        let file = (is_opened || is_changed).then(|| gate.privileged_file(path))??;
        if is_opened {
            self.opened.put(path.into(), self.reads);
        }
        (is_changed || self.is_being_written(path, gate)?)
            .then(|| privileges::take_privileges(&file).ok())?
    }

    /// The host's path, if the change is in a tree.
    fn path_of(&mut self, change: &Change, gate: &Gate) -> Option<PathBuf> {
        let (directory, name) = match &change.subject {
            Subject::Name { directory, name } => (directory, name),
            Subject::File(file) => return self.path_of_file(file, change, gate),
        };
        let find = || {
            let found = Bound::find_handle(&gate.trees, directory);
            let mounts =
                gate.trees.iter().flat_map(|tree| &tree.mounts).filter(|_| found.is_none());
            // This only saves time.
            mounts
                .flat_map(|top| directory.open(top))
                .for_each(|one| _ = self.names.ignore_opens(one));
            found
        };
        let path = self
            .directories
            .get_or_insert_ref(directory, find)
            .as_ref()
            .map(|found| found.join(name));
        // The job's own moves stay in their tree.
        match change.is_moved_directory {
            true if !is_gates(change) && path.is_some() => self.forget_directories(),
            true => self.directories.clear(),
            false => {}
        }
        // A directory that is opened is reported as `.` in itself.
        path.filter(|_| name != ".")
    }

    fn path_of_file(&mut self, file: &OwnedFd, change: &Change, gate: &Gate) -> Option<PathBuf> {
        let seen_at = fs::read_link(sys::path_of(file)).ok()?;
        if let Some(path) = Bound::find(&gate.trees, file, &seen_at) {
            return Some(path);
        }
        let is_caller = gate.jobs_threads.contains(&change.thread);
        let is_empty = || sys::path_of(file).metadata().is_ok_and(|found| found.len() == 0);
        if !change.is_written && (!is_caller || mount::is_read_only(file) && !is_empty()) {
            return None;
        }
        match gate.aliases.find(&gate.trees, change.thread, file, &seen_at) {
            Place::InTree(path) => return Some(path),
            Place::Outside => return None,
            Place::Unknown => {}
        }
        // Git writes each object under a name that it removes at once.
        let has_lost_name = seen_at.as_os_str().as_encoded_bytes().ends_with(b" (deleted)")
            && !mount::is_mount_point(file, "".as_ref());
        let is_jobs = is_caller || self.is_in_job(change.thread) == Some(true);
        let may_be_changed = || change.is_written || is_empty() || fanotify::has_writer(file);
        if has_lost_name || !is_jobs || !may_be_changed() {
            return None;
        }
        // The job has hidden its mount. It stays frozen, so one search serves for all that it has done.
        self.set_frozen(true);
        self.searched.get_or_insert_with(|| search(gate)).get(&identity(file).ok()?).cloned()
    }

    /// One that was outside the trees may be in one now.
    fn forget_directories(&mut self) {
        self.directories.clear();
        let _ = self.names.ignore_nothing();
    }

    /// `None` if the thread has ended.
    fn is_in_job(&self, thread: u32) -> Option<bool> {
        self.hierarchy.directory_of(thread).ok().map(|own| own.starts_with(&self.cgroup))
    }

    /// A write through a mapping is not reported, and a job can put off closing a file for ever.
    fn is_being_written(&self, path: &Path, gate: &Gate) -> Option<bool> {
        let place = Bound::open_raw(&gate.trees, path).ok()?;
        let found = place.metadata().ok().filter(Metadata::is_file)?;
        let has_writer = || {
            let opened = File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(sys::path_of(&place));
            opened.is_ok_and(fanotify::has_writer)
        };
        // A program of the host's may have closed it during the search.
        Some(has_writer() && !self.host_writes(&found) && has_writer())
    }

    fn host_writes(&self, file: &Metadata) -> bool {
        let writes = |link: &Path| {
            link.symlink_metadata().is_ok_and(|found| found.mode() & libc::S_IWUSR != 0)
                && link
                    .metadata()
                    .is_ok_and(|found| (found.dev(), found.ino()) == (file.dev(), file.ino()))
        };
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        let ids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        ids.filter(|id| self.is_in_job(*id) == Some(false))
            .flat_map(|id| fs::read_dir(format!("/proc/{id}/fd")).into_iter().flatten().flatten())
            .any(|link| writes(&link.path()))
    }
}

/// The files that may be guarded in the writable trees that have no handles, by their identity.
fn search(gate: &Gate) -> HashMap<(u64, u64), PathBuf> {
    let trees =
        gate.trees.iter().filter(|tree| tree.is_writable && !tree.without_handles.is_empty());
    let files = trees.flat_map(|tree| {
        let top = sys::path_of(&tree.raw);
        walkdir::WalkDir::new(&top).into_iter().flatten().filter_map(move |entry| {
            let path = tree.path.join(entry.path().strip_prefix(&top).ok()?);
            let found = gate.rules.may_apply(&path).then(|| entry.metadata().ok())??;
            Some(((found.dev(), found.ino()), path))
        })
    });
    files.collect()
}

/// Whether this very thread has made it, on the job's behalf.
fn is_gates(change: &Change) -> bool {
    change.thread == rustix::thread::gettid().as_raw_pid() as u32
}

fn cover_socket(path: &Path, gate: &mut Gate) -> Option<()> {
    let found = Bound::open_raw(&gate.trees, path).ok()?.metadata().ok()?;
    let place =
        gate.is_hosts_socket(path, &found).then(|| Bound::open_shown(&gate.trees, path).ok())??;
    place.metadata().ok()?.file_type().is_socket().then(|| masks::close(&place).ok())?
}

/// Whether the gate cannot have allowed the job's change at `path`.
fn is_harmful(path: &Path, gate: &Gate) -> Option<bool> {
    let (directory, reach) = (path.parent()?, gate.reach());
    let found = Bound::open_raw(&gate.trees, path).and_then(|file| file.metadata()).ok();
    Some(match gate.guard(path) {
        // A socket runs nothing.
        Some(_) if found.as_ref().is_some_and(|found| found.file_type().is_socket()) => false,
        Some((_, Kind::Settings)) => true,
        _ if found.is_none() => false,
        Some((guarded, Kind::GitHooks)) if guarded == path => !reach.is_harmless(directory),
        // It may have been written before the directory was a repository's.
        Some((_, Kind::GitConfig)) if path.ends_with("config") => !reach.is_harmless(directory),
        Some((_, Kind::GitIndex)) => !reach.is_harmless(directory),
        Some((guarded, _)) if guarded == path => !found?.is_dir(),
        Some(_) => true,
        None => reach.is_completed_by(path) && !reach.is_harmless(directory),
    })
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
