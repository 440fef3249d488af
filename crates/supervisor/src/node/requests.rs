//! What a node does for each request of `control.rs`.

use super::{JoinReply, Node, Readiness, Reply, Request, Scope, control::Caller, runs::Joined};
use anyhow::{Context, Result, bail, ensure};
use egress_api::{ApiError, Code, ListedRule};
use egress_policy::SandboxName;
use egress_sys as sys;
use rustix::net::sockopt;
use std::{
    os::{fd::OwnedFd, unix::net::UnixStream},
    time::Duration,
};

const CALLER_TIME: Duration = Duration::from_secs(5);

/// A caller that is answered once its sandbox's keys have been fetched or revoked.
pub struct Waiting {
    pub sandbox: SandboxName,
    pub caller: Caller,
    pub event: Event,
}

/// What has happened to the sandbox.
pub enum Event {
    /// These are the rules that it has lost.
    Attached(Vec<ListedRule>),
    /// A run has joined, and has this ID.
    Joined(u32),
    Detached,
    Ended,
    Left,
}

#[expect(clippy::large_enum_variant, reason = "it is returned once, and never stored")]
enum Answer {
    Now(Reply),
    Later(SandboxName, Event),
}

impl Node {
    /// Answers a connection to the control socket.
    pub fn answer_socket(&mut self, socket: UnixStream) -> Result<()> {
        let peer = sockopt::socket_peercred(&socket)?;
        ensure!(peer.uid.is_root(), "only root may ask");
        let (identity, cgroup) = (self.identify(&socket), self.cgroup_of(&socket)?);
        let caller = Caller::from(OwnedFd::from(socket));
        caller.set_timeout(CALLER_TIME)?;
        // A worker may be root too. Nothing that it sends is read, so it cannot keep the agent waiting.

        if !self.enforcer.holds(&cgroup) {
            return self.answer(caller, identity.err());
        }
        // A confined unit calls before each start, when its slice may be a new one.
        let _ = self.restore_cgroups();
        let is_sealed = self.enforcer.cgroups.is_enforced(&cgroup);
        caller.send(
            &is_sealed
                .then_some(Reply::Confined)
                .ok_or(Code::Failed.because("its cgroup cannot be sealed")),
            &[],
        )
    }

    /// With `objection`, the caller may be in a sandbox, and so cannot speak for a person.
    pub(super) fn answer(&mut self, caller: Caller, objection: Option<ApiError>) -> Result<()> {
        let (request, descriptors) = caller.expect("the caller")?;
        let needs_trust = match request {
            Request::Operate { .. } => true,
            // Only an interface confines a process that is on another network and in no sandbox's cgroup.
            Request::Attach { .. }
            | Request::Detach(_)
            | Request::End(_)
            | Request::Variables(_) => {
                self.enforcer.has_interfaces() || !self.enforcer.containers.is_empty()
            }
            _ => false,
        };
        if let Some(objection) = objection.filter(|_| needs_trust) {
            return caller.send(&Err(objection), &[]);
        }
        let reply = match self.carry_out(request, descriptors) {
            Ok(Answer::Later(sandbox, event)) => {
                self.waiting.push(Waiting { sandbox, caller, event });
                return self.answer_waiting();
            }
            Ok(Answer::Now(reply)) => Ok(reply),
            Err(error) => Err(error.into()),
        };
        // So that the caller finds its records. The recorder reports and retries a failure.
        let _ = self.proxy.recorder.flush();
        caller.send(&reply, &[])
    }

    pub(super) fn answer_waiting(&mut self) -> Result<()> {
        let secrets = self.proxy.secrets.clone();
        let ready: Vec<_> =
            self.waiting.extract_if(.., |one| secrets.is_settled(&one.sandbox)).collect();
        if !ready.is_empty() {
            self.proxy.pass_on_news()?;
        }
        for Waiting { sandbox, caller, event } in ready {
            let recorded = self.proxy.recorder.flush().context("the agent");
            let reply = match &event {
                Event::Attached(dropped) => {
                    self.served_sandbox(&sandbox).map(|served| Reply::Attached {
                        readiness: Readiness::new(served, &secrets),
                        dropped: dropped.clone(),
                    })
                }
                Event::Joined(_) => self
                    .served_sandbox(&sandbox)
                    .map(|served| Reply::Joined(JoinReply::new(served, &secrets))),
                Event::Detached => {
                    self.proxy.check_revoked(&sandbox).or(Ok(())).map(|()| Reply::Done)
                }
                // A private node shares its run's log, and the run reports on that itself.
                Event::Left if self.scope == Scope::Host => {
                    self.proxy.check_revoked(&sandbox).and(recorded).map(|()| Reply::Done)
                }
                Event::Left | Event::Ended => {
                    self.proxy.check_revoked(&sandbox).map(|()| Reply::Done)
                }
            };
            // A run that has gone shows as such with the next wait.
            let _ = caller.send(&reply.map_err(ApiError::from), &[]);
            if let Event::Joined(id) = event
                && let Some(run) = self.runs.get_mut(&id)
            {
                run.connection = Some(caller);
            }
        }
        Ok(())
    }

    fn carry_out(&mut self, request: Request, descriptors: Vec<OwnedFd>) -> Result<Answer> {
        let done = Answer::Now(Reply::Done);
        Ok(match request {
            Request::Seal => {
                self.repair(true);
                if let Some(trouble) = &self.proxy.trouble {
                    bail!("{trouble}");
                }
                done
            }
            Request::Locations => Answer::Now(Reply::Locations(self.locations.clone())),
            Request::Status => {
                self.repair(true);
                Answer::Now(Reply::Status(self.status()?))
            }
            Request::Variables(name) => Answer::Now(Reply::Variables(self.variables(&name)?)),
            Request::Reload => {
                self.reload().context("the old policy stays")?;
                done
            }
            Request::FollowCas => {
                self.read_cas()?;
                done
            }
            Request::Attach { name, targets, policy, seed } => {
                let dropped = self.attach(&name, targets, policy, seed)?;
                Answer::Later(name, Event::Attached(dropped))
            }
            Request::Operate { operation, by } => {
                Answer::Now(Reply::Operated(self.operate(operation, &by, None)?))
            }
            Request::Detach(name) => {
                self.detach(&name)?;
                Answer::Later(name, Event::Detached)
            }
            Request::End(name) => {
                self.end(&name)?;
                Answer::Later(name, Event::Ended)
            }
            Request::Join { locations, .. } if !locations.is_same(&self.locations) => done,
            Request::Join { name, policy, salt, ca, owner, .. } => {
                let [cgroup, network] = sys::take(descriptors)?;
                let id = self.join(
                    name.clone(),
                    Joined { policy, salt, ca, owner },
                    &cgroup.into(),
                    &network.into(),
                )?;
                Answer::Later(name, Event::Joined(id))
            }
        })
    }
}
