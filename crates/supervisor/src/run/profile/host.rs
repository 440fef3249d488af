//! Reads the files that a profile names, with their owner's rights.

use crate::run::{
    Job,
    view::toolchains::{Places, is_within},
};
use anyhow::Result;
use egress_config::profile::Setting;
use egress_sys::{self as sys, Ids};
use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};
use zeroize::Zeroizing;

/// Claude Code keeps each project's history in its file.
const MAX_SETTINGS_BYTES: u64 = 64 << 20;
const MAX_COPIED_BYTES: u64 = 1 << 20;

pub struct HostFiles<'a> {
    places: Places<'a>,
    moved: &'a BTreeMap<String, String>,
    pub owner: Ids,
    /// An earlier job may have made the symlinks in these.
    writable: &'a [PathBuf],
    /// The files whose problem has been told.
    reported: RefCell<BTreeSet<PathBuf>>,
}

impl<'a> HostFiles<'a> {
    pub fn new(
        job: &'a Job,
        moved: &'a BTreeMap<String, String>,
        home: &'a Path,
        owner: Ids,
        writable: &'a [PathBuf],
    ) -> Self {
        let places = Places { home, environment: &job.environment };
        Self { places, moved, owner, writable, reported: RefCell::default() }
    }

    /// The job is not given the variables that move a program's files, so it has them at their usual place.
    pub fn jobs_path(&self, written: &str) -> Option<PathBuf> {
        self.places.expand(written)
    }

    /// Returns the real path of the host's file, if it has one.
    pub fn find(&self, written: &str) -> Option<PathBuf> {
        let moved = self.moved.iter().find_map(|(usual, moved)| {
            let rest = Path::new(written).strip_prefix(usual).ok()?;
            Some(self.places.expand(moved)?.iter().chain(rest).collect())
        });
        self.follow(&moved.or_else(|| self.places.expand(written))?)
    }

    pub fn settings(&self, written: &str) -> Option<Setting> {
        let path = self.find(written)?;
        let text = self.read(&path, MAX_SETTINGS_BYTES).filter(|text| !text.trim().is_empty())?;
        self.unless_failed(&path, Setting::parse(written.as_ref(), &text))
    }

    pub fn text(&self, path: &Path) -> Option<Zeroizing<String>> {
        self.read(path, MAX_COPIED_BYTES)
    }

    /// Returns the directories of the skills that the symlinks in `directory` lead to.
    pub fn linked_skills(&self, directory: &Path) -> Vec<PathBuf> {
        let entries = directory.read_dir().into_iter().flatten().flatten();
        let links = entries.map(|entry| entry.path()).filter(|path| path.is_symlink());
        let targets = links.filter_map(|link| self.follow(&link));
        targets
            .filter(|real| real.join("SKILL.md").is_file() && !self.places.home.starts_with(real))
            .collect()
    }

    fn follow(&self, path: &Path) -> Option<PathBuf> {
        let (real, links) = sys::as_user(self.owner, || path.exists().then(|| sys::trace(path)))??;
        let planted = links.iter().find(|(link, _)| is_within(link, self.writable));
        let outcome = planted.map_or(Ok(real), |(link, _)| {
            Err(anyhow::anyhow!("{link:?} is a symlink that a job can change"))
        });
        self.unless_failed(path, outcome)
    }

    fn read(&self, path: &Path, max_bytes: u64) -> Option<Zeroizing<String>> {
        let text = sys::as_user(self.owner, || sys::read_text(path, max_bytes));
        self.unless_failed(path, text.map(Zeroizing::new))
    }

    fn unless_failed<T>(&self, path: &Path, outcome: Result<T>) -> Option<T> {
        let tell = |error| {
            if self.reported.borrow_mut().insert(path.into()) {
                sys::warn(format_args!("the job gets nothing of {path:?}: {error}"));
            }
        };
        outcome.map_err(tell).ok()
    }
}
