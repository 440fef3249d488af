//! One file or directory of which the job has a version of its own, mounted over the host's.

use super::{Bound, caller::identity, rules::Kind};
use crate::{git::read_file, stage::Stage};
use egress_kernel::mount;
use egress_sys as sys;
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};
use walkdir::WalkDir;

pub const MAX_BYTES: u64 = 256 << 20;
const MAX_DEPTH: usize = 32;
/// An empty file or directory with this time is only there to be mounted on. Whichever run is the
/// last to use it removes it, also after a crash.
const PLACEHOLDER_TIME: Duration = Duration::new(1, 1);

/// The size, time and mode of each file.
type Snapshot = BTreeMap<PathBuf, (u64, Option<SystemTime>, u32)>;

pub struct Held {
    pub kind: Kind,
    /// Where it was when it was first held.
    pub path: PathBuf,
    /// The top of the tree that it is in.
    pub tree: PathBuf,
    pub name: OsString,
    pub parent: (u64, u64),
    raw_parent: File,
    shown_parent: File,
    /// The job's version, through a mount in which no symlink can be followed.
    pub own: PathBuf,
    /// The same, through the mount that the job's is a copy of.
    source: PathBuf,
    /// The job has deleted it, and the host still has it.
    pub is_gone: bool,
    /// The job's version, when its harmless part was last carried over.
    pub carried: Vec<u8>,
    as_copied: Snapshot,
    hosts_as_copied: Snapshot,
    /// The parts of the host's version that are not copied.
    pub left_out: Vec<PathBuf>,
    /// Tells other runs that the placeholder is in use.
    placeholder: Option<File>,
}

