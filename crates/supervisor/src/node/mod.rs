//! A node: one proxy, and the sandboxes that it serves. The agent is the host's node. A run that
//! joins no agent starts a private one, and joins that.

mod attach;
mod ca;
mod control;
mod docker_filters;
mod events;
mod grants;
mod health;
mod operations;
mod owners;
mod peer;
mod private;
mod reload;
mod requests;
mod runs;

pub use control::{
    Caller, Connection, JoinReply, NOT_RUNNING, OTHER_VERSION, Readiness, Reply, Request,
};
pub use health::uncovered;
pub use peer::Peer;
pub use private::PrivateNode;

use self::{docker_filters::Filters, events::Watches, requests::Waiting, runs::Run};
use crate::{
    enforce::{Attachment, Enforcer, Lock},
    pki::{
        CaSet, Roots,
        trust::{self, JAVA_OPTIONS},
    },
    proxy::{ProxyManager, ResolvedConfig, ServedSandbox},
    records::{Metrics, Recorder},
    secrets::SecretStore,
    state::{Locations, directory::StateDir},
};
use anyhow::{Context, Result, bail};
use egress_api::{ApiError, Code};
use egress_common::MAX_SANDBOX_ID;
use egress_ipc::docker;
use egress_kernel::Pins;
use egress_policy::{Rotation, SandboxName};
use egress_sys::{self as sys, Environment};
use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

/// A worker can start any number of processes that each have a way out.
const MAX_PROBLEMS_SHOWN: usize = 10;

pub struct Node {
    scope: Scope,
    locations: Locations,
    enforcer: Enforcer,
    proxy: ProxyManager,
    filters: Filters,
    resolved: ResolvedConfig,
    /// Why the last reload that a signal asked for failed.
    failed_reload: Option<String>,
    roots: Roots,
    cas: CaSet,
    /// The time stamp that the state directory had when the CAs were read.
    cas_read: Option<SystemTime>,
    /// The agent's own variables, and those that `setup` had stored when they were last read.
    environment: [Environment; 2],
    runs: BTreeMap<u32, Run>,
    /// The callers whose sandbox has keys that are being fetched or revoked. The node does not wait with them.
    waiting: Vec<Waiting>,
    watches: Watches,
    last_id: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    /// It is the agent, so it publishes the host's trust files and follows its CAs.
    Host,
    Private,
}

impl Node {
    /// Starts the host's node, and adopts the sandboxes that are attached.
    pub fn start(
        lock: Lock,
        locations: Locations,
        own: Environment,
        secrets: Arc<SecretStore>,
    ) -> Result<Self> {
        // Before anything is enforced, so that no change falls between.
        let watches = Watches::open(Scope::Host)?;
        // Before the config is read: a bad one must not leave a sandbox open after a reboot.
        let enforcer = Enforcer::seal(lock, &locations.state_dir)?;
        let own_cgroup = enforcer.hierarchy.directory_of("self")?;
        if let Some((name, _)) =
            enforcer.attachments.iter().find(|(_, one)| one.targets.holds(&own_cgroup))
        {
            bail!("this process is in the sandbox {name}; start the agent from outside it");
        }
        let state = StateDir::open(&locations.state_dir)?;
        let (cas, environment) = (CaSet::load(&state)?, [own, state.environment()?]);
        let mut store = state.audit_store(Rotation::DEFAULT)?;
        drop(state);
        let (resolved, roots) = reload::resolve_config(&locations, &environment, secrets)?;
        store.log.rotation = resolved.config.rotation;
        let recorder = Recorder::start(store, Some(Metrics::new()?))?;

        let mut node =
            Self::new(Scope::Host, locations, enforcer, watches, resolved, cas, recorder)?;
        (node.roots, node.environment) = (roots, environment);
        node.adopt_attachments()?;
        node.begin()?;
        let listeners = node.proxy.prepare_node_listeners(&node.resolved.config)?;
        node.proxy.open_node_listeners(listeners)?;
        node.proxy.recorder.event(None, "start");
        node.proxy.recorder.flush()?;
        node.publish_trust()?;
        node.update_filters()?;
        Ok(node)
    }

    /// Returns once all that was open is on record, and all that was leased has been revoked.
    pub fn stop(mut self) -> Result<()> {
        self.filters.keep_only(&BTreeMap::new(), &self.proxy.recorder);
        let stopped = self.proxy.stop();
        if self.scope == Scope::Private {
            return stopped;
        }
        self.proxy.recorder.event(None, "stop");
        stopped.and(self.proxy.recorder.flush())
    }

