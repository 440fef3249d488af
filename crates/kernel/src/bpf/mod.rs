//! The eBPF programs: loading, attaching and pinning them.

mod assembly;
mod btf;
pub mod capture;
mod diagnostics;
mod hub;
mod names;
mod netfilter;
mod pins;
mod programs;
mod unix_sockets;

pub use hub::Hub;
pub use names::Names;
pub use pins::Pins;
pub use programs::{Links, Programs};
pub use unix_sockets::UnixSockets;
