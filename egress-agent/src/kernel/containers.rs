//! Which container a process is in, by the name of its cgroup.

use super::Hierarchy;
use crate::sys;
use egress_common::Process;
use lru::LruCache;
use std::{
    num::NonZeroUsize,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Arc, Mutex, OnceLock},
};

const MAX_CGROUPS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const ID_DIGITS: usize = 64;
/// As `docker ps` shows it.
const SHOWN_DIGITS: usize = 12;

pub struct Containers {
    by_cgroup: Mutex<LruCache<u32, Option<Arc<str>>>>,
    hierarchy: OnceLock<Option<Hierarchy>>,
}

impl Containers {
    pub fn new() -> Self {
        Self { by_cgroup: LruCache::sparse(MAX_CGROUPS).into(), hierarchy: OnceLock::new() }
    }

    pub fn of(&self, process: &Process) -> Option<Arc<str>> {
        let mut known = sys::lock(&self.by_cgroup);
        known.try_get_or_insert(process.cgroup, || self.look_up(process).ok_or(())).ok()?.clone()
    }

    /// `None` if the process has ended or moved, so that another of its cgroup has to tell.
    fn look_up(&self, process: &Process) -> Option<Option<Arc<str>>> {
        let hierarchy = self.hierarchy.get_or_init(|| Hierarchy::find().ok()).as_ref()?;
        let cgroup = hierarchy.directory_of(process.pid).ok()?;
        let own = hierarchy.directory_of("self").ok()?;
        // A container that holds egress too tells nothing.
        let id = id_in(&cgroup).filter(|id| Some(*id) != id_in(&own));
        (cgroup.metadata().ok()?.ino() as u32 == process.cgroup).then(|| id.map(Arc::from))
    }
}

/// Docker, Podman and containerd all put the whole ID in the name of a container's cgroup.
fn id_in(cgroup: &Path) -> Option<&str> {
    let is_id =
        |word: &&str| word.len() == ID_DIGITS && word.bytes().all(|b| b.is_ascii_hexdigit());
    cgroup.to_str()?.rsplit(['/', '-', '.', ':']).find(is_id).map(|id| &id[..SHOWN_DIGITS])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_container_is_found_in_each_runtimes_spelling() {
        let (outer, id) = ("f".repeat(64), "0123456789ab".to_owned() + &"c".repeat(52));
        for path in [
            format!("/docker/{id}"),
            format!("/system.slice/docker-{id}.scope"),
            format!("/machine.slice/libpod-{id}.scope/container"),
            format!("/docker/{outer}/kubepods.slice/cri-containerd-{id}.scope"),
        ] {
            assert_eq!(id_in(path.as_ref()), Some("0123456789ab"), "{path}");
        }
        assert_eq!(id_in("/system.slice/runner-0123456789ab.service".as_ref()), None);
    }
}
