//! The mount calls that a view of the files is built from.

use anyhow::{Context, Result};
use egress_sys::{self as sys, Ids};
use procfs_core::{
    FromRead,
    process::{MountInfo, MountInfos},
};
use rustix::{
    fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags, statx},
    mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags},
};
use std::{
    ffi::{CString, OsStr},
    fs::{self, File},
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::Path,
};

/// Opens a path that was resolved earlier. A symlink in it now is someone's attempt at a race.
pub fn locate(path: &Path) -> io::Result<OwnedFd> {
    let place = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    // `openat2` could ask for this, but the seccomp filter may have taken that call away.
    if fs::read_link(sys::path_of(&place))? == path {
        Ok(place)
    } else {
        Err(io::Error::other("it has moved, or become a symlink"))
    }
}

pub fn new(kind: &str, at: &Path, flags: MountFlags, options: &str) -> Result<()> {
    (mount::mount(kind, at, kind, flags | MountFlags::NOSUID, CString::new(options)?.as_c_str()))
        .with_context(|| format!("cannot mount {kind} on {}", at.display()))
}

pub fn empty_directory(at: &Path, mode: u32) -> Result<()> {
    new("tmpfs", at, MountFlags::NODEV, &format!("mode={mode:o}"))
}

/// A copy of what is mounted at and beneath `place`, not yet attached anywhere.
pub fn copy(place: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH
        | OpenTreeFlags::AT_RECURSIVE;
    Ok(mount::open_tree(place, "", flags)?)
}

pub fn attach(tree: impl AsFd, place: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(tree, "", place, "", flags)?)
}

/// The same, at a path that is made if it is missing.
pub fn attach_at(tree: OwnedFd, path: &Path) -> io::Result<()> {
    let tree = File::from(tree);
    match (path.exists(), tree.metadata()?.is_dir()) {
        (true, _) => {}
        (false, true) => fs::create_dir_all(path)?,
        (false, false) => path
            .parent()
            .map(fs::create_dir_all)
            .transpose()
            .and_then(|_| File::create(path).map(drop))?,
    }
    attach(tree, locate(path)?)
}

/// Shows `source` at `place`, read-only.
pub fn cover(source: impl AsFd, place: impl AsFd) -> io::Result<()> {
    let tree = copy(source)?;
    make_read_only(&tree)?;
    attach(tree, place)
}

pub fn make_read_only(tree: impl AsFd) -> io::Result<()> {
    set_attributes(tree.as_fd(), libc::MOUNT_ATTR_RDONLY, libc::AT_RECURSIVE, 0, 0)
}

/// What is mounted in `tree` later on also shows in each copy of it.
pub fn share(tree: impl AsFd) -> io::Result<()> {
    set_attributes(tree.as_fd(), 0, libc::AT_RECURSIVE, libc::MS_SHARED, 0)
}

/// A copy of the one mount at `place`, in which no symlink can be followed.
pub fn copy_without_symlinks(place: impl AsFd) -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = mount::open_tree(place, "", flags)?;
    set_attributes(tree.as_fd(), libc::MOUNT_ATTR_NOSYMFOLLOW, 0, libc::MS_PRIVATE, 0)?;
    Ok(tree)
}

pub fn forbid_symlinks(tree: impl AsFd) -> io::Result<()> {
    set_attributes(tree.as_fd(), libc::MOUNT_ATTR_NOSYMFOLLOW, libc::AT_RECURSIVE, 0, 0)
}

/// Opens what is at `path` beneath `directory`. That may be a symlink, but none may lead to it.
pub fn locate_beneath(directory: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let flags = OFlags::PATH | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let rules = ResolveFlags::NO_SYMLINKS | ResolveFlags::BENEATH;
    Ok(rustix::fs::openat2(directory, path, flags, Mode::empty(), rules)?)
}

/// The same, but it makes what is missing. A job may have been there first, so in a directory of
/// `owner`'s, what is in the way is removed, and what is made is `owner`'s too.
pub fn make_place(
    top: impl AsFd,
    path: &Path,
    is_directory: bool,
    owner: Option<Ids>,
) -> io::Result<OwnedFd> {
    let (mut place, mut parts) = (top.as_fd().try_clone_to_owned()?, path.iter().peekable());
    while let Some(part) = parts.next() {
        let wants_directory = is_directory || parts.peek().is_some();
        let owner = owner
            .filter(|owner| rustix::fs::fstat(&place).is_ok_and(|found| found.st_uid == owner.uid));
        let own = sys::path_of(&place).join(part);
        let is_usable =
            |found: fs::Metadata| found.is_dir() == wants_directory && !found.is_symlink();
        if !own.symlink_metadata().is_ok_and(is_usable) {
            if owner.is_some() {
                let _ = fs::remove_file(&own).or_else(|_| fs::remove_dir(&own));
            }
            let made = if wants_directory {
                fs::create_dir(&own)
            } else {
                File::create_new(&own).map(drop)
            };
            // Another run may share the directory.
            made.or_else(|error| {
                own.symlink_metadata().is_ok_and(is_usable).then_some(()).ok_or(error)
            })?;
            owner.iter().try_for_each(|owner| {
                std::os::unix::fs::lchown(&own, Some(owner.uid), Some(owner.gid))
            })?;
        }
        place = locate_beneath(&place, part.as_ref())?;
    }
    Ok(place)
}

