//! Where the journals of one state directory are, and what becomes of those that are left behind.

use crate::{Store, directory::Directory, journal::Journal, log::Log};
use anyhow::{Context, Result};
use egress_policy::Rotation;
use egress_sys::if_found;
use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

/// A number follows it.
pub const JOURNAL_PREFIX: &str = "journal.";

/// Whoever adopts a journal may not know the config, and so leaves rotation to the next writer.
const NO_ROTATION: Rotation = Rotation { max_mib: u32::MAX, keep: Rotation::MAX_KEPT };

pub struct Journals {
    directory: Arc<Directory>,
    /// A directory in memory, for when the state directory has no room for a journal.
    spare: PathBuf,
    /// Several state directories may share that one.
    spare_prefix: String,
    is_trusted: bool,
}

impl Journals {
    pub fn new(state_dir: &Path, spare: &Path) -> io::Result<Self> {
        let directory = Directory::open(state_dir)?;
        let found = directory.path("").metadata()?;
        Ok(Self {
            directory: directory.into(),
            spare: spare.into(),
            spare_prefix: format!("{JOURNAL_PREFIX}{}-{}.", found.dev(), found.ino()),
            is_trusted: found.uid() == rustix::process::geteuid().as_raw()
                && found.mode() & 0o022 == 0,
        })
    }

    /// A store with a new journal.
    pub fn open_store(&self, rotation: Rotation) -> Result<Store> {
        let log = Log::open(self.directory.clone(), rotation)?;
        let journal = Journal::create(&self.directory.path(""), JOURNAL_PREFIX, log.place())
            .or_else(|_| {
                fs::create_dir_all(&self.spare)?;
                Journal::create(&self.spare, &self.spare_prefix, log.place())
            })
            .with_context(|| {
                let spare = self.spare.display();
                format!("there is no room for its journal, there or in {spare}; free some space")
            })?;
        Ok(Store::new(self.directory.clone(), log, journal))
    }

    /// Logs what a supervisor could not, because it was killed or ended on a full disk.
    pub fn recover(&self) -> Result<()> {
        if !self.is_trusted {
            return Ok(());
        }
        let places =
            [(&self.directory.path(""), JOURNAL_PREFIX), (&self.spare, &*self.spare_prefix)];
        let mut outcome = Ok(());
        for (directory, prefix) in places {
            for entry in if_found(fs::read_dir(directory))?.into_iter().flatten() {
                let name = entry?.file_name().to_string_lossy().into_owned();
                if name.strip_prefix(prefix).is_some_and(|number| number.parse::<u32>().is_ok()) {
                    let recovered = self.recover_one(&directory.join(&name));
                    outcome = outcome.and(recovered.context(name));
                }
            }
        }
        outcome
    }

    fn recover_one(&self, path: &Path) -> Result<()> {
        let Some(journal) = Journal::adopt(path)? else { return Ok(()) };
        let log = Log::open(self.directory.clone(), NO_ROTATION)?;
        let mut store = Store::adopt(self.directory.clone(), log, journal)?;
        store.finish().map_err(|error| anyhow::anyhow!("{error}; {}", store.describe_backlog()))
    }
}
