//! What the running agent knows, and what it does for each request.

use super::{
    Grant, Targets,
    attachment::Attachment,
    enforcer::Enforcer,
    filters::{self, Filters},
    hazards, setup,
    status::{SandboxStatus, Status},
    systemd,
};
use crate::{
    audit::Rotation,
    config::{PolicyFlags, SandboxName},
    kernel::{Cgroup, Links, Listeners, Network, Pins, Way, firewall},
    net,
    policy::Mode,
    proxy::CaId,
    supervisor::{
        Locations, Settings,
        authorities::Authorities,
        metrics::Metrics,
        run,
        service::Service,
        settings::{Tenancy, Wanted},
        single_use,
        sources::Board,
        state::StateDir,
        trust::{self, Roots},
    },
    sys::{self, Environment},
};
use anyhow::{Context, Result, bail, ensure};
use egress_common::MAX_SANDBOX_ID;
use jiff::Timestamp;
use std::{collections::BTreeMap, fs, path::Path, sync::Arc, time::SystemTime};

/// A worker can start any number of processes that each have a way out.
const MAX_PROBLEMS_SHOWN: usize = 10;

pub struct Node {
    pub locations: Locations,
    pub enforcer: Enforcer,
    pub service: Service,
    pub filters: Filters,
    settings: Settings,
    roots: Roots,
    cas: Authorities,
    /// The time stamp that the state directory had then.
    cas_read: Option<SystemTime>,
    /// The agent's own variables, and those that `setup` had stored when they were last read.
    environment: [Environment; 2],
    runs: BTreeMap<u32, Run>,
    last_id: u32,
}

struct Run {
    name: SandboxName,
    terms: Joined,
    _links: Links,
}

/// What a run brings along.
pub struct Joined {
    pub policy: PolicyFlags,
    pub salt: String,
    pub ca: Option<CaId>,
}

impl Joined {
    fn wanted<'a>(&'a self, id: u32, name: &'a SandboxName, cas: &'a Authorities) -> Wanted<'a> {
        let ca = cas.signer(self.ca.as_ref(), Timestamp::now());
        Wanted { id, name, flags: &self.policy, salt: &self.salt, is_explicit: false, ca }
    }
}

impl Node {
    pub fn start(
        mut enforcer: Enforcer,
        locations: Locations,
        own: Environment,
        board: Arc<Board>,
    ) -> Result<Self> {
        let own_cgroup = enforcer.hierarchy.directory_of("self")?;
        if let Some((name, _)) =
            enforcer.attachments.iter().find(|(_, one)| one.targets.holds(&own_cgroup))
        {
            bail!("this process is in the sandbox {name}; start the agent from outside it");
        }
        let state = StateDir::open(&locations.state_dir)?;
        let (cas, environment) = (Authorities::load(&state)?, [own, state.environment()?]);
        let mut store = state.audit_store(Rotation::DEFAULT)?;
        drop(state);
        let (settings, roots) = read_settings(&locations, &environment, board)?;
        store.log.rotation = settings.config.rotation;
        let mut service = Service::start(&settings, &cas.current, &mut enforcer.programs, store)?;
        service.recorder.metrics = Some(Metrics::new()?);
        let mut node = Self {
            locations,
            enforcer,
            service,
            filters: Filters::default(),
            settings,
            roots,
            cas,
            cas_read: None,
            environment,
            runs: BTreeMap::new(),
            last_id: 0,
        };
        for (name, attachment) in
            node.enforcer.attachments.clone().into_iter().filter(|(_, one)| !one.has_ended)
        {
            node.serve(&name, &attachment)
                .with_context(|| format!("cannot adopt the sandbox {name}"))?;
        }
        let doors = node.service.prepare_doors(&node.settings.config)?;
        node.service.open_doors(doors)?;
        node.update_kernel()?;
        node.service.recorder.event(None, "start");
        node.service.recorder.flush()?;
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
            .map(|((name, one), salt)| Wanted { salt, ..one.wanted(name, &self.cas) });
        let wanted = attached
            .chain(self.runs.iter().map(|(id, run)| run.terms.wanted(*id, &run.name, &self.cas)));
        let (board, before) = (self.service.board.clone(), self.service.sandboxes().clone());
        // The sources may take long to answer.
        let (settings, roots, setups) = self.service.attend_during(|| {
            let (settings, roots) = read_settings(&self.locations, &environment, board.clone())?;
            let setups = wanted.map(|wanted| {
                let (name, before) = (wanted.name, before.get(&wanted.id));
                settings.sandbox(wanted, before).with_context(|| format!("sandbox {name}"))
            });
            let setups: Vec<_> = setups.collect::<Result<_>>()?;
            setups
                .iter()
                .try_for_each(|one| one.await_leases(before.get(&one.setup.id), &board))?;
            Ok((settings, roots, setups))
        })?;
        let doors = self.service.prepare_doors(&settings.config)?;
        self.service.configure(settings.node.clone(), setups)?;
        self.service.open_doors(doors)?;
        self.service.recorder.store.log.rotation = settings.config.rotation;

        for (name, one) in &mut self.enforcer.attachments {
            one.salt = salt(name, one);
        }
        (self.settings, self.roots, self.environment) = (settings, roots, environment);
        self.service.recorder.event(None, "reload");
        self.update_kernel().and(self.publish_trust()).and(self.update_filters())
    }

