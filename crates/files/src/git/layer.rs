//! Makes a job's private copy of a git directory. It borrows the host's objects, and so is small.

use super::{
    Repository, config,
    directory::GitDir,
    index::{self, Index},
    logins,
    objects::Transfer,
    worktrees,
};
use crate::{stage::Stage, tree};
use anyhow::{Context, Result};
use egress_kernel::mount;
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    os::unix::{
        ffi::OsStrExt,
        fs::{chown, symlink},
    },
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

/// The directory of the private copy in which the host's stores are mounted, read-only.
pub const HOSTS_STORES: &str = "egress";
const NOTE: &str = "layer.json";

/// All that it takes to carry a job's changes over, also after a reboot.
#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub repository: Repository,
    pub worker: tree::Worker,
    pub sandbox: String,
    /// Tells this job from others of the same name.
    pub id: String,
    /// The trees that the job can write.
    pub writable: Vec<PathBuf>,
    pub umask: u32,
    /// To be said if the job makes a commit.
    #[serde(default)]
    pub on_commit: Vec<String>,
}

/// The directories are mounted where the worker's user can reach them, and the job cannot. A job
/// may have made any symlink in the git directories, so none can be followed.
pub struct Layer {
    pub note: Note,
    pub host: GitDir,
    pub job: GitDir,
    /// What both sides last agreed on.
    pub base: GitDir,
    pub scratch: PathBuf,
    pub borrowed: Vec<PathBuf>,
    pub writes_as_another: bool,
}

impl Layer {
    /// Also returns the mount that the job is to have at the git directory's place.
    pub fn create(directory: &Path, note: Note, stage: &mut Stage) -> Result<(Self, PathBuf)> {
        let user = note.worker.ids;
        fs::create_dir_all(directory)?;
        for name in ["", "job", "base", "scratch"] {
            let own = directory.join("own").join(name);
            fs::create_dir(&own).and_then(|()| chown(&own, Some(user.uid), Some(user.gid)))?;
        }
        let layer = Self::mount(directory, note, stage)?;
        sys::as_user(user, || layer.fill())?;
        fs::write(directory.join(NOTE), serde_json::to_vec(&layer.note)?)?;
        let shown = stage.add_shared(mount::copy(mount::locate(&directory.join("own/job"))?)?)?;
        layer.lend_stores(&shown)?;
        Ok((layer, shown))
    }

    /// `None` if the job never got as far as to use it.
    pub fn reopen(directory: &Path, stage: &mut Stage) -> Result<Option<Self>> {
        let note = sys::if_found(fs::read(directory.join(NOTE)))?;
        let note = note.and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let layer = note.map(|note| Self::mount(directory, note, stage)).transpose()?;
        // Only a run that was killed can have left one.
        let entries = layer.iter().flat_map(|layer| WalkDir::new(&layer.base.0)).flatten();
        entries
            .filter(|entry| entry.path().extension().is_some_and(|ending| ending == "lock"))
            .try_for_each(|lock| fs::remove_file(lock.path()))?;
        Ok(layer)
    }

    /// Whether `name` in the private copy is where git keeps submodules. Each of those is a
    /// repository of its own, in which the job works in place.
    pub fn is_for_submodules(name: &Path) -> bool {
        let parts: Vec<_> = name.iter().map(|part| part.as_bytes()).collect();
        matches!(parts[..], [b"modules"] | [b"worktrees", _, b"modules"])
    }

    /// Those of the host's that exist.
    pub fn submodule_directories(&self) -> Vec<PathBuf> {
        let all = worktrees::of(&self.host).map(|worktree| worktree.join("modules"));
        let ours = |name: &PathBuf| {
            self.job.0.join(name).parent().is_some_and(|own| own.join("index").exists())
        };
        all.filter(|name| self.host.0.join(name).is_dir() && ours(name)).collect()
    }

    /// Whether the job works in the checkout of this worktree.
    pub(super) fn is_jobs(&self, worktree: &Path, side: &GitDir) -> bool {
        let Repository { common, own, .. } = &self.note.repository;
        worktree == own
            || worktrees::checkout(common, worktree, side).is_some_and(|top| self.can_write(&top))
    }

