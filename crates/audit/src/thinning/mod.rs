//! Makes room in a full log, by writing its older files anew without the lines that a [`Plan`] drops.

mod census;
mod plan;
mod summary;

pub use summary::RECORDS_DROPPED;

use self::{census::Census, plan::Plan};
use crate::{
    archive::{Archive, MAX_AGE, Replacement},
    log::lines_that_fit,
};
use egress_policy::Rotation;
use foldhash::HashMap;
use std::{
    collections::hash_map::Entry,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::MetadataExt,
    path::Path,
    time::SystemTime,
};

/// A file is full when it has less room left than this, which is more than the longest line.
const SLACK_BYTES: u64 = 32 << 10;
/// Files are read and written in pieces of this size.
const CHUNK_BYTES: usize = 256 << 10;

/// Remembers the census of each file, since most stay as they are from one time to the next.
#[derive(Default)]
pub struct Thinner(HashMap<Version, Census>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Version {
    inode: u64,
    bytes: u64,
    modified: SystemTime,
}

/// Fills one file after another.
struct Packer<'a> {
    replacement: Replacement<'a>,
    max_bytes: u64,
    /// The one that is being filled, with its length.
    open: Option<(File, u64)>,
    /// A file gets the time of the newest one that it has lines of, by which a reader finds its place.
    modified: SystemTime,
}

impl Thinner {
    /// Returns once there are no more files than `rotation` keeps.
    pub fn make_room(&mut self, archive: &Archive, rotation: Rotation) -> io::Result<()> {
        // Summaries can take more than was foreseen.
        let mut margin = 0;
        while archive.files().len() > rotation.keep as usize {
            self.thin(archive, rotation, margin)?;
            margin = 4 * margin + SLACK_BYTES;
        }
        Ok(())
    }

    fn thin(&mut self, archive: &Archive, rotation: Rotation, margin: u64) -> io::Result<()> {
        let paths = archive.files();
        let versions: Vec<_> =
            paths.iter().map(|path| self.survey(path)).collect::<Result<_, _>>()?;
        self.0.retain(|version, _| versions.contains(version));
        let files: Vec<_> = versions.iter().map(|version| &self.0[version]).collect();
        let max_bytes = u64::from(rotation.max_mib) << 20;
        let budget = u64::from(rotation.keep) * (max_bytes - SLACK_BYTES);
        let excess =
            (files.iter().map(|file| file.bytes).sum::<u64>() + margin).saturating_sub(budget);
        let mut plan = Plan::new(&files, excess, (budget >> 16).clamp(16, 1000) as usize);

        let is_full = |file: &Census| (max_bytes - SLACK_BYTES..=max_bytes).contains(&file.bytes);
        let mut replacement = archive.replacement()?;
        let mut next = 0;
        while next < files.len() && is_full(files[next]) && plan.skip(next, files[next]) {
            replacement.keep(&paths[next])?;
            next += 1;
        }
        let mut packer = Packer { replacement, max_bytes, open: None, modified: SystemTime::now() };
        let mut lines = Vec::new();
        let fits = |packer: &Packer, next| {
            packer.replacement.count() as usize + (files.len() - next) <= rotation.keep as usize
        };
        while next < files.len() && !(plan.is_finished() && fits(&packer, next)) {
            packer.modified = versions[next].modified;
            let mut census = Census::default();
            each_line(&File::open(&paths[next])?, |line| {
                plan.sift(next, census.add(line), line, &mut lines);
                if lines.len() < CHUNK_BYTES { Ok(()) } else { packer.write(&mut lines) }
            })?;
            packer.write(&mut lines)?;
            next += 1;
        }
        plan.finish(&mut lines);
        packer.write(&mut lines)?;
        packer.close()?;
        paths[next..].iter().try_for_each(|path| packer.replacement.keep(path))?;
        // With more files than have names, another round has to drop more.
        if packer.replacement.count() <= MAX_AGE { packer.replacement.commit() } else { Ok(()) }
    }

    fn survey(&mut self, path: &Path) -> io::Result<Version> {
        let file = File::open(path)?;
        let found = file.metadata()?;
        let version =
            Version { inode: found.ino(), bytes: found.len(), modified: found.modified()? };
        if let Entry::Vacant(unknown) = self.0.entry(version) {
            let mut census = Census::default();
            each_line(&file, |line| {
                census.add(line);
                Ok(())
            })?;
            unknown.insert(census);
        }
        Ok(version)
    }
}

impl Packer<'_> {
    /// Empties `lines`.
    fn write(&mut self, lines: &mut Vec<u8>) -> io::Result<()> {
        let mut rest = &lines[..];
        while !rest.is_empty() {
            let (file, length) = match &mut self.open {
                Some(open) => open,
                none => none.insert((self.replacement.create()?, 0)),
            };
            let fitting = lines_that_fit(rest, *length, self.max_bytes);
            file.write_all(fitting)?;
            *length += fitting.len() as u64;
            rest = &rest[fitting.len()..];
            if !rest.is_empty() {
                self.close()?;
            }
        }
        lines.clear();
        Ok(())
    }

    /// It is on disk before the files that it replaces are removed.
    fn close(&mut self) -> io::Result<()> {
        let Some((file, _)) = self.open.take() else { return Ok(()) };
        file.set_modified(self.modified)?;
        file.sync_all()
    }
}

/// Without its line break. What is too long to be a record comes in pieces.
fn each_line(file: &File, mut each: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let (mut reader, mut line) = (BufReader::with_capacity(CHUNK_BYTES, file), Vec::new());
    while reader.by_ref().take(CHUNK_BYTES as u64).read_until(b'\n', &mut line)? > 0 {
        each(line.strip_suffix(b"\n").unwrap_or(&line))?;
        line.clear();
    }
    Ok(())
}

#[cfg(test)]
mod tests;
