//! Keeps secrets, egress's own files and the host's sockets from a job, where they lie in a
//! directory that it shares with the host.

use crate::{Setup, gate::Bound, stage::Stage};
use anyhow::{Context, Result};
use egress_kernel::mount;
use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::{ffi::OsStrExt, fs::FileTypeExt},
    path::{Path, PathBuf},
};

pub fn place(setup: &Setup, trees: &[Bound]) -> Result<()> {
    let within = |paths: &'_ [PathBuf]| -> Vec<PathBuf> {
        paths.iter().filter(|path| Bound::holding(trees, path).is_some()).cloned().collect()
    };
    let (hidden, read_only) = (within(&setup.hidden), within(&setup.read_only));
    // A mount point cannot be renamed. If a parent could, the worker would put a config of its
    // own in the real one's place, for the next run to read.
    let parents = hidden.iter().chain(&read_only).flat_map(|path| path.ancestors().skip(1));
    for parent in parents.collect::<BTreeSet<_>>() {
        let inside = Bound::holding(trees, parent)
            .filter(|(tree, _)| tree.is_writable && tree.path != parent);
        if let Some(place) =
            inside.and_then(|(tree, relative)| mount::locate_beneath(&tree.shown, relative).ok())
        {
            mount::attach(mount::copy(&place)?, &place)?;
        }
    }
    for path in &read_only {
        cover(trees, path, |place| mount::cover(place, place))
            .with_context(|| format!("cannot make {} read-only", path.display()))?;
    }
    let is_named = |socket: &PathBuf| {
        setup.given.contains(socket)
            || setup.read_only.contains(socket)
            || setup.trees.iter().any(|tree| tree.path == *socket)
    };
    for path in hidden
        .into_iter()
        .chain(host_sockets(trees)?.into_iter().filter(|socket| !is_named(socket)))
    {
        cover(trees, &path, close)
            .with_context(|| format!("cannot hide {} from the worker", path.display()))?;
    }
    Ok(())
}

/// Mounts something over it that nobody may open.
pub fn close(place: &File) -> io::Result<()> {
    mount::cover(mount::locate(Stage::closed(place.metadata()?.is_dir()))?, place)
}

/// Does nothing if no tree has a file at `path`.
fn cover(trees: &[Bound], path: &Path, with: impl Fn(&File) -> io::Result<()>) -> io::Result<()> {
    let Some((tree, relative)) = Bound::holding(trees, path) else { return Ok(()) };
    match mount::locate_beneath(&tree.shown, relative).map(File::from) {
        Ok(place) if !place.metadata()?.is_symlink() => with(&place),
        _ => Ok(()),
    }
}

/// The sockets in the trees that the host's programs listen on.
pub fn host_sockets(trees: &[Bound]) -> Result<BTreeSet<PathBuf>> {
    const FIELDS_BEFORE_PATH: usize = 7;
    let table = fs::read("/proc/net/unix").context("cannot list the host's sockets")?;
    let path_of = |row| {
        let skip_field = |rest: &'_ [u8]| {
            Some(
                memchr::memchr(b' ', rest.trim_ascii_start())? + rest.len()
                    - rest.trim_ascii_start().len()
                    + 1,
            )
        };
        (0..FIELDS_BEFORE_PATH).try_fold(row, |rest: &[u8], _| rest.get(skip_field(rest)?..))
    };
    // Every connection to a socket has a row of its own.
    let names: BTreeSet<_> =
        table.split(|byte| *byte == b'\n').filter_map(path_of).map(OsStr::from_bytes).collect();
    // A name is as it was given, so it may be relative.
    let paths: BTreeSet<_> =
        names.iter().flat_map(|name| trees.iter().map(move |tree| tree.path.join(name))).collect();
    let is_socket =
        |path: &PathBuf| path.metadata().is_ok_and(|found| found.file_type().is_socket());
    Ok(paths.into_iter().filter(is_socket).filter_map(|path| path.canonicalize().ok()).collect())
}
