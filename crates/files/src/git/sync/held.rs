//! The files whose changes are held back from the host, though git has them.
//!
//! The host's git would take its older copy for a change, and `git commit -a` would undo the job's
//! commit. So the index records that copy as checked, which lasts until the user touches it. A file
//! that the host lacks is marked as left out, as in a sparse checkout.

use crate::git::{
    Layer,
    directory::GitDir,
    ids::{Hash, ObjectId},
    index::{self, Index},
    worktrees,
};
use anyhow::Result;
use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::Metadata,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// In the host's git directory, the paths that have been so recorded, each ended by a zero byte.
const LIST: &str = "egress-held";
const MAX_LISTED: usize = 1000;

/// The names of some contents, in each kind of repository.
#[derive(Clone)]
pub struct Blob([Option<ObjectId>; 2]);

/// A file of which the job has another version than the host.
#[derive(Clone)]
pub struct HeldFile {
    pub path: PathBuf,
    pub jobs: Blob,
    pub hosts: Option<(Blob, Metadata)>,
}

impl Blob {
    pub fn new(text: &[u8]) -> Self {
        Self([Hash::Sha1, Hash::Sha256].map(|hash| hash.of_blob(text)))
    }

    fn id(&self, hash: Hash) -> Option<ObjectId> {
        self.0.into_iter().flatten().find(|id| id.as_bytes().len() == hash.bytes())
    }
}

impl Layer {
    /// Call it once all is merged. Returns what the user is to be told.
    pub fn excuse_hosts_copies(&self, files: &[HeldFile]) -> Result<Vec<String>> {
        let hash = self.note.repository.hash;
        let (mut excused, mut edited) = (BTreeSet::new(), BTreeSet::new());
        let paths: Vec<_> = files.iter().map(|file| &*file.path).collect();
        self.change_indexes(&self.host, &paths, |index, number, name| {
            let HeldFile { path, jobs, hosts } = &files[number];
            if index.id_of(name).is_none_or(|id| Some(id) != jobs.id(hash)) {
                return false;
            }
            match hosts {
                None => index.set_skipped(name, true),
                // Git overwrites what it takes for unchanged, so that must be no edit of the user's.
                Some((blob, found))
                    if blob.id(hash).is_some_and(|id| self.transfer().host_has(id)) =>
                {
                    index.record(name, found)
                }
                Some(_) => {
                    edited.insert(path.clone());
                    return false;
                }
            }
            excused.insert(path.clone())
        })?;
        let quoted = |paths: &BTreeSet<PathBuf>| {
            paths.iter().map(|path| format!("{path:?}")).collect::<Vec<_>>().join(" ")
        };
        let mut notes = Vec::new();
        if !excused.is_empty() {
            let all: BTreeSet<_> =
                excused.iter().cloned().chain(self.excused()).take(MAX_LISTED).collect();
            let list: Vec<_> =
                all.iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"]).collect();
            self.host.lock(LIST)?.commit(&list.concat())?;
            notes.push(format!(
                "git has the job's version of what was held back, and does not count your older copy as a change; to take the job's, run `git update-index --no-skip-worktree {0} && rm -f {0} && git restore {0}`",
                quoted(&excused)
            ));
        }
        if !edited.is_empty() {
            notes.push(format!(
                "git has the job's version of what you have edited too, and committing yours would undo it; compare them with `git diff {}`",
                quoted(&edited)
            ));
        }
        Ok(notes)
    }

    /// The paths at which an earlier job's version may be in the index.
    pub fn excused(&self) -> Vec<PathBuf> {
        let list = self.host.read(LIST, index::MAX_BYTES).ok().flatten().unwrap_or_default();
        let paths = list.split(|byte| *byte == 0).filter(|path| !path.is_empty());
        paths.map(|path| OsStr::from_bytes(path).into()).take(MAX_LISTED).collect()
    }

    /// Has the job's git see those as the host's does. Each comes with the host's file and the job's.
    pub fn excuse_jobs_copies(
        &self,
        files: &[(PathBuf, Option<Metadata>, Option<Metadata>)],
    ) -> Result<()> {
        let paths: Vec<_> = files.iter().map(|(path, ..)| &**path).collect();
        self.change_indexes(&self.job, &paths, |index, number, name| {
            match &files[number] {
                (_, Some(hosts), Some(jobs))
                    if jobs.modified().ok() == hosts.modified().ok()
                        && index.has_recorded(name, hosts) =>
                {
                    index.record(name, jobs)
                }
                // A kept home has the file, and the job can go on to change it.
                (_, hosts, Some(_)) if hosts.as_ref().is_none_or(|hosts| hosts.len() == 0) => {
                    index.set_skipped(name, false)
                }
                _ => return false,
            }
            true
        })
    }

    /// `change` gets the place of each of `paths` and its name in the index, and says whether it changed that.
    fn change_indexes(
        &self,
        side: &GitDir,
        paths: &[&Path],
        mut change: impl FnMut(&mut Index, usize, &[u8]) -> bool,
    ) -> Result<()> {
        let repository = &self.note.repository;
        for worktree in worktrees::of(side) {
            let top = if worktree == repository.own {
                Some(repository.top.clone())
            } else {
                worktrees::checkout(&repository.common, &worktree, side)
            };
            let Some(top) = top.filter(|top| paths.iter().any(|path| path.starts_with(top))) else {
                continue;
            };
            let name = worktree.join("index");
            let lock = side.lock(&name)?;
            let bytes = side.read(&name, index::MAX_BYTES)?.unwrap_or_default();
            let Ok(mut index) = Index::parse(&bytes, repository.hash) else { continue };
            // Git checks the contents of a file that is as new as the index, so that gets a later time.
            index.distrust_since(side.0.join(&name).metadata()?.modified()?);
            let mut changed = false;
            for (number, path) in paths.iter().enumerate() {
                let Ok(relative) = path.strip_prefix(&top) else { continue };
                changed |= change(&mut index, number, relative.as_os_str().as_bytes());
            }
            if changed {
                lock.commit(&index.to_bytes(repository.hash))?;
            }
        }
        Ok(())
    }
}
