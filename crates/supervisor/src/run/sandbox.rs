//! One run's worker, from its first process to its last audit record.

use super::{Client, RunReport, boundary::Boundary, dockerd::Dockerd, files::Files, plan::Plan};
use crate::{
    run_lock::WorkspaceCleanup,
    state::single_use,
    teardown::{Answer, Hook, Steps},
};
use anyhow::{Context, Error, Result};
use egress_api::Finding;
use egress_init::{Spec, SpecChannel};
use egress_sys::{self as sys, Helper};
use std::{
    fs::File,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

/// How often a run looks whether the agent is back, or the log can be written again. While the agent
/// is down, the worker has no network at all.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The fields are dropped in this order: the worker is gone before what confines it.
pub struct Sandbox {
    init: Helper,
    /// Process 1 ends the job when this closes.
    _lifeline: SpecChannel,
    relays: Vec<Helper>,
    dockerd: Option<Dockerd>,
    files: Files,
    boundary: Boundary,
    hook: Option<Hook>,
    hints: Vec<String>,
}

/// What each process 1 of a run is started in.
pub(super) struct Setting<'a> {
    pub boundary: &'a mut Boundary,
    pub files: &'a Files,
    /// The namespace that its mounts are taken from.
    pub mounts: &'a File,
}

impl Setting<'_> {
    /// `for_init` are its client's socket and its command's streams.
    pub fn start_init(&self, spec: &Spec, for_init: [OwnedFd; 4]) -> Result<(Helper, SpecChannel)> {
        let Self { boundary, files, mounts } = self;
        let (lifeline, theirs) = SpecChannel::pair()?;
        let init = Helper::spawn_as_init("init", theirs, boundary.cgroup.as_fd())
            .context("cannot start a PID namespace in the cgroup (egress needs CONFIG_PID_NS)")?;
        let entrances = boundary.limits.entrances()?;
        let namespaces = [boundary.network.as_fd(), mounts.as_fd()];
        let descriptors: Vec<_> = namespaces
            .into_iter()
            .chain(for_init.iter().chain(&entrances).map(AsFd::as_fd))
            .collect();
        lifeline.send(spec, &descriptors)?;
        let (confined, descriptors) = lifeline.expect("the sandbox's first process")?;
        confined.map_err(Error::msg)?;
        let [listener] = sys::take(descriptors)?;
        files.serve(listener, &boundary.lock.cgroup, &spec.mounts)?;
        Ok((init, lifeline))
    }
}

impl Sandbox {
    /// The worker starts when the client says so.
    pub fn start(plan: Plan, for_init: [OwnedFd; 4]) -> Result<Self> {
        let Plan {
            mut boundary,
            files,
            mounts,
            mut worker,
            writable,
            options,
            is_single_use,
            hook,
            hints,
        } = plan;
        let relays =
            options.ports.iter().map(|port| port.open(&boundary.network)).collect::<Result<_>>()?;
        let cleanup = options
            .has_docker
            .then(|| WorkspaceCleanup::prepare(writable, worker.user, &boundary.lock.cleanup()))
            .transpose()?;
        let mut setting = Setting { boundary: &mut boundary, files: &files, mounts: &mounts };
        let dockerd = cleanup
            .map(|cleanup| Dockerd::start(&mut worker, &mut setting, cleanup.first_id))
            .transpose()?;
        let (init, lifeline) = setting.start_init(&worker, for_init)?;
        tracing::debug!(sandbox = %boundary.name, init = init.pid(), "the sandbox stands");
        record(&boundary, "start")?;
        // Last, so that a run that could not start does not use the node up.
        single_use::take(&boundary.state_dir, &boundary.name, is_single_use)?;
        Ok(Self { init, _lifeline: lifeline, relays, dockerd, files, boundary, hook, hints })
    }

    /// Returns when the worker or the client has ended, or on `egress teardown`, and nothing is left.
    pub fn run_until_done(mut self, client: &Client) -> RunReport {
        let (name, watched) = (self.boundary.name.clone(), self.watch(client));
        let mut steps = Steps::new(&name);
        let caller = steps.unless_failed("supervise the job", watched).flatten();
        steps.add(Steps::REVOKE, self.boundary.revoke());
        drop((self.init, self.relays));
        steps.add(Steps::KILL, Ok(()));
        if let Some(dockerd) = self.dockerd {
            let data_dir = dockerd.kill(&name, &self.boundary.recorder);
            steps.add("remove the containers and stop the daemon", Ok(()));
            steps.add(Steps::REMOVE_DATA, data_dir.remove_data());
            steps.add(
                "give the containers' files to their tree's owner",
                WorkspaceCleanup::carry_out(&self.boundary.lock.cleanup()),
            );
        }
        let end =
            self.files.finish(|refused| self.boundary.recorder.refused_socket(&name, refused));
        steps.add(Steps::PUT_AWAY_FILES, end.outcome);
        let notes = [self.boundary.limits.reached(), end.notes].concat();
        let rows = record(&self.boundary, "stop").and_then(|()| self.boundary.rows());
        let rows = steps.unless_failed("record the end", rows).unwrap_or_default();
        steps.add(Steps::REMOVE_KERNEL_OBJECTS, self.boundary.remove());
        let steps: Vec<Finding> = steps.finish(self.hook.as_ref());
        // It may not have waited.
        if let Some(caller) = &caller {
            let _ = caller.send(&steps, &[]);
        }
        RunReport {
            sandbox: name,
            rows,
            steps,
            notes,
            hints: [end.hints, self.hints].concat(),
            is_torn_down: caller.is_some(),
        }
    }

    /// Returns `egress teardown`'s connection, if that is what ended it.
    fn watch(&mut self, client: &Client) -> Result<Option<Answer>> {
        let name = self.boundary.name.clone();
        loop {
            // While the log cannot be written, the filter is left to wait.
            let is_log_failing = self.boundary.recorder.is_failing();
            let filter = self
                .dockerd
                .as_ref()
                .filter(|_| !is_log_failing)
                .map(|dockerd| dockerd.filter.as_fd());
            let node = self.boundary.connection();
            let timeout = (is_log_failing || node.is_none()).then_some(RETRY_INTERVAL);
            // What is missing is watched in the shape of process 1, whose end comes first below.
            let init = self.init.as_fd();
            let watched = [
                init,
                client.as_fd(),
                self.boundary.lock.as_fd(),
                self.files.as_fd(),
                filter.unwrap_or(init),
                node.unwrap_or(init),
            ];
            let [job_ended, client_left, called, has_report, reported, node_ended] =
                sys::wait_readable(watched, timeout)?;
            if called && let Some(caller) = self.boundary.lock.accept() {
                return Ok(Some(caller.into()));
            }
            if job_ended || client_left {
                return Ok(None);
            }
            if node_ended || node.is_none() {
                self.boundary.rejoin()?;
            }
            // Without it, the job could write no file.
            if has_report
                && !self
                    .files
                    .handle_events(|refused| self.boundary.recorder.refused_socket(&name, refused))
            {
                return Ok(None);
            }
            if let Some(dockerd) = self.dockerd.as_mut().filter(|_| reported) {
                dockerd.handle_events(&name, &self.boundary.recorder)?;
            }
        }
    }
}

fn record(boundary: &Boundary, event: &str) -> Result<()> {
    boundary.recorder.event(Some(&boundary.name), event);
    boundary.recorder.flush()
}