    pub(super) fn transfer(&self) -> Transfer<'_> {
        let Self { job, host, borrowed, scratch, note, .. } = self;
        let (hash, is_partial) = (note.repository.hash, note.repository.is_partial);
        Transfer { job, host, borrowed, scratch, hash, is_partial }
    }

    pub(super) fn can_write(&self, path: &Path) -> bool {
        self.note.writable.iter().any(|tree| path.starts_with(tree))
    }

    /// If the job sees only some of this worktree's files: the directories that it sees.
    pub(super) fn shown_of(&self, worktree: &Path) -> Option<Vec<Vec<u8>>> {
        let Repository { own, shown, .. } = &self.note.repository;
        let shown = shown.as_ref().filter(|_| worktree == own)?;
        Some(shown.iter().map(|path| path.as_os_str().as_bytes().into()).collect())
    }

    fn mount(directory: &Path, note: Note, stage: &mut Stage) -> Result<Self> {
        let own = |name: &str| mount::locate(&directory.join("own").join(name));
        let (host, writes_as_another) = tree::open_writable(&note.repository.common, &note.worker)?;
        mount::forbid_symlinks(&host)?;
        let borrowed = note.repository.borrowed.iter().map(|store| {
            let staged = stage.add(tree::open_read_only(store)?)?;
            hide_borrowing(&staged).map(|()| staged)
        });
        Ok(Self {
            borrowed: borrowed.collect::<Result<_>>()?,
            host: GitDir(stage.add(host)?),
            job: GitDir(stage.add(mount::copy_without_symlinks(own("job")?)?)?),
            base: GitDir(stage.add(mount::copy_without_symlinks(own("base")?)?)?),
            scratch: stage.add(mount::copy(own("scratch")?)?)?,
            note,
            writes_as_another,
        })
    }

    fn fill(&self) -> Result<()> {
        let Self { job, base, .. } = self;
        let name_of =
            |entry: &walkdir::DirEntry| entry.path().strip_prefix(&self.host.0).map(Path::to_owned);
        let entries = WalkDir::new(&self.host.0)
            .min_depth(1)
            .sort_by_key(|entry| entry.file_name() == "packed-refs");
        for entry in entries
            .into_iter()
            .filter_entry(|entry| name_of(entry).is_ok_and(|name| self.is_copied(&name)))
        {
            // The host's git may remove a file at any time.
            let Ok(entry) = entry else { continue };
            let name = name_of(&entry)?;
            sys::if_found(copy(&entry, &name, job, base))
                .with_context(|| format!("cannot copy {name:?}"))?;
        }
        let stores =
            (0..=self.borrowed.len()).map(|index| format!("../{HOSTS_STORES}/{index}/objects\n"));
        // A relative path also holds in a container, but Git LFS can follow only an absolute one.
        let for_lfs =
            format!("{}/{HOSTS_STORES}/0/objects\n", self.note.repository.common.display());
        let stores: String =
            stores.chain(self.host.0.join("lfs/objects").exists().then_some(for_lfs)).collect();
        job.append("objects/info/alternates".as_ref(), stores.as_bytes())?;
        fs::create_dir(job.0.join("objects/pack"))?;
        let Repository { own, hash, .. } = &self.note.repository;
        let (worktree, name) = (job.at(own), "index");
        if let Some((shown, bytes)) = self.shown_of(own).zip(worktree.read(name, index::MAX_BYTES)?)
        {
            let mut index = Index::parse(&bytes, *hash).context("cannot read the index")?;
            index.skip_all_but(&shown);
            let modified = worktree.0.join(name).metadata()?.modified()?;
            worktree.lock(name)?.commit_as_of(&index.to_bytes(*hash), modified)?;
        }
        Ok(())
    }

    fn is_copied(&self, name: &Path) -> bool {
        let parts: Vec<_> = name.iter().map(|part| part.as_bytes()).collect();
        match parts[..] {
            [b"objects" | b"lfs"] | [b"logs", b"refs", b"remotes"] => false,
            _ if Self::is_for_submodules(name) || name == HOSTS_STORES => false,
            [.., last] if last.ends_with(b".lock") => false,
            // Of the others, git needs to know only which branches they have checked out.
            [b"worktrees", _, last]
                if !matches!(last, b"HEAD" | b"commondir" | b"gitdir" | b"locked") =>
            {
                name.parent().is_some_and(|worktree| self.is_jobs(worktree, &self.host))
            }
            _ => true,
        }
    }

    /// Git LFS finds a borrowed store's large files beside it.
    fn lend_stores(&self, shown: &Path) -> Result<()> {
        let place = |index: usize, name| shown.join(format!("{HOSTS_STORES}/{index}/{name}"));
        let hosts = ["objects", "lfs/objects"].map(|name| (self.host.0.join(name), place(0, name)));
        let borrowed = self
            .borrowed
            .iter()
            .zip(1..)
            .map(|(store, index)| (store.clone(), place(index, "objects")));
        for (store, place) in hosts.into_iter().chain(borrowed).filter(|(store, _)| store.exists())
        {
            sys::as_user(self.note.worker.ids, || fs::create_dir_all(&place))?;
            mount::cover(mount::locate(&store)?, mount::locate(&place)?)?;
        }
        hide_borrowing(&place(0, "objects"))
    }
}

/// The paths in that list lead nowhere in a sandbox, and the stores that they name are lent too.
fn hide_borrowing(store: &Path) -> Result<()> {
    let Some(list) = sys::if_found(mount::locate(&store.join("info/alternates")))? else {
        return Ok(());
    };
    Ok(mount::cover(mount::locate(Stage::empty_file())?, list)?)
}

fn copy(
    entry: &walkdir::DirEntry,
    name: &Path,
    job: &GitDir,
    base: &GitDir,
) -> std::io::Result<()> {
    let (kind, jobs, bases) = (entry.file_type(), job.0.join(name), base.0.join(name));
    if kind.is_dir() {
        return fs::create_dir(jobs).and(fs::create_dir(bases));
    }
    if kind.is_symlink() {
        return symlink(fs::read_link(entry.path())?, jobs);
    }
    if !kind.is_file() {
        return Ok(());
    }
    // Git trusts an entry of the index by how much older its file is than the index.
    let modified = entry.path().metadata()?.modified()?;
    fs::copy(entry.path(), &jobs)?;
    if name.ends_with("config") || name.ends_with("config.worktree") {
        let text = super::read_file(&jobs, config::MAX_BYTES)?.unwrap_or_default();
        let clean = logins::take_out(&text).map_err(std::io::Error::other)?;
        clean.map(|clean| fs::write(&jobs, clean)).transpose()?;
    }
    File::open(&jobs)?.set_modified(modified)?;
    fs::copy(jobs, bases).map(drop)
}
