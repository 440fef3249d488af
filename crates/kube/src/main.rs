//! egress on Kubernetes. `docs/kubernetes.md` is its manual, and `deploy/helm` starts each of these commands.
//!
//! The controller turns the cluster's resources into an assignment for each node. The node's
//! process runs the ordinary agent, and carries that out through the agent's API.

#![forbid(unsafe_code)]

mod assignment;
mod controller;
mod crds;
mod node;
mod resources;
mod server;
mod uninstall;

use anyhow::Result;
use clap::Parser;
use egress_sys as sys;
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};

/// Where the chart mounts the admin's config.
const ADMIN_CONFIG: &str = "/etc/egress-kube/egress.toml";

#[derive(Parser)]
#[command(version)]
enum Command {
    /// Watch the cluster, and give each node the policies and keys of its pods
    Controller(controller::Options),
    /// Run this node's agent, and confine its pods
    Node(node::Options),
    /// Take all of egress off this node, and then wait to be stopped
    Clean(node::Options),
    /// Have every node cleaned
    Uninstall,
    /// Print the definitions of the custom resources
    Crds,
}

fn main() -> ExitCode {
    let command = Command::parse();
    let outcome = sys::forbid_dumps()
        .and_then(|()| sys::runtime())
        .map_err(Into::into)
        .and_then(|runtime| runtime.block_on(command.execute()));
    outcome.inspect_err(warn).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

impl Command {
    async fn execute(self) -> Result<()> {
        match self {
            Self::Controller(options) => until_stopped(controller::run(options)).await,
            Self::Node(options) => until_stopped(node::run(options)).await,
            Self::Clean(options) => until_stopped(node::clean(options)).await,
            Self::Uninstall => until_stopped(uninstall::run()).await,
            Self::Crds => crds::render().map(|text| print!("{text}")),
        }
    }
}

async fn until_stopped(work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut stop = signal(SignalKind::terminate())?;
    tokio::select! {
        outcome = work => outcome,
        _ = stop.recv() => Ok(()),
    }
}

fn warn(error: &anyhow::Error) {
    sys::warn(format_args!("{error:#}"));
}
