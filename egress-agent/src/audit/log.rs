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
    end: Option<u64>,
    place: Place,
    pub rotation: Rotation,
}

/// A point in the log, which stays the same when its file is rotated.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Place {
    pub inode: u64,
    pub offset: u64,
}

/// 0 is the current file, and each rotation makes a file one older.
pub(super) fn name(age: u32) -> String {
    if age == 0 { LOG_NAME.into() } else { format!("{LOG_NAME}.{age}") }
}

impl Log {
    pub fn open(directory: Arc<Directory>, rotation: Rotation) -> io::Result<Self> {
        let file = directory.create(LOG_NAME, true)?;
        let place =
            file.metadata().map(|found| Place { inode: found.ino(), offset: found.len() })?;
        Ok(Self { file, directory, end: None, place, rotation })
    }

    /// Whatever this process appends from now on comes after it.
    pub(super) fn place(&self) -> Place {
        self.place
    }

    /// Takes out of `lines` what it has appended. That is whole lines, even on a full disk.
    pub fn append(&mut self, lines: &mut Vec<u8>) -> io::Result<()> {
        while !lines.is_empty() {
            self.file.lock()?;
            let appended = self.append_what_fits(lines);
            match self.file.unlock().and(appended)? {
                0 => (self.file, self.end) = (self.directory.create(LOG_NAME, true)?, None),
                length => drop(lines.drain(..length)),
            }
        }
        Ok(())
    }

    /// Returns zero if the file has been rotated away, by this call or by anyone else.
    fn append_what_fits(&mut self, lines: &[u8]) -> io::Result<usize> {
        let current = if_found(self.directory.path(LOG_NAME).symlink_metadata())?;
        let own = self.file.metadata()?;
        if current.is_none_or(|current| current.ino() != own.ino()) {
            return Ok(0);
        }
        let size = own.len();
        // A kill or a power cut can leave a torn line, which must not spoil the next one too.
        let mut last = [b'\n'];
        if size > 0 && Some(size) != self.end {
            self.file.read_exact_at(&mut last, size - 1)?;
        }
        let start: &[u8] = if last == [b'\n'] { b"" } else { b"\n" };
        let room =
            (u64::from(self.rotation.max_mib) << 20).saturating_sub(size + start.len() as u64);
        let lines = match lines.get(..room as usize).map(|part| memchr::memrchr(b'\n', part)) {
            Some(Some(end)) => &lines[..=end],
            Some(None) if size > 0 => return self.rotate().map(|()| 0),
            _ => lines,
        };
        let written = self.file.write_all(start).and_then(|()| self.file.write_all(lines));
        written.or_else(|error| self.file.set_len(size).and(Err(error)))?;
        let offset = size + (start.len() + lines.len()) as u64;
        (self.end, self.place) = (Some(offset), Place { inode: own.ino(), offset });
        Ok(lines.len())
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
