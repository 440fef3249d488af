//! Git's index: its entries, and a merge of them. Extensions are caches, and are left out.

use super::ids::{Hash, ObjectId};
use anyhow::{Context, Result, ensure};
use std::{
    collections::BTreeMap, ffi::OsStr, fs::Metadata, os::unix::fs::MetadataExt, time::SystemTime,
};

pub const MAX_BYTES: u64 = 128 << 20;

const STAT_BYTES: usize = 40;
const MODIFIED_OFFSET: usize = 8;
const MODE_OFFSET: usize = 24;
const MAX_PATH_BYTES: usize = 4096;
const STAGE: u16 = 0x3000;
const EXTENDED: u16 = 0x4000;
const NAME_LENGTH: u16 = 0x0fff;
const INTENT_TO_ADD: u16 = 0x2000;
const SKIP_WORKTREE: u16 = 0x4000;
const GITLINK: u32 = 0o160000;
const DIRECTORY: u32 = 0o040000;

/// The entries of each path: one, or one for each side of a conflict.
#[derive(Clone, Default, PartialEq)]
pub struct Index(BTreeMap<Vec<u8>, Vec<Entry>>);

#[derive(Clone)]
struct Entry {
    /// What git last saw of the file, and its mode.
    stat: [u8; STAT_BYTES],
    id: ObjectId,
    flags: u16,
    extended_flags: u16,
}

/// What each side is to have, and what they then agree on.
pub struct Merged {
    pub host: Index,
    pub job: Index,
    pub base: Index,
}

impl Entry {
    fn mode(&self) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|index| self.stat[MODE_OFFSET + index]))
    }

    /// Git reads the file again to judge such an entry, so a job cannot pass a change off as none.
    fn unverified(&self) -> Self {
        let mut stat = [0; STAT_BYTES];
        stat[MODE_OFFSET..][..4].copy_from_slice(&self.mode().to_be_bytes());
        Self { stat, flags: self.flags & STAGE, ..self.clone() }
    }
}

/// Entries that differ only in what git last saw of the file are the same.
impl PartialEq for Entry {
    fn eq(&self, other: &Self) -> bool {
        let meaning = |one: &Self| (one.mode(), one.flags & STAGE, one.extended_flags);
        self.id == other.id && meaning(self) == meaning(other)
    }
}

impl Index {
    pub fn parse(bytes: &[u8], hash: Hash) -> Result<Self> {
        let (index, link) = Self::parse_split(bytes, hash)?;
        ensure!(link.is_none(), "it is split");
        Ok(index)
    }

    /// Also returns the extension that ties a split index to its second file.
    fn parse_split(bytes: &[u8], hash: Hash) -> Result<(Self, Option<&[u8]>)> {
        let (body, _checksum) = bytes.split_at(bytes.len().saturating_sub(hash.bytes()));
        let (mut reader, mut link) = (Reader(body), None);
        let index = reader.entries(hash).context("it is damaged")?;
        while let Some((name, length)) = reader.take(4).zip(reader.number::<4>()) {
            let data = reader.take(length as usize).context("it is damaged")?;
            match name {
                b"link" => link = Some(data),
                // One whose name is in lower case changes the meaning of the entries.
                _ => ensure!(
                    name[0].is_ascii_uppercase() || name == b"sdir",
                    "it is of an unknown kind"
                ),
            }
        }
        // An entry without a path takes that of one in the second file.
        ensure!(link.is_some() || !index.0.contains_key(&b""[..]), "it is damaged");
        Ok((index, link))
    }

    pub fn to_bytes(&self, hash: Hash) -> Vec<u8> {
        self.to_split_bytes(hash, None)
    }

    fn to_split_bytes(&self, hash: Hash, link: Option<&[u8]>) -> Vec<u8> {
        let entries =
            || self.0.iter().flat_map(|(path, all)| all.iter().map(move |one| (path, one)));
        let version: u32 = if entries().any(|(_, one)| one.extended_flags != 0) { 3 } else { 2 };
        let count = entries().count() as u32;
        let mut bytes = [*b"DIRC", version.to_be_bytes(), count.to_be_bytes()].concat();
        for (path, entry) in entries() {
            let (start, is_extended) = (bytes.len(), entry.extended_flags != 0);
            let length = path.len().min(NAME_LENGTH.into()) as u16;
            bytes.extend(entry.stat.iter().chain(entry.id.as_bytes()));
            bytes.extend(
                (entry.flags | length | if is_extended { EXTENDED } else { 0 }).to_be_bytes(),
            );
            if is_extended {
                bytes.extend(entry.extended_flags.to_be_bytes());
            }
            bytes.extend(path);
            bytes.resize(start + (bytes.len() - start + 1).next_multiple_of(8), 0);
        }
        if let Some(link) = link {
            bytes.extend([b"link", &(link.len() as u32).to_be_bytes(), link].concat());
        }
        if entries().any(|(_, entry)| entry.mode() == DIRECTORY) {
            bytes.extend(b"sdir\0\0\0\0");
        }
        let checksum = aws_lc_rs::digest::digest(hash.algorithm(), &bytes);
        bytes.extend(checksum.as_ref());
        bytes
    }

