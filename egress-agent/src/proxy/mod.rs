//! The unprivileged process that reads everything a worker or the network sends.

mod body;
mod certificates;
mod connection;
mod entry;
mod exchange;
mod head;
mod lanes;
mod link;
mod pool;
mod process;
mod reply;

pub use certificates::CaFiles;
pub use process::{Setup, SetupChannel, main};

use crate::{audit::Audit, credentials::Keyring, kernel::OriginMap, net::Dialler, policy::Policy};
use std::sync::Arc;

/// What all threads of the proxy share.
struct Shared {
    policy: Arc<Policy>,
    dialler: Arc<Dialler>,
    audit: Arc<Audit>,
    keyring: Keyring,
    certificates: certificates::Certificates,
    origins: OriginMap,
}

/// Runs hyper's background work on the calling thread, so that nothing need be `Send`.
#[derive(Clone, Copy)]
struct ThisThread;

impl<F: Future<Output: 'static> + 'static> hyper::rt::Executor<F> for ThisThread {
    fn execute(&self, work: F) {
        tokio::task::spawn_local(work);
    }
}
