//! Which container a process is in, by the name of its cgroup.

use aya::maps::{HashMap, MapData};
use egress_common::{AncestorKey, AncestorName, NOTED_ANCESTORS, Process};
use egress_sys::{self as sys, Hierarchy};
use lru::LruCache;
use std::{
    ffi::CStr,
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
    /// What the programs have noted, if the kernel lets them read names.
    ancestors: HashMap<MapData, AncestorKey, AncestorName>,
    hierarchy: OnceLock<Option<Hierarchy>>,
}

impl Containers {
    pub fn new(ancestors: HashMap<MapData, AncestorKey, AncestorName>) -> Self {
        let by_cgroup = LruCache::sparse(MAX_CGROUPS).into();
        Self { by_cgroup, ancestors, hierarchy: OnceLock::new() }
    }

    pub fn of(&self, process: &Process) -> Option<Arc<str>> {
        if process.cgroup == 0 {
            return None;
        }
        let mut known = sys::lock(&self.by_cgroup);
        known.try_get_or_insert(process.cgroup, || self.look_up(process).ok_or(())).ok()?.clone()
    }

    /// `None` if it cannot be told now, so that another process of the cgroup has to tell.
    fn look_up(&self, process: &Process) -> Option<Option<Arc<str>>> {
        let hierarchy = self.hierarchy.get_or_init(|| Hierarchy::find().ok()).as_ref()?;
        let id = match self.noted_id(process.cgroup) {
            Some(id) => Some(id),
            None => {
                let cgroup = hierarchy.directory_of(process.pid).ok()?;
                let is_still_there = cgroup.metadata().ok()?.ino() as u32 == process.cgroup;
                is_still_there.then(|| id_in(&cgroup).map(Arc::from))?
            }
        };
        // A container that holds egress too tells nothing.
        let own = hierarchy.directory_of("self").ok()?;
        Some(id.filter(|id| Some(&**id) != id_in(&own)))
    }

    fn noted_id(&self, cgroup: u32) -> Option<Arc<str>> {
        (0..NOTED_ANCESTORS).find_map(|height| {
            let name = self.ancestors.get(&AncestorKey { cgroup, height }, 0).ok()?;
            let name = CStr::from_bytes_until_nul(&name.0).ok()?.to_str().ok()?;
            id_in(name.as_ref()).map(Arc::from)
        })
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
