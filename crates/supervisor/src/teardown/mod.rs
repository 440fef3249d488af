//! The steps that end a job.

mod hook;
mod steps;

pub use hook::Hook;
pub use steps::{Answer, Steps};
