//! Makes the kernel match what is attached. Nothing that it puts there needs a process to last.

use super::{
    Attachment, Attachments, Lock, Targets,
    cgroups::Cgroups,
    containers::{self, Containers},
    seals,
};
use crate::state::directory::StateDir;
use anyhow::{Context, Result, bail, ensure};
use egress_kernel::{
    Cgroup, Pins, Programs,
    firewall::{self, Known, SandboxInterfaces, Table},
    netlink::{self, Link},
    routing,
};
use egress_policy::{InterfacePattern, SandboxName};
use egress_sys::{self as sys, Hierarchy};
use ipnet::Ipv4Net;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::net::UnixDatagram,
    path::Path,
};

/// Makes the reverse-path check see the mark that lets a published port's packets past our routing rule.
const SRC_VALID_MARK: &str = "/proc/sys/net/ipv4/conf/all/src_valid_mark";

pub struct Enforcer {
    pub programs: Programs,
    pub hierarchy: Hierarchy,
    pub attachments: Attachments,
    /// What the sandboxes hold whose own files are damaged or missing, by ID. They stay sealed.
    pub lost: BTreeMap<u32, Targets>,
    pub cgroups: Cgroups,
    pub containers: Containers,
    known: Known,
    denied: Vec<Ipv4Net>,
    ports: BTreeMap<u32, Vec<u32>>,
    table: Table,
    guards_host_sockets: bool,
    namespace: u64,
    /// A private node has none, since it pins nothing and attaches nothing.
    _lock: Option<Lock>,
}

impl Enforcer {
    /// Enforces all that is stored. Each of an earlier agent's pins goes only once its successor holds.
    pub fn seal(lock: Lock, state_dir: &Path) -> Result<Self> {
        sys::allow_many_files()?;
        let state = StateDir::open(state_dir)?;
        let (attachments, damage) = Attachment::load_readable(&state)?;
        if let Err(error) = check_ownership(&lock, &state_dir.canonicalize()?, &attachments) {
            return Err(damage.unwrap_or(error));
        }
        let mut lost = seals::load(&state)?;
        for one in attachments.values() {
            lost.remove(&one.id);
            // On a full disk it must be sealed all the same, and the next start tries again.
            let _ = seals::store(&state, one.id, &one.targets);
        }
        drop(state);
        let hierarchy = Hierarchy::find()?;
        let namespace = sys::namespace_cookie(UnixDatagram::unbound()?)?;
        let (mut cgroups, programs) = Cgroups::load(&hierarchy, namespace)?;
        sealed(&attachments, &lost).for_each(|(id, _)| cgroups.note_change(id));
        let mut enforcer = Self {
            attachments,
            lost,
            _lock: Some(lock),
            ..Self::new(programs, hierarchy, cgroups, namespace)
        };
        // One that fails must not leave the others open.
        let interfaces = enforcer.enforce_interfaces();
        let ids = Vec::from_iter(sealed(&enforcer.attachments, &enforcer.lost).map(|(id, _)| id));
        let containers =
            ids.into_iter().map(|id| enforcer.enforce_container(id)).fold(Ok(()), Result::and);
        enforcer.enforce_all_cgroups().and(interfaces).and(containers)?;
        damage.map_or(Ok(enforcer), Err)
    }

    /// Makes one for a run's private node. It leaves the host's own enforcement alone.
    pub fn private() -> Result<Self> {
        let hierarchy = Hierarchy::find()?;
        let namespace = sys::namespace_cookie(UnixDatagram::unbound()?)?;
        let cgroups = Cgroups::new(
            Err("a run attaches no cgroup by its path".into()),
            &hierarchy,
            namespace,
        )?;
        Ok(Self::new(Programs::load()?, hierarchy, cgroups, namespace))
    }

