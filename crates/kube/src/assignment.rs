//! What the controller tells a node.

use egress_api::SandboxSpec;
use egress_policy::{Cidr, HostName, SandboxName};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A node asks for `PATH?VERSION`, and is answered once its assignment has another version.
pub const PATH: &str = "/v1/assignment";
/// The name of the controller's Service, and the audience of the nodes' tokens.
pub const CONTROLLER: &str = "egress-controller";
/// The name of the nodes' DaemonSet and of their service account.
pub const NODES: &str = "egress-node";
/// On the node, in memory.
pub const KEYS_DIRECTORY: &str = "/run/egress/keys";

#[derive(Default, Serialize, Deserialize)]
pub struct Assignment {
    pub version: String,
    /// The ranges of the cluster that the built-in ones do not cover.
    pub denied: Vec<Cidr>,
    /// The pods to confine, each with its key in `terms`.
    pub confined: Vec<(Pod, String)>,
    pub terms: BTreeMap<String, SandboxSpec>,
    /// The UIDs of the node's other pods.
    pub free: Vec<String>,
    /// By the names of the files that `terms` refer to. A new value comes under a new name.
    pub keys: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    /// The names of its containers, by the start of their IDs.
    pub containers: BTreeMap<String, String>,
    /// The search domains that it adds.
    pub search: Vec<HostName>,
    /// It uses the node's network, which admission lets only a pod do that is older than its label.
    pub is_on_host: bool,
}

impl Pod {
    /// `deploy/kubectl-egress` makes the same name.
    pub fn sandbox(&self) -> anyhow::Result<SandboxName> {
        let whole = format!("{}.{}", self.namespace, self.name);
        format!("{whole:.55}.{:.8}", self.uid).parse().map_err(anyhow::Error::msg)
    }
}

/// Returns terms that open nothing, whatever the node's config allows.
pub fn closed(seed: Option<String>, local_domain: Option<HostName>) -> SandboxSpec {
    SandboxSpec {
        policy: Some("[http]\ndeny = ['*']\n".into()),
        enforce: true,
        own_credentials: Some(String::new()),
        seed,
        local_domain,
        ..SandboxSpec::default()
    }
}
