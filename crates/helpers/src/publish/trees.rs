//! The differences between trees.

use super::objects::{Entry, Id, Mode, Objects};
use anyhow::{Result, ensure};
use foldhash::HashSet;
use std::collections::BTreeSet;

/// A few small trees can name each other so as to hold billions of paths.
const MAX_PATHS: usize = 1_000_000;
const MAX_PATH_BYTES: usize = 4096;
const MAX_TOTAL_BYTES: usize = 256 << 20;

/// A path that is not the same on both sides. A directory is one too, before what is in it.
pub struct Change {
    pub path: String,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

/// Compares any number of trees with one, and tells of each difference only once.
#[derive(Default)]
pub struct Comparison {
    seen: HashSet<(Vec<u8>, Option<Id>, Option<u8>)>,
    bytes: usize,
}

impl Comparison {
    /// Without `old`, it lists all of `new`.
    pub fn changes(
        &mut self,
        objects: &mut Objects,
        old: Option<Id>,
        new: Id,
    ) -> Result<Vec<Change>> {
        let (mut changes, mut waiting) = (Vec::new(), vec![(Vec::new(), old, Some(new))]);
        while let Some((directory, old, new)) = waiting.pop() {
            let mut read =
                |id: Option<Id>| id.map_or(Ok(Default::default()), |id| objects.tree(id));
            let (old, new) = (read(old)?, read(new)?);
            for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                let (old, new) = (old.get(name).copied(), new.get(name).copied());
                if old == new {
                    continue;
                }
                let path = [&directory[..], name].concat();
                if !self.seen.insert((
                    path.clone(),
                    new.map(|entry| entry.id),
                    new.map(|entry| entry.mode as u8),
                )) {
                    continue;
                }
                self.bytes += path.len();
                ensure!(
                    self.seen.len() <= MAX_PATHS
                        && path.len() <= MAX_PATH_BYTES
                        && self.bytes <= MAX_TOTAL_BYTES,
                    "it has over {MAX_PATHS} paths, or paths that are too long"
                );
                let [old_tree, new_tree] = [old, new].map(|side| {
                    side.filter(|entry| entry.mode == Mode::Directory).map(|entry| entry.id)
                });
                if old_tree.or(new_tree).is_some() {
                    waiting.push(([&path[..], b"/"].concat(), old_tree, new_tree));
                }
                changes.push(Change { path: String::from_utf8_lossy(&path).into(), old, new });
            }
        }
        Ok(changes)
    }
}

impl Change {
    /// What happened to the file, link or submodule there. `None` if there is only a directory.
    pub fn verb(&self) -> Option<&'static str> {
        match [self.old, self.new].map(|side| side.filter(|entry| entry.mode != Mode::Directory)) {
            [None, None] => None,
            [None, Some(_)] => Some("added"),
            [Some(_), None] => Some("deleted"),
            [Some(old), Some(new)] if old.mode != new.mode => Some("given another mode"),
            _ => Some("edited"),
        }
    }
}