    fn new(programs: Programs, hierarchy: Hierarchy, cgroups: Cgroups, namespace: u64) -> Self {
        Self {
            attachments: Attachments::new(),
            lost: BTreeMap::new(),
            programs,
            hierarchy,
            cgroups,
            containers: Containers::default(),
            known: Known::new(),
            denied: Vec::new(),
            ports: BTreeMap::new(),
            table: Table::default(),
            guards_host_sockets: false,
            namespace,
            _lock: None,
        }
    }

    /// Removes all enforcement, whatever is stored.
    pub fn release_all(_: &Lock) -> Result<()> {
        if firewall::snapshot().is_some() {
            firewall::apply(&[], &[], &Known::new())?;
        }
        routing::guard(&BTreeSet::new(), None)?;
        containers::release_all()?;
        let pins = Pins::all().into_iter().map(Pins::of).chain(Pins::shared());
        pins.into_iter().try_for_each(|pins| pins.keep_only(&[]))?;
        Ok(Pins::tidy()?)
    }

    /// Stores and enforces a sandbox's new state, or with `None` releases it.
    ///
    /// A kill at any point leaves a record of all that is enforced, for the next start to complete.
    pub fn set(
        &mut self,
        state_dir: &Path,
        name: &SandboxName,
        new: Option<Attachment>,
    ) -> Result<()> {
        let old = match &new {
            Some(new) => {
                let state = StateDir::open(state_dir)?;
                Attachment::store(&state, name, Some(new))?;
                let old = self.attachments.insert(name.clone(), new.clone());
                seals::store(&state, new.id, &new.targets)?;
                if old.is_none() {
                    self.programs.set_recorded_rejections(new.id, 0)?;
                }
                old
            }
            None => self.attachments.remove(name),
        };
        let has_interfaces = old.iter().chain(&new).any(|one| one.targets.has_interfaces());
        if let Some(id) = new.as_ref().or(old.as_ref()).map(|one| one.id) {
            let targets = new.as_ref().map(|new| new.targets.clone()).unwrap_or_default();
            self.cgroups.note_change(id);
            self.cgroups.enforce(&mut self.programs, [(id, &targets)])?;
            self.enforce_container(id)?;
        }
        if has_interfaces {
            self.enforce_interfaces()?;
        }
        if new.is_none() {
            let state = StateDir::open(state_dir)?;
            old.iter().try_for_each(|old| seals::forget(&state, old.id))?;
            Attachment::store(&state, name, None)?;
            Pins::tidy()?;
        }
        Ok(())
    }

    /// The part of policy that the kernel applies.
    pub fn set_policy(
        &mut self,
        denied: Vec<Ipv4Net>,
        ports: BTreeMap<u32, Vec<u32>>,
    ) -> Result<()> {
        let ports: BTreeMap<_, _> =
            ports.into_iter().filter(|(_, ports)| !ports.is_empty()).collect();
        // A run that has joined sets its own ports, so these are written even if they look the same.
        self.programs.set_ports(&ports)?;
        if (&denied, &ports) == (&self.denied, &self.ports) {
            return Ok(());
        }
        self.programs.set_denied(&denied)?;
        (self.denied, self.ports) = (denied, ports);
        if self.has_interfaces() { self.enforce_table() } else { Ok(()) }
    }

    pub fn holds(&self, cgroup: &Path) -> bool {
        sealed(&self.attachments, &self.lost).any(|(_, targets)| targets.holds(cgroup))
    }

    pub fn has_interfaces(&self) -> bool {
        self.patterns().next().is_some()
    }

    /// Returns whether it had to.
    pub fn restore_table(&mut self) -> Result<bool> {
        let suspect = self.has_interfaces().then(|| self.table.check()).flatten();
        let Some(suspect) = suspect else { return Ok(false) };
        self.enforce_table()?;
        Ok(self.table.differs_from(suspect))
    }

    /// Returns the sandboxes that have had a cgroup made anew.
    pub fn enforce_all_cgroups(&mut self) -> Result<Vec<SandboxName>> {
        let sandboxes = sealed(&self.attachments, &self.lost);
        let renewed = self.cgroups.enforce(&mut self.programs, sandboxes)?;
        Ok(self.names_of(&renewed))
    }

