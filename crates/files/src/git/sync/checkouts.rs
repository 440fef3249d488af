//! A round's work on what each worktree has for itself: its `HEAD`, its index and its log.

use super::{Direction, Round, Versions, files::Change};
use crate::git::{
    directory::{Busy, GitDir},
    index::{self, Index},
    refs::{Packed, Target},
    state, worktrees,
};
use anyhow::{Context, Result, ensure};
use egress_sys as sys;
use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

pub enum Checkout {
    Kept(Box<Kept>),
    /// The job has removed this worktree.
    Removed(PathBuf),
    /// The job made it outside its writable trees, so it ends with the job. This is its `HEAD`.
    Temporary(PathBuf, Option<Target>),
}

pub struct Kept {
    worktree: PathBuf,
    head: Versions<Option<Target>>,
    /// `None` if all three files are the same.
    index: Option<Indexes>,
    /// The job's new entries.
    log: Vec<u8>,
}

struct Indexes {
    bytes: Versions<Option<Vec<u8>>>,
    parsed: Versions<Index>,
    /// Of the older of the host's and the job's.
    modified: SystemTime,
}

impl Round<'_> {
    pub(super) fn read_checkouts(&mut self, files: &mut Vec<Change>) -> Result<Vec<Checkout>> {
        let layer = self.layer;
        let mut checkouts = Vec::new();
        for worktree in
            worktrees::of(&layer.base).chain(worktrees::of(&layer.job)).collect::<BTreeSet<_>>()
        {
            let mut head = Versions::read(layer, |side| side.loose_ref(&worktree.join("HEAD")))?;
            // `git worktree add` starts with this.
            head.job.take_if(|target| target.object() == Some(layer.note.repository.hash.zero()));
            let is_new = !layer.base.0.join(&worktree).exists();
            let is_jobs = layer.is_jobs(&worktree, if is_new { &layer.job } else { &layer.host });
            if head.job != head.base && (is_jobs || is_new) {
                self.require(head.job.as_ref());
            }
            let is_taken = is_new && head.host.is_some() && !layer.is_jobs(&worktree, &layer.host);
            checkouts.push(match head.job {
                Some(_) if is_jobs && !is_taken && (is_new || head.host.is_some()) => {
                    Checkout::Kept(self.read_checkout(worktree, head, files)?.into())
                }
                Some(_) if is_new => Checkout::Temporary(worktree, head.job),
                None if is_jobs
                    && !layer.job.0.join(&worktree).exists()
                    && worktree != layer.note.repository.own =>
                {
                    Checkout::Removed(worktree)
                }
                _ => continue,
            });
        }
        Ok(checkouts)
    }

    fn read_checkout(
        &mut self,
        worktree: PathBuf,
        head: Versions<Option<Target>>,
        files: &mut Vec<Change>,
    ) -> Result<Kept> {
        for name in state::OF_WORKTREE {
            self.read_files(&worktree.join(name), true, files)?;
        }
        for name in state::OF_WORKTREE_TEXTS {
            self.read_files(&worktree.join(name), false, files)?;
        }
        if worktrees::checkout(&self.layer.note.repository.common, &worktree, &self.layer.job)
            .is_some_and(|top| self.layer.can_write(&top))
        {
            self.read_files(&worktree.join("gitdir"), false, files)?;
        }
        let Versions { base, host, job } =
            self.read_file(&worktree.join("logs/HEAD"), state::MAX_BYTES)?;
        let [base, host, job] = [base, host, job].map(Option::unwrap_or_default);
        let log = state::new_lines([&base, &host], &job);
        self.wish_for(&log);
        let index = self.read_indexes(&worktree)?;
        Ok(Kept { worktree, head, index, log })
    }

    fn read_indexes(&mut self, worktree: &Path) -> Result<Option<Indexes>> {
        let (name, hash) = (worktree.join("index"), self.layer.note.repository.hash);
        let time =
            |side: &GitDir| side.0.join(&name).metadata().and_then(|found| found.modified()).ok();
        let modified = time(&self.layer.host).into_iter().chain(time(&self.layer.job)).min();
        let bytes = self.read_file(&name, index::MAX_BYTES)?;
        let Some(modified) = modified
            .filter(|_| !(bytes.job == bytes.base && (self.has_ended || bytes.is_settled())))
        else {
            return Ok(None);
        };
        let parse = |bytes: &Option<Vec<u8>>| {
            bytes.as_ref().map_or(Ok(Index::default()), |bytes| Index::parse(bytes, hash))
        };
        let read = || {
            anyhow::Ok(Versions {
                base: parse(&bytes.base)?,
                host: parse(&bytes.host)?,
                job: parse(&bytes.job)?,
            })
        };
        let mut parsed =
            match read().context("the index was not brought to the host; run `git reset` there") {
                Ok(parsed) => parsed,
                Err(error) => {
                    if self.has_ended {
                        self.note(format!("{error:#}"));
                    }
                    return Ok(None);
                }
            };
        if let Some(shown) = self.layer.shown_of(worktree) {
            parsed.job.unskip(&shown, &parsed.base);
        }
        self.wanted.optional.extend(parsed.job.objects_beyond(&parsed.base));
        Ok(Some(Indexes { bytes, parsed, modified }))
    }

    pub(super) fn merge_checkout(&mut self, checkout: Checkout) -> Result<()> {
        let layer = self.layer;
        match checkout {
            Checkout::Removed(worktree) => {
                for side in [&layer.host, &layer.base] {
                    sys::if_found(fs::remove_dir_all(side.0.join(&worktree)))?;
                }
                Ok(())
            }
            Checkout::Temporary(worktree, Some(Target::Object(id)))
                if self.has_ended && !self.wanted.complete.contains(&id) =>
            {
                let head = Some(Target::Object(id));
                self.keep_apart(&worktree, head.as_ref(), "was a worktree that ended with the job")
            }
            Checkout::Temporary(..) => Ok(()),
            Checkout::Kept(kept) => {
                let Kept { worktree, head, index, log } = *kept;
                if head.base.is_none() && head.host.is_none() {
                    fs::write(layer.host.0.join(&worktree).join("commondir"), "../..\n")?;
                }
                let settings = self.merge_settings(&worktree.join("config.worktree"));
                let head = self.merge_head(&worktree.join("HEAD"), &head);
                let index = index.map_or(Ok(()), |index| self.merge_index(&worktree, index));
                if !log.is_empty() {
                    layer.host.append(&worktree.join("logs/HEAD"), &log)?;
                }
                settings.and(head).and(index)
            }
        }
    }

    fn merge_head(&mut self, name: &Path, head: &Versions<Option<Target>>) -> Result<()> {
        let set = |side: &GitDir, old: &Option<Target>, new: &Option<Target>| {
            side.set_ref(name, old.as_ref(), new.as_ref(), &mut Packed::default())
        };
        let agreed = match head.direction() {
            Direction::Neither => &head.job,
            Direction::ToHost => {
                set(&self.layer.host, &head.host, &head.job).map(|()| &head.job)?
            }
            Direction::ToJob if self.has_ended => return Ok(()),
            Direction::ToJob => set(&self.layer.job, &head.job, &head.host).map(|()| &head.host)?,
            Direction::Conflict => {
                return self.keep_apart(
                    "detached".as_ref(),
                    head.job.as_ref(),
                    "is where the job's HEAD was when the host's moved",
                );
            }
        };
        if head.base == *agreed { Ok(()) } else { set(&self.layer.base, &head.base, agreed) }
    }

    fn merge_index(
        &mut self,
        worktree: &Path,
        Indexes { bytes, parsed, modified }: Indexes,
    ) -> Result<()> {
        let (name, hash) = (worktree.join("index"), self.layer.note.repository.hash);
        let write = |side: &GitDir, before: &Option<Vec<u8>>, index: &Index| {
            let lock = side.lock(&name)?;
            ensure!(side.read(&name, index::MAX_BYTES)? == *before, Busy(name.clone()));
            lock.commit_as_of(&index.to_bytes(hash), modified)
        };
        let mut merged = Index::merge(&parsed.base, &parsed.host, &parsed.job, self.has_ended);
        if merged.host != parsed.host {
            write(&self.layer.host, &bytes.host, &merged.host)?;
        }
        if !self.has_ended && merged.job != parsed.job {
            if let Some(shown) = self.layer.shown_of(worktree) {
                merged.job.skip_all_but(&shown);
            }
            write(&self.layer.job, &bytes.job, &merged.job)?;
        }
        if merged.base == parsed.base {
            Ok(())
        } else {
            write(&self.layer.base, &bytes.base, &merged.base)
        }
    }
}
