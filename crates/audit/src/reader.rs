//! Reads the log from its oldest file on, and keeps its place across rotations.

use crate::{
    archive::{self, Archive, MAX_AGE},
    directory::Directory,
    log,
};
use egress_sys::if_found;
use std::{
    collections::VecDeque,
    fs::File,
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

/// Many times the longest line that egress writes.
const CHUNK_BYTES: usize = 256 << 10;

/// Rotations are never so frequent that they spoil this many listings in a row.
const MAX_LISTINGS: usize = 100;

pub struct Reader {
    state_dir: PathBuf,
    /// Each with its inode, from the one that is being read to the newest that is known.
    files: VecDeque<(u64, File)>,
    offset: u64,
    chunk: Vec<u8>,
    /// Files were thinned before they could be read, so lines may be missing or come again.
    pub has_gap: bool,
}

impl Reader {
    pub fn new(state_dir: &Path) -> Self {
        let (files, chunk) = (VecDeque::new(), vec![0; CHUNK_BYTES]);
        Self { state_dir: state_dir.into(), files, offset: 0, chunk, has_gap: false }
    }

    /// Passes over all but about the last `bytes`. The first line may then be part of one.
    pub fn skip_to_last(&mut self, bytes: u64) -> io::Result<()> {
        self.find_newer()?;
        self.files.drain(..self.files.len().saturating_sub(1));
        let newest = self.files.back().map(|(_, file)| file.metadata()).transpose()?;
        self.offset = newest.map_or(0, |found| found.len().saturating_sub(bytes));
        Ok(())
    }

    /// Passes over all that comes before `place`, if its file is still there.
    pub(super) fn skip_to(&mut self, place: log::Place) -> io::Result<()> {
        self.find_newer()?;
        if let Some(index) = self.files.iter().position(|(inode, _)| *inode == place.inode) {
            self.files.drain(..index);
            self.offset = place.offset;
        }
        Ok(())
    }

    /// Hands `each` every line that is new, without its line break.
    pub fn read(&mut self, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        self.read_with_places(|line, _| each(line))
    }

    /// Has the next read begin with the oldest file.
    pub(super) fn rewind(&mut self) {
        self.files.clear();
        self.offset = 0;
    }

    /// Returns the start of the next line, if there is one in the same file.
    pub(super) fn peek(&mut self) -> io::Result<&[u8]> {
        let read = self.files.front().map(|(_, file)| file.read_at(&mut self.chunk, self.offset));
        let chunk = &self.chunk[..read.transpose()?.unwrap_or(0)];
        Ok(chunk.split(|byte| *byte == b'\n').next().unwrap_or_default())
    }

    /// Like [`Self::read`], and also tells where each line starts.
    pub(super) fn read_with_places(
        &mut self,
        mut each: impl FnMut(&[u8], log::Place) -> io::Result<()>,
    ) -> io::Result<()> {
        // First, so that a file has all its lines by the time that it is left for a newer one.
        self.find_newer()?;
        while let Some((inode, file)) = self.files.front() {
            let length = file.read_at(&mut self.chunk, self.offset)?;
            let (chunk, is_newest) = (&self.chunk[..length], self.files.len() == 1);
            let whole = match memchr::memrchr(b'\n', chunk) {
                Some(end) => end + 1,
                // No line is this long, and none in an old file is still being written.
                None if length == CHUNK_BYTES || !is_newest && length > 0 => length,
                None if is_newest => {
                    // It may have been emptied, as logrotate's `copytruncate` does.
                    if file.metadata()?.len() < self.offset {
                        self.offset = 0;
                    }
                    break;
                }
                None => {
                    (_, self.offset) = (self.files.pop_front(), 0);
                    continue;
                }
            };
            let (text, mut start) = (chunk[..whole].strip_suffix(b"\n").unwrap_or(chunk), 0);
            for end in memchr::memchr_iter(b'\n', text).chain([text.len()]) {
                each(
                    &text[start..end],
                    log::Place { inode: *inode, offset: self.offset + start as u64 },
                )?;
                start = end + 1;
            }
            self.offset += whole as u64;
        }
        Ok(())
    }

    fn find_newer(&mut self) -> io::Result<()> {
        let Some(directory) = if_found(Directory::open(&self.state_dir))? else { return Ok(()) };
        let current = if_found(directory.path(log::LOG_NAME).metadata())?.map(|found| found.ino());
        let Some((known, known_file)) = self.files.back() else {
            return open_settled(directory.into()).map(|files| self.files.extend(files));
        };
        if current == Some(*known) {
            return Ok(());
        }
        let mut files = open_settled(directory.into())?;
        if let Some(place) = files.iter().position(|(inode, _)| inode == known) {
            self.files.extend(files.drain(place + 1..));
            return Ok(());
        }
        // Its file has been thinned or removed. One that took its lines has its time.
        let known_time = known_file.metadata()?.modified()?;
        let newest = files.pop_if(|(inode, _)| Some(*inode) == current);
        for (inode, file) in files {
            if file.metadata()?.modified()? > known_time {
                self.files.push_back((inode, file));
                self.has_gap = true;
            }
        }
        self.files.extend(newest);
        Ok(())
    }
}

/// All the files, as they were at one moment. It holds no lock, with which it could stall the writers.
fn open_settled(directory: Arc<Directory>) -> io::Result<Vec<(u64, File)>> {
    let mut files = open_all(&directory)?;
    for _ in 0..MAX_LISTINGS {
        let is_settled = !archive::is_being_replaced(&directory);
        if !is_settled {
            // This waits for the replacement, or finishes it if its process was killed.
            Archive::lock(directory.clone())?;
        }
        let earlier = std::mem::replace(&mut files, open_all(&directory)?);
        if is_settled && earlier.iter().map(|file| file.0).eq(files.iter().map(|file| file.0)) {
            break;
        }
    }
    Ok(files)
}

/// Each with its inode, the oldest first.
fn open_all(directory: &Directory) -> io::Result<Vec<(u64, File)>> {
    let mut files = Vec::new();
    for age in 0..=MAX_AGE {
        let Some(file) = if_found(File::open(directory.path(&log::name(age))))? else { continue };
        let inode = file.metadata()?.ino();
        // A rotation meanwhile shows the same file again under its next name.
        if files.iter().all(|(other, _)| *other != inode) {
            files.insert(0, (inode, file));
        }
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Log;
    use egress_policy::Rotation;

    #[test]
    fn a_reader_gets_each_line_of_two_writers_once_and_in_order_across_rotations() {
        let state = tempfile::tempdir().unwrap();
        let write = |writer: usize| {
            let directory = Directory::open(state.path()).unwrap().into();
            let mut log = Log::open(directory, Rotation { max_mib: 1, keep: 50 }).unwrap();
            (0..10_000)
                .for_each(|n| log.append(&mut format!("{writer} {n:0>999}\n").into()).unwrap());
        };
        let (mut reader, mut next) = (Reader::new(state.path()), [0, 0]);
        std::thread::scope(|scope| {
            let writers = [0, 1].map(|writer| scope.spawn(move || write(writer)));
            let mut is_last_round = false;
            while !is_last_round {
                is_last_round = writers.iter().all(|writer| writer.is_finished());
                let check = |line: &[u8]| {
                    let (writer, n) = str::from_utf8(line).unwrap().split_once(' ').unwrap();
                    let next = &mut next[writer.parse::<usize>().unwrap()];
                    assert_eq!(n.parse(), Ok(std::mem::replace(next, *next + 1)));
                    Ok(())
                };
                reader.read(check).unwrap();
            }
        });
        assert_eq!((next, reader.has_gap), ([10_000; 2], false));
        assert_eq!(state.path().read_dir().unwrap().count(), 21);
    }
}
