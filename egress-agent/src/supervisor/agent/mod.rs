//! The node's agent: one supervisor and one proxy for any number of sandboxes.

mod attachment;
mod cgroups;
mod control;
mod daemon;
pub mod docker;
mod draft;
mod enforcer;
mod filters;
mod hazards;
pub mod lifecycle;
mod lock;
mod node;
mod seals;
pub mod setup;
mod sockets;
mod status;
pub mod systemd;

pub use attachment::{Targets, UnitName};
pub use control::{Connection, Grant, NOT_RUNNING, Reply, Request};
pub use daemon::{in_background, in_foreground};
pub use node::no_such_sandbox;
pub use status::{Maker, Status};