    /// `None` unless `path` has exactly one entry.
    pub fn id_of(&self, path: &[u8]) -> Option<ObjectId> {
        self.0.get(path).filter(|all| all.len() == 1)?.first().map(|entry| entry.id)
    }

    pub fn set_skipped(&mut self, path: &[u8], is_skipped: bool) {
        for entry in self.0.get_mut(path).into_iter().flatten() {
            entry.extended_flags =
                entry.extended_flags & !SKIP_WORKTREE | if is_skipped { SKIP_WORKTREE } else { 0 };
        }
    }

    /// Has git take `file` for what the entry at `path` names, until it changes.
    pub fn record(&mut self, path: &[u8], file: &Metadata) {
        self.0
            .get_mut(path)
            .into_iter()
            .flatten()
            .for_each(|entry| entry.stat = stat_of(file, entry.mode()));
    }

    pub fn has_recorded(&self, path: &[u8], file: &Metadata) -> bool {
        self.0
            .get(path)
            .into_iter()
            .flatten()
            .any(|entry| entry.stat == stat_of(file, entry.mode()))
    }

    /// Has git read again the files that may have changed unseen in the second that the index was `written`.
    pub fn distrust_since(&mut self, written: SystemTime) {
        let second =
            written.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |time| time.as_secs() as u32);
        for entry in self.0.values_mut().flatten() {
            if entry.stat[MODIFIED_OFFSET..][..4] >= second.to_be_bytes()[..] {
                *entry = entry.unverified();
            }
        }
    }

    /// Marks the files that are not beneath `shown` as absent on purpose, so that git does not
    /// take them for deleted.
    pub fn skip_all_but(&mut self, shown: &[Vec<u8>]) {
        for (_, entries) in self.0.iter_mut().filter(|(path, _)| !is_beneath(path, shown)) {
            for entry in entries.iter_mut() {
                entry.extended_flags |= SKIP_WORKTREE;
            }
        }
    }

    /// Undoes that, by giving those files the marks that they have in `original`.
    pub fn unskip(&mut self, shown: &[Vec<u8>], original: &Self) {
        for (path, entries) in self.0.iter_mut().filter(|(path, _)| !is_beneath(path, shown)) {
            let before = original.0.get(path).and_then(|all| all.first());
            let mark = before.map_or(0, |entry| entry.extended_flags & SKIP_WORKTREE);
            for entry in entries.iter_mut().filter(|entry| entry.mode() != DIRECTORY) {
                entry.extended_flags = entry.extended_flags & !SKIP_WORKTREE | mark;
            }
        }
    }

    /// The objects that it needs, and that `other` does not have at the same path.
    pub fn objects_beyond<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = ObjectId> + 'a {
        let changed = self.0.iter().filter(|(path, entries)| other.0.get(*path) != Some(entries));
        let entries = changed.flat_map(|(_, entries)| entries);
        entries.filter(|entry| entry.mode() != GITLINK).map(|entry| entry.id)
    }

    /// Where both sides have changed a path, the host's entry counts.
    ///
    /// A gitlink has the host's `git status` enter that directory, so a new one waits until the job
    /// `has_ended`. From then on, the host's changes are not taken to the job.
    pub fn merge(base: &Self, host: &Self, job: &Self, has_ended: bool) -> Merged {
        let mut merged = Merged { host: host.clone(), job: job.clone(), base: base.clone() };
        let has_gitlink =
            |all: Option<&Vec<Entry>>| all.into_iter().flatten().any(|one| one.mode() == GITLINK);
        for path in base.0.keys().chain(host.0.keys()).chain(job.0.keys()) {
            let [before, hosts, jobs] = [base, host, job].map(|side| side.0.get(path));
            if hosts != before && has_ended {
                continue;
            } else if hosts != before {
                if jobs != hosts {
                    merged.job.set(path, hosts.cloned());
                }
                merged.base.set(path, hosts.cloned());
            } else if jobs != before && (has_ended || !has_gitlink(jobs) || has_gitlink(hosts)) {
                merged.host.set(path, jobs.map(|all| all.iter().map(Entry::unverified).collect()));
                merged.base.set(path, jobs.cloned());
            }
        }
        merged
    }

    fn set(&mut self, path: &[u8], entries: Option<Vec<Entry>>) {
        match entries {
            Some(entries) => self.0.insert(path.into(), entries),
            None => self.0.remove(path),
        };
    }
}

