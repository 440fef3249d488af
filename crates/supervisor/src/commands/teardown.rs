//! `egress teardown`.

use crate::{
    enforce::{Targets, containers, host_docker},
    lifecycle, run, run_lock,
    secrets::SourceContext,
    state::{Locations, directory::StateDir, read_config, single_use},
    systemd,
    teardown::{Hook, Steps},
};
use anyhow::{Context, Result, ensure};
use egress_api::Finding;
use egress_kernel::{Cgroup, netlink};
use egress_policy::SandboxName;
use egress_sys::Channel;
use std::os::{fd::OwnedFd, unix::net::UnixStream};

pub fn teardown(locations: &Locations, name: &SandboxName) -> Result<Vec<Finding>> {
    let locations = &lifecycle::running_locations()?.unwrap_or(locations.clone());
    // A run tears itself down. If it dies meanwhile, what it leaves is dealt with below.
    if let Ok(run) = UnixStream::connect(run_lock::socket_of(name))
        && let Ok(Some((steps, _))) =
            Channel::<(), Vec<Finding>>::from(OwnedFd::from(run)).receive()
    {
        return Ok(steps);
    }
    let mut steps = Steps::new(name);
    let job = StateDir::open(&locations.state_dir).and_then(|state| single_use::job_of(&state));
    let is_only_job = steps
        .unless_failed("read the state", job)
        .flatten()
        .is_some_and(|job| job == name.as_str());
    match lifecycle::targets_of(locations, name) {
        Ok(None) => clear_away_run(locations, name, &mut steps),
        Ok(Some(targets)) => end_attached(locations, name, &targets, is_only_job, &mut steps),
        Err(error) => steps.add("read the state", Err(error)),
    }
    let hook = is_only_job.then(|| {
        read_config(locations).map(|(config, environment)| {
            Hook::of(&config, &SourceContext::new(locations, environment))
        })
    });
    let hook = hook.and_then(|hook| steps.unless_failed("read the config", hook)).flatten();
    Ok(steps.finish(hook.as_ref()))
}

/// For one that was killed, or that a reboot has ended.
fn clear_away_run(locations: &Locations, name: &SandboxName, steps: &mut Steps) {
    let removed =
        run_lock::sweep_for(name).map(drop).and_then(|()| run_lock::running()).and_then(|runs| {
            ensure!(
                runs.iter().all(|(other, _)| other != name),
                "it is not all cleared away; mend the cause, and run this again"
            );
            // No run can take the name meanwhile.
            let _alone = run_lock::sweep()?;
            run::remove_data(&locations.state_dir, name)
        });
    steps.unless_failed(Steps::PUT_AWAY_FILES, run::recover(&locations.state_dir));
    match removed {
        Ok(false) => {
            steps.note(Finding::passed(&steps.subject(), "nothing of it is left on this node", ""))
        }
        removed => steps.add(Steps::REMOVE_DATA, removed.map(drop)),
    }
}

fn end_attached(
    locations: &Locations,
    name: &SandboxName,
    targets: &Targets,
    stays_sealed: bool,
    steps: &mut Steps,
) {
    steps.add(Steps::REVOKE, lifecycle::end(locations, name));
    let remove_containers = |steps: &mut Steps| {
        if targets.docker_socket.is_some() || !targets.docker_networks.is_empty() {
            steps.add("remove the containers", host_docker::remove_containers(name, targets));
        }
    };
    // A daemon that is in the sandbox has to be asked while it lives.
    let has_own_daemon = targets.docker_networks.is_empty();
    if has_own_daemon {
        remove_containers(steps);
    }
    let kill = || {
        let killed = targets.cgroups.iter().map(|cgroup| {
            Cgroup::kill(cgroup).with_context(|| format!("cannot empty {}", cgroup.display()))
        });
        killed.fold(Ok(()), Result::and)
    };
    // systemd may start a unit again that was only killed.
    steps.add(Steps::KILL, kill().and(systemd::retire(&targets.units)).and(kill()));
    if !has_own_daemon {
        remove_containers(steps);
    }
    steps.unless_failed("check the interfaces", check_interfaces(targets));
    let kept = match (steps.is_clean(), stays_sealed) {
        (true, false) => {
            return steps.add(Steps::REMOVE_KERNEL_OBJECTS, release(locations, name, targets));
        }
        (true, true) => {
            Finding::passed(&steps.subject(), "keep it sealed", "the node is single-use")
        }
        (false, _) => Finding::warning(
            &steps.subject(),
            "keep it sealed",
            "a step failed; mend that, and run this again",
        ),
    };
    steps.note(kept);
}

/// What is behind one is not ours to kill, and releasing it would open its network.
fn check_interfaces(targets: &Targets) -> Result<()> {
    if let Some(container) = &targets.container {
        ensure!(
            containers::link_of(container)?.is_none(),
            "the container at {} still has its veth; stop it",
            container.address
        );
    }
    let links = if targets.has_interfaces() { netlink::links()? } else { Vec::new() };
    for link in links.iter().filter(|link| targets.has_interface(&link.name)) {
        let is_bridge = link.kind.as_deref() == Some("bridge");
        let is_live = |other: &netlink::Link| {
            other.has_carrier
                && if is_bridge {
                    other.controller == Some(link.index)
                } else {
                    other.index == link.index
                }
        };
        ensure!(
            !links.iter().any(is_live),
            "a machine is still behind {}; stop it",
            link.name.escape_debug()
        );
    }
    Ok(())
}

fn release(locations: &Locations, name: &SandboxName, targets: &Targets) -> Result<()> {
    lifecycle::detach(locations, name)?;
    // A slice is systemd's to remove.
    let mut own = targets
        .cgroups
        .iter()
        .filter(|cgroup| cgroup.extension().is_none_or(|kind| kind != "slice"));
    own.try_for_each(|cgroup| {
        Cgroup::remove(cgroup).with_context(|| format!("cannot remove {}", cgroup.display()))
    })
}
