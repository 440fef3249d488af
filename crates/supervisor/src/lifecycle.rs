//! What the commands do to the agent from outside, whether or not it is running.

use crate::{
    enforce::{Attachment, Enforcer, Lock, Targets, seals},
    node::{Connection, Reply, Request, no_such_sandbox},
    pki::trust,
    run_lock::WorkspaceCleanup,
    state::{DecisionsFile, Locations, directory::StateDir},
    systemd,
};
use anyhow::{Context, Error, Result, bail, ensure};
use egress_api::Status;
use egress_config::PolicyFlags;
use egress_kernel::Pins;
use egress_policy::SandboxName;
use egress_sys::{self as sys, Channel, Environment};
use rustix::process::{Signal, pidfd_send_signal};
use std::{
    fs,
    os::fd::AsFd,
    path::Path,
    time::{Duration, Instant},
};

const PATIENCE: Duration = Duration::from_secs(60);
/// After this, an agent that was told to stop is killed. Its sandboxes are sealed either way.
const STOPPING_TIME: Duration = Duration::from_secs(10);

/// `egress start`'s end.
pub type StartChannel = Channel<(Locations, Environment), Result<(), String>>;

pub enum Access {
    Agent(Connection),
    /// No agent runs, and none can start while this is held.
    Alone(Lock),
}

/// Waits out an agent that is starting or stopping.
pub fn access() -> Result<Access> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if let Some(lock) = Lock::try_take()? {
            return Ok(Access::Alone(lock));
        }
        if let Some(connection) = Connection::open()? {
            return Ok(Access::Agent(connection));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    bail!("an agent holds the lock and does not answer; run `egress stop`")
}

/// Those of the agent that is running, if one is.
pub fn running_locations() -> Result<Option<Locations>> {
    match Connection::open()?
        .map(|agent| agent.ask_if_alive(&Request::Locations, &[]))
        .transpose()?
        .flatten()
    {
        Some(Reply::Locations(locations)) => Ok(Some(locations)),
        _ => Ok(None),
    }
}

/// Returns false if it was running already.
pub fn start(locations: &Locations) -> Result<bool> {
    if let Some(theirs) = running_locations()? {
        ensure!(
            theirs.is_same(locations),
            "an agent is running with {} and {}; run `egress stop` first",
            theirs.config_path().display(),
            theirs.state_dir.display()
        );
        return Ok(false);
    }
    if systemd::manages(locations) { systemd::start() } else { start_detached(locations) }?;
    // They may have been attached by a release that left this to `install`.
    let attachments = Attachment::load_all(&StateDir::open(&locations.state_dir)?)?;
    if attachments.values().any(|one| one.targets.need_sealing()) {
        systemd::seal_at_boot(locations);
    }
    Ok(true)
}

fn start_detached(locations: &Locations) -> Result<()> {
    let (channel, theirs) = StartChannel::pair()?;
    let mut agent = sys::spawn_detached("agent", theirs).context("cannot start the agent")?;
    channel.send(&(locations.clone(), Environment::own()), &[])?;
    let started = channel.expect("the agent").and_then(|(answer, _)| answer.map_err(Error::msg));
    if started.is_err() {
        agent.wait()?;
    }
    started
}

/// Returns false if it was not running.
pub fn stop() -> Result<bool> {
    let Some(agent) = Lock::holder()? else { return Ok(false) };
    for signal in [Signal::TERM, Signal::KILL] {
        // It fails if the agent has ended already.
        let _ = pidfd_send_signal(&agent, signal);
        if sys::wait_readable([agent.as_fd()], Some(STOPPING_TIME))? == [true] {
            return Ok(true);
        }
    }
    bail!("the agent is stuck in the kernel; its sandboxes are sealed")
}

pub fn status(locations: &Locations) -> Result<Status> {
    if let Some(Reply::Status(status)) =
        Connection::open()?.map(|agent| agent.ask(&Request::Status, &[])).transpose()?
    {
        return Ok(status);
    }
    let state =
        locations.state_dir.exists().then(|| StateDir::open(&locations.state_dir)).transpose()?;
    let attachments = state.as_ref().map(Attachment::load_all).transpose()?.unwrap_or_default();
    let sandboxes = attachments.iter().map(|(name, one)| one.status(name)).collect();
    let mut status = Status::without_agent(
        "the agent is not running, so its sandboxes have no network; run `egress start`",
        sandboxes,
    );
    status.uncovered = state.as_ref().map(StateDir::uncovered).unwrap_or_default();
    Ok(status)
}

