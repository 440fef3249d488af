//! Finds the host's path of a file that a job has reached through a mount of its own.
//!
//! Most file systems have handles for that, but an overlay has none. There, the job's table of mounts
//! tells which of the host's directories a mount shows. Each answer is checked by the file's identity.

use super::{Bound, caller::identity};
use crate::stage::Stage;
use egress_kernel::mount;
use egress_sys as sys;
use lru::LruCache;
use std::{
    fs::File,
    num::NonZeroUsize,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Mutex,
};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(32).unwrap();

pub struct Aliases {
    /// The host's path of the top of each mount, by its ID.
    tops: Mutex<LruCache<u64, PathBuf>>,
}

pub enum Place {
    /// With the host's path.
    InTree(PathBuf),
    Outside,
    Unknown,
}

impl Aliases {
    pub fn new() -> Self {
        Self { tops: Mutex::new(LruCache::new(REMEMBERED)) }
    }

    /// `seen_at` is where `thread` has the file.
    pub fn find(&self, trees: &[Bound], thread: u32, file: impl AsFd, seen_at: &Path) -> Place {
        match self.on_host(trees, thread, &file, seen_at) {
            Some(path) if Bound::holding(trees, &path).is_some() => Place::InTree(path),
            None if rustix::fs::fstat(&file).is_ok_and(|found| found.st_nlink > 0) => {
                Place::Unknown
            }
            _ => Place::Outside,
        }
    }

    fn on_host(
        &self,
        trees: &[Bound],
        thread: u32,
        file: impl AsFd,
        seen_at: &Path,
    ) -> Option<PathBuf> {
        let (id, wanted) = (mount::id(&file).ok()?, identity(&file).ok()?);
        let (mut tops, beneath) =
            (sys::lock(&self.tops), |top: &Path| beneath(top, seen_at, wanted));
        if let Some(path) = tops.get(&id).and_then(|top| beneath(top)) {
            return Some(path);
        }
        // The table lacks a mount that is detached or outside the thread's root, and goes with the thread.
        let mut candidates = listed_tops(thread, &file).unwrap_or_default();
        candidates.extend(tops.iter().map(|(_, top)| top.clone()));
        candidates.extend(trees.iter().map(|tree| tree.path.clone()).chain(["/".into()]));
        // The host may have a tree's files at a second path too.
        candidates.sort_by_key(|top| Bound::holding(trees, top).is_none());
        let (path, top) = candidates.into_iter().find_map(|top| Some((beneath(&top)?, top)))?;
        tops.put(id, top);
        Some(path)
    }
}

/// Each place at which the host has the top of the file's mount.
fn listed_tops(thread: u32, file: impl AsFd) -> Option<Vec<PathBuf>> {
    let theirs = mount::describe(&thread.to_string(), file).ok()??;
    let own = mount::table("self").ok()?.into_iter().filter(|own| own.majmin == theirs.majmin);
    let places = own.filter_map(|own| {
        let rest = Path::new(&theirs.root).strip_prefix(&own.root).ok()?;
        Some(own.mount_point.iter().chain(rest).collect())
    });
    Some(places.filter(|place: &PathBuf| !Stage::has(place)).collect())
}

/// The path that has this identity, and is `top` with some of the last parts of `seen_at`.
fn beneath(top: &Path, seen_at: &Path, wanted: (u64, u64)) -> Option<PathBuf> {
    let root = File::open("/").ok()?;
    let is_it = |path: &PathBuf| {
        let relative = path.strip_prefix("/").unwrap_or(path);
        mount::locate_beneath(&root, relative).is_ok_and(|found| identity(found) == Ok(wanted))
    };
    let ends = seen_at.ancestors().flat_map(|start| seen_at.strip_prefix(start));
    ends.map(|end| top.iter().chain(end).collect()).find(is_it)
}
