//! The root processes: one for each `egress run`, and the node's agent. They own every kernel object
//! and file, and parse nothing that a worker or the network sent.

#![forbid(unsafe_code)]

pub mod commands;
pub mod daemon;
pub mod docker;
pub mod enforce;
pub mod lifecycle;
pub mod node;
pub mod operations;
pub mod pki;
pub mod proxy;
mod records;
pub mod run;
mod run_lock;
mod secrets;
pub mod state;
pub mod systemd;
mod teardown;

pub use egress_api::{Finding, Outcome};
