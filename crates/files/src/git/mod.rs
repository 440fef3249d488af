//! The repository of a workspace. The job works in a private copy of its git directory, and only
//! what cannot run a program is carried over to the host's, while the host's changes are carried in.

pub mod config;
mod directory;
mod discover;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod ids;
pub mod index;
mod layer;
pub mod logins;
mod objects;
mod refs;
pub mod state;
mod sync;

mod worktrees;

pub use directory::read_file;
pub use discover::{Discovery, Found, Repository};
pub use layer::{HOSTS_STORES, Layer, Note};
pub use sync::{Blob, HeldFile, Synchronizer};
