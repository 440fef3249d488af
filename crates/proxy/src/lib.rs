//! The unprivileged process that reads everything a worker or the network sends.

#![forbid(unsafe_code)]

mod context;
mod dns;
mod downstream;
mod explicit_listener;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gauge;
mod inject;
mod inspect;
mod kernel_events;
mod leak;
mod metrics;
mod process;
mod relay;
mod request;
mod sandbox;
mod shards;
mod upstream;

pub use downstream::h2_refusals::listener;
pub use process::main;

/// Runs hyper's background work on the calling thread, so that nothing need be `Send`.
#[derive(Clone, Copy)]
struct ThisThread;

impl<F: Future<Output: 'static> + 'static> hyper::rt::Executor<F> for ThisThread {
    fn execute(&self, work: F) {
        tokio::task::spawn_local(work);
    }
}
