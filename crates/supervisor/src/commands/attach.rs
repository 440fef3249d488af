//! `egress attach`: has the agent confine the targets, and does the steps of systemd and Docker around that.

use crate::{
    enforce::{Targets, containers, host_docker},
    lifecycle,
    node::{Connection, NOT_RUNNING, OTHER_VERSION, Reply, Request},
    state::Locations,
    systemd::{self, UnitName},
};
use anyhow::{Context, Result, bail, ensure};
use egress_api::{Attached, Code, OrCode, SandboxSpec};
use egress_config::PolicyFlags;
use egress_kernel::{
    NetNs, firewall,
    netlink::{self, Link},
};
use egress_policy::SandboxName;
use egress_sys::Hierarchy;
use std::{collections::BTreeMap, path::PathBuf};

/// Confines the targets of `spec`, and returns once that is enforced. Without `policy`, a sandbox keeps the one that it has.
pub fn attach(
    name: &SandboxName,
    spec: &SandboxSpec,
    policy: Option<PolicyFlags>,
) -> Result<Attached> {
    let locations =
        lifecycle::running_locations()?.context(NOT_RUNNING).or_code(Code::Unavailable)?;
    let (targets, daemon) = find_targets(name, spec, &locations).or_code(Code::BadRequest)?;
    let (has_interfaces, need_sealing) = (targets.has_interfaces(), targets.need_sealing());
    let request = Request::Attach { name: name.clone(), targets, policy, seed: spec.seed.clone() };
    let Reply::Attached { mut readiness, dropped } = Connection::require()?.ask(&request, &[])?
    else {
        bail!(OTHER_VERSION);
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
    if let Err(error) = readiness.check() {
        bail!(Code::Unavailable.because(format_args!(
            "the sandbox is attached, but lacks a key until its source works: {error}"
        )));
    }
    Ok(Attached {
        name: name.clone(),
        variables: variables(name)?,
        dropped,
        notes: readiness.notes,
    })
}

/// Returns the variables that the workers of an attached sandbox need.
pub fn variables(name: &SandboxName) -> Result<BTreeMap<String, String>> {
    match Connection::require()?.ask(&Request::Variables(name.clone()), &[])? {
        Reply::Variables(variables) => Ok(variables),
        _ => bail!(OTHER_VERSION),
    }
}

/// Also returns the unit of the Docker daemon that is among them, if there is one.
fn find_targets(
    name: &SandboxName,
    spec: &SandboxSpec,
    locations: &Locations,
) -> Result<(Targets, Option<UnitName>)> {
    let has_others = !(spec.cgroups.is_empty()
        && spec.units.is_empty()
        && spec.interfaces.is_empty()
        && spec.netns.is_none()
        && spec.docker_networks.is_empty());
    ensure!(
        !(spec.explicit && has_others),
        "a confined worker cannot reach the explicit proxy; give it a sandbox of its own"
    );
    let is_plain = |path: &&PathBuf| {
        path.file_name().is_some()
            && path.to_str().is_some_and(|text| !text.contains(char::is_control))
    };
    if let Some(odd) = spec.cgroups.iter().find(|path| !is_plain(path)) {
        bail!("{odd:?} is not a cgroup that can be attached; name one like /jobs/42");
    }
    systemd::check(&spec.units, &spec.cgroups, locations)?;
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
        interfaces: spec.interfaces.iter().cloned().collect(),
        docker_socket: spec.docker_socket.clone().map(real_socket).transpose()?,
        explicit: spec.explicit,
        ..Targets::default()
    };
    let daemon = host_docker::add(name, &spec.docker_networks, &mut targets, &hierarchy)?;
    let held = || Ok(lifecycle::targets_of(locations, name)?.unwrap_or_default());
    add_container(spec, &mut targets, held)?;
    Ok((targets, daemon))
}

/// A veth on a bridge that the sandbox does not hold stands for the one container behind it.
fn add_container(
    spec: &SandboxSpec,
    targets: &mut Targets,
    held: impl Fn() -> Result<Targets>,
) -> Result<()> {
    let mut networks =
        Vec::from_iter(spec.netns.iter().map(|path| {
            (path.display().to_string(), NetNs::open(path).map_err(anyhow::Error::from))
        }));
    let links = if spec.interfaces.is_empty() { Vec::new() } else { netlink::links()? };
    for pattern in &spec.interfaces {
        let is_named =
            |link: &&Link| pattern.exact() == Some(&link.name) && link.foreign_peer.is_some();
        if let Some(port) = links.iter().find(is_named)
            && let Some(bridge) = links.iter().find(|link| Some(link.index) == port.controller)
            && !targets.has_interface(&bridge.name)
            && !held()?.has_interface(&bridge.name)
        {
            targets.interfaces.remove(pattern);
            networks.push((port.name.clone(), NetNs::behind(port)));
        }
    }
    ensure!(
        networks.len() < 2,
        "a sandbox holds one container; give each its own, or attach their bridge"
    );
    for (name, network) in networks {
        let found = network.and_then(|network| {
            let container = containers::find(&network)?;
            host_docker::check_resolver(&network).map(|()| container)
        });
        targets.container =
            Some(found.with_context(|| format!("cannot attach the container at {name}"))?);
    }
    Ok(())
}
