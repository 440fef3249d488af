//! The publication gate: an unprivileged process that reads a job's commits, and may push them.
//!
//! git only looks objects up. Each is hashed here before it is believed, and only those that were
//! checked are sent, so nothing else in the repository has a say.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gate;
mod github;
mod objects;
mod protected;
mod trees;
mod workflows;

pub use github::BranchName;

use crate::{
    config::HttpsUrl,
    credentials::Secret,
    net::Route,
    policy::Repository,
    sys::{self, Channel, Ids},
};
use anyhow::Result;
use serde::{Deserialize, Serialize};

/// The supervisor's end.
pub type PublisherChannel = Channel<Order, Result<Outcome, String>>;

/// Comes with the input and output of `git cat-file --batch`.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub user: Option<Ids>,
    /// The base and the head.
    pub revisions: [String; 2],
    /// Without one, it only checks.
    pub destination: Option<Destination>,
}

#[derive(Serialize, Deserialize)]
pub struct Destination {
    pub route: Route,
    pub api: HttpsUrl,
    pub git: HttpsUrl,
    pub repository: Repository,
    pub token: Secret,
    /// What must not be in anything that is sent.
    pub secrets: Vec<Secret>,
    pub proposal: Proposal,
}

#[derive(Serialize, Deserialize)]
pub struct Proposal {
    pub branch: Option<BranchName>,
    pub into: Option<BranchName>,
    pub title: Option<String>,
    pub body: String,
    pub is_draft: bool,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub clean: bool,
    pub base: String,
    pub head: String,
    pub refused: Vec<Offence>,
    pub exposed_workflows: Vec<Exposure>,
    pub branch: Option<BranchName>,
    pub pull_request: Option<String>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
pub struct Offence {
    pub path: String,
    pub why: String,
    /// Where each commit is checked.
    pub commit: Option<String>,
}

/// A workflow of the base that would run the changed code with secrets.
#[derive(Serialize, Deserialize)]
pub struct Exposure {
    pub path: String,
    pub triggers: Vec<String>,
    pub secrets: Vec<String>,
}

pub fn main() -> Result<()> {
    let supervisor = Channel::<Result<Outcome, String>, Order>::from_stdin()?;
    let (Order { user, revisions, destination }, descriptors) =
        supervisor.expect("the supervisor")?;
    user.map(sys::leave_root).transpose()?;
    let mut objects = objects::Objects::new(sys::take(descriptors)?);
    let outcome = gate::Gate::new(&mut objects, &revisions).and_then(|gate| match destination {
        None => gate.check(),
        Some(destination) => gate.push(&destination),
    });
    supervisor.send(&outcome.map_err(|error| format!("{error:#}")), &[])
}
