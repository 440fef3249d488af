//! A file as the worker's standard input.
//!
//! Through `/proc/self/fd/0` the worker could open the caller's own descriptor for writing, and
//! add to a script that the caller's shell is reading. So it gets one on a read-only mount.

use egress_kernel::mount;
use egress_sys as sys;
use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    os::fd::OwnedFd,
};

/// When dropped, it moves the caller's position to where the worker stopped reading.
pub struct InputFile {
    callers: File,
    workers: File,
}

impl InputFile {
    /// Call it in the host's mount namespace. `None` for what is no file on one of its mounts.
    pub fn reopen(stdin: &OwnedFd) -> Option<Self> {
        let mut callers = File::from(stdin.try_clone().ok()?);
        callers.metadata().ok().filter(|found| found.is_file())?;
        let tree = mount::copy(&callers).ok()?;
        mount::make_read_only(&tree).ok()?;
        let mut workers = File::open(sys::path_of(&tree)).ok()?;
        workers.seek(SeekFrom::Start(callers.stream_position().ok()?)).ok()?;
        Some(Self { callers, workers })
    }

    pub fn for_worker(&self) -> io::Result<OwnedFd> {
        self.workers.try_clone().map(OwnedFd::from)
    }
}

impl Drop for InputFile {
    fn drop(&mut self) {
        // Both could seek before, so this does not fail.
        let _ = self
            .workers
            .stream_position()
            .and_then(|position| self.callers.seek(SeekFrom::Start(position)));
    }
}
