//! The directory that holds the log and the counters.

use egress_sys as sys;
use std::{
    fs::File,
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

/// Held open, so that it cannot be swapped for another after it was checked.
pub struct Directory(File);

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        sys::path_of(&self.0).join(name)
    }

    /// For reading and writing, and made if it is missing.
    pub(super) fn create(&self, name: &str, append: bool) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(true).append(append).create(true).mode(0o600);
        options.custom_flags(libc::O_NOFOLLOW).open(self.path(name))
    }
}
