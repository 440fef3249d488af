//! git's objects, each checked against its ID.

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;
use egress_sys as sys;
use lru::LruCache;
use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    io::{BufRead, BufReader, Read, Write},
    num::NonZeroUsize,
    os::fd::OwnedFd,
    rc::Rc,
};

/// The largest file that GitHub takes.
const MAX_BYTES: usize = 100 << 20;
const MAX_RECENT_TREES: NonZeroUsize = NonZeroUsize::new(512).unwrap();
const MAX_RECENT_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id([u8; 20]);

/// With the numbers that they have in a pack.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Commit = 1,
    Tree = 2,
    Blob = 3,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Directory,
    File,
    Executable,
    Symlink,
    Submodule,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    pub mode: Mode,
    pub id: Id,
}

pub type Tree = BTreeMap<Vec<u8>, Entry>;

pub struct Commit {
    pub tree: Id,
    pub parents: Vec<Id>,
    pub subject: String,
}

pub struct Objects {
    questions: File,
    answers: BufReader<File>,
    /// Commits share most of theirs.
    recent_trees: LruCache<Id, Rc<Tree>>,
}

impl Objects {
    pub fn new([questions, answers]: [OwnedFd; 2]) -> Self {
        Self {
            questions: questions.into(),
            recent_trees: LruCache::new(MAX_RECENT_TREES),
            answers: BufReader::with_capacity(64 << 10, answers.into()),
        }
    }

    pub fn resolve(&mut self, revision: &str) -> Result<Id> {
        ensure!(!revision.contains(char::is_control), "{revision:?} is not a revision");
        let found = self.ask(&format!("{revision}^{{commit}}"), Kind::Commit)?;
        let (id, _) =
            found.with_context(|| format!("there is no commit {revision:?} in the repository"))?;
        // A tag can be forged under any ID, or be given a short one for its name.
        let is_id = revision.len() >= 4 && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
        ensure!(
            !is_id || id.to_string().starts_with(&revision.to_ascii_lowercase()),
            "{revision} is not itself a commit; give the commit's full ID"
        );
        Ok(id)
    }

    /// `None` if the repository lacks it, as a shallow one does its early commits.
    pub fn find(&mut self, id: Id, kind: Kind) -> Result<Option<Vec<u8>>> {
        let found = self.ask(&id.to_string(), kind)?;
        ensure!(
            found.as_ref().is_none_or(|(real, _)| *real == id),
            "the {} {id} is forged or damaged",
            <&str>::from(kind)
        );
        Ok(found.map(|(_, bytes)| bytes))
    }

    pub fn read(&mut self, id: Id, kind: Kind) -> Result<Vec<u8>> {
        self.find(id, kind)?.with_context(|| {
            format!(
                "the repository lacks the {} {id}; clone it without --filter",
                <&str>::from(kind)
            )
        })
    }

    pub fn commit(&mut self, id: Id) -> Result<Commit> {
        Commit::parse(&self.read(id, Kind::Commit)?)
            .with_context(|| format!("the commit {id} is malformed"))
    }

    pub fn tree(&mut self, id: Id) -> Result<Rc<Tree>> {
        if let Some(tree) = self.recent_trees.get(&id) {
            return Ok(tree.clone());
        }
        let bytes = self.read(id, Kind::Tree)?;
        let tree =
            Rc::new(parse_tree(&bytes).with_context(|| format!("the tree {id} is malformed"))?);
        if bytes.len() <= MAX_RECENT_BYTES {
            self.recent_trees.put(id, tree.clone());
        }
        Ok(tree)
    }

    /// The ID is worked out from the bytes, whatever git says that it is.
    fn ask(&mut self, name: &str, kind: Kind) -> Result<Option<(Id, Vec<u8>)>> {
        let (mut line, kind) = (String::new(), <&str>::from(kind));
        self.questions
            .write_all(format!("{name}\n").as_bytes())
            .context("git cannot read the repository")?;
        (&mut self.answers).take(4096).read_line(&mut line)?;
        let size: usize = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [.., "missing" | "ambiguous"] => return Ok(None),
            [_, found, size] if found == kind => size.parse()?,
            _ => bail!(
                "git cannot read {name:?} as a {kind}; the repository is damaged, or does not use SHA-1"
            ),
        };
        ensure!(size <= MAX_BYTES, "the {kind} {name} is over {} MiB", MAX_BYTES >> 20);
        let mut bytes = vec![0; size + 1];
        self.answers
            .read_exact(&mut bytes)
            .with_context(|| format!("the {kind} {name} is damaged"))?;
        bytes.pop();
        let mut hash = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
        hash.update(format!("{kind} {size}\0").as_bytes());
        hash.update(&bytes);
        Ok(Some((Id(hash.finish().as_ref().try_into()?), bytes)))
    }
}

impl Id {
    fn parse(hex: &[u8]) -> Option<Self> {
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let pairs = hex
            .as_chunks::<2>()
            .0
            .iter()
            .map(|[high, low]| Some((digit(*high)? << 4 | digit(*low)?) as u8));
        pairs.collect::<Option<Vec<_>>>().filter(|_| hex.len() == 40)?.try_into().ok().map(Self)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&sys::hex(&self.0))
    }
}

impl Commit {
    /// Like git, it takes the tree from the first line and the parents from those right after it.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let lines = || bytes.split(|byte| *byte == b'\n');
        let tree = Id::parse(lines().next()?.strip_prefix(b"tree ")?)?;
        let parents = lines()
            .skip(1)
            .map_while(|line| line.strip_prefix(b"parent "))
            .map(Id::parse)
            .collect::<Option<_>>()?;
        let subject = lines().skip_while(|line| !line.is_empty()).nth(1).unwrap_or_default();
        Some(Self {
            tree,
            parents,
            subject: String::from_utf8_lossy(subject).chars().take(200).collect(),
        })
    }
}

/// `None` for one that two programs could read differently, or check out in another place.
pub(super) fn parse_tree(mut bytes: &[u8]) -> Option<Tree> {
    let mut tree = Tree::new();
    while !bytes.is_empty() {
        let (head, rest) = bytes.split_at(memchr::memchr(0, bytes)?);
        let (mode, name) = head.split_at(memchr::memchr(b' ', head)?);
        let (name, (id, rest)) = (&name[1..], rest[1..].split_first_chunk()?);
        // The second spelling of each is that of early versions of git.
        let mode = match mode {
            b"40000" | b"040000" => Mode::Directory,
            b"100644" | b"100664" => Mode::File,
            b"100755" => Mode::Executable,
            b"120000" => Mode::Symlink,
            b"160000" => Mode::Submodule,
            _ => return None,
        };
        let is_name = !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/');
        (is_name && tree.insert(name.into(), Entry { mode, id: Id(*id) }).is_none())
            .then_some(())?;
        bytes = rest;
    }
    Some(tree)
}
