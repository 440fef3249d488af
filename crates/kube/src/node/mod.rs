//! A node's process: it runs the agent, and has it confine the pods that the controller assigns.

mod agent;
mod api;
mod cni;
mod controller;
mod events;
mod metrics;
mod processes;
mod records;
mod sandboxes;

use self::{agent::Agent, events::Events, metrics::Metrics, sandboxes::Sandboxes};
use crate::server::{HEALTH, Server};
use anyhow::Result;
use clap::Args;
use egress_sys as sys;
use http::StatusCode;
use kube::Client;
use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::{Arc, Mutex},
};
use tokio::sync::watch;

/// On the node's own disk, beside the agent's state.
const STATE_DIRECTORY: &str = "/var/lib/egress-kube";
/// The node's directories that the chart has had made.
const OWN_DIRECTORIES: [&str; 3] = [STATE_DIRECTORY, "/var/lib/egress", "/run/egress"];
/// The pod shares the node's processes, so this is the node's own root.
const NODE_ROOT: &str = "/proc/1/root";

#[derive(Args)]
pub struct Options {
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    /// Where metrics and the health check are served
    #[arg(long, env = "NODE_IP")]
    address: IpAddr,
    #[arg(long, env = "METRICS_PORT")]
    port: u16,
}

pub async fn run(options: Options) -> Result<()> {
    sys::allow_many_files()?;
    cni::install_program()?;
    let (agent, client) = (Agent::start()?, Client::try_default().await?);
    let (events, posting) = Events::start(client.clone(), options.node_name.clone());
    let ((assign, assigned), (publish, pods)) =
        (watch::channel(None), watch::channel(Default::default()));
    let sandboxes = Sandboxes::load(events.clone(), publish)?;
    let metrics = Arc::new(Mutex::new(Metrics::default()));
    records::start(pods.clone(), events, metrics.clone());
    let answer = async move |request: http::Request<_>| match request.uri().path() {
        HEALTH if api::is_served() => (StatusCode::OK, String::new()),
        "/metrics" => match sys::lock(&metrics).render() {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        },
        _ => (StatusCode::NOT_FOUND, String::new()),
    };
    tokio::try_join!(
        agent.keep_running(),
        cni::keep_chained(),
        controller::follow(client, assign),
        sandboxes.follow(assigned),
        posting,
        options.server().serve(answer),
    )
    .map(drop)
}

/// The health check passes once it is done.
pub async fn clean(options: Options) -> Result<()> {
    cni::unchain()?;
    agent::command(&["disable"])?;
    cni::remove_program()?;
    for directory in OWN_DIRECTORIES {
        let on_node = Path::new(NODE_ROOT).join(directory.trim_start_matches('/'));
        sys::if_found(std::fs::remove_dir_all(on_node))?;
    }
    options.server().serve(async |_| (StatusCode::OK, String::new())).await
}

impl Options {
    fn server(&self) -> Server {
        Server { address: SocketAddr::new(self.address, self.port), tls: None, max_connections: 64 }
    }
}
