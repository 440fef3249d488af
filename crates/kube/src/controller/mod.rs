//! The controller. It alone watches the cluster and reads Secrets.

mod cluster;
mod nodes;
mod reports;
mod terms;
#[cfg(test)]
mod tests;
mod watches;

use self::cluster::Cluster;
use crate::ADMIN_CONFIG;
use anyhow::Result;
use clap::Args;
use egress_config::{Config, Document};
use egress_policy::HostName;
use egress_sys::{self as sys, Environment};
use kube::Client;
use std::{cell::RefCell, collections::HashMap, path::Path, rc::Rc};
use tokio::sync::watch;

#[derive(Args)]
pub struct Options {
    /// The domain of the cluster's own names
    #[arg(long, env = "CLUSTER_DOMAIN", default_value = "cluster.local")]
    cluster_domain: HostName,
    /// The Services that the policies of any namespace may list
    #[arg(long, env = "SHARED_SERVICES", value_name = "NAMESPACE/NAME", value_delimiter = ',')]
    shared_services: Vec<String>,
}

struct Controller {
    client: Client,
    cluster: RefCell<Cluster>,
    /// For a change that may need a report.
    changed: watch::Sender<()>,
    /// For a change that may concern one node.
    changed_on: RefCell<HashMap<String, watch::Sender<()>>>,
}

pub async fn run(options: Options) -> Result<()> {
    sys::allow_many_files()?;
    let config = Config::parse(&Document::read(Path::new(ADMIN_CONFIG))?, &Environment::default())?;
    let client = Client::try_default().await?;
    let mut cluster =
        Cluster::new(config, options.cluster_domain, client.default_namespace().into());
    let shared = options.shared_services.iter().filter_map(|service| service.split_once('/'));
    cluster.shared_services.extend(shared.map(|(namespace, name)| (namespace.into(), name.into())));
    let controller = Rc::new(Controller {
        client,
        cluster: cluster.into(),
        changed: watch::Sender::new(()),
        changed_on: RefCell::default(),
    });
    // A node would end the sandbox of a pod that its assignment lacked.
    controller.start_watches().await;
    sys::warn("the controller has read the cluster");
    tokio::try_join!(controller.clone().serve_nodes(), controller.keep_reporting()).map(drop)
}