    /// Adds targets to a sandbox, new or not. Policy flags, if there are any, replace its earlier ones.
    pub fn attach(
        &mut self,
        name: &SandboxName,
        added: Targets,
        policy: PolicyFlags,
    ) -> Result<()> {
        ensure!(
            run::running()?.iter().all(|(run, _)| run != name),
            "{name} is the name of a run; choose another"
        );
        let old = self.enforcer.attachments.get(name).cloned();
        ensure!(
            old.as_ref().is_none_or(|old| !old.has_ended),
            "{name} is being torn down; choose another name"
        );
        if old.is_none() {
            single_use::check(&StateDir::open(&self.locations.state_dir)?)?;
        }
        let mut new = match old.clone() {
            Some(old) => old,
            None => Attachment {
                id: self.free_id()?,
                salt: sys::random_hex::<16>()?,
                ca: Some(self.cas.current.id.clone()),
                policy: PolicyFlags::default(),
                targets: Targets::default(),
                has_ended: false,
            },
        };
        if !policy.is_empty() {
            new.policy = policy;
        }
        new.targets.add(added.clone());
        self.check(name, &new.targets)?;
        // What was there before is no reason to refuse more confinement.
        let known = old
            .as_ref()
            .map(|old| hazards::of_targets(&old.targets, &self.enforcer))
            .transpose()?
            .unwrap_or_default();
        refuse(
            hazards::of_targets(&new.targets, &self.enforcer)?
                .into_iter()
                .filter(|hazard| !known.contains(hazard))
                .collect(),
        )?;

        if old.is_none() {
            self.service.recorder.store.ledgers.start_anew(name)?;
        }
        let attached = self.set(name, new.clone()).and_then(|()| {
            let is_new =
                |path: &_| old.as_ref().is_none_or(|old| !old.targets.cgroups.contains(path));
            refuse(hazards::of_sockets(
                &Targets {
                    cgroups: added.cgroups.into_iter().filter(is_new).collect(),
                    ..Targets::default()
                },
                &mut self.enforcer,
            ))
        });
        let attached = attached.and_then(|()| match old {
            None => {
                single_use::take(&self.locations.state_dir, name, self.settings.config.single_use)
            }
            Some(_) => Ok(()),
        });
        match (&attached, old) {
            (Ok(()), _) => self.service.recorder.event(Some(name), "attach"),
            (Err(_), None) => self.release(name, new.id)?,
            (Err(_), Some(old)) => self.set(name, old)?,
        }
        attached
    }

    pub fn detach(&mut self, name: &SandboxName) -> Result<()> {
        self.release(name, self.attachment(name)?.id)?;
        self.service.recorder.event(Some(name), "detach");
        Ok(())
    }

    /// It stays sealed, through a restart too, and nothing serves it any more.
    pub fn end(&mut self, name: &SandboxName) -> Result<()> {
        let ended = Attachment { has_ended: true, ..self.attachment(name)?.clone() };
        let id = ended.id;
        // Even if that cannot be stored, its network and keys must go now.
        let stored = self.enforcer.set(&self.locations.state_dir, name, Some(ended));
        self.service.remove(id)?;
        self.service.recorder.event(Some(name), "teardown");
        self.update_filters().and(stored)
    }

