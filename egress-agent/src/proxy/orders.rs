//! What the supervisor tells the proxy.

use super::CaFiles;
use crate::{
    config::SandboxName,
    credentials::{Issued, Keys},
    kernel::Way,
    policy::{DenyRanges, HostName, Rules},
    sys::{Channel, Ids},
};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;

/// The supervisor's end. Each order is answered once it is in force, and one that fails changes nothing.
pub type OrderChannel = Channel<Order, Result<(), String>>;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The first. It comes with the audit ring and the eBPF maps.
    Start {
        user: Ids,
        ca: CaFiles,
    },
    /// The second, and whenever a value changes.
    Keys(Keys),
    /// The third, and each reload.
    Configure {
        node: NodeSetup,
        sandboxes: Vec<SandboxSetup>,
    },
    /// Adds a sandbox, or changes its terms.
    Put(SandboxSetup),
    /// Comes with the listeners.
    Listen {
        sandbox: u32,
        way: Way,
    },
    Remove(u32),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NodeSetup {
    pub ranges: DenyRanges,
    pub resolvers: Vec<SocketAddr>,
    pub search: Vec<HostName>,
    /// PEM files of the roots that origins are verified against.
    pub roots: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxSetup {
    pub id: u32,
    pub name: SandboxName,
    pub rules: Rules,
    pub credentials: Vec<Issued>,
}
