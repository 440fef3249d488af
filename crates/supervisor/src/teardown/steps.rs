//! The steps that end a job, which `egress teardown` and the end of every run share.

use super::Hook;
use anyhow::Result;
use egress_api::Finding;
use egress_policy::SandboxName;
use egress_sys::Channel;

/// A run's end of the connection from `egress teardown`.
pub type Answer = Channel<Vec<Finding>, ()>;

/// What has been done. A failure is noted, and stops nothing.
pub struct Steps {
    sandbox: SandboxName,
    done: Vec<Finding>,
}

impl Steps {
    pub const REVOKE: &str = "cut the network and revoke the credentials";
    pub const KILL: &str = "kill the processes";
    pub const REMOVE_DATA: &str = "remove the daemon's data";
    pub const PUT_AWAY_FILES: &str = "bring its git work home and remove its own files";
    pub const REMOVE_KERNEL_OBJECTS: &str = "remove the kernel objects";

    pub fn new(sandbox: &SandboxName) -> Self {
        Self { sandbox: sandbox.clone(), done: Vec::new() }
    }

    pub fn add(&mut self, step: &str, outcome: Result<()>) {
        self.done.push(Finding::of(&self.subject(), step, outcome.map(|()| String::new())));
    }

    pub fn note(&mut self, finding: Finding) {
        self.done.push(finding);
    }

    /// For a step that is worth no word when it works.
    pub fn unless_failed<T>(&mut self, step: &str, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.add(step, Err(error))).ok()
    }

    /// The hook runs after a failure too, since such a node is all the more to be deleted.
    pub fn finish(mut self, hook: Option<&Hook>) -> Vec<Finding> {
        if let Some(hook) = hook {
            self.add("ask for the node's deletion", hook.run(&self.sandbox, self.is_clean()));
        }
        self.done
    }

    pub fn is_clean(&self) -> bool {
        !self.done.iter().any(Finding::is_failure)
    }

    pub fn subject(&self) -> String {
        format!("teardown of {}", self.sandbox)
    }
}
