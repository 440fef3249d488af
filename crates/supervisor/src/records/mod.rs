//! The audit log and the metrics, from the side that writes them.

mod metrics;
mod recorder;
mod writer;

pub use metrics::{Metrics, Vitals};
pub use recorder::Recorder;
