//! What the supervisor and the Docker filter tell each other.

use egress_policy::{InterfacePattern, SandboxName};
use egress_sys::{Channel, Ids};
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use serde_json::Value;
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
    // The CLI no longer asks the daemon which builder to use, and Ryuk would bind the socket.
    let shared = [("DOCKER_BUILDKIT", "0".into()), ("TESTCONTAINERS_RYUK_DISABLED", "true".into())];
    let shared = shared.into_iter().filter(move |_| is_shared);
    [host, unprivileged].into_iter().chain(shared).map(|(name, value)| (name.into(), value))
}

impl Scope {
    pub fn shared(&self) -> Option<&Shared> {
        match self {
            Self::Own { .. } => None,
            Self::Shared(shared) => Some(shared),
        }
    }
}

/// It never waits. There is room unless the filter has stopped reading, which holds up only itself.
pub fn send_receipt(channel: &FilterChannel) {
    let _ = rustix::net::send(channel, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

pub const BRIDGE_NAME: &str = "com.docker.network.bridge.name";

/// The interface of a network, by the daemon's description of it.
pub fn bridge_of(network: &Value) -> Option<String> {
    let named = network["Options"][BRIDGE_NAME].as_str().map(String::from);
    named.or_else(|| Some(format!("br-{}", network["Id"].as_str()?.get(..12)?)))
}

/// Ours replace those of the same name, but for Java's options, which are added to.
pub fn with_variables(list: &Value, ours: &BTreeMap<String, String>) -> Value {
    let (mut ours, mut kept) = (ours.clone(), Vec::new());
    for entry in list.as_array().into_iter().flatten().filter_map(Value::as_str) {
        let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
        match ours.get_mut(name) {
            Some(options) if name.ends_with("_OPTIONS") && !value.ends_with(options.as_str()) => {
                *options = format!("{value} {options}")
            }
            Some(options) if name.ends_with("_OPTIONS") => *options = value.into(),
            Some(_) => {}
            None => kept.push(entry.to_owned()),
        }
    }
    kept.into_iter().chain(ours.iter().map(|(name, value)| format!("{name}={value}"))).collect()
}
