//! What the running agent knows, and what it does for each request.

mod attach;
mod ca;
mod control;
mod docker_filters;
mod health;
mod runs;
mod status;

pub use control::{Caller, Connection, Grant, NOT_RUNNING, Reply, Request};
pub use health::uncovered;
pub use runs::Joined;
pub use status::{Maker, Status};

use self::{docker_filters::Filters, runs::Run};
use crate::{
    enforce::{Attachment, Enforcer},
    pki::{CaSet, Roots, trust},
    proxy::{ProxyManager, ResolvedConfig, SandboxParams, ServedSandbox},
    records::Metrics,
    secrets::{SecretStore, SourceContext},
    state::{Locations, directory::StateDir},
};
use anyhow::{Context, Result, bail};
use egress_common::MAX_SANDBOX_ID;
use egress_ipc::docker;
use egress_kernel::Pins;
use egress_policy::{Rotation, SandboxName};
use egress_sys::{self as sys, Environment};
use std::{collections::BTreeMap, sync::Arc, time::SystemTime};

/// A worker can start any number of processes that each have a way out.
const MAX_PROBLEMS_SHOWN: usize = 10;

pub struct Node {
    pub locations: Locations,
    pub enforcer: Enforcer,
    pub proxy: ProxyManager,
    pub filters: Filters,
    resolved: ResolvedConfig,
    roots: Roots,
    cas: CaSet,
    /// The time stamp that the state directory had then.
    cas_read: Option<SystemTime>,
    /// The agent's own variables, and those that `setup` had stored when they were last read.
    environment: [Environment; 2],
    runs: BTreeMap<u32, Run>,
    last_id: u32,
}

impl Node {
    pub fn start(
        mut enforcer: Enforcer,
        locations: Locations,
        own: Environment,
        secrets: Arc<SecretStore>,
    ) -> Result<Self> {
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
        let (resolved, roots) = read_resolved(&locations, &environment, secrets)?;
        store.log.rotation = resolved.config.rotation;
        let mut proxy =
            ProxyManager::start(&resolved, &cas.current, &mut enforcer.programs, store)?;
        proxy.recorder.metrics = Some(Metrics::new()?);
        let mut node = Self {
            locations,
            enforcer,
            proxy,
            filters: Filters::default(),
            resolved,
            roots,
            cas,
            cas_read: None,
            environment,
            runs: BTreeMap::new(),
            last_id: 0,
        };
        let unrecorded = node.enforcer.take_unrecorded_rejections()?;
        for (name, attachment) in &node.enforcer.attachments {
            if let Some(packets) = unrecorded.get(&attachment.id) {
                node.proxy.recorder.unheard_rejections(name, *packets);
            }
        }
        for (name, attachment) in
            node.enforcer.attachments.clone().into_iter().filter(|(_, one)| !one.has_ended)
        {
            node.serve(&name, &attachment)
                .with_context(|| format!("cannot adopt the sandbox {name}"))?;
        }
        node.proxy.begin()?;
        let listeners = node.proxy.prepare_node_listeners(&node.resolved.config)?;
        node.proxy.open_node_listeners(listeners)?;
        node.update_kernel()?;
        node.proxy.recorder.event(None, "start");
        node.proxy.recorder.flush()?;
        node.publish_trust()?;
        node.update_filters()?;
        Ok(node)
    }

