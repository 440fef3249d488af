//! Removes a tree that a job has written, however deep that is.

use rustix::{
    fs::{AtFlags, Dir, Mode, OFlags},
    io::Errno,
};
use std::{
    ffi::CStr,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

/// The standard library would recurse until its stack or its descriptors ran out.
const MAX_DEPTH: usize = 64;

/// It follows no symlink in the tree. A tree that does not exist counts as removed.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let Some(top) = crate::if_found(std::fs::File::open(path))? else { return Ok(()) };
    loop {
        empty(top.as_fd(), top.as_fd(), 0)?;
        match std::fs::remove_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            removed => return removed,
        }
    }
}

/// What lies too deep is moved up to `top`, for the next pass.
fn empty(directory: BorrowedFd, top: BorrowedFd, depth: usize) -> io::Result<()> {
    for entry in Dir::read_from(directory)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match rustix::fs::unlinkat(directory, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(Errno::ISDIR) if depth == MAX_DEPTH => {
                rustix::fs::renameat(directory, name, top, crate::random_hex::<8>()?)?
            }
            Err(Errno::ISDIR) => {
                empty(open(directory, name)?.as_fd(), top, depth + 1)?;
                rustix::fs::unlinkat(directory, name, AtFlags::REMOVEDIR)?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn open(directory: BorrowedFd, name: &CStr) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(directory, name, flags, Mode::empty())
}
