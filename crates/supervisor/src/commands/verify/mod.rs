//! `egress verify`: sends a probe into each way of a sandbox, and sees what reaches a decoy.

mod decoy;
mod probe_target;

use self::{decoy::Decoy, probe_target::ProbeTarget};
use super::prober;
use crate::{
    lifecycle,
    node::no_such_sandbox,
    run_lock,
    state::{Locations, lock_file, read_config},
};
use anyhow::{Context, Result, ensure};
use egress_api::{Finding, Maker, Status};
use egress_ipc::probe::{Escape, Task};
use egress_policy::{Mode, SandboxName};
use egress_sys as sys;
use std::{
    fs,
    io::{Read, Write},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

const REPAIR: &str =
    "run `egress stop` and `egress start`, or start the job again; then `egress doctor`";

const UNIT_START_TIME: Duration = Duration::from_secs(1);

/// Without a name: every sandbox there is, or else a run that is started for the purpose.
pub fn verify(locations: &Locations, only: Option<&SandboxName>) -> Result<Vec<Finding>> {
    let locations = &lifecycle::running_locations()?.unwrap_or(locations.clone());
    let is_wanted = |name: &SandboxName| only.is_none_or(|only| only == name);
    let (mut status, mut runs) = (settled_status(locations)?, run_lock::running()?);
    status
        .sandboxes
        .retain(|one| one.made_by == Maker::Attach && !one.ended && is_wanted(&one.name));
    runs.retain(|(name, _)| is_wanted(name));
    if status.sandboxes.is_empty() && runs.is_empty() {
        only.map_or(Ok(()), |name| Err(no_such_sandbox(name)))?;
        return verify_a_new_run(locations);
    }
    // There is one set of addresses for decoys.
    let turn = lock_file("verify.lock")?;
    turn.lock()?;
    let (decoy, mut findings) = (Decoy::create()?, Vec::new());
    for sandbox in &status.sandboxes {
        let (name, targets) = (&sandbox.name, ProbeTarget::all_of(&sandbox.targets));
        let subject = format!("sandbox {name}");
        let problems =
            status.problems.iter().filter_map(|one| one.strip_prefix(&format!("{subject}: ")));
        findings.extend(
            problems.map(|problem| Finding::failed(&subject, "no way out is known", problem)),
        );
        if sandbox.mode == Some(Mode::Learn) {
            let why = "it is learning, so it may write to any public host; give it a policy from `egress suggest`";
            findings.push(Finding::warning(&subject, "its policy is enforced", why));
        }
        if targets.is_empty() {
            let why = "nothing on this host confines it; attach a cgroup, a unit or an interface";
            let finding = if only.is_some() { Finding::failed } else { Finding::warning };
            findings.push(finding(&subject, "it can be entered", why));
        }
        findings.extend(targets.iter().flat_map(|target| examine(name, target, &decoy)));
    }
    for (name, cgroup) in runs {
        let found = examine(&name, &ProbeTarget::Run(cgroup.clone()), &decoy);
        // One that has ended meanwhile proves nothing either way.
        if only.is_some() || ProbeTarget::init_of(&cgroup).is_some() {
            findings.extend(found);
        }
    }
    ensure!(
        findings.iter().any(|one| !one.is_warning()),
        "no sandbox could be entered; attach one, or start a run"
    );
    Ok(findings)
}

fn examine(name: &SandboxName, target: &ProbeTarget, decoy: &Decoy) -> Vec<Finding> {
    let subject = format!("sandbox {name}, {target}");
    let examine = || {
        decoy.take_arrivals();
        let environment = target.open()?;
        let ca = fs::read_to_string(&environment.ca_file);
        let task =
            Task::Sandbox { name: name.clone(), ca: ca.unwrap_or_default(), ports: decoy.ports };
        let checks = prober::send(task, environment.cgroup.as_ref(), environment.network())?;
        let arrived = decoy.await_arrivals();
        let asked = checks.into_iter().map(|(claim, outcome)| match outcome {
            Ok(()) => Finding::passed(&subject, &claim, ""),
            Err(cause) => Finding::failed(&subject, &claim, format!("{cause}; {REPAIR}")),
        });
        let escapes = Escape::ALL.iter().map(|escape| match decoy.reachable.contains(escape) {
            _ if arrived.contains(escape) => Finding::failed(&subject, escape.claim(), format!("it got out; {REPAIR}")),
            true => Finding::passed(&subject, escape.claim(), ""),
            false if *escape == Escape::Ipv6 => Finding::passed(&subject, escape.claim(), "this host has no IPv6"),
            false => Finding::failed(&subject, escape.claim(), "not shown: even unconfined it does not reach the decoy; let the host's firewall pass traffic on egress-decoy"),
        });
        anyhow::Ok(asked.chain(escapes).collect())
    };
    examine().unwrap_or_else(|error| {
        vec![Finding::failed(&subject, "it can be entered", format!("{error:#}"))]
    })
}

/// While systemd starts a unit, its process is briefly root's and looks like a way out. So that gets a second look.
fn settled_status(locations: &Locations) -> Result<Status> {
    let status = lifecycle::status(locations)?;
    let has_units = status.sandboxes.iter().any(|one| !one.targets.units.is_empty());
    if status.problems.is_empty() || !has_units {
        return Ok(status);
    }
    thread::sleep(UNIT_START_TIME);
    lifecycle::status(locations)
}

fn verify_a_new_run(locations: &Locations) -> Result<Vec<Finding>> {
    let (workspace, name) = (tempfile::tempdir()?, format!("verify-{}", sys::random_hex::<4>()?));
    // This run must not be the one job of a single-use node.
    let spare = tempfile::tempdir()?;
    let apart = Locations { config: Some("/dev/null".into()), state_dir: spare.path().into() };
    let locations = if read_config(locations)?.0.single_use { &apart } else { locations };
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["run", "--name", &name, "--state-dir"]).arg(&locations.state_dir);
    if let Some(config) = &locations.config {
        let _ = command.arg("--config").arg(config);
    }
    command
        .args(["--", "cat"])
        .current_dir(&workspace)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    // With no terminal to take over.
    let mut job = sys::run_as(&mut command, None).spawn()?;
    let (mut input, mut output) =
        job.stdin.take().zip(job.stdout.take()).context("it has no pipes")?;
    let is_up = input.write_all(b"\n").and_then(|()| output.read_exact(&mut [0]));
    let findings = is_up
        .ok()
        .context("there is no sandbox, and none can be started")
        .and_then(|()| verify(locations, Some(&name.parse().map_err(anyhow::Error::msg)?)));
    drop(input);
    job.wait()?;
    findings
}