    /// Everything is read and checked before anything changes.
    pub fn reload(&mut self) -> Result<()> {
        let state = StateDir::open(&self.locations.state_dir)?;
        let (stored, attachments) = (state.environment()?, Attachment::load_all(&state)?);
        drop(state);
        // A key that `setup` has stored since is newer than the one that the agent started with.
        let [mut own, stored_before] = self.environment.clone();
        own.0.retain(|(name, _)| stored.get(name) == stored_before.get(name));
        let environment = [own, stored];
        let salt = |name: &SandboxName, one: &Attachment| {
            attachments.get(name).map_or(&one.salt, |stored| &stored.salt).clone()
        };
        let salts: Vec<_> =
            self.enforcer.attachments.iter().map(|(name, one)| salt(name, one)).collect();
        let attached = self
            .enforcer
            .attachments
            .iter()
            .zip(&salts)
            .filter(|((_, one), _)| !one.has_ended)
            .map(|((name, one), salt)| SandboxParams { salt, ..one.params(name, &self.cas) });
        let wanted = attached
            .chain(self.runs.iter().map(|(id, run)| run.terms.params(*id, &run.name, &self.cas)));
        let (secrets, before) = (self.proxy.secrets.clone(), self.proxy.sandboxes().clone());
        // The sources may take long to answer.
        let (resolved, roots, setups) = self.proxy.handle_events_during(|| {
            let (resolved, roots) = read_resolved(&self.locations, &environment, secrets.clone())?;
            let setups = wanted.map(|wanted| {
                let (name, before) = (wanted.name, before.get(&wanted.id));
                resolved.sandbox(wanted, before).with_context(|| format!("sandbox {name}"))
            });
            let setups: Vec<_> = setups.collect::<Result<_>>()?;
            setups
                .iter()
                .try_for_each(|one| one.await_leases(before.get(&one.setup.id), &secrets))?;
            Ok((resolved, roots, setups))
        })?;
        let listeners = self.proxy.prepare_node_listeners(&resolved.config)?;
        self.proxy.configure(resolved.node.clone(), setups)?;
        self.proxy.open_node_listeners(listeners)?;
        self.proxy.recorder.store.log.rotation = resolved.config.rotation;

        for (name, one) in &mut self.enforcer.attachments {
            one.salt = salt(name, one);
        }
        (self.resolved, self.roots, self.environment) = (resolved, roots, environment);
        self.proxy.recorder.event(None, "reload");
        self.update_kernel().and(self.publish_trust()).and(self.update_filters())
    }

    pub fn update_filters(&mut self) -> Result<()> {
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
        self.filters.set(wanted, &mut self.proxy.recorder)
    }

    pub fn variables(&self, name: &SandboxName) -> Result<BTreeMap<String, String>> {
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
            .collect())
    }

    pub fn grant(&self, name: &SandboxName) -> Result<Grant> {
        Ok(Grant::new(self.served_sandbox(name)?, &self.proxy.secrets))
    }

    /// The host's addresses are among the denied ones, so this follows a change of them too.
    pub fn update_kernel(&mut self) -> Result<()> {
        self.enforcer
            .set_policy(self.proxy.node().ranges.ipv4(&sys::own_addresses()?), self.proxy.ports())
    }

    /// The host may get its resolvers after the agent has started, or change them.
    pub fn follow_resolvers(&mut self) -> Result<()> {
        if self.resolved.follow_host_dns()? {
            self.proxy.configure(
                self.resolved.node.clone(),
                self.proxy.sandboxes().values().cloned().collect(),
            )?;
        }
        Ok(())
    }

    fn is_taken(&self, id: u32) -> bool {
        self.proxy.sandboxes().contains_key(&id)
            || self.enforcer.attachments.values().any(|one| one.id == id)
    }

    fn served_sandbox(&self, name: &SandboxName) -> Result<&ServedSandbox> {
        let found = self.proxy.sandboxes().values().find(|one| one.setup.name == *name);
        found.with_context(|| no_such_sandbox(name))
    }

    fn attachment(&self, name: &SandboxName) -> Result<&Attachment> {
        self.enforcer.attachments.get(name).with_context(|| no_such_sandbox(name))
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

fn read_resolved(
    locations: &Locations,
    [own, stored]: &[Environment; 2],
    secrets: Arc<SecretStore>,
) -> Result<(ResolvedConfig, Roots)> {
    let environment = own.or(stored);
    let config = locations.read_config(&environment)?;
    let roots = Roots::read(&config, &environment)?;
    Ok((
        ResolvedConfig::new(
            config,
            &[],
            SourceContext::new(locations, environment),
            &roots,
            secrets,
        )?,
        roots,
    ))
}

pub fn no_such_sandbox(name: &SandboxName) -> String {
    format!("there is no sandbox called {name}; `egress status` lists them")
}