pub fn is_read_only(place: impl AsFd) -> bool {
    rustix::fs::fstatvfs(place)
        .is_ok_and(|found| found.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY))
}

/// An empty name stands for the descriptor's own file.
pub fn is_mount_point(directory: impl AsFd, name: &OsStr) -> bool {
    statx(directory, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Like [`copy`], but set-ID bits and file capabilities count for nothing in it.
pub fn copy_without_set_id(place: impl AsFd) -> io::Result<OwnedFd> {
    let tree = copy(place)?;
    // As peers of the copies, the mounts beneath `place` would be detached with them.
    set_attributes(tree.as_fd(), libc::MOUNT_ATTR_NOSUID, libc::AT_RECURSIVE, libc::MS_PRIVATE, 0)
        .map(|()| tree)
}

/// The top of the Btrfs file system that `place` is in, attached nowhere.
pub fn top_of_btrfs(place: impl AsFd) -> Result<OwnedFd> {
    let own = describe("self", place)?.filter(|one| one.fs_type == "btrfs");
    let device = own.and_then(|own| own.mount_source).context("it is not on Btrfs")?;
    let context = mount::fsopen("btrfs", mount::FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", device)?;
    mount::fsconfig_set_string(&context, "subvolid", "5")?;
    mount::fsconfig_create(&context)?;
    let flags = mount::FsMountFlags::FSMOUNT_CLOEXEC;
    Ok(mount::fsmount(context, flags, mount::MountAttrFlags::MOUNT_ATTR_RDONLY)?)
}

/// The mounts that a process has. `process` is its name in `/proc`.
pub fn table(process: &str) -> Result<Vec<MountInfo>> {
    let bytes = fs::read(format!("/proc/{process}/mountinfo"))?;
    let mut table = MountInfos::from_read(String::from_utf8_lossy(&bytes).as_bytes())?.0;
    for one in &mut table {
        one.root = unescaped(&one.root);
        one.mount_point = unescaped(&one.mount_point.to_string_lossy()).into();
    }
    Ok(table)
}

/// The mount that `place` is in, if that process has it.
pub fn describe(process: &str, place: impl AsFd) -> Result<Option<MountInfo>> {
    let id = statx(place, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id;
    Ok(table(process)?.into_iter().find(|one| one.mnt_id as u64 == id))
}

fn unescaped(path: &str) -> String {
    let escapes = [(r"\040", " "), (r"\011", "\t"), (r"\012", "\n"), (r"\134", "\\")];
    escapes.iter().fold(path.into(), |path: String, (code, plain)| path.replace(code, plain))
}

/// Of the mount that it is in. From Linux 6.8 on, none is ever used again.
pub fn id(place: impl AsFd) -> io::Result<u64> {
    let wanted = StatxFlags::from_bits_retain(libc::STATX_MNT_ID | libc::STATX_MNT_ID_UNIQUE);
    Ok(statx(place, "", AtFlags::EMPTY_PATH, wanted)?.stx_mnt_id)
}

pub fn detach(place: OwnedFd) -> io::Result<()> {
    let path = sys::path_of(&place);
    Ok(rustix::mount::unmount(path, rustix::mount::UnmountFlags::DETACH)?)
}

/// Shows the owners of the files in `tree` as the user namespace `mapping` maps them.
pub fn map_owners(tree: impl AsFd, mapping: impl AsFd) -> io::Result<()> {
    set_attributes(tree.as_fd(), libc::MOUNT_ATTR_IDMAP, 0, 0, mapping.as_fd().as_raw_fd() as u64)
}

#[expect(unsafe_code, reason = "rustix has no mount_setattr")]
fn set_attributes(
    tree: BorrowedFd,
    attr_set: u64,
    flags: libc::c_int,
    propagation: u64,
    userns_fd: u64,
) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation, userns_fd };
    let (flags, size) = (flags | libc::AT_EMPTY_PATH, size_of_val(&attributes));
    // SAFETY: the kernel only reads the empty path and the structure, whose size it is given.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const attributes,
            size,
        )
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
