//! Where git would look for a repository, or for settings that bear on a tree.

use crate::sys;
use anyhow::{Result, bail};
use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};
use walkdir::WalkDir;

const MAX_POINTER_BYTES: u64 = 4096;

pub struct Found {
    /// The directories that git would take for a repository's own.
    pub repositories: BTreeSet<PathBuf>,
    /// Those that have a `.git`, above the tree too.
    pub worktrees: BTreeSet<PathBuf>,
}

impl Found {
    pub fn search(root: &Path, must_see_all: bool) -> Result<Self> {
        let mut found = Self {
            repositories: BTreeSet::new(),
            worktrees: worktrees_from(root).map(Path::to_owned).collect(),
        };
        for entry in WalkDir::new(root) {
            let entry = match entry.map_err(|error| io::Error::from(error).kind()) {
                Err(cause) if must_see_all && cause != io::ErrorKind::NotFound => {
                    bail!(
                        "cannot search all of {root:?} for git hooks ({cause}); remove what the job has nested too deeply"
                    )
                }
                Err(_) => continue,
                Ok(entry) => entry,
            };
            let (name, parent) = (entry.file_name(), || entry.path().parent().map(Path::to_owned));
            let has = |name| entry.path().with_file_name(name).symlink_metadata().is_ok();
            if name.eq_ignore_ascii_case("HEAD")
                && (has("commondir") || has("objects") && has("refs"))
            {
                found.repositories.extend(parent());
            } else if name == ".git" {
                found.worktrees.extend(parent());
            }
        }
        Ok(found)
    }
}

/// The system's, the user's, and those of the repositories that `root` is part of.
pub fn configs_outside(root: &Path, home: Option<&Path>) -> Vec<PathBuf> {
    let pointer = |file: PathBuf| {
        file.is_file().then(|| sys::read_text(&file, MAX_POINTER_BYTES).ok()).flatten()
    };
    let of_worktree = |top: &Path| {
        let own = pointer(top.join(".git"));
        let own = top.join(
            own.as_ref().map_or(".git", |text| text.trim_start_matches("gitdir: ").trim_end()),
        );
        let common = own.join(pointer(own.join("commondir")).unwrap_or_default().trim_end());
        [common.join("config"), own.join("config.worktree")]
    };
    let users = home
        .into_iter()
        .flat_map(|home| [".gitconfig", ".config/git/config"].map(|name| home.join(name)));
    let all =
        worktrees_from(root).flat_map(of_worktree).chain(users).chain(["/etc/gitconfig".into()]);
    all.filter_map(|path| path.canonicalize().ok()).collect()
}

fn worktrees_from(root: &Path) -> impl Iterator<Item = &Path> {
    root.ancestors().filter(|top| top.join(".git").exists())
}
