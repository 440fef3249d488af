//! Carries out what an operator asks for. The command line calls this itself, and the agent does so for the API.

mod records;

pub use records::Records;

use crate::{
    commands::{attach, teardown},
    lifecycle,
    node::{self, Connection, OTHER_VERSION, Request, no_such_sandbox},
    run_lock,
    state::{Locations, OWNER_ENDING, RUN_DIR},
};
use anyhow::{Result, bail};
use egress_api::{ApiError, Code, Operation, Reply, Sandbox, SandboxFilter, SandboxStatus, Status};
use egress_policy::SandboxName;
use std::fs;

pub const NOT_A_READER: &str =
    "this command needs root, or the group `egress` and a running agent; run it with sudo";

/// It can do what its process may: all as root, and otherwise what concerns that user's own runs.
#[derive(Clone)]
pub struct Operator {
    pub locations: Locations,
    /// The user that the audit log names.
    pub name: String,
}

impl Operator {
    /// Records are read with [`Records`].
    pub fn perform(&self, operation: Operation) -> Result<Reply> {
        let locations = &self.locations;
        Ok(match operation {
            Operation::Status => Reply::Status(self.status()?),
            Operation::Sandboxes => Reply::Sandboxes(self.status()?.sandboxes),
            Operation::Attach(name, spec) => Reply::Attached(attach::attach(&name, &spec, Some(spec.policy_flags()))?),
            Operation::Detach(name) => lifecycle::detach(locations, &name).map(|()| Reply::Done)?,
            Operation::Teardown(name) => Reply::Teardown(teardown::teardown(locations, &name)?.into()),
            Operation::Variables(name) => Reply::Variables(attach::variables(&name)?),
            Operation::Flows(filter) => Reply::Flows(records::flows(&locations.state_dir, filter.sandbox)?),
            Operation::Pending(SandboxFilter { sandbox: None }) => {
                let replies = self.ask_all(|| Operation::Pending(SandboxFilter::default()))?.into_iter();
                let mut questions = Vec::from_iter(replies.filter_map(Reply::try_as_pending).flatten());
                questions.sort_by(|a, b| (a.until, &a.id).cmp(&(b.until, &b.id)));
                // A run that has joined the agent is heard from twice.
                questions.dedup_by(|a, b| a.id == b.id);
                Reply::Pending(questions)
            }
            Operation::Answer(id, answer) => match self.ask_all(|| Operation::Answer(id.clone(), answer))?.pop() {
                Some(reply) => reply,
                None => bail!(Code::NotFound.because("no request with that ID is waiting; `egress pending` lists those that you can answer")),
            },
            other => match other.sandbox().cloned() {
                Some(name) => self.ask_about(&name, other)?,
                None => bail!("this operation has more than one reply"),
            },
        })
    }

    /// Adds the runs that the agent does not serve.
    fn status(&self) -> Result<Status> {
        let is_root = rustix::process::geteuid().is_root();
        let mut status = if is_root {
            lifecycle::status(&self.locations)?
        } else {
            Status::without_agent(
                &format!("only your own runs are shown, since {NOT_A_READER}"),
                Vec::new(),
            )
        };
        // This clears away the sockets of those that were killed.
        if is_root {
            drop(run_lock::sweep()?);
        }
        for name in runs() {
            if status.sandboxes.iter().any(|one| one.name == name) {
                continue;
            }
            match self.ask_about(&name, Operation::Sandbox(name.clone())) {
                Ok(Reply::Sandbox(Sandbox { status: run, .. })) => status.sandboxes.push(run),
                // It is waiting for the agent to come back.
                _ if is_root => status.sandboxes.push(SandboxStatus::of_run(name, None)),
                _ => {}
            }
        }
        if !is_root && status.sandboxes.is_empty() {
            bail!(Code::Forbidden.because(NOT_A_READER));
        }
        Ok(status)
    }

    /// Asks the node that serves a sandbox.
    fn ask_about(&self, name: &SandboxName, operation: Operation) -> Result<Reply> {
        let node = match Connection::open_for_run(name)? {
            Some(node) => node,
            None if runs().contains(name) => Connection::require()?,
            None => match Connection::open() {
                Ok(Some(agent)) => agent,
                Ok(None) if self.is_attached(name) => Connection::require()?,
                Ok(None) => bail!(no_such_sandbox(name)),
                Err(error) => return Err(error.context(format!("you have no run called {name}"))),
            },
        };
        self.ask(&node, operation)
    }

    fn is_attached(&self, name: &SandboxName) -> bool {
        self.locations.state_dir.join(format!("{name}{}", egress_audit::SANDBOX_ENDING)).exists()
    }

    /// Asks each node that this process can reach, and returns the replies of those that know what is meant.
    fn ask_all(&self, operation: impl Fn() -> Operation) -> Result<Vec<Reply>> {
        let of_runs = runs().into_iter().map(|name| Connection::open_for_run(&name));
        let mut replies = Vec::new();
        for node in [Connection::open()].into_iter().chain(of_runs).flatten().flatten() {
            match self.ask(&node, operation()) {
                Ok(answered @ Reply::Answered(_)) => return Ok(vec![answered]),
                Ok(reply) => replies.push(reply),
                Err(error)
                    if error
                        .downcast_ref::<ApiError>()
                        .is_some_and(|own| own.code == Code::NotFound) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(replies)
    }

    fn ask(&self, node: &Connection, operation: Operation) -> Result<Reply> {
        match node.ask_if_alive(&Request::Operate { operation, by: self.name.clone() }, &[])? {
            Some(node::Reply::Operated(reply)) => Ok(reply),
            Some(_) => bail!(OTHER_VERSION),
            None => bail!(Code::NotFound.because("the sandbox has just ended")),
        }
    }
}

/// Returns the names of the runs that a node serves, or has served.
fn runs() -> Vec<SandboxName> {
    let entries = fs::read_dir(RUN_DIR).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_suffix(OWNER_ENDING)?.parse().ok())
        .collect()
}
