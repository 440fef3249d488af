//! The unprivileged process that reads everything a worker or the network sends.

mod admission;
mod body;
mod ca;
mod ca_key;
mod certificates;
mod connection;
mod deep_range;
mod denials;
mod entry;
mod exchange;
mod explicit;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod guard;
mod head;
mod heads;
mod hello;
mod http1;
mod lanes;
mod link;
mod metrics;
mod orders;
mod oversize;
mod pool;
mod process;
mod range;
mod rehearsal;
mod relay;
mod reply;
mod response;
mod sandbox;
mod screen;
mod searches;
mod tenant;
mod tunnel;
mod upload;
mod websocket;

pub use ca::{Ca, CaId};
pub use orders::{NodeSetup, Order, OrderChannel, Port, Report, Rulebook, SandboxSetup};
pub use process::main;
pub use rehearsal::{Proposal, Rehearsal, rehearse};

/// Runs hyper's background work on the calling thread, so that nothing need be `Send`.
#[derive(Clone, Copy)]
struct ThisThread;

impl<F: Future<Output: 'static> + 'static> hyper::rt::Executor<F> for ThisThread {
    fn execute(&self, work: F) {
        tokio::task::spawn_local(work);
    }
}
