//! Carries changes both ways between the host's git directory and the job's.
//!
//! Each ref, file, setting and entry of the index is compared with what both sides last agreed
//! on. Where both have changed it the host's counts, and a commit of the job's gets another name.

mod checkouts;
mod files;
mod held;
mod references;

pub use held::{Blob, HeldFile};

use self::files::COMMON;
use super::{
    Layer,
    directory::{Busy, GitDir},
    ids::ObjectId,
    objects::Wanted,
    refs::Target,
    state, worktrees,
};
use anyhow::{Context, Result};
use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::Path,
    time::Duration,
};

/// At the end of a job, the host's git gets this long to let go of a lock.
const LOCK_WAITS: u32 = 50;
const LOCK_WAIT: Duration = Duration::from_millis(100);
const MAX_BYTES: u64 = 512 << 20;
/// So that many empty files count too.
const MIN_FILE_BYTES: u64 = 4096;
const MAX_NOTES: usize = 100;

pub struct Synchronizer {
    pub layer: Layer,
    /// Of both sides, when they last had nothing to carry over.
    settled: Option<u64>,
    /// Of both sides, when a try last failed. They are not tried again until they change.
    failed: Option<u64>,
    /// What the user is to be told at the end.
    notes: BTreeSet<String>,
}

/// One comparison of the two sides.
struct Round<'a> {
    layer: &'a Layer,
    /// Once the job has ended, only the host's side is written.
    has_ended: bool,
    notes: &'a mut BTreeSet<String>,
    wanted: Wanted,
    /// How much more of the job's files it may hold in memory.
    room: u64,
}

/// One thing as the base, the host and the job have it.
struct Versions<T> {
    base: T,
    host: T,
    job: T,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    /// Both sides are the same, and the base may lag.
    Neither,
    ToHost,
    ToJob,
    Conflict,
}

impl<T: PartialEq> Versions<T> {
    fn read(layer: &Layer, read: impl Fn(&GitDir) -> Result<T>) -> Result<Self> {
        Ok(Self { base: read(&layer.base)?, host: read(&layer.host)?, job: read(&layer.job)? })
    }

    fn is_settled(&self) -> bool {
        self.base == self.host && self.base == self.job
    }

    fn direction(&self) -> Direction {
        match (self.host == self.base, self.job == self.base) {
            _ if self.host == self.job => Direction::Neither,
            (true, _) => Direction::ToHost,
            (_, true) => Direction::ToJob,
            _ => Direction::Conflict,
        }
    }
}

impl Synchronizer {
    pub fn new(layer: Layer) -> Self {
        Self { layer, settled: None, failed: None, notes: BTreeSet::new() }
    }

    /// Call it every so often while the job runs. What fails here fails again at the end, and is told then.
    pub fn tick(&mut self) {
        let state = Some(fingerprint(&self.layer));
        if state == self.settled || state == self.failed {
            return;
        }
        match self.round(false) {
            Ok(()) => self.settled = state,
            Err(error) if error.is::<Busy>() => {}
            Err(_) => self.failed = state,
        }
    }

    /// Call it once the job has no process left. Returns what the user is to be told.
    pub fn finish(&mut self, held_files: &[HeldFile]) -> Result<BTreeSet<String>> {
        let mut attempt = || {
            self.round(true)?;
            self.layer.excuse_hosts_copies(held_files).map(|notes| self.notes.extend(notes))
        };
        let mut outcome = attempt();
        for _ in 0..LOCK_WAITS {
            if !outcome.as_ref().is_err_and(|error| error.is::<Busy>()) {
                break;
            }
            std::thread::sleep(LOCK_WAIT);
            outcome = attempt();
        }
        let common = &self.layer.note.repository.common;
        outcome.with_context(|| format!("cannot bring all of the job's work to {common:?}"))?;
        Ok(std::mem::take(&mut self.notes))
    }

    fn round(&mut self, has_ended: bool) -> Result<()> {
        let wanted = Wanted::default();
        Round { layer: &self.layer, has_ended, notes: &mut self.notes, wanted, room: MAX_BYTES }
            .run()
    }
}

impl Round<'_> {
    /// What refers to objects is read before they are brought, and written after.
    fn run(mut self) -> Result<()> {
        let refs = self.read_refs()?;
        if !self.is_same_repository() {
            return self.keep_branches_apart(refs);
        }
        let mut files = self.read_common_files()?;
        let checkouts = self.read_checkouts(&mut files)?;
        self.bring_objects()?;
        // A job that is removing its git directory has not chosen to delete each branch in it.
        anyhow::ensure!(self.is_same_repository(), Busy("HEAD".into()));
        // One locked file holds up none of the others.
        let mut outcome = self.merge_settings("config".as_ref());
        for change in &files {
            outcome = outcome.and(self.merge_file(change));
        }
        outcome = outcome.and(self.merge_refs(&refs));
        for checkout in checkouts {
            outcome = outcome.and(self.merge_checkout(checkout));
        }
        if self.has_ended {
            self.note_held_files();
            if let Err(error) = self.layer.transfer().bring_other_commits(&self.wanted) {
                self.note(format!(
                    "some commits of the job's that no ref reaches were left behind: {error:#}"
                ));
            }
        }
        outcome
    }

    /// After `rm -r .git`, it is not.
    fn is_same_repository(&self) -> bool {
        ["HEAD", "config", "refs", "objects/info/alternates"]
            .iter()
            .all(|name| self.layer.job.0.join(name).exists())
    }

    fn read_file(&mut self, name: &Path, max_bytes: u64) -> Result<Versions<Option<Vec<u8>>>> {
        let versions = Versions::read(self.layer, |side| side.read(name, max_bytes))?;
        let bytes = versions.job.as_ref().map_or(0, |text| MIN_FILE_BYTES.max(text.len() as u64));
        self.room = self
            .room
            .checked_sub(bytes)
            .context("the job's git directory has too many or too large files")?;
        Ok(versions)
    }

    fn require(&mut self, target: Option<&Target>) {
        self.wanted.required.extend(target.and_then(Target::object));
    }

    fn wish_for(&mut self, text: &[u8]) {
        self.wanted.optional.extend(ObjectId::all_in(text));
    }

    fn bring_objects(&mut self) -> Result<()> {
        self.layer.transfer().bring_large_files()?;
        self.layer.transfer().bring(&self.wanted)
    }

    fn note(&mut self, text: String) {
        if self.notes.len() < MAX_NOTES {
            self.notes.insert(text);
        }
    }
}

/// Changes whenever something does that a round would read.
fn fingerprint(layer: &Layer) -> u64 {
    let mut hasher = DefaultHasher::new();
    for side in [&layer.host, &layer.job] {
        let own = worktrees::of(side).flat_map(|worktree| {
            let names = ["HEAD", "config.worktree", "gitdir", "index", "logs/HEAD"];
            let all = names.into_iter().chain(state::OF_WORKTREE).chain(state::OF_WORKTREE_TEXTS);
            all.map(move |name| worktree.join(name))
        });
        let common = ["config", "packed-refs"].into_iter().chain(COMMON).map(Into::into);
        for name in own.chain(common).chain(side.files("refs").map(|(name, _)| name)) {
            if let Ok(found) = side.0.join(&name).symlink_metadata() {
                (name, found.ino(), found.len(), found.ctime(), found.ctime_nsec())
                    .hash(&mut hasher);
            }
        }
    }
    hasher.finish()
}
