//! The log's files, which several supervisors may share.

use crate::{archive::Archive, directory::Directory, thinning::Thinner};
use egress_policy::Rotation;
use egress_sys::{self as sys, if_found};
use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
    thread::{self, JoinHandle},
};

pub const LOG_NAME: &str = "audit.log";

pub struct Log {
    directory: Arc<Directory>,
    file: File,
    /// Where this process left the file.
    end: Option<u64>,
    place: Place,
    pub rotation: Rotation,
    /// It makes room after a rotation, so that no request waits for that.
    thinning: Option<JoinHandle<Thinner>>,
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
        Ok(Self { file, directory, end: None, place, rotation, thinning: None })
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
        let max_bytes = u64::from(self.rotation.max_mib) << 20;
        let lines = lines_that_fit(lines, size + start.len() as u64, max_bytes);
        if lines.is_empty() {
            return self.rotate().map(|()| 0);
        }
        let written = self.file.write_all(start).and_then(|()| self.file.write_all(lines));
        written.or_else(|error| self.file.set_len(size).and(Err(error)))?;
        let offset = size + (start.len() + lines.len()) as u64;
        (self.end, self.place) = (Some(offset), Place { inode: own.ino(), offset });
        Ok(lines.len())
    }

    fn rotate(&mut self) -> io::Result<()> {
        let (mut thinner, rotation) = (self.wait_for_thinning(), self.rotation);
        let archive = Archive::lock(self.directory.clone())?;
        // This has work to do only if the last thinning failed or was killed, or the config changed.
        thinner.make_room(&archive, rotation)?;
        archive.take_in_current()?;
        let thin = move || {
            if let Err(error) = thinner.make_room(&archive, rotation) {
                sys::warn(format_args!(
                    "cannot make room in the audit log: {error}; the next rotation tries again"
                ));
            }
            thinner
        };
        // Without a thread, it is left to the next rotation too.
        self.thinning = thread::Builder::new().name("egress-thin".into()).spawn(thin).ok();
        Ok(())
    }

    fn wait_for_thinning(&mut self) -> Thinner {
        self.thinning.take().and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.wait_for_thinning();
    }
}

/// The first of `lines` that a file of `size` bytes has room for. An empty file takes at least one.
pub(super) fn lines_that_fit(lines: &[u8], size: u64, max_bytes: u64) -> &[u8] {
    let Some(part) = lines.get(..max_bytes.saturating_sub(size) as usize) else { return lines };
    match memchr::memrchr(b'\n', part) {
        Some(end) => &lines[..=end],
        None if size == 0 => lines.split_inclusive(|byte| *byte == b'\n').next().unwrap_or(lines),
        None => &[],
    }
}
