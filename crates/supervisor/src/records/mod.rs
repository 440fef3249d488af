//! The audit log and the metrics, from the side that writes them.

mod metrics;
mod recorder;

pub use metrics::{Metrics, Vitals};
pub use recorder::Recorder;
