//! What the supervisor tells the proxy.

use super::CaFiles;
use crate::{
    config::SandboxName,
    credentials::{Issued, Keys},
    kernel::Way,
    net::Route,
    policy::{DenyRanges, HostName, Rules},
    sys::{Channel, Ids},
};
use serde::{Deserialize, Serialize};

/// The supervisor's end. Each order is answered once it is in force, and one that fails changes nothing.
pub type OrderChannel = Channel<Order, Result<(), String>>;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The first. It comes with the audit ring and the eBPF maps.
    Start { user: Ids, ca: CaFiles },
    /// The second, and whenever a value changes.
    Keys(Keys),
    /// The third, and each reload.
    Configure { node: NodeSetup, sandboxes: Vec<SandboxSetup> },
    /// Adds a sandbox, or changes its terms.
    Put(SandboxSetup),
    /// Comes with the listeners.
    Listen { sandbox: u32, way: Way },
    /// Comes with its listener, or with none to close it.
    Open(Port),
    /// When the proxy has asked for one.
    Report(Report),
    /// It is answered once all that the sandbox did is on record.
    Remove(u32),
}

/// The listeners that belong to no sandbox.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Port {
    Explicit,
    Metrics,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// In Prometheus's text format.
    pub metrics: String,
    pub is_healthy: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NodeSetup {
    pub ranges: DenyRanges,
    pub route: Route,
    pub search: Vec<HostName>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxSetup {
    pub id: u32,
    pub name: SandboxName,
    pub rules: Rules,
    pub credentials: Vec<Issued>,
    /// For a sandbox that comes to the explicit proxy.
    pub proxy_token: Option<String>,
}
