//! What has to be done to the writable trees of a job with Docker, once its processes are dead.
//!
//! It is noted in the state directory until it has worked, and a symlink beside the run's lock leads
//! there. So it is also done for a run that was killed or that a reboot has ended, and tried again if it fails.

use super::{STATE_EXTENSION, nosuid};
use crate::state::directory::CLEANUP_ENDING;
use anyhow::{Context, Result};
use egress_kernel::{SUBORDINATE_IDS, mount};
use egress_sys::{self as sys, Ids};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
    time::SystemTime,
};
use walkdir::WalkDir;

pub const NOT_SAFE: &str =
    "a job's files are not safe to use yet; the next run or teardown tries again";

/// Neither systemd nor shadow hands out any ID from here up to 2³¹.
const FIRST_SPARE_ID: u32 = 0x7000_0000;
const SPARE_RANGES: u16 = 4000;

#[derive(Serialize, Deserialize)]
pub struct WorkspaceCleanup {
    trees: Vec<PathBuf>,
    /// Of the host's IDs, the first for the containers' users other than root.
    pub first_id: u32,
    started: i64,
    /// The symlink that leads to this note for as long as its run has a lock.
    #[serde(default)]
    link: PathBuf,
}

impl WorkspaceCleanup {
    pub fn prepare(trees: Vec<PathBuf>, user: Ids, note: &Path) -> Result<Self> {
        let range = u32::from(u16::from_ne_bytes(sys::random()?) % SPARE_RANGES);
        // A file's times come from a coarser clock.
        let started = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() as i64 - 1;
        let first_id = FIRST_SPARE_ID + range * SUBORDINATE_IDS;
        let this = Self { trees, first_id, started, link: note.into() };
        let state_dir = fs::read_link(note.with_extension(STATE_EXTENSION))?;
        let lasting = state_dir.join(format!("{}{CLEANUP_ENDING}", sys::random_hex::<8>()?));
        symlink(&lasting, note)?;
        sys::write_atomically(&lasting, &serde_json::to_vec(&this)?, 0o600)?;
        // A daemon has to make set-ID files for its images, so seccomp cannot forbid that here.
        for tree in &this.trees {
            if tree.metadata()?.uid() != user.uid {
                nosuid::add(tree, note)?;
            }
        }
        Ok(this)
    }

    /// Does nothing if there is no such note.
    pub fn carry_out(note: &Path) -> Result<()> {
        if note.symlink_metadata().is_err() {
            return Ok(());
        }
        Self::read(note)?.iter().try_for_each(Self::disown_all)?;
        sys::if_found(note.canonicalize().and_then(fs::remove_file))?;
        sys::if_found(fs::remove_file(note))?;
        nosuid::remove_unneeded()
    }

    /// Carries out those of the runs that a reboot has ended.
    pub fn recover(state_dir: &Path) -> Result<()> {
        let entries =
            state_dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let notes = entries.filter(|path| path.to_string_lossy().ends_with(CLEANUP_ENDING));
        let recover = |note: PathBuf| {
            let is_abandoned = |one: &Self| {
                !fs::read_link(&one.link).is_ok_and(|own| own.file_name() == note.file_name())
            };
            if let Some(one) = Self::read(&note)?.filter(is_abandoned) {
                one.disown_all()?;
                sys::if_found(fs::remove_file(&note))?;
            }
            anyhow::Ok(())
        };
        notes.map(recover).fold(Ok(()), Result::and).context(NOT_SAFE)
    }

    fn read(note: &Path) -> Result<Option<Self>> {
        let bytes = sys::if_found(fs::read(note))?;
        Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
    }

    fn disown_all(&self) -> Result<()> {
        let present = self.trees.iter().filter(|tree| tree.exists());
        present.map(|tree| self.disown(tree)).fold(Ok(()), Result::and)
    }

    /// Gives the files of their other users to the owner of `tree`. No file that the job has
    /// touched keeps a set-ID bit or a capability, since in a tree of root's those would be real.
    fn disown(&self, tree: &Path) -> Result<()> {
        let owner = tree.metadata()?;
        let is_spare = |id: u32| (self.first_id..self.first_id + SUBORDINATE_IDS).contains(&id);
        let disown = |path: &Path, found: fs::Metadata| {
            if is_spare(found.uid()) || is_spare(found.gid()) {
                let parent = mount::locate(path.parent().unwrap_or(path))?;
                let place = sys::path_of(&parent).join(path.file_name().unwrap_or_default());
                lchown(place, Some(owner.uid()), Some(owner.gid()))?;
            }
            if found.is_file() && found.ctime() >= self.started {
                let file = mount::locate(path)?;
                let place = sys::path_of(&file);
                // It fails if there is none.
                let _ = rustix::fs::removexattr(&place, "security.capability");
                if found.mode() & 0o6000 != 0 {
                    fs::set_permissions(place, Permissions::from_mode(found.mode() & 0o777))?;
                }
            }
            io::Result::Ok(())
        };
        let outcomes = WalkDir::new(tree).into_iter().map(|entry| {
            entry.map_err(io::Error::from).and_then(|entry| disown(entry.path(), entry.metadata()?))
        });
        let failure = outcomes
            .filter_map(Result::err)
            .filter(|error| error.kind() != io::ErrorKind::NotFound)
            .last();
        failure
            .map_or(Ok(()), |error| Err(io::Error::from(error.kind())))
            .with_context(|| format!("cannot check all that containers left in {tree:?}"))
    }
}
