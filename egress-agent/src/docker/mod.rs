//! What stands between a worker and a Docker daemon: the API filter, and the `runc` wrapper.
//!
//! The daemon matches JSON keys in any case and also reads form bodies, so no request is passed on.
//! Each is taken apart, checked against a list of what is known, and built anew.

mod case;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod judge;
mod reporter;
mod routes;
pub mod runc;
mod schema;
mod server;
mod shape;
mod storage;
mod wiring;

pub use reporter::send_receipt;
pub use server::main;
pub use wiring::bridge_of;

use crate::{
    config::{InterfacePattern, SandboxName},
    sys::{Channel, Ids},
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::PathBuf};

/// Where a run's worker, and its containers, find the filter.
pub const SOCKET: &str = "/run/docker.sock";
/// On a daemon that others use too, it marks what is a sandbox's.
pub const LABEL: &str = "egress.sandbox";

/// The supervisor's end.
pub type FilterChannel = Channel<Setup, Report>;

/// Comes with the listener and, for a run's own daemon, with that daemon's mount namespace.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub user: Ids,
    pub daemon: PathBuf,
    pub scope: Scope,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    /// The daemon is this job's alone, and sees only the files that its worker does.
    Own {
        workspace: PathBuf,
    },
    Shared(Shared),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Shared {
    pub sandbox: SandboxName,
    /// Where its workers are. Nobody else may use the filter.
    pub cgroups: Vec<PathBuf>,
    /// Those that are confined. `None` if the daemon's whole network is, as a rootless one's can be.
    pub bridges: Option<Vec<InterfacePattern>>,
    /// For each container, with the directory that they point into.
    pub variables: BTreeMap<String, String>,
    pub trust: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// A run's own daemon has answered.
    Ready,
    /// The request goes on only once this has a receipt.
    Request { method: String, path: String, refused_field: Option<String> },
}

/// For a worker whose filter is at `socket`.
pub fn variables(
    socket: &std::path::Path,
    is_shared: bool,
) -> impl Iterator<Item = (String, String)> + use<> {
    let host = ("DOCKER_HOST", format!("unix://{}", socket.display()));
    let unprivileged = ("TESTCONTAINERS_RYUK_CONTAINER_PRIVILEGED", "false".into());
    // The CLI no longer asks the daemon which builder to use.
    let classic = is_shared.then(|| ("DOCKER_BUILDKIT", "0".into()));
    [host, unprivileged].into_iter().chain(classic).map(|(name, value)| (name.into(), value))
}

impl Scope {
    fn shared(&self) -> Option<&Shared> {
        match self {
            Self::Own { .. } => None,
            Self::Shared(shared) => Some(shared),
        }
    }
}