/// What the host may have of an index that a job has written in a repository that it works in directly.
/// It is written anew, so that git cannot read other paths in it than those that were checked.
pub fn vetted(name: &OsStr, bytes: &[u8]) -> Option<Vec<u8>> {
    // Git reads no such file, which may only have an index's name.
    if !bytes.starts_with(b"DIRC") {
        return Some(bytes.into());
    }
    [(Hash::Sha1, Hash::Sha256), (Hash::Sha256, Hash::Sha1)].into_iter().find_map(
        |(hash, other)| {
            let (index, link) = Index::parse_split(bytes, hash).ok()?;
            let mut vetted = index.to_split_bytes(hash, link);
            // The first file of a split index knows the second by its checksum.
            if !name.eq_ignore_ascii_case("index") {
                vetted.truncate(vetted.len() - hash.bytes());
                vetted.extend(bytes.get(bytes.len().checked_sub(hash.bytes())?..)?);
            }
            (!escapes_if_read_with(&vetted, other)).then_some(vetted)
        },
    )
}

/// An index does not say how long its IDs are, and a job can change the setting that does. So this
/// reads it with the wrong length, as leniently as git would.
fn escapes_if_read_with(bytes: &[u8], hash: Hash) -> bool {
    let mut reader = Reader(bytes.get(8..).unwrap_or_default());
    let (count, mut escapes) = (reader.number::<4>().unwrap_or(0), false);
    for _ in 0..count {
        let mut entry = Reader(reader.0);
        let Some(flags) = entry.take(STAT_BYTES + hash.bytes()).and(entry.number::<2>()) else {
            break;
        };
        let extended = if flags as u16 & EXTENDED != 0 { entry.number::<2>() } else { None };
        if extended.is_some_and(|flags| flags as u16 & !(INTENT_TO_ADD | SKIP_WORKTREE) != 0) {
            // Git gives up on the whole file.
            return false;
        }
        let name = entry.0.split(|byte| *byte == 0).next().unwrap_or_default();
        let length = match flags as u16 & NAME_LENGTH {
            NAME_LENGTH => name.len(),
            length => length.into(),
        };
        let mut parts = name.split(|byte| *byte == b'/');
        let is_absolute =
            name.starts_with(b"/") && parts.clone().nth(1).is_some_and(<[u8]>::is_ascii);
        escapes |=
            is_absolute || parts.any(|part| part == b".." || part.eq_ignore_ascii_case(b".git"));
        if reader.take((reader.0.len() - entry.0.len() + length + 1).next_multiple_of(8)).is_none()
        {
            break;
        }
    }
    escapes
}

fn stat_of(file: &Metadata, mode: u32) -> [u8; STAT_BYTES] {
    let times =
        [file.ctime(), file.ctime_nsec(), file.mtime(), file.mtime_nsec()].map(|time| time as u32);
    let rest =
        [file.dev() as u32, file.ino() as u32, mode, file.uid(), file.gid(), file.len() as u32];
    let numbers = [&times[..], &rest].concat();
    std::array::from_fn(|place| numbers[place / 4].to_be_bytes()[place % 4])
}

fn is_beneath(path: &[u8], directories: &[Vec<u8>]) -> bool {
    let holds = |top: &Vec<u8>| {
        path.strip_prefix(&top[..]).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
    };
    directories.iter().any(holds)
}

