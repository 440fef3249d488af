//! Makes the workspace reachable and writable for the worker, and changes nothing on the host.

use super::{Spec, mount};
use crate::sys::Ids;
use anyhow::{Context, Result};
use nix::{
    sched::{self, CloneFlags},
    sys::{signal, wait},
};
use std::{
    fs::{self, File, Metadata},
    os::unix::fs::MetadataExt,
};

const SEARCH: u32 = 0o1;
const SEARCH_AND_WRITE: u32 = 0o3;

/// A copy of its mounts that is attached nowhere.
pub struct Workspace(File);

impl Workspace {
    pub fn detach(spec: &Spec) -> Result<Self> {
        let tree = mount::locate(&spec.workspace).and_then(mount::copy);
        Ok(Self(tree.with_context(|| format!("cannot open {}", spec.workspace.display()))?.into()))
    }

    /// If the worker does not own the workspace, its mount shows it as the owner. What the worker
    /// creates then belongs to the real owner, as if they had run the command themselves.
    fn map_owners(&self, spec: &Spec) -> Result<bool> {
        let (path, found) = (spec.workspace.display(), self.0.metadata()?);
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
        match swapping(owner, spec.user)
            .and_then(|mapping| Ok(mount::map_owners(&self.0, mapping)?))
        {
            Ok(()) => Ok(true),
            Err(_) if is_writable => Ok(false),
            Err(error) => Err(error.context(format!(
                "user {uid} cannot write {path}, and its file system has no ID-mapped mounts; \
                 run `chown -R {uid} .` or pass the owner as --user",
                uid = spec.user.uid
            ))),
        }
    }

    /// Puts it back at its own path. Returns whether it shows other owners than the real ones.
    pub fn attach(self, spec: &Spec) -> Result<bool> {
        let is_mapped = self.map_owners(spec)?;
        let parents: Vec<_> = spec.workspace.ancestors().skip(1).collect();
        // The worker could see nothing in a parent that it may not enter, so an empty one will do.
        let is_closed = |parent: &&&std::path::Path| {
            parent.metadata().is_ok_and(|found| !allows(&found, spec.user, SEARCH))
        };
        if let Some(closed) = parents.iter().rev().find(is_closed) {
            mount::empty_directory(closed, 0o755)?;
        }
        fs::create_dir_all(&spec.workspace)?;
        mount::attach(self.0, mount::locate(&spec.workspace)?)
            .context("cannot mount the workspace")?;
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

/// A user namespace in which `a` and `b` trade places. One exists only while a process holds it.
#[expect(unsafe_code, reason = "a process cannot make a user namespace without entering it")]
fn swapping(a: Ids, b: Ids) -> Result<File> {
    let mut stack = vec![0; 64 << 10];
    let wait_to_be_killed = Box::new(|| {
        loop {
            nix::unistd::pause()
        }
    });
    // SAFETY: the child has its own copy of memory, and makes one system call that needs little stack.
    let holder = unsafe {
        sched::clone(wait_to_be_killed, &mut stack, CloneFlags::CLONE_NEWUSER, Some(libc::SIGCHLD))
    }?;
    let mapping = fs::write(format!("/proc/{holder}/uid_map"), swap_table(a.uid, b.uid))
        .and_then(|()| fs::write(format!("/proc/{holder}/gid_map"), swap_table(a.gid, b.gid)))
        .and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
    signal::kill(holder, signal::SIGKILL)?;
    wait::waitpid(holder, None)?;
    Ok(mapping?)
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
