//! Makes a tree of the host's usable for the worker, and changes nothing on the host.

use anyhow::{Context, Result};
use egress_kernel::{mount, user_namespace};
use egress_sys::Ids;
use serde::{Deserialize, Serialize};
use std::{
    fs::{File, Metadata},
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    path::Path,
};

const SEARCH_AND_WRITE: u32 = 0o3;

#[derive(Clone, Serialize, Deserialize)]
pub struct Worker {
    pub ids: Ids,
    /// If this is the user who ran `egress`: all the groups that they have outside.
    pub callers_groups: Option<Vec<u32>>,
}

/// A copy of the mounts at `path` that is attached nowhere.
pub fn open(path: &Path) -> Result<OwnedFd> {
    mount::locate(path)
        .and_then(mount::copy)
        .with_context(|| format!("cannot open {}", path.display()))
}

pub fn open_read_only(path: &Path) -> Result<OwnedFd> {
    let tree = open(path)?;
    mount::make_read_only(&tree)?;
    Ok(tree)
}

/// If the worker does not own the tree, the copy shows it as the owner, and the second value says
/// so. What the worker creates then belongs to the real owner, as if they had run the command.
pub fn open_writable(
    path: &Path,
    Worker { ids: user, callers_groups }: &Worker,
) -> Result<(OwnedFd, bool)> {
    let tree = File::from(open(path)?);
    let found = tree.metadata()?;
    let is_writable = allows(&found, *user, SEARCH_AND_WRITE);
    if found.uid() == user.uid || callers_groups.is_some() && is_writable {
        return Ok((tree.into(), false));
    }
    // A caller who could write here through one of their groups needs only that group back.
    let is_shared = callers_groups.as_ref().is_some_and(|groups| groups.contains(&found.gid()))
        && allows(&found, Ids { gid: found.gid(), ..*user }, SEARCH_AND_WRITE);
    let owner = Ids { uid: if is_shared { user.uid } else { found.uid() }, gid: found.gid() };
    match swapping(owner, *user).and_then(|mapping| Ok(mount::map_owners(&tree, mapping)?)) {
        Ok(()) => Ok((tree.into(), true)),
        Err(_) if is_writable => Ok((tree.into(), false)),
        Err(error) => Err(error.context(format!(
            "user {uid} cannot write {}, and its file system has no ID-mapped mounts; \
             run `chown -R {uid}` on it, or pass the owner as --user",
            path.display(),
            uid = user.uid
        ))),
    }
}

/// A mapping for [`mount::map_owners`] that shows each of two users as the other.
pub fn swapping(a: Ids, b: Ids) -> Result<File> {
    user_namespace(&swap_table(a.uid, b.uid), &swap_table(a.gid, b.gid))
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
