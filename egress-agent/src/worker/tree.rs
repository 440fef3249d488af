//! Makes the workspace, or another tree, reachable for the worker, and changes nothing on the host.

use super::{Spec, Tree, rank};
use crate::{kernel::mount, sys::Ids};
use anyhow::{Context, Result};
use std::{
    fs::{File, Metadata},
    os::unix::fs::MetadataExt,
};

const SEARCH: u32 = 0o1;
const SEARCH_AND_WRITE: u32 = 0o3;

/// A copy of its mounts that is attached nowhere.
pub struct Detached<'a>(File, &'a Tree);

impl<'a> Detached<'a> {
    pub fn new(tree: &'a Tree) -> Result<Self> {
        let copy = mount::locate(&tree.source).and_then(mount::copy);
        Ok(Self(
            copy.with_context(|| format!("cannot open {}", tree.source.display()))?.into(),
            tree,
        ))
    }

    pub fn target(&self) -> &std::path::Path {
        &self.1.target
    }

    /// If the worker does not own a writable tree, its mount shows it as the owner. What the worker
    /// creates then belongs to the real owner, as if they had run the command themselves.
    fn map_owners(&self, spec: &Spec) -> Result<bool> {
        let (path, found) = (self.1.source.display(), self.0.metadata()?);
        let is_writable = allows(&found, spec.user, SEARCH_AND_WRITE);
        if found.uid() == spec.user.uid || spec.callers_groups.is_some() && is_writable {
            return Ok(false);
        }
        // A caller who could write here through one of their groups needs only that group back.
        let is_shared =
            spec.callers_groups.as_ref().is_some_and(|groups| groups.contains(&found.gid()))
                && allows(&found, Ids { gid: found.gid(), ..spec.user }, SEARCH_AND_WRITE);
        let owner =
            Ids { uid: if is_shared { spec.user.uid } else { found.uid() }, gid: found.gid() };
        match rank::user_namespace(
            &swap_table(owner.uid, spec.user.uid),
            &swap_table(owner.gid, spec.user.gid),
        )
        .and_then(|mapping| Ok(mount::map_owners(&self.0, mapping)?))
        {
            Ok(()) => Ok(true),
            Err(_) if is_writable => Ok(false),
            Err(error) => Err(error.context(format!(
                "user {uid} cannot write {path}, and its file system has no ID-mapped mounts; \
                 run `chown -R {uid}` on it, or pass the owner as --user",
                uid = spec.user.uid
            ))),
        }
    }

    /// Returns whether it shows other owners than the real ones.
    pub fn attach(self, spec: &Spec) -> Result<bool> {
        let Tree { target, is_writable, .. } = self.1;
        let is_mapped = if *is_writable {
            self.map_owners(spec)?
        } else {
            mount::make_read_only(&self.0).map(|()| false)?
        };
        let parents: Vec<_> = target.ancestors().skip(1).collect();
        // The worker could see nothing in a parent that it may not enter, so an empty one will do.
        let is_closed = |parent: &&&std::path::Path| {
            parent.metadata().is_ok_and(|found| !allows(&found, spec.user, SEARCH))
        };
        if let Some(closed) = parents.iter().rev().find(is_closed) {
            mount::empty_directory(closed, 0o755)?;
        }
        mount::attach_at(self.0.into(), target)
            .with_context(|| format!("cannot mount {}", target.display()))?;
        Ok(is_mapped)
    }
}

fn allows(file: &Metadata, user: Ids, access: u32) -> bool {
    let shift = match (file.uid() == user.uid, file.gid() == user.gid) {
        (true, _) => 6,
        (false, true) => 3,
        (false, false) => 0,
    };
    file.mode() >> shift & access == access
}

/// The lines of a `uid_map` that swaps two IDs and leaves all others as they are.
fn swap_table(a: u32, b: u32) -> String {
    let (low, high) = (a.min(b), a.max(b));
    let ranges = [
        (0, 0, low),
        (low, high, 1),
        (low + 1, low + 1, (high - low).saturating_sub(1)),
        (high, low, u32::from(low != high)),
        (high + 1, high + 1, u32::MAX - high - 1),
    ];
    let used = ranges.into_iter().filter(|(.., count)| *count > 0);
    used.map(|(inside, outside, count)| format!("{inside} {outside} {count}\n")).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_table_covers_every_id_once() {
        assert_eq!(
            super::swap_table(65534, 0),
            "0 65534 1\n1 1 65533\n65534 0 1\n65535 65535 4294901760\n"
        );
        assert_eq!(super::swap_table(7, 7), "0 0 7\n7 7 1\n8 8 4294967287\n");
    }
}
