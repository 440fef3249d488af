//! Works out which of the host's files a job is given.

mod given;
mod hints;
pub mod paths;
pub mod registries;
mod repositories;
mod settings;
pub mod toolchains;
mod workspace;

pub use given::Given;
pub use hints::Withheld;