    /// Returns the sandboxes whose container has had to be captured again.
    pub fn review_containers(&mut self) -> Result<Vec<SandboxName>> {
        let restored = self.containers.review(&mut self.programs)?;
        Ok(self.names_of(&restored))
    }

    fn names_of(&self, ids: &[u32]) -> Vec<SandboxName> {
        let found = self.attachments.iter().filter(|(_, one)| ids.contains(&one.id));
        found.map(|(name, _)| name.clone()).collect()
    }

    /// One that has ended or is lost stays captured, with nothing open.
    fn enforce_container(&mut self, id: u32) -> Result<()> {
        let attachment = self.attachments.values().find(|one| one.id == id);
        let targets = attachment.map(|one| &one.targets).or(self.lost.get(&id));
        let rules = attachment.filter(|one| !one.has_ended).map(|one| one.policy.container.clone());
        let container = targets.and_then(|targets| targets.container.as_ref());
        self.containers.set(&mut self.programs, id, container.zip(Some(rules.unwrap_or_default())))
    }

    /// Brings the layer beneath nftables up to date with the interfaces that exist.
    pub fn enforce_links(&mut self) -> Result<()> {
        let links = netlink::links()?;
        let mut guarded: BTreeSet<_> =
            self.patterns().filter_map(|pattern| pattern.exact().map(String::from)).collect();
        let names = links.iter().map(|link| link.name.clone());
        guarded.extend(names.filter(|name| self.patterns().any(|pattern| pattern.matches(name))));
        let has_wildcard = self.patterns().any(|pattern| pattern.exact().is_none());
        let known = if has_wildcard { routed_from(&links) } else { Known::new() };
        let others = known.keys().filter(|name| !guarded.contains(*name)).cloned().collect();
        routing::guard(&guarded, has_wildcard.then_some(&others))
            .context("cannot set the routing rules")?;
        if known != self.known {
            // It fails if the table has just been flushed, and the next one is made with these.
            let _ = self.table.set_known(&known);
        }
        self.known = known;
        Ok(())
    }

    fn patterns(&self) -> impl Iterator<Item = &InterfacePattern> {
        sealed(&self.attachments, &self.lost).flat_map(|(_, targets)| targets.all_interfaces())
    }

    fn enforce_interfaces(&mut self) -> Result<()> {
        let host = Pins::of(0);
        if !self.has_interfaces() && !host.exist() {
            return Ok(());
        }
        self.enforce_links()?;
        if let Ok(names) = self.cgroups.names() {
            let patterns =
                sealed(&self.attachments, &self.lost).flat_map(|(_, one)| one.all_interfaces());
            names.set_interfaces(&mut self.programs, patterns.map(InterfacePattern::as_str))?;
        }
        if self.has_interfaces() && !self.guards_host_sockets {
            fs::write(SRC_VALID_MARK, "1")
                .with_context(|| format!("cannot set {SRC_VALID_MARK}"))?;
            let links = self.programs.guard_host_sockets(&Cgroup::create(self.cgroups.host())?)?;
            host.keep_only(&[&host.add(links)?])?;
            self.programs.pin_denials()?;
        }
        self.guards_host_sockets = self.has_interfaces();
        if !self.has_interfaces() {
            host.keep_only(&[])?;
        }
        if self.has_interfaces() || firewall::snapshot().is_some() {
            self.enforce_table()
        } else {
            Ok(())
        }
    }

    /// The packets that each sandbox has had rejected while no proxy listened. They count as recorded
    /// from now on, so call it before one does.
    pub fn take_unrecorded_rejections(&mut self) -> Result<BTreeMap<u32, u64>> {
        let mut unrecorded = BTreeMap::new();
        for (id, rejected) in self.rejected() {
            let recorded = self.programs.recorded_rejections(id).unwrap_or(rejected);
            self.programs.set_recorded_rejections(id, rejected)?;
            unrecorded.extend((rejected > recorded).then(|| (id, rejected - recorded)));
        }
        Ok(unrecorded)
    }

