//! Keeps attached sandboxes confined in the kernel, whether or not an agent runs.

mod attachment;
mod cgroups;
pub mod containers;
mod enforcer;
pub mod hazards;
pub mod host_docker;
mod lock;
pub mod seals;
mod sockets;

pub use attachment::{Attachment, Attachments};
pub use egress_api::Targets;
pub use enforcer::Enforcer;
pub use lock::Lock;
