//! `egress attach`: has the agent confine the targets, and does the steps of systemd and Docker around that.

use crate::{
    daemon::lifecycle,
    enforce::{Targets, host_docker},
    node::{Connection, NOT_RUNNING, Readiness, Reply, Request},
    systemd::{self, UnitName},
};
use anyhow::{Context, Result, bail};
use egress_config::PolicyFlags;
use egress_kernel::firewall;
use egress_policy::{InterfacePattern, SandboxName};
use egress_sys::Hierarchy;
use std::path::PathBuf;

/// What to attach, as the user named it.
pub struct AttachSpec {
    pub cgroups: Vec<PathBuf>,
    pub units: Vec<UnitName>,
    pub interfaces: Vec<InterfacePattern>,
    pub docker_networks: Vec<String>,
    pub docker_socket: Option<PathBuf>,
    pub is_explicit: bool,
    pub policy: PolicyFlags,
}

/// Returns once the targets are confined.
pub fn attach(name: &SandboxName, spec: AttachSpec) -> Result<Readiness> {
    let locations = lifecycle::running_locations()?.context(NOT_RUNNING)?;
    systemd::check(&spec.units, &spec.cgroups, &locations)?;
    let hierarchy = Hierarchy::find()?;
    let slice = (!spec.units.is_empty()).then(|| systemd::slice(name));
    let real_socket = |path: PathBuf| {
        path.canonicalize()
            .with_context(|| format!("--docker-socket: cannot use {}", path.display()))
    };
    let mut targets = Targets {
        cgroups: spec
            .cgroups
            .iter()
            .chain(&slice)
            .map(|path| hierarchy.resolve(path))
            .collect::<Result<_>>()?,
        units: spec.units.iter().cloned().collect(),
        interfaces: spec.interfaces.into_iter().collect(),
        docker_socket: spec.docker_socket.map(real_socket).transpose()?,
        explicit: spec.is_explicit,
        ..Targets::default()
    };
    let daemon = host_docker::add(name, &spec.docker_networks, &mut targets, &hierarchy)?;
    let (has_interfaces, need_sealing) = (targets.has_interfaces(), targets.need_sealing());
    let request = Request::Attach { name: name.clone(), targets, policy: spec.policy };
    let Reply::Attached(mut readiness) = Connection::require()?.ask(&request, &[])? else {
        bail!("the agent is of another version; run `egress stop` and `egress start`");
    };
    if need_sealing {
        systemd::seal_at_boot(&locations);
    }
    // The agent must not wait for this: a unit that restarts asks the agent to seal it.
    if !spec.units.is_empty() || daemon.is_some() {
        systemd::confine(name, &spec.units, daemon.as_ref(), &locations)?;
    }
    if has_interfaces {
        readiness.notes.splice(..0, firewall::openings_needed()?);
    }
    Ok(readiness)
}