/// Git trusts the paths in an index, and would check a file out to `.git/hooks` or to `..`.
fn is_safe(path: &[u8], mode: u32) -> bool {
    use gix_validate::path::{component, component::Options};
    let options = Options { protect_windows: false, protect_hfs: true, protect_ntfs: false };
    let path = if mode == DIRECTORY { path.strip_suffix(b"/").unwrap_or(path) } else { path };
    matches!(mode, 0o100644 | 0o100755 | 0o120000 | GITLINK | DIRECTORY)
        && path.split(|byte| *byte == b'/').all(|part| {
            !matches!(part, b"." | b"..") && component(part.into(), None, options).is_ok()
        })
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn entries(&mut self, hash: Hash) -> Option<Index> {
        let (signature, version, count) = (self.take(4)?, self.number::<4>()?, self.number::<4>()?);
        if signature != b"DIRC" || !(2..=4).contains(&version) {
            return None;
        }
        let (mut index, mut path, mut path_bytes) = (Index::default(), Vec::new(), 0);
        for _ in 0..count {
            let start = self.0.len();
            let stat = self.take(STAT_BYTES)?.try_into().ok()?;
            let (id, flags) =
                (ObjectId::from_bytes(self.take(hash.bytes())?)?, self.number::<2>()? as u16);
            let extended = if flags & EXTENDED != 0 { self.number::<2>()? as u16 } else { 0 };
            // Version 4 states how much of the last path to drop, and has no padding.
            let kept = if version == 4 { path.len().checked_sub(self.offset()?)? } else { 0 };
            path.truncate(kept);
            path.extend(self.take(memchr::memchr(0, self.0)?)?);
            let length = start - self.0.len();
            self.take(if version == 4 { 1 } else { 8 - length % 8 })?;
            let (flags, extended_flags) =
                (flags & !(EXTENDED | NAME_LENGTH), extended & (INTENT_TO_ADD | SKIP_WORKTREE));
            let entry = Entry { stat, id, flags, extended_flags };
            path_bytes += path.len() as u64;
            if path.len() > MAX_PATH_BYTES
                || path_bytes > MAX_BYTES
                || !path.is_empty() && !is_safe(&path, entry.mode())
            {
                return None;
            }
            index.0.entry(path.clone()).or_default().push(entry);
        }
        Some(index)
    }

    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number<const BYTES: usize>(&mut self) -> Option<u32> {
        Some(self.take(BYTES)?.iter().fold(0, |number, byte| number << 8 | u32::from(*byte)))
    }

    /// Seven bits to a byte, where each further byte also adds one.
    fn offset(&mut self) -> Option<usize> {
        let mut number = 0;
        for _ in 0..3 {
            let byte = self.number::<1>()? as usize;
            number = number << 7 | byte & 0x7f;
            if byte & 0x80 == 0 {
                return Some(number);
            }
            number += 1;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn index(entries: &[(&str, u32, u8)]) -> Index {
        let entry = |(path, mode, id): &(&str, u32, u8)| {
            let mut stat = [7; STAT_BYTES];
            stat[MODE_OFFSET..][..4].copy_from_slice(&mode.to_be_bytes());
            let id = ObjectId::from_bytes(&[*id; 20]).unwrap();
            (path.as_bytes().to_vec(), vec![Entry { stat, id, flags: 0, extended_flags: 0 }])
        };
        Index(entries.iter().map(entry).collect())
    }

    const FILE: u32 = 0o100644;

    #[test]
    fn each_side_gets_the_others_changes_and_the_host_wins_a_tie() {
        let base = index(&[("both", FILE, 1), ("gone", FILE, 1), ("hosts", FILE, 1)]);
        let host = index(&[("both", FILE, 2), ("gone", FILE, 1), ("hosts", FILE, 2)]);
        let job =
            index(&[("both", FILE, 3), ("hosts", FILE, 1), ("link", GITLINK, 3), ("new", FILE, 3)]);
        let agreed = [("both", FILE, 2), ("hosts", FILE, 2), ("new", FILE, 3)];
        let with_link = index(&[&agreed[..], &[("link", GITLINK, 3)]].concat());
        let merged = Index::merge(&base, &host, &job, false);
        assert!(
            merged.host == index(&agreed) && merged.base == merged.host && merged.job == with_link
        );
        assert!(Index::merge(&merged.base, &merged.host, &merged.job, true).host == with_link);
    }

    #[test]
    fn an_index_is_vetted_for_both_lengths_of_ids() {
        let vetted =
            |path: &str| vetted("index".as_ref(), &index(&[(path, FILE, 1)]).to_bytes(Hash::Sha1));
        assert!(vetted("a/b").is_some() && vetted("../b").is_none());
        assert!(vetted("0123456789\x01\x01.git/hooks/pre-commit").is_none());
    }

    #[test]
    fn no_cut_or_changed_byte_causes_a_panic_and_no_path_leaves_the_worktree() {
        let whole = index(&[("a/b", FILE, 1), ("a\\b", FILE, 1)]);
        let bytes = whole.to_bytes(Hash::Sha1);
        assert!(Index::parse(&bytes, Hash::Sha1).unwrap() == whole);
        for place in 0..bytes.len() {
            let _ = Index::parse(&bytes[..place], Hash::Sha1);
            for byte in [0, 4, 0xff] {
                let _ = Index::parse(
                    &[&bytes[..place], &[byte], &bytes[place + 1..]].concat(),
                    Hash::Sha1,
                );
            }
        }
        for path in [".git/hooks/pre-commit", "a/.GIT/config", "../x", "/x", "a//b", "a/./b"] {
            let bytes = index(&[(path, FILE, 1)]).to_bytes(Hash::Sha1);
            assert!(Index::parse(&bytes, Hash::Sha1).is_err(), "{path}");
        }
    }
}
