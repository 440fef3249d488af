//! Refs, as loose files and in `packed-refs`.

use super::{
    directory::{Busy, GitDir},
    ids::ObjectId,
};
use anyhow::{Result, ensure};
use std::{
    collections::BTreeMap,
    ffi::OsStr,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

const PACKED: &str = "packed-refs";
const MAX_PACKED_BYTES: u64 = 256 << 20;
const MAX_LOOSE_BYTES: u64 = 4096;
const MAX_LOOSE_REFS: usize = 1_000_000;

pub type Refs = BTreeMap<PathBuf, Target>;

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Object(ObjectId),
    Ref(PathBuf),
}

impl Target {
    pub fn parse(text: &[u8]) -> Option<Self> {
        match text.trim_ascii_end().strip_prefix(b"ref: ") {
            Some(name) => checked_name(name).map(Self::Ref),
            None => ObjectId::from_hex(text.trim_ascii_end()).map(Self::Object),
        }
    }

    pub fn object(&self) -> Option<ObjectId> {
        if let Self::Object(id) = self { Some(*id) } else { None }
    }

    fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Object(id) => format!("{id}\n").into(),
            Self::Ref(name) => [b"ref: ", name.as_os_str().as_bytes(), b"\n"].concat(),
        }
    }
}

impl GitDir {
    /// Git packs a ref before it removes the loose one, so reading in this order misses none.
    pub fn refs(&self) -> Result<Refs> {
        let mut refs = Refs::new();
        for (name, _) in self.files("refs") {
            ensure!(refs.len() < MAX_LOOSE_REFS, "there are over {MAX_LOOSE_REFS} loose refs");
            refs.extend(checked_name(name.as_os_str().as_bytes()).zip(self.loose_ref(&name)?));
        }
        for (name, id) in self.packed()?.split(|byte| *byte == b'\n').filter_map(packed_entry) {
            refs.entry(name).or_insert(Target::Object(id));
        }
        Ok(refs)
    }

    pub fn loose_ref(&self, name: &Path) -> Result<Option<Target>> {
        Ok(self.read(name, MAX_LOOSE_BYTES)?.and_then(|text| Target::parse(&text)))
    }

    /// Moves, makes or removes a ref that is still at `expected`. `packed` is this
    /// directory's, and is kept between calls.
    pub fn set_ref(
        &self,
        name: &Path,
        expected: Option<&Target>,
        new: Option<&Target>,
        packed: &mut Packed,
    ) -> Result<()> {
        let lock = self.lock(name)?;
        let in_pack = packed.refresh(self)?.get(name).copied();
        let current = self.loose_ref(name)?.or(in_pack.map(Target::Object));
        ensure!(current.as_ref() == expected, Busy(name.into()));
        if let Some(target) = new {
            return lock.commit(&target.to_bytes());
        }
        if in_pack.is_some() {
            packed.remove(self, name)?;
        }
        let log = Path::new("logs").join(name);
        self.remove(&log, self.lock(&log)?)?;
        self.remove(name, lock)
    }

    fn packed(&self) -> Result<Vec<u8>> {
        Ok(self.read(PACKED, MAX_PACKED_BYTES)?.unwrap_or_default())
    }
}

/// The packed refs of one directory, which are read again only when their file has been replaced.
#[derive(Default)]
pub struct Packed {
    version: Option<(u64, SystemTime)>,
    refs: BTreeMap<PathBuf, ObjectId>,
}

impl Packed {
    fn refresh(&mut self, directory: &GitDir) -> Result<&BTreeMap<PathBuf, ObjectId>> {
        let version = Self::version(directory);
        if version != self.version {
            self.refs =
                directory.packed()?.split(|byte| *byte == b'\n').filter_map(packed_entry).collect();
            self.version = version;
        }
        Ok(&self.refs)
    }

    fn remove(&mut self, directory: &GitDir, name: &Path) -> Result<()> {
        let (lock, now) = (directory.lock(PACKED)?, SystemTime::now());
        self.refresh(directory)?;
        lock.commit_as_of(&without(&directory.packed()?, name), now)?;
        self.refs.remove(name);
        // With another time, git has replaced the file again.
        self.version =
            Self::version(directory).filter(|(_, modified)| *modified == now).or(self.version);
        Ok(())
    }

    fn version(directory: &GitDir) -> Option<(u64, SystemTime)> {
        let found = directory.0.join(PACKED).metadata().ok()?;
        Some((found.ino(), found.modified().ok()?))
    }
}

/// Whether `refs` has one that `name` would be a directory of, or the other way round.
pub fn is_in_the_way(refs: &Refs, name: &Path) -> bool {
    use std::ops::Bound::{Excluded, Unbounded};
    let next = refs.range::<Path, _>((Excluded(name), Unbounded)).next();
    next.is_some_and(|(other, _)| other.starts_with(name))
        || name.ancestors().skip(1).any(|parent| refs.contains_key(parent))
}

fn checked_name(name: &[u8]) -> Option<PathBuf> {
    let is_valid = name.starts_with(b"refs/") && gix_validate::reference::name(name.into()).is_ok();
    is_valid.then(|| OsStr::from_bytes(name).into())
}

fn packed_entry(line: &[u8]) -> Option<(PathBuf, ObjectId)> {
    let (id, name) = line.split_at(memchr::memchr(b' ', line)?);
    checked_name(&name[1..]).zip(ObjectId::from_hex(id))
}

/// A line that starts with `^` belongs to the tag above it.
fn without(packed: &[u8], name: &Path) -> Vec<u8> {
    let (ending, mut is_dropped) = ([b" ", name.as_os_str().as_bytes(), b"\n"].concat(), false);
    let kept = packed.split_inclusive(|byte| *byte == b'\n').filter(|line| {
        is_dropped = if line.starts_with(b"^") { is_dropped } else { line.ends_with(&ending) };
        !is_dropped
    });
    kept.collect::<Vec<_>>().concat()
}
