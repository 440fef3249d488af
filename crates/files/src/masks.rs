//! Keeps secrets, egress's own files and the host's sockets from a job, where they lie in a
//! directory that it shares with the host.

use crate::{Setup, gate::Bound, stage::Stage};
use anyhow::{Context, Result};
use egress_kernel::mount;
use egress_sys::{self as sys, Hierarchy};
use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyResponse, InitFlags, MarkFlags, MaskFlags, Response,
};
use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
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

/// When the host replaces a file, the mount over it goes with it. So the kernel asks this process
/// about each file that is opened beside a secret, and the job gets none of a secret's name.
pub fn guard_secrets(hidden: &[PathBuf], trees: &[Bound], cgroup: PathBuf) -> Result<()> {
    let parent = |path: &PathBuf| {
        let (tree, relative) = Bound::holding(trees, path).filter(|_| !path.is_dir())?;
        Some((
            mount::locate_beneath(&tree.raw, relative.parent()?).ok()?,
            path.file_name()?.to_owned(),
        ))
    };
    let (parents, names): (Vec<_>, BTreeSet<OsString>) = hidden.iter().filter_map(parent).unzip();
    if parents.is_empty() {
        return Ok(());
    }
    let watch = || {
        // The kernel would wait for a pipe that it opens on this process's behalf.
        let opening = EventFFlags::O_RDONLY | EventFFlags::O_NONBLOCK | EventFFlags::O_CLOEXEC;
        let flags =
            InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC | InitFlags::FAN_UNLIMITED_QUEUE;
        let group = Fanotify::init(flags, opening)?;
        for parent in &parents {
            group.mark(
                MarkFlags::FAN_MARK_ADD,
                MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_EVENT_ON_CHILD,
                rustix::fs::CWD,
                Some(&sys::path_of(parent)),
            )?;
        }
        nix::Result::Ok(group)
    };
    let (hierarchy, group) = (Hierarchy::find()?, watch().with_context(|| {
        format!("cannot keep {names:?} from the worker; move that out of the directories that the worker is given")
    })?);
    std::thread::spawn(move || {
        loop {
            // An event that cannot be read is refused by the kernel.
            for event in group.read_events().unwrap_or_default() {
                let Some(file) = event.fd() else { continue };
                let is_secret = |path: PathBuf| {
                    let name = path.file_name().unwrap_or_default().as_bytes();
                    names.contains(OsStr::from_bytes(
                        name.strip_suffix(b" (deleted)").unwrap_or(name),
                    ))
                };
                let is_refused = fs::read_link(sys::path_of(&file)).map_or(true, is_secret)
                    && event.pid() != 0
                    && hierarchy
                        .directory_of(event.pid())
                        .map_or(true, |own| own.starts_with(&cgroup));
                let response = if is_refused { Response::FAN_DENY } else { Response::FAN_ALLOW };
                // It fails if the opener has been killed.
                let _ = group.write_response(FanotifyResponse::new(file, response));
            }
        }
    });
    Ok(())
}
