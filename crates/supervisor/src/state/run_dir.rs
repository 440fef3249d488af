//! The directory for what lasts until a reboot.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

/// Sockets, locks, pins and trust files. It is gone after a reboot.
pub const RUN_DIR: &str = "/run/egress";

/// A file there to lock. The directory itself will not do: any user could hold its lock for ever.
pub fn lock_file(name: &str) -> io::Result<File> {
    fs::create_dir_all(RUN_DIR)?;
    File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(Path::new(RUN_DIR).join(name))
}

pub const CONTROL_SOCKET: &str = "/run/egress/control.sock";