    fn new(
        scope: Scope,
        locations: Locations,
        mut enforcer: Enforcer,
        watches: Watches,
        resolved: ResolvedConfig,
        cas: CaSet,
        recorder: Arc<Recorder>,
    ) -> Result<Self> {
        enforcer.programs.forward_diagnostics()?;
        let proxy = ProxyManager::start(&resolved, &cas.current, &mut enforcer.programs, recorder)?;
        Ok(Self {
            scope,
            locations,
            enforcer,
            proxy,
            filters: Filters::default(),
            resolved,
            failed_reload: None,
            roots: Roots::default(),
            cas,
            cas_read: None,
            environment: Default::default(),
            runs: BTreeMap::new(),
            waiting: Vec::new(),
            watches,
            last_id: 0,
        })
    }

    fn adopt_attachments(&mut self) -> Result<()> {
        let unrecorded = self.enforcer.take_unrecorded_rejections()?;
        for (name, attachment) in self.enforcer.attachments.clone() {
            if let Some(packets) = unrecorded.get(&attachment.id) {
                self.proxy.recorder.unheard_rejections(&name, *packets);
            }
            if !attachment.has_ended {
                self.serve(&name, &attachment)
                    .with_context(|| format!("cannot adopt the sandbox {name}"))?;
                self.restore_decisions(attachment.id)?;
            }
        }
        Ok(())
    }

    /// Call it once the sandboxes that are older than this process are served.
    fn begin(&mut self) -> Result<()> {
        self.proxy.begin()?;
        self.update_kernel()
    }

    fn update_filters(&mut self) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for (name, one) in
            self.enforcer.attachments.iter().filter(|(_, one)| one.targets.docker_socket.is_some())
        {
            if let Some(served) = self.proxy.sandboxes().get(&one.id) {
                let variables = trust::variables(&served.setup.credentials);
                wanted.extend(
                    docker_filters::setup_for(name, &one.targets, variables)?
                        .map(|setup| (name.clone(), setup)),
                );
            }
        }
        self.filters.set(wanted, &self.proxy.recorder)
    }

    fn variables(&self, name: &SandboxName) -> Result<BTreeMap<String, String>> {
        let setup = &self.served_sandbox(name)?.setup;
        let for_proxy = self
            .resolved
            .config
            .listen
            .into_iter()
            .flat_map(|address| trust::proxy_variables(setup, address));
        let has_filter = self.attachment(name).is_ok_and(|one| one.targets.docker_socket.is_some());
        let for_docker = has_filter
            .then(|| docker::variables(&docker_filters::socket_of(name), true))
            .into_iter()
            .flatten();
        Ok(trust::variables(&setup.credentials)
            .into_iter()
            .chain(for_proxy)
            .chain(for_docker)
            .chain([JAVA_OPTIONS].map(|(name, value)| (name.into(), value.into())))
            .collect())
    }

    /// The host's addresses are among the denied ones, so this follows a change of them too.
    fn update_kernel(&mut self) -> Result<()> {
        self.enforcer
            .set_policy(self.proxy.node().ranges.ipv4(&sys::own_addresses()?), self.proxy.ports())
    }

    fn is_taken(&self, id: u32) -> bool {
        self.proxy.sandboxes().contains_key(&id)
            || self.enforcer.attachments.values().any(|one| one.id == id)
    }

    fn served_sandbox(&self, name: &SandboxName) -> Result<&ServedSandbox> {
        let found = self.proxy.sandboxes().values().find(|one| one.setup.name == *name);
        Ok(found.ok_or_else(|| no_such_sandbox(name))?)
    }

    fn attachment(&self, name: &SandboxName) -> Result<&Attachment> {
        Ok(self.enforcer.attachments.get(name).ok_or_else(|| no_such_sandbox(name))?)
    }

    /// They are handed out in turn, so that nothing on its way to an old sandbox reaches a new one.
    fn free_id(&mut self) -> Result<u32> {
        let mut pinned = Pins::all();
        pinned.extend(self.enforcer.lost.keys());
        let mut ids = (0..MAX_SANDBOX_ID).map(|step| (self.last_id + step) % MAX_SANDBOX_ID + 1);
        let free = ids.find(|id| !self.is_taken(*id) && !pinned.contains(id));
        self.last_id = free.with_context(|| {
            format!("a node holds at most {MAX_SANDBOX_ID} sandboxes; detach one")
        })?;
        Ok(self.last_id)
    }
}

pub fn no_such_sandbox(name: &SandboxName) -> ApiError {
    Code::NotFound
        .because(format_args!("there is no sandbox called {name}; `egress status` lists them"))
}
