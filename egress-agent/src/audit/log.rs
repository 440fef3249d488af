//! The log's files, which several supervisors may share.

use super::directory::Directory;
use crate::{config::Rotation, sys::if_found};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
};

pub const LOG_NAME: &str = "audit.log";

pub struct Log {
    directory: Arc<Directory>,
    file: File,
    /// Where this process left the file.
    end: u64,
    pub rotation: Rotation,
}

/// 0 is the current file, and each rotation makes a file one older.
pub(super) fn name(age: u32) -> String {
    if age == 0 { LOG_NAME.into() } else { format!("{LOG_NAME}.{age}") }
}

impl Log {
    pub fn open(directory: Arc<Directory>, rotation: Rotation) -> io::Result<Self> {
        Ok(Self { file: directory.create(LOG_NAME, true)?, directory, end: 0, rotation })
    }

    /// Appends all of `lines` or, as on a full disk, none.
    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        loop {
            self.file.lock()?;
            let appended = self.append_if_current(lines);
            if self.file.unlock().and(appended)? {
                return Ok(());
            }
            (self.file, self.end) = (self.directory.create(LOG_NAME, true)?, 0);
        }
    }

    /// False if the file has been rotated away, by this call or by anyone else.
    fn append_if_current(&mut self, lines: &[u8]) -> io::Result<bool> {
        let current = if_found(self.directory.path(LOG_NAME).symlink_metadata())?;
        let own = self.file.metadata()?;
        if current.is_none_or(|current| current.ino() != own.ino()) {
            return Ok(false);
        }
        let size = own.len();
        if size > 0 && size + lines.len() as u64 > u64::from(self.rotation.max_mib) << 20 {
            return self.rotate().map(|()| false);
        }
        // A power cut can leave a torn line, which must not spoil the next one too.
        let mut last = [b'\n'];
        if size > 0 && size != self.end {
            self.file.read_exact_at(&mut last, size - 1)?;
        }
        let start: &[u8] = if last == [b'\n'] { b"" } else { b"\n" };
        let written = self.file.write_all(start).and_then(|()| self.file.write_all(lines));
        written.or_else(|error| self.file.set_len(size).and(Err(error)))?;
        self.end = size + (start.len() + lines.len()) as u64;
        Ok(true)
    }

    /// The oldest go first, so that a reader who opens the newest first misses none.
    fn rotate(&self) -> io::Result<()> {
        let path = |age| self.directory.path(&name(age));
        (0..=Rotation::MAX_KEPT).rev().try_for_each(|age| {
            if_found(match age < self.rotation.keep {
                true => fs::rename(path(age), path(age + 1)),
                false => fs::remove_file(path(age)),
            })
            .map(drop)
        })
    }
}
