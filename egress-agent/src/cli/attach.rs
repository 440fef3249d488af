//! `egress attach`.

use super::flags::PolicyOptions;
use anyhow::{Context, Result};
use clap::Args;
use egress_kernel::firewall;
use egress_policy::{InterfacePattern, SandboxName};
use egress_supervisor::{
    daemon::lifecycle,
    enforce::{Targets, host_docker},
    node::{Connection, NOT_RUNNING, Reply, Request},
    systemd::{self, UnitName},
};
use egress_sys::{Hierarchy, warn as say};
use std::path::PathBuf;

const EXAMPLES: &str = "\
Run again for the same NAME, it adds targets. Policy flags, if there are any, replace the earlier ones.

Examples:
  egress attach ci --unit runner.service --read '*'
  egress attach job --cgroup /jobs/42 --policy job.toml
  egress attach builds --docker-network bridge --interface 'br-*' --read @github";

/// Confine workers that egress does not start, now and after a reboot
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Attach {
    /// The sandbox
    name: SandboxName,
    /// A cgroup and all beneath it; it is made if it is missing
    #[arg(long, value_name = "PATH")]
    cgroup: Vec<PathBuf>,
    /// A systemd service; it is restarted if it is running
    #[arg(long)]
    unit: Vec<UnitName>,
    /// The host's end of a bridge, veth or tap; the name may end in '*'
    #[arg(long, value_name = "PATTERN")]
    interface: Vec<InterfacePattern>,
    /// A bridge network of the host's Docker daemon, and that daemon's own pulls
    #[arg(long, value_name = "NETWORK")]
    docker_network: Vec<String>,
    /// Give its workers a filter in front of the Docker daemon at this socket
    #[arg(long, value_name = "PATH")]
    docker_socket: Option<PathBuf>,
    /// A sandbox elsewhere, which is not forced but has a token for the explicit proxy
    #[arg(long, conflicts_with_all = ["cgroup", "unit", "interface", "docker_network", "docker_socket"])]
    explicit: bool,
    #[command(flatten)]
    policy: PolicyOptions,
}

impl Attach {
    pub fn execute(self) -> Result<()> {
        let locations = lifecycle::running_locations()?.context(NOT_RUNNING)?;
        systemd::check(&self.unit, &self.cgroup, &locations)?;
        let (name, hierarchy) = (self.name, Hierarchy::find()?);
        let cgroups =
            self.cgroup.into_iter().chain(self.unit.first().map(|_| systemd::slice(&name)));
        let mut targets = Targets {
            cgroups: cgroups.map(|path| hierarchy.resolve(&path)).collect::<Result<_>>()?,
            units: self.unit.iter().cloned().collect(),
            interfaces: self.interface.into_iter().collect(),
            docker_socket: self
                .docker_socket
                .map(|path| {
                    path.canonicalize()
                        .with_context(|| format!("--docker-socket: cannot use {}", path.display()))
                })
                .transpose()?,
            explicit: self.explicit,
            ..Targets::default()
        };
        let daemon = host_docker::add(&name, &self.docker_network, &mut targets, &hierarchy)?;
        let (has_interfaces, need_sealing) = (targets.has_interfaces(), targets.need_sealing());
        let reply = Connection::require()?.ask(
            &Request::Attach { name: name.clone(), targets, policy: self.policy.read()? },
            &[],
        )?;
        if need_sealing {
            systemd::seal_at_boot(&locations);
        }
        // Not the agent's job: a unit that restarts asks the agent to seal it.
        if !self.unit.is_empty() || daemon.is_some() {
            systemd::confine(&name, &self.unit, daemon.as_ref(), &locations)?;
        }
        say(format_args!(
            "attached {name}; `egress env {name}` prints the variables that its workers need"
        ));
        if has_interfaces {
            firewall::openings_needed()?.iter().for_each(say);
        }
        let Reply::Granted(grant) = reply else { return Ok(()) };
        grant.notes.iter().for_each(say);
        grant.check().context("the sandbox is attached, but lacks a key until its source works")
    }
}
