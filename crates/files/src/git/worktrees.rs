//! The worktrees of a repository, each named by its directory beneath the common one.

use super::{directory::GitDir, discover::line_of};
use egress_sys as sys;
use std::path::{Path, PathBuf};

/// The main one, which has the empty name, and the linked ones.
pub fn of(side: &GitDir) -> impl Iterator<Item = PathBuf> + use<> {
    let linked = side.0.join("worktrees").read_dir().into_iter().flatten().flatten();
    [PathBuf::new()]
        .into_iter()
        .chain(linked.map(|entry| Path::new("worktrees").join(entry.file_name())))
}

/// Where `side` says that the worktree's files are. `common` is the git directory's own path.
pub fn checkout(common: &Path, worktree: &Path, side: &GitDir) -> Option<PathBuf> {
    let pointer = if worktree == Path::new("") {
        common.into()
    } else {
        sys::normalize(&common.join(worktree).join(line_of(&side.0.join(worktree).join("gitdir"))?))
    };
    pointer.parent().filter(|_| pointer.ends_with(".git")).map(Path::to_owned)
}
