//! What serves a run's flows: a proxy of its own, or the node's agent.

use super::{Job, limits::Limits};
use crate::{
    node::{Connection, Grant, Reply, Request},
    pki::Roots,
    proxy::{ProxyManager, ResolvedConfig, SandboxParams},
    records::Recorder,
    run_lock::RunLock,
    secrets::{SecretStore, SourceContext},
    state::directory::StateDir,
};
use anyhow::{Context, Result, ensure};
use egress_audit::{self as audit, Rows, SANDBOX_ENDING};
use egress_config::Config;
use egress_ipc::ca::Ca;
use egress_kernel::{Cgroup, Links, NetNs, Programs};
use egress_policy::SandboxName;
use egress_sys as sys;
use std::{
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

/// While the agent is down, the worker has no network at all.
const REJOIN_INTERVAL: Duration = Duration::from_millis(100);

pub struct Boundary {
    pub name: SandboxName,
    pub grant: Grant,
    server: Server,
    pub cgroup: Cgroup,
    pub network: NetNs,
    pub state_dir: PathBuf,
    pub lock: RunLock,
    pub limits: Limits,
}

/// What a boundary is raised with, besides its job.
pub struct Terms {
    pub name: SandboxName,
    pub config: Config,
    pub context: SourceContext,
    pub limits: Limits,
    /// All of its keys are the node's, so the agent can serve it.
    pub may_join: bool,
}

enum Server {
    Own { proxy: Box<ProxyManager>, _resolved: Box<ResolvedConfig>, _links: Links },
    Agent { connection: Option<Connection>, join: Box<Request>, recorder: Box<Recorder> },
}

impl Boundary {
    pub fn create(
        job: &Job,
        Terms { name, config, context, mut limits, may_join }: Terms,
        ca: &Ca,
        state: StateDir,
        roots: &Roots,
        secrets: &Arc<SecretStore>,
    ) -> Result<Self> {
        let (store, salt) = (state.audit_store(config.rotation)?, sys::random_hex::<16>()?);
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
        let join = Request::Join {
            name: name.clone(),
            policy: job.policy.clone(),
            salt: salt.clone(),
            ca: Some(ca.id.clone()),
            locations: job.locations.clone(),
        };
        let (server, grant) = match may_join
            .then(|| try_join(&join, &cgroup, &network))
            .transpose()?
            .flatten()
        {
            Some((connection, grant)) => {
                let mut recorder = Box::new(Recorder::new(store)?);
                recorder.hide(&grant.guarded);
                (Server::Agent { connection: Some(connection), join: join.into(), recorder }, grant)
            }
            None => {
                let resolved = ResolvedConfig::new(
                    config,
                    &job.policy.credentials,
                    context,
                    roots,
                    secrets.clone(),
                )?;
                let served = resolved.sandbox(
                    SandboxParams {
                        id: 1,
                        name: &name,
                        flags: &job.policy,
                        salt: &salt,
                        is_explicit: false,
                        ca,
                    },
                    None,
                )?;
                let mut programs = Programs::load()?;
                programs.set_denied(&resolved.node.ranges.ipv4(&sys::own_addresses()?))?;
                programs.forward_diagnostics()?;
                let mut proxy = ProxyManager::start(&resolved, ca, &mut programs, store)?;
                proxy.begin()?;
                secrets.wait_until_settled();
                let grant = Grant::new(&served, secrets);
                let links = proxy.put_alone(served, &mut programs, &cgroup, &network)?;
                (
                    Server::Own { proxy: proxy.into(), _resolved: resolved.into(), _links: links },
                    grant,
                )
            }
        };
        grant.notes.iter().for_each(sys::warn);
        grant.check()?;
        Ok(Self { name, grant, server, cgroup, network, state_dir, lock, limits })
    }

    pub fn rows(&self) -> Result<Rows> {
        audit::read_rows(&self.state_dir, &self.name).context("cannot read the counters")
    }

    pub fn recorder(&mut self) -> &mut Recorder {
        match &mut self.server {
            Server::Own { proxy, .. } => &mut proxy.recorder,
            Server::Agent { recorder, .. } => recorder,
        }
    }

    /// What to wait on for [`Self::handle_events`].
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        match &self.server {
            Server::Own { proxy, .. } => proxy.descriptors(),
            // No proxy rings this recorder's doorbell, so it stands for nothing to wait on.
            Server::Agent { connection, recorder, .. } => [
                connection.as_ref().map_or(recorder.drain.as_fd(), AsFd::as_fd),
                recorder.drain.as_fd(),
                recorder.drain.as_fd(),
            ],
        }
    }

    /// Returns how long the next wait may be.
    pub fn handle_events(&mut self, ready: [bool; 3]) -> Result<Option<Duration>> {
        match &mut self.server {
            Server::Own { proxy, .. } => proxy.handle_events(ready),
            Server::Agent { connection, join, recorder } => {
                if ready[0] || connection.is_none() {
                    *connection = try_join(join, &self.cgroup, &self.network)
                        .ok()
                        .flatten()
                        .map(|(connection, _)| connection);
                }
                Ok(recorder
                    .tick(false)
                    .into_iter()
                    .chain(connection.is_none().then_some(REJOIN_INTERVAL))
                    .min())
            }
        }
    }

    /// Returns once what was still open has been recorded, and what was leased has been revoked.
    pub fn revoke(&mut self) -> Result<()> {
        match &mut self.server {
            Server::Own { proxy, .. } => proxy.stop().and(proxy.check_revoked(&self.name)),
            Server::Agent { connection, .. } => connection.take().map_or(Ok(()), Connection::leave),
        }
    }

    /// If the cgroup will not go, what is in it still has no network.
    pub fn remove(mut self) -> Result<()> {
        self.lock.release()
    }
}

/// `None` if no agent runs, or if it has another config or state directory.
fn try_join(
    join: &Request,
    cgroup: &Cgroup,
    network: &NetNs,
) -> Result<Option<(Connection, Grant)>> {
    let Some(connection) = Connection::open()? else { return Ok(None) };
    Ok(match connection.ask_if_alive(join, &[cgroup.as_fd(), network.as_fd()])? {
        Some(Reply::Granted(grant)) => Some((connection, grant)),
        _ => None,
    })
}
