//! The eBPF programs: loading, attaching and pinning them.

mod btf;
mod diagnostics;
mod names;
mod pins;
mod programs;

pub use names::Names;
pub use pins::Pins;
pub use programs::{Links, Programs};
