//! Where egress keeps its files on the host.

pub mod account;
mod decisions;
pub mod directory;
mod locations;
mod run_dir;
pub mod single_use;

pub use decisions::{Decisions, DecisionsFile};
pub use locations::{Locations, read_config};
pub use run_dir::{CONTROL_SOCKET, OWNER_ENDING, READERS_SOCKET, RUN_DIR, lock_file, owner_socket};
