//! The requests that a node takes, and the connection that carries them. Root can make one, and
//! so can the owner of a run for that run alone.

use crate::{
    enforce::Targets,
    proxy::ServedSandbox,
    secrets::SecretStore,
    state::{CONTROL_SOCKET, Locations, owner_socket},
};
use anyhow::{Context, Error, Result};
use egress_api::{ApiError, Code, ListedRule, Operation, OrCode, Status};
use egress_config::PolicyFlags;
use egress_ipc::{Issued, KnownSecret, ca::CaId};
use egress_policy::{Mode, SandboxName};
use egress_sys::{self as sys, Channel};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    io::ErrorKind,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
};

const ANSWER_TIME: std::time::Duration = std::time::Duration::from_secs(60);

pub const OTHER_VERSION: &str =
    "the agent is of another version; run `egress stop` and `egress start`";
pub const NOT_RUNNING: &str = "the agent is not running; run `egress start`";

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Where its config and state are.
    Locations,
    Status,
    Reload,
    /// Read the CAs again.
    FollowCas,
    Attach {
        name: SandboxName,
        targets: Targets,
        /// `None` keeps the one that it has.
        policy: Option<PolicyFlags>,
        /// It determines a new sandbox's placeholders.
        seed: Option<String>,
    },
    Detach(SandboxName),
    /// Serve it no more, and revoke its keys.
    End(SandboxName),
    Variables(SandboxName),
    /// An operation on a sandbox's rules or questions. Only root is believed about who asks for it.
    Operate {
        operation: Operation,
        by: String,
    },
    /// Enforce at once whatever has come undone.
    Seal,
    /// From `egress run`, with its cgroup and network namespace. The sandbox lasts as long as the connection.
    Join {
        name: SandboxName,
        policy: PolicyFlags,
        salt: String,
        /// The one that its worker trusts.
        #[serde(default)]
        ca: Option<CaId>,
        /// The user who started it, and may answer for it.
        owner: u32,
        locations: Locations,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// All that a process in a sandbox hears, whatever it asked.
    Confined,
    Locations(Locations),
    Status(Status),
    Variables(BTreeMap<String, String>),
    /// Answers `Attach`, once the sandbox's own keys have been fetched.
    Attached {
        readiness: Readiness,
        dropped: Vec<ListedRule>,
    },
    Operated(egress_api::Reply),
    /// Answers `Join` in the same way.
    Joined(JoinReply),
}

/// What a run is given when it joins a node.
#[derive(Serialize, Deserialize)]
pub struct JoinReply {
    pub credentials: Vec<Issued>,
    /// The node's secrets, to be kept out of the worker's environment.
    pub guarded: Vec<KnownSecret>,
    pub readiness: Readiness,
    pub mode: Mode,
}

/// What its user should know of a sandbox that has just been set up.
#[derive(Serialize, Deserialize)]
pub struct Readiness {
    pub notes: Vec<String>,
    /// Why each key of the sandbox's own could not be fetched.
    troubles: Vec<String>,
}

impl JoinReply {
    pub fn new(served: &ServedSandbox, secrets: &SecretStore) -> Self {
        Self {
            credentials: served.setup.credentials.clone(),
            guarded: secrets.keys().guarded,
            readiness: Readiness::new(served, secrets),
            mode: served.rules.mode,
        }
    }
}

impl Readiness {
    pub fn new(served: &ServedSandbox, secrets: &SecretStore) -> Self {
        Self { notes: served.notes.clone(), troubles: secrets.troubles(Some(&served.setup.name)) }
    }

    /// Fails if a key of the sandbox's own could not be fetched.
    pub fn check(&self) -> Result<()> {
        anyhow::ensure!(self.troubles.is_empty(), "{}", self.troubles.join("; "));
        Ok(())
    }
}

/// The agent's end.
pub type Caller = Channel<Result<Reply, ApiError>, Request>;

/// Good for one request.
pub struct Connection(Channel<Request, Result<Reply, ApiError>>);

impl Connection {
    /// `None` if no agent runs.
    pub fn open() -> Result<Option<Self>> {
        Self::open_at(CONTROL_SOCKET.as_ref(), "cannot reach the agent; run this as root")
    }

    /// Returns `None` if there is no such run, or no node serves it.
    pub fn open_for_run(name: &SandboxName) -> Result<Option<Self>> {
        Self::open_at(
            &owner_socket(name),
            &format!("another user has started {name}; run this as root"),
        )
    }

    fn open_at(path: &Path, if_denied: &str) -> Result<Option<Self>> {
        match UnixStream::connect(path) {
            Ok(socket) => Ok(Some(Self(OwnedFd::from(socket).into()))),
            Err(error) => match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => Ok(None),
                ErrorKind::PermissionDenied => Err(Code::Forbidden.because(if_denied).into()),
                _ => Err(error).with_context(|| format!("cannot reach {}", path.display())),
            },
        }
    }

    /// Makes a connection to a node in this process, and returns that node's end too.
    pub(super) fn pair() -> Result<(Self, Caller)> {
        let (ours, theirs) = Channel::pair()?;
        Ok((Self(ours), theirs.into()))
    }

    pub fn require() -> Result<Self> {
        Self::open()?.context(NOT_RUNNING).or_code(Code::Unavailable)
    }

    pub fn ask(&self, request: &Request, descriptors: &[BorrowedFd]) -> Result<Reply> {
        self.ask_if_alive(request, descriptors)?.context("the agent ended unexpectedly")
    }

    /// `None` if the agent was on its way out.
    pub fn ask_if_alive(
        &self,
        request: &Request,
        descriptors: &[BorrowedFd],
    ) -> Result<Option<Reply>> {
        match self.exchange(request, descriptors)? {
            Some(Reply::Confined) => {
                anyhow::bail!("this process is in a sandbox, and may not control the agent")
            }
            reply => Ok(reply),
        }
    }

    /// Has the agent write all that it has recorded. One that is busy is not waited for long.
    pub fn nudge() {
        if let Ok(Some(agent)) = Self::open() {
            // It does so before any answer.
            let _ = agent.0.send(&Request::Locations, &[]);
            let _ = sys::wait_readable([agent.as_fd()], Some(std::time::Duration::from_secs(1)));
        }
    }

    /// Whether this process is in a sandbox that the agent has just made sure of.
    pub fn is_confined(&self) -> Result<bool> {
        Ok(matches!(self.exchange(&Request::Locations, &[])?, Some(Reply::Confined)))
    }

    fn exchange(&self, request: &Request, descriptors: &[BorrowedFd]) -> Result<Option<Reply>> {
        // The agent may have answered already without listening. If it has died, that shows next.
        let _ = self.0.send(request, descriptors);
        let [has_answered] = sys::wait_readable([self.as_fd()], Some(ANSWER_TIME))?;
        anyhow::ensure!(
            has_answered,
            "the agent does not answer; run `egress stop` and `egress start`"
        );
        self.0.receive()?.map(|(reply, _)| reply.map_err(Error::from)).transpose()
    }

    /// Waits until the agent has let go of what this connection joined. Fails if a key was not
    /// revoked, or the agent cannot write its records.
    pub fn leave(self) -> Result<()> {
        self.0.hang_up();
        // An agent that stops revokes them all.
        self.0
            .receive()
            .ok()
            .flatten()
            .map_or(Ok(()), |(reply, _)| reply.map(drop).map_err(Error::from))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
