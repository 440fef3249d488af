//! The node's agent: one supervisor and one proxy for any number of sandboxes.

pub mod lifecycle;
mod messages;
mod process;

pub use process::{in_background, in_foreground};
