//! The unprivileged process that reads everything a worker or the network sends.

mod body;
mod certificates;
mod connection;
mod entry;
mod exchange;
mod explicit;
mod guard;
mod head;
mod heads;
mod hello;
mod lanes;
mod link;
mod orders;
mod pool;
mod process;
mod relay;
mod reply;
mod response;
mod sandbox;
mod screen;
mod tenant;
mod tunnel;
mod upload;
mod websocket;

pub use certificates::CaFiles;
pub use orders::{NodeSetup, Order, OrderChannel, SandboxSetup};
pub use process::main;

/// Runs hyper's background work on the calling thread, so that nothing need be `Send`.
#[derive(Clone, Copy)]
struct ThisThread;

impl<F: Future<Output: 'static> + 'static> hyper::rt::Executor<F> for ThisThread {
    fn execute(&self, work: F) {
        tokio::task::spawn_local(work);
    }
}
