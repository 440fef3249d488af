//! All that a job has versions of its own of, and what becomes of those when it ends.

use super::{
    Bound, aside,
    held::{self, Held},
    rules::Kind,
};
use crate::{Worker, home::make_own, stage::Stage, store};
use anyhow::{Context, Result};
use egress_kernel::mount;
use egress_sys::{self as sys};
use std::{
    ffi::OsStr,
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// Each takes a mount and three descriptors.
const MAX_HELD: usize = 20_000;

pub struct Holds {
    pub all: Vec<Held>,
    /// What the job has deleted. Programs would stumble over any name that was left, so the host's is
    /// gone too, until the job makes it again or ends. Each one's `own` is a copy of that.
    /// What the job has moved to a held place is here too.
    set_aside: Vec<Held>,
    worker: Worker,
    /// The host has replaced these, and the job's changes went with them.
    pub lost: Vec<PathBuf>,
    made: usize,
    /// Two mounts of the directory that has the job's versions: without symlinks, and with them.
    own: PathBuf,
    source: PathBuf,
    /// Under `--keep-home`, a mount of the directory in which the job's versions last.
    kept: Option<PathBuf>,
}

impl Holds {
    pub fn new(
        job: &Path,
        kept: Option<PathBuf>,
        worker: &Worker,
        stage: &mut Stage,
    ) -> Result<Self> {
        let mut without_symlinks = |directory: &Path| {
            make_own(directory, worker.ids)?;
            stage.add(mount::copy_without_symlinks(mount::locate(directory)?)?)
        };
        let directory = job.join(aside::DIRECTORY);
        let (own, kept) =
            (without_symlinks(&directory)?, kept.as_deref().map(without_symlinks).transpose()?);
        let source = stage.add(mount::copy(mount::locate(&directory)?)?)?;
        Ok(Self {
            all: Vec::new(),
            set_aside: Vec::new(),
            worker: worker.clone(),
            lost: Vec::new(),
            made: 0,
            own,
            source,
            kept,
        })
    }

    /// Its place in [`Self::all`].
    pub fn find(&self, parent: (u64, u64), name: &OsStr) -> Option<usize> {
        self.all
            .iter()
            .rposition(|held| held.parent == parent && held.name == name && held.is_mounted())
    }

    /// One that has no version of the job's yet, and is not mounted.
    pub fn prepare(&mut self, trees: &[Bound], path: &Path, kind: Kind) -> io::Result<Held> {
        if self.all.len() + self.set_aside.len() >= MAX_HELD {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        self.made += 1;
        let name = self.made.to_string();
        Held::new(trees, path, kind, self.own.join(&name), self.source.join(&name))
    }

    pub fn add(&mut self, mut held: Held) -> io::Result<usize> {
        let is_same = |old: &mut Held| old.parent == held.parent && old.name == held.name;
        // The host has replaced that one, and its mount would be taken for the new one's.
        let replaced = self.all.extract_if(.., is_same).filter(|old| !old.changes().is_empty());
        self.lost.extend(replaced.map(|old| old.path));
        // A file can be mounted only on a file, and a directory on a directory.
        let fits = |old: &mut Held| is_same(old) && old.own.is_dir() == held.own.is_dir();
        let set_aside: Vec<_> = self.set_aside.extract_if(.., fits).collect();
        set_aside.iter().try_for_each(|old| aside::put_back(old).map(drop))?;
        held.mount()?;
        self.all.push(held);
        Ok(self.all.len() - 1)
    }

    /// Ends the hold on what the job has deleted, unless the host's version could not be put back whole.
    pub fn set_aside(&mut self, index: usize) -> io::Result<()> {
        let held = &mut self.all[index];
        let is_directory = held.own.is_dir();
        if aside::store(held, &self.worker).is_err() || !held.is_copied_whole() {
            sys::if_found(aside::discard(held))?;
            return held.mount_as_deleted(is_directory);
        }
        let mut held = self.all.remove(index);
        let removed =
            self.keep(&held, &[]).and_then(|()| held.release()).and_then(|()| held.remove_hosts());
        self.set_aside.push(held);
        removed
    }

    /// Copies the host's version, to put it back if it is missing at the end.
    pub fn spare(&mut self, held: Held) -> io::Result<()> {
        aside::store(&held, &self.worker).map(|()| self.set_aside.push(held))
    }

    /// Gives the host back what was set aside, and tells `say` the path of each that was missing.
    pub fn put_back(&mut self, say: &mut dyn FnMut(&Path)) -> Result<()> {
        let mut outcome = Ok(());
        for held in self.set_aside.drain(..) {
            let is_back =
                aside::put_back(&held).with_context(|| format!("cannot put {:?} back", held.path));
            if is_back.as_ref().is_ok_and(|is_back| *is_back) {
                say(&held.path);
            }
            outcome = outcome.and(is_back.map(drop));
        }
        outcome
    }

    /// What earlier jobs of this home have changed: each path, and the files of that version.
    pub fn kept(&self) -> Vec<(PathBuf, PathBuf)> {
        let entries =
            self.kept.iter().flat_map(|kept| kept.read_dir().into_iter().flatten().flatten());
        let read = |entry: fs::DirEntry| {
            let path = fs::read(entry.path().join("path")).ok()?;
            Some((OsStr::from_bytes(&path).into(), entry.path().join("files")))
        };
        entries.filter_map(read).collect()
    }

    /// Has the files that the job changed in `held` last, if the home does.
    pub fn keep(&self, held: &Held, changes: &[PathBuf]) -> io::Result<()> {
        let Some(kept) = self.kept.as_ref().filter(|_| held.kind == Kind::Settings) else {
            return Ok(());
        };
        let directory = kept.join(store::name_for(&held.path));
        sys::remove_tree(&directory)?;
        if changes.is_empty() || held.is_gone {
            return Ok(());
        }
        fs::create_dir_all(&directory)?;
        let is_wanted =
            |relative: &Path| changes.iter().any(|changed| changed.starts_with(relative));
        held::copy_tree(&held.own, &directory.join("files"), is_wanted)?;
        fs::write(directory.join("path"), held.path.as_os_str().as_bytes())
    }
}