/// Every method acts with the permissions of the calling thread.
impl Held {
    pub fn new(
        trees: &[Bound],
        path: &Path,
        kind: Kind,
        own: PathBuf,
        source: PathBuf,
    ) -> io::Result<Self> {
        let (parent, name) =
            path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        let (raw_parent, shown_parent) =
            (Bound::open_raw(trees, parent)?, Bound::open_shown(trees, parent)?);
        if identity(&raw_parent)? != identity(&shown_parent)? {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(Self {
            kind,
            path: path.into(),
            tree: Bound::holding(trees, path).ok_or(io::ErrorKind::NotFound)?.0.path.clone(),
            name: name.into(),
            parent: identity(&raw_parent)?,
            raw_parent,
            shown_parent,
            own,
            source,
            is_gone: false,

            carried: Vec::new(),
            as_copied: Snapshot::new(),
            hosts_as_copied: Snapshot::new(),
            left_out: Vec::new(),
            placeholder: None,
        })
    }

    /// The host's version.
    pub fn hosts(&self) -> PathBuf {
        sys::path_of(&self.raw_parent).join(&self.name)
    }

    /// The mount goes when the host removes or replaces its own version.
    pub fn is_mounted(&self) -> bool {
        mount::is_mount_point(&self.shown_parent, &self.name)
    }

    /// Starts the job's version as a copy of the host's.
    pub fn copy_hosts(&mut self) -> io::Result<()> {
        self.hosts_as_copied = snapshot(&self.hosts(), |relative| self.is_copied(relative));
        copy_tree(&self.hosts(), &self.own, |relative| self.is_copied(relative))?;
        self.as_copied = snapshot(&self.own, |_| true);
        if self.kind != Kind::Settings {
            self.carried = self.text()?;
        }
        Ok(())
    }

    /// Starts the job's version of one of git's files with this text.
    pub fn start_as(&mut self, text: Vec<u8>) -> io::Result<()> {
        fs::write(&self.own, &text)?;
        (self.as_copied, self.carried) = (snapshot(&self.own, |_| true), text);
        Ok(())
    }

    /// Copies again what the host has changed and the job has not. Otherwise the job's next
    /// `git commit -a` would undo a commit that the user has made meanwhile.
    pub fn follow_host(&mut self) -> io::Result<()> {
        let hosts = snapshot(&self.hosts(), |relative| self.is_copied(relative));
        let is_placeholder = self.is_only_the_jobs() && !self.own.is_dir();
        if hosts == self.hosts_as_copied || is_placeholder || self.is_gone || !self.is_mounted() {
            return Ok(());
        }
        let jobs = snapshot(&self.own, |_| true);
        let names: BTreeSet<_> = hosts.keys().chain(self.hosts_as_copied.keys()).collect();
        for name in names {
            if hosts.get(name) == self.hosts_as_copied.get(name)
                || jobs.get(name) != self.as_copied.get(name)
            {
                continue;
            }
            let (from, to) = (beneath(&self.hosts(), name), beneath(&self.own, name));
            match hosts.get(name) {
                // The mount is of this very file.
                Some(_) if to == self.own => {
                    fs::write(&to, read_file(&from, MAX_BYTES)?.unwrap_or_default())?
                }
                Some(_) => {
                    to.parent().map(fs::create_dir_all).transpose()?;
                    copy_tree(&from, &to, |_| true)?;
                }
                None => fs::remove_file(&to)?,
            }
            match snapshot(&to, |_| true).pop_first() {
                Some((_, copied)) => self.as_copied.insert(name.clone(), copied),
                None => self.as_copied.remove(name),
            };
        }
        self.hosts_as_copied = hosts;
        Ok(())
    }

    fn is_copied(&self, relative: &Path) -> bool {
        !self.left_out.contains(&self.path.join(relative))
    }

    /// Call it again whenever [`Self::own`] is another file, or has gone.
    pub fn mount(&mut self) -> io::Result<()> {
        self.unmount()?;
        let (hosts, is_directory) = (self.hosts(), self.own.is_dir());
        if hosts.symlink_metadata().is_err() {
            if is_directory { fs::create_dir(&hosts) } else { File::create_new(&hosts).map(drop) }?;
            open(&hosts)?.set_modified(SystemTime::UNIX_EPOCH + PLACEHOLDER_TIME)?;
        }
        self.placeholder =
            open(&hosts).ok().filter(|file| is_placeholder(file) && file.try_lock_shared().is_ok());
        mount::attach(
            self.copy_of_mount()?,
            mount::locate_beneath(&self.shown_parent, self.name.as_ref())?,
        )
    }

    pub fn copy_of_mount(&self) -> io::Result<std::os::fd::OwnedFd> {
        let source =
            if self.is_gone && !self.own.is_dir() { Stage::no_file() } else { &self.source };
        let (parent, name) =
            source.parent().zip(source.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
        mount::copy(mount::locate_beneath(mount::locate(parent)?, name.as_ref())?)
    }

    pub fn is_only_the_jobs(&self) -> bool {
        self.placeholder.as_ref().is_some_and(is_placeholder)
    }

    /// Ends the hold, and removes the host's side if it is a placeholder that no other run uses.
    pub fn release(&mut self) -> io::Result<()> {
        let is_current = self.is_mounted();
        self.unmount()?;
        if self
            .placeholder
            .take()
            .is_some_and(|file| is_current && is_placeholder(&file) && file.try_lock().is_ok())
        {
            // The host may have begun to use it.
            let _ = fs::remove_dir(self.hosts()).or_else(|_| fs::remove_file(self.hosts()));
        }
        Ok(())
    }

    /// Whether all of the host's version could be made again from [`Self::own`].
    pub fn is_copied_whole(&self) -> bool {
        let files = |top: &Path| {
            let all = snapshot(top, |_| true).into_iter();
            all.map(|(name, (bytes, _, mode))| (name, bytes, mode)).collect::<Vec<_>>()
        };
        let is_plain = |entry: walkdir::DirEntry| {
            let relative = entry.path().strip_prefix(self.hosts());
            entry.depth() < MAX_DEPTH && relative.is_ok_and(|relative| self.is_copied(relative))
        };
        walk(&self.hosts()).into_iter().all(|entry| entry.is_ok_and(is_plain))
            && files(&self.hosts()) == files(&self.own)
    }

    /// Removes all that is in the job's version of a directory.
    pub fn empty(&self) -> io::Result<()> {
        self.own.read_dir()?.try_for_each(|entry| remove(&entry?.path()))
    }

    pub fn remove_hosts(&self) -> io::Result<()> {
        sys::if_found(remove(&self.hosts())).map(drop)
    }

    /// Leaves the job as little as a mount can: an empty directory, or a name that cannot be opened.
    pub fn mount_as_deleted(&mut self, is_directory: bool) -> io::Result<()> {
        sys::if_found(remove(&self.own))?;
        is_directory.then(|| fs::create_dir(&self.own)).transpose()?;
        self.mount()
    }

    pub fn text(&self) -> io::Result<Vec<u8>> {
        Ok(if self.own.is_file() {
            read_file(&self.own, MAX_BYTES)?.unwrap_or_default()
        } else {
            Vec::new()
        })
    }

    /// The files that the job has made, changed or deleted, relative to this one.
    pub fn changes(&self) -> Vec<PathBuf> {
        let (now, hosts) = (snapshot(&self.own, |_| true), self.hosts());
        let content = |top: &Path, name: &Path| {
            let path = beneath(top, name);
            let mode = path.symlink_metadata().ok().map(|found| found.permissions().mode() & 0o100);
            (fs::read_link(&path).ok(), read_file(&path, MAX_BYTES).ok().flatten(), mode)
        };
        let names: BTreeSet<_> = now.keys().chain(self.as_copied.keys()).collect();
        let touched = names.into_iter().filter(|name| now.get(*name) != self.as_copied.get(*name));
        touched
            .filter(|name| {
                self.is_only_the_jobs() || content(&self.own, name) != content(&hosts, name)
            })
            .cloned()
            .collect()
    }

    fn unmount(&self) -> io::Result<()> {
        if self.is_mounted() {
            let flags = rustix::mount::UnmountFlags::DETACH | rustix::mount::UnmountFlags::NOFOLLOW;
            rustix::mount::unmount(sys::path_of(&self.shown_parent).join(&self.name), flags)?;
        }
        Ok(())
    }
}

/// Copies the files and symlinks at and beneath `from` whose relative paths are wanted, over any that `to` has.
pub fn copy_tree(from: &Path, to: &Path, is_wanted: impl Fn(&Path) -> bool) -> io::Result<()> {
    let relative = |entry: &walkdir::DirEntry| {
        entry.path().strip_prefix(from).unwrap_or(Path::new("")).to_owned()
    };
    let mut room = MAX_BYTES;
    for entry in walk(from)
        .into_iter()
        .filter_entry(|entry| entry.depth() == 0 || is_wanted(&relative(entry)))
    {
        // What the worker may not read, it does not get.
        let Ok(entry) = entry else { continue };
        let (place, found) = (beneath(to, &relative(&entry)), entry.metadata()?);
        if !found.is_dir() || !place.is_dir() {
            let _ = fs::remove_file(&place).or_else(|_| fs::remove_dir_all(&place));
        }
        room = room.checked_sub(found.len().max(4096)).ok_or(io::ErrorKind::FileTooLarge)?;
        if found.is_dir() {
            fs::DirBuilder::new()
                .recursive(true)
                .mode(found.permissions().mode() & 0o777 | 0o700)
                .create(&place)?;
        } else if found.is_symlink() {
            symlink(fs::read_link(entry.path())?, &place)?;
        } else if found.is_file() {
            let mut copy = File::options()
                .write(true)
                .create_new(true)
                .mode(found.permissions().mode() & 0o777)
                .open(&place)?;
            if let Ok(original) = open(entry.path()) {
                io::copy(&mut io::Read::take(original, found.len()), &mut copy)?;
            }
            super::writes::make_like(&copy, &found)?;
        }
    }
    Ok(())
}

/// Whether [`copy_tree`] would copy all of this directory, and it could then be removed.
pub fn can_be_moved(top: &Path, is_wanted: impl Fn(&Path) -> bool) -> bool {
    use rustix::fs::{Access, AtFlags, CWD, accessat};
    let mut room = MAX_BYTES;
    let mut fits = |entry: walkdir::DirEntry| {
        let (path, found) = (entry.path(), entry.metadata().ok()?);
        let may = |access| accessat(CWD, path, access, AtFlags::EACCESS).is_ok();
        let is_mounted = entry.depth() > 0 && mount::is_mount_point(CWD, path.as_os_str());
        room = room.checked_sub(found.len().max(4096))?;
        let is_usable = found.is_symlink()
            || found.is_file() && may(Access::READ_OK)
            || found.is_dir() && entry.depth() < MAX_DEPTH && may(Access::WRITE_OK);
        Some(is_usable && !is_mounted && is_wanted(path.strip_prefix(top).ok()?))
    };
    walk(top).into_iter().all(|entry| entry.ok().and_then(&mut fits) == Some(true))
}

/// Joining an empty path would add a `/`, which only a directory may have.
pub fn beneath(top: &Path, relative: &Path) -> PathBuf {
    top.iter().chain(relative).collect()
}

pub fn is_placeholder_at(path: &Path) -> bool {
    open(path).is_ok_and(|file| is_placeholder(&file))
}

fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn walk(top: &Path) -> WalkDir {
    WalkDir::new(top).follow_root_links(false).max_depth(MAX_DEPTH)
}

fn snapshot(top: &Path, is_wanted: impl Fn(&Path) -> bool) -> Snapshot {
    let describe = |entry: walkdir::DirEntry| {
        let found = entry.metadata().ok().filter(|found| !found.is_dir())?;
        Some((
            entry.path().strip_prefix(top).ok()?.into(),
            (found.len(), found.modified().ok(), found.permissions().mode()),
        ))
    };
    let entries = walk(top).into_iter().filter_entry(|entry| {
        entry.depth() == 0 || entry.path().strip_prefix(top).is_ok_and(&is_wanted)
    });
    entries.flatten().filter_map(describe).take(MAX_BYTES as usize / 4096).collect()
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

fn is_placeholder(file: &File) -> bool {
    file.metadata().is_ok_and(|found| {
        found.modified().is_ok_and(|time| time == SystemTime::UNIX_EPOCH + PLACEHOLDER_TIME)
            && (found.is_dir() || found.len() == 0)
    })
}
