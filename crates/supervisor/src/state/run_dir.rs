//! The directory for what lasts until a reboot.

use egress_policy::SandboxName;
use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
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

/// Where the commands of the group `egress` read what only root can.
pub const READERS_SOCKET: &str = "/run/egress/readers.sock";

pub const OWNER_ENDING: &str = ".ask";

/// Returns where the user who started a run can reach the node that serves it.
pub fn owner_socket(run: &SandboxName) -> PathBuf {
    Path::new(RUN_DIR).join(format!("{run}{OWNER_ENDING}"))
}
