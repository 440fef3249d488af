//! The root processes: one for each `egress run`, and the node's agent. They own every kernel object
//! and file, and parse nothing that a worker or the network sent.

pub mod agent;
pub mod doctor;
pub mod publishing;
pub mod run;
pub mod teardown;
pub mod verify;

mod authorities;
mod claim;
mod docker_filter;
mod locations;
mod metrics;
mod proxy_child;
mod recorder;
mod service;
mod settings;
mod single_use;
mod sources;
mod state;
mod steps;
mod trust;

pub use locations::Locations;
pub use recorder::recover_records;
pub use settings::{Settings, rules_of};
pub use state::DEFAULT_PATH as DEFAULT_STATE_DIR;
pub use trust::JAVA_OPTIONS;

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

/// Sockets, locks, pins and trust files. It is gone after a reboot.
const RUN_DIR: &str = "/run/egress";

/// A file there to lock. The directory itself will not do: any user could hold its lock for ever.
fn lock_file(name: &str) -> io::Result<File> {
    fs::create_dir_all(RUN_DIR)?;
    File::options()
        .read(true)
        .append(true)
        .create(true)
        .mode(0o600)
        .open(Path::new(RUN_DIR).join(name))
}
