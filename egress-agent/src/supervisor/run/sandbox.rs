//! One run's worker, from its first process to its last audit record.

use super::{Client, Tally, boundary::Boundary, dockerd::Dockerd, plan::Plan};
use crate::{
    kernel::SocketRequests,
    report::Finding,
    supervisor::{
        claim::Aftercare,
        single_use::{self, Hook},
        steps::{Answer, Steps},
    },
    sys::{self, Helper},
    worker::{Spec, SpecChannel},
};
use anyhow::{Context, Error, Result};
use std::os::fd::{AsFd, OwnedFd};

/// The fields are dropped in this order: the worker is gone before what confines it.
pub struct Sandbox {
    init: Helper,
    /// Process 1 ends the job when this closes.
    _lifeline: SpecChannel,
    sockets: SocketRequests,
    relays: Vec<Helper>,
    dockerd: Option<Dockerd>,
    boundary: Boundary,
    hook: Option<Hook>,
}

/// Starts a process 1. `for_init` are its client's socket and its command's streams.
pub(super) fn start_init(
    spec: &Spec,
    boundary: &Boundary,
    for_init: [OwnedFd; 4],
) -> Result<(Helper, SpecChannel, Vec<OwnedFd>)> {
    let (lifeline, theirs) = SpecChannel::pair()?;
    let init = Helper::spawn_as_init("init", theirs, boundary.cgroup.as_fd())
        .context("cannot start a PID namespace in the cgroup (egress needs CONFIG_PID_NS)")?;
    let descriptors: Vec<_> =
        [boundary.network.as_fd()].into_iter().chain(for_init.iter().map(AsFd::as_fd)).collect();
    lifeline.send(spec, &descriptors)?;
    let (confined, descriptors) = lifeline.expect("the sandbox's first process")?;
    confined.map(|()| (init, lifeline, descriptors)).map_err(Error::msg)
}

impl Sandbox {
    /// The worker starts when the client says so.
    pub fn start(
        Plan { mut boundary, mut worker, room, is_single_use, hook }: Plan,
        for_init: [OwnedFd; 4],
    ) -> Result<Self> {
        let aftercare = Aftercare::prepare(&worker, room.has_docker, &boundary.claim.aftercare())?;
        let relays =
            room.ports.iter().map(|port| port.open(&boundary.network)).collect::<Result<_>>()?;
        let dockerd = aftercare
            .containers
            .map(|containers| Dockerd::start(&mut worker, &mut boundary, containers.first_id))
            .transpose()?;
        let (init, lifeline, descriptors) = start_init(&worker, &boundary, for_init)?;
        let [listener] = sys::take(descriptors)?;
        record(&mut boundary, "start")?;
        // Last, so that a run that could not start does not use the node up.
        single_use::take(&boundary.state_dir, &boundary.name, is_single_use)?;
        let sockets = SocketRequests::new(listener);
        Ok(Self { init, _lifeline: lifeline, sockets, relays, dockerd, boundary, hook })
    }

    /// Returns when the worker or the client has ended, or on `egress teardown`, and nothing is left.
    pub fn run_until_done(mut self, client: &Client) -> Tally {
        let (name, watched) = (self.boundary.name.clone(), self.watch(client));
        let mut steps = Steps::new(&name);
        let caller = steps.unless_failed("supervise the job", watched).flatten();
        steps.add(Steps::REVOKE, self.boundary.lower());
        drop((self.init, self.relays));
        steps.add(Steps::KILL, Ok(()));
        if let Some(dockerd) = self.dockerd {
            let leavings = dockerd.kill(&name, self.boundary.recorder());
            steps.add("remove the containers and stop the daemon", Ok(()));
            steps.add(Steps::REMOVE_DATA, leavings.remove_data());
        }
        steps.add(
            "undo git hooks and settings",
            Aftercare::carry_out(&self.boundary.claim.aftercare()),
        );
        let rows = record(&mut self.boundary, "stop").and_then(|()| self.boundary.rows());
        let rows = steps.unless_failed("record the end", rows).unwrap_or_default();
        steps.add(Steps::REMOVE_KERNEL_OBJECTS, self.boundary.dismantle());
        let steps: Vec<Finding> = steps.finish(self.hook.as_ref());
        // It may not have waited.
        caller.iter().for_each(|caller| _ = caller.send(&steps, &[]));
        Tally { sandbox: name, rows, steps, is_torn_down: caller.is_some() }
    }

    /// Returns `egress teardown`'s connection, if that is what ended it.
    fn watch(&mut self, client: &Client) -> Result<Option<Answer>> {
        let (name, mut ready) = (self.boundary.name.clone(), [false; 3]);
        loop {
            let timeout = self.boundary.attend(ready)?;
            // While the log cannot be written, the filter is left to wait.
            let dockerd = self.dockerd.as_ref().filter(|_| !self.boundary.recorder().is_failing());
            let filter = dockerd.map_or(self.init.as_fd(), |dockerd| dockerd.filter.as_fd());
            let [server, doorbell, news] = self.boundary.descriptors();
            let watched = [
                self.init.as_fd(),
                client.as_fd(),
                self.boundary.claim.as_fd(),
                self.sockets.as_fd(),
                filter,
                server,
                doorbell,
                news,
            ];
            let [job_ended, client_left, called, wants_socket, reported, rest @ ..] =
                sys::wait_readable(watched, timeout)?;
            ready = rest;
            if called && let Some(caller) = self.boundary.claim.accept() {
                return Ok(Some(caller.into()));
            }
            if job_ended || client_left {
                return Ok(None);
            }
            if wants_socket {
                // It fails if the caller was killed meanwhile, and then no socket is made either.
                let _ = self
                    .sockets
                    .refuse(|refused| self.boundary.recorder().refused_socket(&name, refused));
            }
            if let Some(dockerd) = self.dockerd.as_mut().filter(|_| reported) {
                dockerd.attend(&name, self.boundary.recorder())?;
            }
        }
    }
}

fn record(boundary: &mut Boundary, event: &str) -> Result<()> {
    let name = boundary.name.clone();
    boundary.recorder().event(Some(&name), event);
    boundary.recorder().flush()
}
