//! A directory whose files the job shares with the host.

use super::caller::identity;
use crate::overlay;
use egress_kernel::{fanotify::FileHandle, mount};
use egress_sys as sys;
use std::{
    fs::{self, File},
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

pub struct Bound {
    /// On the host, and in the sandbox.
    pub path: PathBuf,
    /// The host's files, with nothing mounted over them.
    pub raw: File,
    /// What is mounted in this shows in the sandbox.
    pub shown: File,
    pub is_writable: bool,
    /// Where `raw` is in this process's namespace.
    raw_path: PathBuf,
    /// The top of `raw`, and of each file system that is mounted beneath it.
    pub mounts: Vec<File>,
    /// The devices of those that have no file handles.
    pub without_handles: Vec<u64>,
}

impl Bound {
    pub fn new(path: &Path, raw: &Path, shown: &Path, is_writable: bool) -> io::Result<Self> {
        let mounts = overlay::with_mounts_beneath(&[raw.into()]).map_err(io::Error::other)?;
        let mounts: Vec<_> =
            mounts.iter().filter(|top| top.is_dir()).flat_map(File::open).collect();
        let without_handles = mounts.iter().filter(|top| FileHandle::of(top).is_err());
        let without_handles =
            without_handles.flat_map(identity).map(|(device, _)| device).collect();
        let (raw_path, raw, shown) = (raw.into(), File::open(raw)?, File::open(shown)?);
        Ok(Self { path: path.into(), raw, shown, is_writable, raw_path, mounts, without_handles })
    }

    /// The innermost of `trees` that `path` is in, and the rest of the path.
    pub fn holding<'t, 'p>(trees: &'t [Self], path: &'p Path) -> Option<(&'t Self, &'p Path)> {
        let holding =
            trees.iter().filter_map(|tree| Some((tree, path.strip_prefix(&tree.path).ok()?)));
        holding.min_by_key(|(_, relative)| relative.as_os_str().len())
    }

    /// The host's path of `file`, if that is one of the host's own in these trees. `seen_at`
    /// is where a caller has it, which in a container is any other path.
    pub fn find(trees: &[Self], file: impl AsFd, seen_at: &Path) -> Option<PathBuf> {
        let wanted = identity(&file).ok()?;
        let is_it = |path: &PathBuf| {
            Self::open_raw(trees, path).is_ok_and(|found| identity(found) == Ok(wanted))
        };
        let by_handle = || Self::find_handle(trees, &FileHandle::of(&file).ok()?).filter(is_it);
        Some(seen_at.to_owned()).filter(is_it).or_else(by_handle)
    }

    pub fn find_handle(trees: &[Self], handle: &FileHandle) -> Option<PathBuf> {
        let mut mounts =
            trees.iter().flat_map(|tree| tree.mounts.iter().map(move |top| (tree, top)));
        mounts.find_map(|(tree, top)| {
            let path = fs::read_link(sys::path_of(&handle.open(top).ok()?)).ok()?;
            Some(tree.path.join(path.strip_prefix(&tree.raw_path).ok()?))
        })
    }

    /// Opens the host's own file at `path`.
    pub fn open_raw(trees: &[Self], path: &Path) -> io::Result<File> {
        let (tree, relative) = Self::holding(trees, path).ok_or(io::ErrorKind::NotFound)?;
        mount::locate_beneath(&tree.raw, relative).map(File::from)
    }

    /// Opens what the sandbox has at `path`.
    pub fn open_shown(trees: &[Self], path: &Path) -> io::Result<File> {
        let (tree, relative) = Self::holding(trees, path).ok_or(io::ErrorKind::NotFound)?;
        mount::locate_beneath(&tree.shown, relative).map(File::from)
    }
}