    /// Nothing if the table is missing.
    fn rejected(&self) -> BTreeMap<u32, u64> {
        self.has_interfaces().then(firewall::rejected).and_then(Result::ok).unwrap_or_default()
    }

    fn enforce_table(&mut self) -> Result<()> {
        let mut guarded = Vec::new();
        for (sandbox, targets) in sealed(&self.attachments, &self.lost) {
            let interfaces: Vec<_> = targets.all_interfaces().map(|one| one.as_str()).collect();
            if interfaces.is_empty() {
                continue;
            }
            // Behind an interface, loopback is the worker's own, and the host's ports are left out.
            let ports = self
                .ports
                .get(&sandbox)
                .into_iter()
                .flatten()
                .filter_map(|port| (*port).try_into().ok())
                .collect();
            let rejected = self.programs.recorded_rejections(sandbox).unwrap_or(0);
            guarded.push(SandboxInterfaces { sandbox, interfaces, ports, rejected });
        }
        if self.table.extend(&guarded, &self.denied) {
            return Ok(());
        }
        // The count goes on in the new table. After a flush, it starts from what is on record.
        let rejected = self.rejected();
        for one in &mut guarded {
            let counted = rejected.get(&one.sandbox).copied().unwrap_or(0);
            if self.programs.recorded_rejections(one.sandbox).is_none() {
                self.programs.set_recorded_rejections(one.sandbox, counted)?;
            }
            one.rejected = one.rejected.max(counted);
        }
        self.table.replace(&guarded, &self.denied, &self.known)
    }

    pub fn namespace(&self) -> u64 {
        self.namespace
    }
}

/// Enforcing these records replaces what is enforced now. It must not open what they do not know of.
fn check_ownership(lock: &Lock, state_dir: &Path, attachments: &Attachments) -> Result<()> {
    if let Some(owner) =
        lock.last_state_dir()?.filter(|owner| owner != state_dir && Pins::have_a_place())
    {
        bail!(
            "the sandboxes of {0} are sealed; pass `--state-dir {0}`, or run `egress disable`",
            owner.display()
        );
    }
    let guarded = if Pins::of(0).exist() {
        firewall::rejected().unwrap_or_default()
    } else {
        BTreeMap::new()
    };
    ensure!(
        guarded.keys().all(|id| attachments.values().any(|one| one.id == *id)),
        "some interfaces are sealed that {} has no record of; restore it, or run `egress disable`",
        state_dir.display()
    );
    Ok(lock.note_state_dir(state_dir)?)
}

/// What each sandbox holds, with its ID.
fn sealed<'a>(
    attachments: &'a Attachments,
    lost: &'a BTreeMap<u32, Targets>,
) -> impl Iterator<Item = (u32, &'a Targets)> {
    let attached = attachments.values().map(|one| (one.id, &one.targets));
    attached.chain(lost.iter().map(|(id, targets)| (*id, targets)))
}

/// The links at which packets come in to be routed. That leaves out a container's port on a bridge,
/// which is an unplugged veth first, so that its coming and going changes no rule.
fn routed_from(links: &[Link]) -> Known {
    let is = |link: &Link, kind| link.kind.as_deref() == Some(kind);
    let is_port = |link: &Link| {
        links.iter().any(|one| Some(one.index) == link.controller && is(one, "bridge"))
    };
    // nft would read some names as something else. Such a link stays unknown, which the table allows for.
    let is_plain = |link: &Link| {
        link.name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
    };
    let is_routed = |link: &&Link| {
        link.is_loopback
            || is_plain(link) && !is_port(link) && (link.has_carrier || !is(link, "veth"))
    };
    links.iter().filter(is_routed).map(|link| (link.name.clone(), link.index)).collect()
}
