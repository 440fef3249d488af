//! The node's agent: one supervisor and one proxy for any number of sandboxes.

mod messages;
mod process;
mod sessions;

pub use process::{in_background, in_foreground};
