//! The log's older files, `audit.log.1` and so on.
//!
//! Only the holder of the lock on the directory `rotation` changes them. A new set of them is put
//! together in `rotation/new`, and counts from when that is renamed to `rotation/ready`. Whoever next
//! has the lock finishes what a kill has cut short.

use crate::{directory::Directory, log};
use egress_policy::Rotation;
use egress_sys::if_found;
use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

pub const ROTATION_NAME: &str = "rotation";
/// There is one file more than is kept, from a rotation until the log has been thinned.
pub const MAX_AGE: u32 = Rotation::MAX_KEPT + 1;

const NEW: &str = "rotation/new";
const READY: &str = "rotation/ready";

pub struct Archive {
    directory: Arc<Directory>,
    _locked: File,
}

/// A set of files that is to take the place of those that there are.
pub struct Replacement<'a> {
    archive: &'a Archive,
    /// They are numbered from 0, the oldest first.
    count: u32,
}

/// While this is so, the older files are neither the old set nor the new one.
pub fn is_being_replaced(directory: &Directory) -> bool {
    directory.path(READY).exists()
}

impl Archive {
    pub fn lock(directory: Arc<Directory>) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory.path(ROTATION_NAME))?;
        let locked = File::open(directory.path(ROTATION_NAME))?;
        locked.lock()?;
        let archive = Self { directory, _locked: locked };
        if_found(fs::remove_dir_all(archive.directory.path(NEW)))?;
        archive.put_in_place().map(|()| archive)
    }

    /// The oldest first.
    pub fn files(&self) -> Vec<PathBuf> {
        (1..=MAX_AGE).rev().map(|age| self.path(age)).filter(|path| path.exists()).collect()
    }

    /// Makes the current file the newest of them.
    pub fn take_in_current(&self) -> io::Result<()> {
        let free = (1..MAX_AGE).find(|age| !self.path(*age).exists()).unwrap_or(MAX_AGE);
        // The oldest go first, so that a reader who opens the newest first misses none.
        (0..free).rev().try_for_each(|age| fs::rename(self.path(age), self.path(age + 1)))
    }

    pub fn replacement(&self) -> io::Result<Replacement<'_>> {
        DirBuilder::new().mode(0o700).create(self.directory.path(NEW))?;
        Ok(Replacement { archive: self, count: 0 })
    }

    fn put_in_place(&self) -> io::Result<()> {
        if !is_being_replaced(&self.directory) {
            return Ok(());
        }
        let ready = |age: u32| self.directory.path(READY).join(log::name(age));
        let ages: Vec<_> = (1..=MAX_AGE).filter(|age| ready(*age).exists()).collect();
        // The oldest is moved last, so it tells how many there are to be for as long as any is left.
        let surplus = ages.last().into_iter().flat_map(|oldest| oldest + 1..=MAX_AGE);
        remove_existing(surplus.map(|age| self.path(age)))?;
        ages.iter().try_for_each(|age| fs::rename(ready(*age), self.path(*age)))?;
        // Renaming one link of a file onto another leaves both.
        remove_existing(ages.into_iter().map(ready))?;
        fs::remove_dir(self.directory.path(READY))
    }

    fn path(&self, age: u32) -> PathBuf {
        self.directory.path(&log::name(age))
    }
}

impl Replacement<'_> {
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Adds a file as it is.
    pub fn keep(&mut self, file: &Path) -> io::Result<()> {
        fs::hard_link(file, self.archive.directory.path(&self.next_name()))
    }

    /// Adds an empty one.
    pub fn create(&mut self) -> io::Result<File> {
        self.archive.directory.create(&self.next_name(), true)
    }

    /// It may have up to [`MAX_AGE`] files.
    pub fn commit(mut self) -> io::Result<()> {
        // A set with no file would look like one that has been put in place.
        if self.count == 0 {
            self.create()?;
        }
        let new = self.archive.directory.path(NEW);
        for number in 0..self.count {
            fs::rename(new.join(number.to_string()), new.join(log::name(self.count - number)))?;
        }
        File::open(&new)?.sync_all()?;
        fs::rename(&new, self.archive.directory.path(READY))?;
        self.archive.put_in_place()
    }

    fn next_name(&mut self) -> String {
        self.count += 1;
        format!("{NEW}/{}", self.count - 1)
    }
}

/// What was not committed must not take up room.
impl Drop for Replacement<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.archive.directory.path(NEW));
    }
}

fn remove_existing(paths: impl Iterator<Item = PathBuf>) -> io::Result<()> {
    paths.filter(|path| path.exists()).try_for_each(fs::remove_file)
}
