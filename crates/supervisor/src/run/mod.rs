//! The root process behind one `egress run`.

mod boundary;
mod dockerd;
mod environment;
mod files;
mod identity;
mod keeper;
mod limits;
mod plan;
mod ports;
mod profile;
mod sandbox;
mod saved;
mod view;

pub use dockerd::remove_data;
pub use environment::Variable;
pub use keeper::keep;
pub use limits::LimitFlags;
pub use ports::Published;
pub use profile::NamedProfile;

use self::{
    files::{End, Files},
    sandbox::Sandbox,
};
use crate::{run_lock::WorkspaceCleanup, secrets::SecretStore, state::Locations};
use anyhow::Result;
use egress_api::Finding;
use egress_audit::Rows;
use egress_config::{Document, PolicyFlags};
use egress_init::Launch;
use egress_policy::{Mode, SandboxName};
use egress_sys::{self as sys, Channel, Environment, diagnostics};
use serde::{Deserialize, Serialize};
use std::{
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
};

/// Comes with the client's standard error, its socket to process 1, and the worker's three streams.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub name: Option<SandboxName>,
    pub locations: Locations,
    pub policy: PolicyFlags,
    pub user: Option<String>,
    pub variables: Vec<Variable>,
    pub environment: Environment,
    pub workspace: PathBuf,
    pub launch: Launch,
    pub options: RunOptions,
    pub profile: Option<NamedProfile>,
    /// The file of the rules and options that the user has saved for this workspace.
    pub project: Option<Document>,
    /// The directory of the user's profiles and projects, which no job may see.
    pub user_files: Option<PathBuf>,
}

/// What the worker gets beyond the usual.
#[derive(Serialize, Deserialize)]
pub struct RunOptions {
    pub read_only: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    pub ports: Vec<Published>,
    pub is_root: bool,
    pub has_docker: bool,
    /// `None` if no flag or file has said.
    pub keeps_home: Option<bool>,
    pub is_quiet: bool,
    pub limits: LimitFlags,
}

/// What a run has done.
#[derive(Serialize, Deserialize)]
pub struct RunReport {
    pub sandbox: SandboxName,
    pub rows: Rows,
    pub steps: Vec<Finding>,
    /// What was held back or discarded, and which limits were reached.
    pub notes: Vec<String>,
    /// What the job may have missed, to be said if it failed.
    pub hints: Vec<String>,
    /// `egress teardown` ended it.
    pub is_torn_down: bool,
}

/// What the client is told, in this order. An error may come in place of either.
#[derive(Serialize, Deserialize)]
pub enum Progress {
    /// The sandbox stands.
    Started { name: SandboxName, mode: Mode },
    /// The sandbox is gone.
    Ended(RunReport),
}

/// The client's end.
pub type JobChannel = Channel<Job, Result<Progress, String>>;
type Client = Channel<Result<Progress, String>, Job>;

pub fn main() -> Result<()> {
    let client = Client::from_stdin()?;
    let Some((job, descriptors)) = client.receive()? else { return Ok(()) };
    let [stderr, for_init @ ..] = sys::take::<5>(descriptors)?;
    rustix::stdio::dup2_stderr(stderr)?;
    // sudo has dropped the variable on its way here.
    diagnostics::start(job.environment.get(diagnostics::VARIABLE), None);
    let outcome = SecretStore::with(|secrets| supervise(job, for_init, &client, &secrets))
        .map(Progress::Ended)
        .map_err(|error| format!("{error:#}"));
    // If the client has been killed, there is nobody to tell.
    let _ = client.send(&outcome, &[]);
    Ok(())
}

/// Brings home the git work of the runs that were killed, and removes their files.
pub fn recover(state_dir: &Path) -> Result<()> {
    let End { notes, outcome, .. } = Files::recover(&state_dir.canonicalize()?);
    notes.iter().for_each(sys::warn);
    outcome.and(WorkspaceCleanup::recover(state_dir))
}

fn supervise(
    job: Job,
    for_init: [OwnedFd; 4],
    client: &Client,
    secrets: &Arc<SecretStore>,
) -> Result<RunReport> {
    let caller = rustix::net::sockopt::socket_peercred(client)?;
    let caller = sys::Ids { uid: caller.uid.as_raw(), gid: caller.gid.as_raw() };
    let plan = plan::prepare(job, (caller, client.as_fd()), secrets)?;
    let started =
        Progress::Started { name: plan.boundary.name.clone(), mode: plan.boundary.terms.mode };
    let sandbox = Sandbox::start(plan, for_init)?;
    // If the client has gone, that shows next, and the job is torn down like any other.
    let _ = client.send(&Ok(started), &[]);
    Ok(sandbox.run_until_done(client))
}
