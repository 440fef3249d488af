//! A run's network boundary: its cgroup and network namespace, and the node that they have joined.

use super::{Job, limits::Limits};
use crate::{
    node::{Connection, JoinReply, PrivateNode, Reply, Request},
    pki::{Roots, run_trust},
    proxy::ResolvedConfig,
    records::Recorder,
    run_lock::RunLock,
    secrets::{SecretStore, SourceContext},
    state::directory::StateDir,
};
use anyhow::{Context, Result, bail, ensure};
use egress_audit::{self as audit, Rows, SANDBOX_ENDING};
use egress_config::Config;
use egress_ipc::ca::Ca;
use egress_kernel::{Cgroup, NetNs};
use egress_policy::SandboxName;
use egress_sys as sys;
use std::{
    collections::BTreeMap,
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
    sync::Arc,
};
use tracing::debug;

pub struct Boundary {
    pub name: SandboxName,
    pub terms: JoinReply,
    pub recorder: Arc<Recorder>,
    join: Request,
    /// It is `None` while the agent is down, and once the run has left.
    connection: Option<Connection>,
    /// It is dropped after the connection, whose closing stops it.
    private_node: Option<PrivateNode>,
    pub cgroup: Cgroup,
    pub network: NetNs,
    pub state_dir: PathBuf,
    pub lock: RunLock,
    pub limits: Limits,
}

/// What a boundary is made with, besides its job.
pub struct BoundarySpec {
    pub name: SandboxName,
    pub config: Config,
    pub context: SourceContext,
    pub limits: Limits,
    /// All of its keys are the node's, so the agent can serve it.
    pub may_join: bool,
    /// The user who has started it.
    pub owner: u32,
    /// Determines its placeholders.
    pub salt: String,
    /// The files of its own trust directory, if it has one.
    pub trusted: Option<BTreeMap<&'static str, Vec<u8>>>,
}

impl Boundary {
    pub fn create(
        job: &Job,
        BoundarySpec { name, config, context, mut limits, may_join, owner, salt, trusted }: BoundarySpec,
        ca: &Ca,
        state: StateDir,
        roots: &Roots,
        secrets: &Arc<SecretStore>,
    ) -> Result<Self> {
        let store = state.audit_store(config.rotation)?;
        let is_attached = state.read_private(&format!("{name}{SANDBOX_ENDING}"))?.is_some();
        // The agent may need its lock to answer.
        drop(state);
        let mut lock = RunLock::new(&name, &limits.parent()?)?;
        let state_dir = job.locations.state_dir.clone();
        lock.note_state_dir(&state_dir)?;
        ensure!(!is_attached, "a sandbox called {name} is attached; pass another --name");
        store.ledgers.start_anew(&name).context("cannot reset the counters")?;
        let (cgroup, network) = (Cgroup::create(&lock.cgroup)?, NetNs::create()?);
        limits.apply(&mut lock)?;
        if let Some(files) = trusted {
            lock.add(&run_trust::directory_of(&name))?;
            run_trust::write(&name, &files, &(roots.private() + &ca.certificate))?;
        }
        let join = Request::Join {
            name: name.clone(),
            policy: job.policy.clone(),
            salt,
            ca: Some(ca.id.clone()),
            owner,
            locations: job.locations.clone(),
        };
        let recorder = Recorder::start(store, None)?;
        let agent = if may_join { Connection::open()? } else { None };
        let mut joined = match agent {
            Some(agent) => try_join(agent, &join, &cgroup, &network)?,
            None => None,
        };
        let mut private_node = None;
        if joined.is_none() {
            let resolved = ResolvedConfig::new(
                config,
                &job.policy.credentials,
                context,
                roots,
                secrets.clone(),
            )?;
            let (node, connection) =
                PrivateNode::start(job.locations.clone(), resolved, ca.clone(), recorder.clone())?;
            private_node = Some(node);
            joined = try_join(connection, &join, &cgroup, &network)?;
        } else {
            debug!(
                "joined the agent, whose own messages follow this job's requests if it was started with EGRESS_LOG"
            );
        }
        let (connection, terms) = joined.context("the run's node has ended")?;
        let boundary = Self {
            name,
            terms,
            recorder,
            join,
            connection: Some(connection),
            private_node,
            cgroup,
            network,
            state_dir,
            lock,
            limits,
        };
        let JoinReply { guarded, readiness, .. } = &boundary.terms;
        if boundary.private_node.is_none() {
            boundary.recorder.with(|writer| writer.hide(guarded));
        }
        readiness.notes.iter().for_each(sys::warn);
        readiness.check()?;
        Ok(boundary)
    }

    /// It reads as readable once the node has gone.
    pub fn connection(&self) -> Option<BorrowedFd<'_>> {
        self.connection.as_ref().map(AsFd::as_fd)
    }

    /// Joins the agent again, if one is back. A private node that has gone ends the run.
    pub fn rejoin(&mut self) -> Result<()> {
        self.connection = None;
        if let Some(node) = &mut self.private_node {
            node.wait()?;
            bail!("the run's node has ended");
        }
        if let Ok(Some(agent)) = Connection::open()
            && let Ok(Some((connection, _))) =
                try_join(agent, &self.join, &self.cgroup, &self.network)
        {
            self.connection = Some(connection);
        }
        Ok(())
    }

    /// Returns once what was still open has been recorded, and what was leased has been revoked.
    pub fn revoke(&mut self) -> Result<()> {
        self.connection.take().map_or(Ok(()), Connection::leave)
    }

    /// If the cgroup will not go, what is in it still has no network.
    pub fn remove(mut self) -> Result<()> {
        self.connection = None;
        let stopped = self.private_node.as_mut().map_or(Ok(()), PrivateNode::wait);
        stopped.and(self.lock.release())
    }

    pub fn rows(&self) -> Result<Rows> {
        audit::read_rows(&self.state_dir, &self.name).context("cannot read the counters")
    }
}

/// Returns `None` if the node is on its way out, or has another config or state directory.
fn try_join(
    node: Connection,
    join: &Request,
    cgroup: &Cgroup,
    network: &NetNs,
) -> Result<Option<(Connection, JoinReply)>> {
    Ok(match node.ask_if_alive(join, &[cgroup.as_fd(), network.as_fd()])? {
        Some(Reply::Joined(terms)) => Some((node, terms)),
        _ => None,
    })
}