    pub fn update_filters(&mut self) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for (name, one) in
            self.enforcer.attachments.iter().filter(|(_, one)| one.targets.docker_socket.is_some())
        {
            if let Some(tenancy) = self.service.sandboxes().get(&one.id) {
                let variables = trust::variables(&tenancy.setup.credentials);
                wanted.extend(
                    filters::setup_for(name, &one.targets, variables)?
                        .map(|setup| (name.clone(), setup)),
                );
            }
        }
        self.filters.set(wanted, &mut self.service.recorder)
    }

    pub fn variables(&self, name: &SandboxName) -> Result<BTreeMap<String, String>> {
        let setup = &self.tenancy(name)?.setup;
        let for_proxy = self
            .settings
            .config
            .listen
            .into_iter()
            .flat_map(|address| trust::proxy_variables(setup, address));
        let has_filter = self.attachment(name).is_ok_and(|one| one.targets.docker_socket.is_some());
        let for_docker = has_filter
            .then(|| crate::docker::variables(&filters::socket_of(name), true))
            .into_iter()
            .flatten();
        Ok(trust::variables(&setup.credentials)
            .into_iter()
            .chain(for_proxy)
            .chain(for_docker)
            .collect())
    }

    pub fn grant(&self, name: &SandboxName) -> Result<Grant> {
        Ok(Grant::new(self.tenancy(name)?, &self.service.board))
    }

    /// Returns the sandbox's ID.
    pub fn join(
        &mut self,
        name: SandboxName,
        terms: Joined,
        cgroup: &Cgroup,
        network: &Network,
    ) -> Result<u32> {
        ensure!(
            !self.enforcer.attachments.contains_key(&name),
            "a sandbox called {name} is attached; pass another --name"
        );
        let id = self.free_id()?;
        // The run may have renewed it just now.
        if terms.ca.as_ref() != Some(&self.cas.current.id) {
            self.read_cas()?;
        }
        let tenancy = self.settings.sandbox(terms.wanted(id, &name, &self.cas), None)?;
        match self.service.put_alone(tenancy, &mut self.enforcer.programs, cgroup, network) {
            Ok(links) => self.runs.insert(id, Run { name, terms, _links: links }),
            Err(error) => return self.leave(id).and(Err(error)),
        };
        Ok(id)
    }

    pub fn leave(&mut self, id: u32) -> Result<()> {
        self.service.remove(id)?;
        self.runs.remove(&id);
        self.enforcer.programs.set_ports(&self.service.ports())
    }

    /// The host's addresses are among the denied ones, so this follows a change of them too.
    pub fn update_kernel(&mut self) -> Result<()> {
        self.enforcer.set_policy(
            self.service.node().ranges.ipv4(&net::own_addresses()?),
            self.service.ports(),
        )
    }

    /// The host may get its resolvers after the agent has started, or change them.
    pub fn follow_resolvers(&mut self) -> Result<()> {
        if self.settings.follow_host_dns()? {
            self.service.configure(
                self.settings.node.clone(),
                self.service.sandboxes().values().cloned().collect(),
            )?;
        }
        Ok(())
    }

    pub fn read_cas(&mut self) -> Result<()> {
        let cas = Authorities::load(&StateDir::open(&self.locations.state_dir)?)?;
        if cas != self.cas {
            let before = std::mem::replace(&mut self.cas, cas);
            // No sandbox is signed for by one that its files lack.
            self.publish_trust().inspect_err(|_| self.cas = before)?;
            self.service.ca_expiry = self.cas.current.expiry();
            self.service.recorder.event(None, "ca-changed");
        }
        self.assign_cas()
    }

    /// Another process has changed them, or one comes to be renewed or expires.
    pub fn follow_cas(&mut self) -> Result<()> {
        let changed = self.locations.state_dir.metadata()?.modified()?;
        if self.cas_read == Some(changed) && !self.cas.is_due(Timestamp::now()) {
            return self.assign_cas();
        }
        self.read_cas().map(|()| self.cas_read = Some(changed))
    }

    fn assign_cas(&mut self) -> Result<()> {
        let attached = self.enforcer.attachments.values().map(|one| (one.id, &one.ca));
        let joined = self.runs.iter().map(|(id, run)| (*id, &run.terms.ca));
        for (id, first) in attached.chain(joined) {
            let ca = self.cas.signer(first.as_ref(), Timestamp::now());
            if let Some(stale) = self.service.sandboxes().get(&id).filter(|one| one.setup.ca != *ca)
            {
                let mut tenancy = stale.clone();
                tenancy.setup.ca = ca.clone();
                self.service.put(tenancy)?;
            }
        }
        Ok(())
    }

    pub fn status(&mut self) -> Result<Status> {
        let mut problems = Vec::from_iter(self.service.trouble.clone());
        let (mut rejected, mut sandboxes) = (BTreeMap::new(), Vec::new());
        if self.enforcer.has_interfaces() {
            rejected = firewall::rejected().unwrap_or_default();
            problems.extend(firewall::openings_needed().unwrap_or_default());
        }
        for (name, Attachment { id, targets, has_ended, .. }) in self.enforcer.attachments.clone() {
            let found = hazards::of_targets(&targets, &self.enforcer)?
                .into_iter()
                .chain(hazards::of_sockets(&targets, &mut self.enforcer));
            let units: Vec<_> = targets.units.iter().cloned().collect();
            let found = found.chain(systemd::problems(&name, &units, &self.enforcer.hierarchy)?);
            problems.extend(
                found.take(MAX_PROBLEMS_SHOWN).map(|hazard| format!("sandbox {name}: {hazard}")),
            );
            sandboxes.push(SandboxStatus {
                name,
                made_by: "attach".into(),
                forced: !targets.explicit,
                mode: self.mode_of(id),
                ended: has_ended,
                targets,
                rejected_packets: rejected.get(&id).copied(),
            });
        }
        sandboxes.extend(self.runs.iter().map(|(id, run)| SandboxStatus {
            name: run.name.clone(),
            mode: self.mode_of(*id),
            ended: false,
            made_by: "run".into(),
            forced: true,
            targets: Targets::default(),
            rejected_packets: None,
        }));
        if Pins::all().iter().any(|id| !self.is_taken(*id)) {
            problems.push("some cgroups are sealed that this state directory has no record of; restore it, or run `egress disable`".into());
        }
        if self.service.recorder.is_failing() {
            problems.push("the audit log cannot be written, so requests are refused; free some space in the state directory".into());
        }
        problems.extend(self.service.board.troubles(None));
        let mut uncovered = setup::uncovered(&self.settings.config, &self.environment[0]);
        uncovered
            .extend(StateDir::open(&self.locations.state_dir).iter().flat_map(StateDir::uncovered));
        let credentials = self.settings.config.credentials.iter().map(|one| &one.value);
        uncovered.retain(|name| credentials.clone().all(|one| one.names().all(|own| own != name)));
        let version = Some(env!("CARGO_PKG_VERSION").into());
        Ok(Status {
            healthy: problems.is_empty(),
            running: true,
            pid: Some(std::process::id()),
            version,
            problems,
            credentials: credentials.map(|one| one.name.clone()).collect(),
            uncovered,
            sandboxes,
        })
    }

    fn is_taken(&self, id: u32) -> bool {
        self.service.sandboxes().contains_key(&id)
            || self.enforcer.attachments.values().any(|one| one.id == id)
    }

    fn mode_of(&self, id: u32) -> Option<Mode> {
        self.service.sandboxes().get(&id).map(|tenancy| tenancy.setup.rules.mode)
    }

    fn tenancy(&self, name: &SandboxName) -> Result<&Tenancy> {
        let found = self.service.sandboxes().values().find(|one| one.setup.name == *name);
        found.with_context(|| no_such_sandbox(name))
    }

    fn attachment(&self, name: &SandboxName) -> Result<&Attachment> {
        self.enforcer.attachments.get(name).with_context(|| no_such_sandbox(name))
    }

    fn check(&self, name: &SandboxName, targets: &Targets) -> Result<()> {
        ensure!(
            !targets.explicit || *targets == Targets { explicit: true, ..Targets::default() },
            "a confined worker cannot reach the explicit proxy; give --explicit a sandbox of its own"
        );
        let own = self.enforcer.hierarchy.directory_of("self")?;
        ensure!(
            !targets.holds(&own),
            "the agent itself runs in that cgroup, at {}; attach one beside it",
            own.display()
        );
        ensure!(
            targets.docker_socket.is_none() || !targets.cgroups.is_empty(),
            "only a sandbox's own processes may use its Docker filter; attach their --cgroup or --unit too"
        );
        if let Some(nested) = targets.nested_cgroup() {
            bail!(
                "{} lies within another cgroup of this sandbox; attach only the outer one",
                nested.display()
            );
        }
        for (other, attachment) in
            self.enforcer.attachments.iter().filter(|(other, _)| *other != name)
        {
            if let Some(shared) = targets.overlap(&attachment.targets) {
                bail!(
                    "{shared} would be in the sandbox {other} too; attach it there, or detach {other}"
                );
            }
        }
        Ok(())
    }

    /// The listeners stand before anything is steered to them.
    fn set(&mut self, name: &SandboxName, attachment: Attachment) -> Result<()> {
        self.serve(name, &attachment)?;
        self.update_kernel()?;
        self.enforcer.set(&self.locations.state_dir, name, Some(attachment))?;
        self.update_filters()
    }

    fn release(&mut self, name: &SandboxName, id: u32) -> Result<()> {
        self.enforcer.set(&self.locations.state_dir, name, None)?;
        self.service.remove(id)?;
        self.update_kernel().and(self.update_filters())
    }

    fn serve(&mut self, name: &SandboxName, attachment: &Attachment) -> Result<()> {
        let Attachment { id, targets, .. } = attachment;
        let tenancy = self
            .settings
            .sandbox(attachment.wanted(name, &self.cas), self.service.sandboxes().get(id))?;
        self.service.put(tenancy)?;
        self.service.recorder.metrics.iter_mut().for_each(|metrics| metrics.name(name));
        let ways = [
            (Way::Redirected, targets.all_cgroups().next().is_some()),
            (Way::Translated, targets.has_interfaces()),
        ];
        for (way, is_needed) in ways {
            if is_needed && !self.service.listens(*id, way) {
                self.service.listen(*id, Listeners::bind(way, *id)?)?;
            }
        }
        Ok(())
    }

    /// They are handed out in turn, so that nothing on its way to an old sandbox reaches a new one.
    fn free_id(&mut self) -> Result<u32> {
        let pinned = Pins::all();
        let mut ids = (0..MAX_SANDBOX_ID).map(|step| (self.last_id + step) % MAX_SANDBOX_ID + 1);
        let free = ids.find(|id| !self.is_taken(*id) && !pinned.contains(id));
        self.last_id = free.with_context(|| {
            format!("a node holds at most {MAX_SANDBOX_ID} sandboxes; detach one")
        })?;
        Ok(self.last_id)
    }

    fn publish_trust(&self) -> Result<()> {
        for (path, bytes) in trust::files(&self.roots, &self.cas.all())? {
            Path::new(path).parent().map(fs::create_dir_all).transpose()?;
            sys::write_atomically(Path::new(path), &bytes, 0o644)
                .with_context(|| format!("cannot write {path}"))?;
        }
        Ok(())
    }
}

fn read_settings(
    locations: &Locations,
    [own, stored]: &[Environment; 2],
    board: Arc<Board>,
) -> Result<(Settings, Roots)> {
    let environment = own.or(stored);
    let config = locations.read_config(&environment)?;
    let roots = Roots::read(&config, &environment)?;
    Ok((Settings::new(config, &[], locations.surroundings(environment), &roots, board)?, roots))
}

fn refuse(hazards: Vec<String>) -> Result<()> {
    ensure!(
        hazards.is_empty(),
        "there is a way out that egress cannot cover:\n  {}",
        hazards[..hazards.len().min(MAX_PROBLEMS_SHOWN)].join("\n  ")
    );
    Ok(())
}

pub fn no_such_sandbox(name: &SandboxName) -> String {
    format!("there is no sandbox called {name}; `egress status` lists them")
}
