//! The root processes: one for each `egress run`, and the node's agent. They own every kernel object
//! and file, and parse nothing that a worker or the network sent.

pub mod agent;
pub mod doctor;
pub mod publishing;
pub mod run;
pub mod teardown;
pub mod verify;

mod authorities;
mod docker_filter;
mod metrics;
mod proxy_child;
mod recorder;
mod service;
mod settings;
mod single_use;
mod sources;
mod state;
mod trust;

pub use settings::{Locations, Settings, rules_of};
pub use state::DEFAULT_PATH as DEFAULT_STATE_DIR;
pub use trust::JAVA_OPTIONS;

/// Sockets, locks, pins and trust files. It is gone after a reboot.
const RUN_DIR: &str = "/run/egress";