/// Returns the policy flags that a sandbox was attached with, and one for each of its grants.
pub fn policy_of(locations: &Locations, name: &SandboxName) -> Result<PolicyFlags> {
    let mut attachments = Attachment::load_all(&StateDir::open(&locations.state_dir)?)?;
    let mut decisions = DecisionsFile::of_attached(name, &locations.state_dir).load()?;
    decisions.grants.retain(|grant| !grant.has_ended(jiff::Timestamp::now()));
    let found = attachments.remove(name).map(|attachment| decisions.added_to(&attachment.policy));
    found.with_context(|| {
        format!("no sandbox called {name} is attached; for a run, pass its policy flags")
    })
}

/// `None` if no sandbox of that name is attached. Another's damaged file does not hide it.
pub fn targets_of(locations: &Locations, name: &SandboxName) -> Result<Option<Targets>> {
    match Attachment::load_readable(&StateDir::open(&locations.state_dir)?)? {
        (mut attachments, _) if attachments.contains_key(name) => {
            Ok(attachments.remove(name).map(|one| one.targets))
        }
        (_, damage) => damage.map_or(Ok(None), Err),
    }
}

/// Takes a sandbox's network and keys away for good.
pub fn end(locations: &Locations, name: &SandboxName) -> Result<()> {
    match access()? {
        Access::Agent(agent) => agent.ask(&Request::End(name.clone()), &[]).map(drop),
        Access::Alone(lock) => {
            let mut enforcer = Enforcer::seal(lock, &locations.state_dir)?;
            let attachment =
                enforcer.attachments.get(name).cloned().context(no_such_sandbox(name))?;
            enforcer.set(
                &locations.state_dir,
                name,
                Some(Attachment { has_ended: true, ..attachment }),
            )
        }
    }
}

/// Makes sure that all that is stored is enforced. It needs no config.
pub fn seal(locations: &Locations) -> Result<()> {
    match access()? {
        Access::Agent(agent) => agent.ask(&Request::Seal, &[]).map(drop),
        Access::Alone(lock) => {
            let sealed = Enforcer::seal(lock, &locations.state_dir).map(drop);
            // At a boot, this comes before anything that could run a job's files.
            WorkspaceCleanup::recover(&locations.state_dir)
                .unwrap_or_else(|error| sys::warn(format_args!("{error:#}")));
            sealed
        }
    }
}

/// Succeeds only if this process is confined, as a unit must be before it starts.
pub fn seal_own_cgroup(locations: &Locations) -> Result<()> {
    let is_confined = match access()? {
        Access::Agent(agent) => agent.is_confined()?,
        Access::Alone(lock) => {
            // systemd gives this command mounts of its own, so one made here would end with it.
            ensure!(
                Pins::have_a_place(),
                "nothing is sealed yet; run `systemctl restart egress-seal`"
            );
            let enforcer = Enforcer::seal(lock, &locations.state_dir)?;
            enforcer.cgroups.is_enforced(&enforcer.hierarchy.directory_of("self")?)
        }
    };
    ensure!(
        is_confined,
        "this unit's slice is in no sandbox; attach the unit again, or run `egress disable`"
    );
    Ok(())
}

pub fn detach(locations: &Locations, name: &SandboxName) -> Result<()> {
    match access()? {
        Access::Agent(agent) => drop(agent.ask(&Request::Detach(name.clone()), &[])?),
        Access::Alone(lock) => {
            let mut enforcer = Enforcer::seal(lock, &locations.state_dir)?;
            ensure!(enforcer.attachments.contains_key(name), no_such_sandbox(name));
            enforcer.set(&locations.state_dir, name, None)?;
        }
    }
    systemd::release(Some(name))
}

pub fn disable(locations: &Locations) -> Result<()> {
    let locations = &running_locations()?.unwrap_or(locations.clone());
    stop()?;
    let Access::Alone(lock) = access()? else {
        bail!("the agent was started again meanwhile; try once more")
    };
    Enforcer::release_all(&lock)?;
    let state =
        locations.state_dir.exists().then(|| StateDir::open(&locations.state_dir)).transpose()?;
    seals::forget_all(state.as_ref())?;
    state.map(|state| Attachment::forget_all(&state)).transpose()?;
    Some(Path::new(trust::DIRECTORY))
        .filter(|trust| trust.exists())
        .map(fs::remove_dir_all)
        .transpose()?;
    systemd::release(None).and_then(|()| systemd::stop_sealing_at_boot())
}
