//! The eBPF programs: loading, attaching and pinning them.

mod assembly;
mod btf;
pub mod capture;
mod diagnostics;
mod names;
mod netfilter;
mod pins;
mod programs;
mod unix_sockets;

pub use names::Names;
pub use pins::Pins;
pub use programs::{Links, Programs};
pub use unix_sockets::UnixSockets;
