//! Makes the kernel match what is attached. Nothing that it puts there needs a process to last.

use super::{
    attachment::{Attachment, Attachments},
    lock::Lock,
    sockets,
};
use crate::{
    config::SandboxName,
    kernel::{
        Cgroup, Hierarchy, Pins, Programs,
        firewall::{self, Guarded},
        netlink,
    },
    supervisor::state::StateDir,
};
use anyhow::{Context, Result, bail, ensure};
use egress_common::{Ipv4, MAX_SANDBOX_ID, Role, Sandbox};
use ipnet::Ipv4Net;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::{fs::MetadataExt, net::UnixDatagram},
    path::{Path, PathBuf},
};

/// Makes the reverse-path check see the mark that lets a published port's packets past our routing rule.
const SRC_VALID_MARK: &str = "/proc/sys/net/ipv4/conf/all/src_valid_mark";

pub struct Enforcer {
    pub programs: Programs,
    pub hierarchy: Hierarchy,
    pub attachments: Attachments,
    /// For each cgroup that these programs are on: its sandbox, its ID, and its set of pins.
    pinned: BTreeMap<PathBuf, (u32, u64, String)>,
    denied: Vec<Ipv4Net>,
    ports: BTreeMap<u32, Vec<u16>>,
    /// The nftables table as it was applied, if there is one.
    table: Option<Vec<serde_json::Value>>,
    guards_host_ports: bool,
    namespace: u64,
    _lock: Lock,
}

impl Enforcer {
    /// Enforces all that is stored. Each of an earlier agent's pins goes only once its successor holds.
    pub fn seal(lock: Lock, state_dir: &Path) -> Result<Self> {
        crate::sys::allow_many_files()?;
        let (attachments, damage) = Attachment::load_readable(&StateDir::open(state_dir)?)?;
        if let Err(error) = check_ownership(&lock, &state_dir.canonicalize()?, &attachments) {
            return Err(damage.unwrap_or(error));
        }
        let mut enforcer = Self {
            attachments,
            programs: Programs::load(MAX_SANDBOX_ID)?,
            hierarchy: Hierarchy::find()?,
            pinned: BTreeMap::new(),
            denied: Vec::new(),
            ports: BTreeMap::new(),
            table: None,
            guards_host_ports: false,
            namespace: crate::sys::namespace_cookie(UnixDatagram::unbound()?)?,
            _lock: lock,
        };
        // One that fails must not leave the others open.
        let interfaces = enforcer.enforce_interfaces();
        enforcer.enforce_all_cgroups().and(interfaces)?;
        damage.map_or(Ok(enforcer), Err)
    }

    /// Removes all enforcement, whatever is stored.
    pub fn release_all(_: &Lock) -> Result<()> {
        if firewall::snapshot().is_some() {
            firewall::apply(&[], &[])?;
        }
        netlink::prohibit_forwarding(&BTreeSet::new(), false)?;
        Pins::all().into_iter().chain([0]).try_for_each(|id| Pins::of(id).keep_only(&[]))?;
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
                Attachment::store(&StateDir::open(state_dir)?, name, Some(new))?;
                self.attachments.insert(name.clone(), new.clone())
            }
            None => self.attachments.remove(name),
        };
        let has_interfaces = old.iter().chain(&new).any(|one| one.targets.has_interfaces());
        if let Some(id) = new.as_ref().or(old.as_ref()).map(|one| one.id) {
            self.enforce_cgroups(id, new.as_ref())?;
        }
        if has_interfaces {
            self.enforce_interfaces()?;
        }
        if new.is_none() {
            Attachment::store(&StateDir::open(state_dir)?, name, None)?;
            Pins::tidy()?;
        }
        Ok(())
    }

    /// The part of policy that the kernel applies.
    pub fn set_policy(
        &mut self,
        denied: Vec<Ipv4Net>,
        ports: BTreeMap<u32, Vec<u16>>,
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
        self.attachments.values().any(|one| one.targets.holds(cgroup))
    }

    /// Whether these programs are on `cgroup` or above it right now.
    pub fn is_enforced(&self, cgroup: &Path) -> bool {
        let is_pinned = |path: &Path| {
            self.pinned
                .get(path)
                .is_some_and(|(_, id, _)| path.metadata().is_ok_and(|found| found.ino() == *id))
        };
        cgroup.ancestors().any(is_pinned)
    }

    pub fn has_interfaces(&self) -> bool {
        self.attachments.values().any(|one| one.targets.has_interfaces())
    }

    /// Returns whether it had to.
    pub fn restore_table(&mut self) -> Result<bool> {
        let is_damaged =
            self.has_interfaces() && (self.table.is_none() || firewall::snapshot() != self.table);
        is_damaged.then(|| self.enforce_table()).transpose().map(|_| is_damaged)
    }

    /// Returns the sandboxes that had a cgroup without these programs, as one is that was made anew.
    pub fn enforce_all_cgroups(&mut self) -> Result<Vec<SandboxName>> {
        let is_current =
            |(path, role): (&Path, Role)| self.is_enforced(path) || has_gone(path, role);
        let stale =
            self.attachments.iter().filter(|(_, one)| !one.targets.all_cgroups().all(is_current));
        let stale: Vec<_> = stale.map(|(name, one)| (name.clone(), one.clone())).collect();
        let outcomes: Vec<_> = stale
            .into_iter()
            .map(|(name, one)| self.enforce_cgroups(one.id, Some(&one)).map(|()| name))
            .collect();
        outcomes.into_iter().collect()
    }

    /// Brings the layer beneath nftables up to date with the interfaces that exist.
    pub fn enforce_links(&mut self) -> Result<()> {
        let patterns = || self.attachments.values().flat_map(|one| one.targets.all_interfaces());
        let mut names: BTreeSet<_> =
            patterns().filter_map(|pattern| pattern.exact().map(String::from)).collect();
        let mut indexes = Vec::new();
        for link in netlink::links()? {
            if let Some(one) =
                self.attachments.values().find(|one| one.targets.has_interface(&link.name))
            {
                indexes.push((link.index, one.id));
                names.insert(link.name);
            }
        }
        self.programs.set_interfaces(indexes)?;
        netlink::prohibit_forwarding(&names, self.has_interfaces())
            .context("cannot set the routing rules")
    }

    fn enforce_interfaces(&mut self) -> Result<()> {
        let host = Pins::of(0);
        if !self.has_interfaces() && !host.exist() {
            return Ok(());
        }
        self.enforce_links()?;
        if self.has_interfaces() && !self.guards_host_ports {
            fs::write(SRC_VALID_MARK, "1")
                .with_context(|| format!("cannot set {SRC_VALID_MARK}"))?;
            host.keep_only(&[&host.add(self.programs.guard_host_ports()?)?])?;
        }
        self.guards_host_ports = self.has_interfaces();
        if !self.has_interfaces() {
            host.keep_only(&[])?;
        }
        if self.has_interfaces() || firewall::snapshot().is_some() {
            self.enforce_table()
        } else {
            Ok(())
        }
    }

    fn enforce_table(&mut self) -> Result<()> {
        let guarded = self.attachments.values().map(|one| Guarded {
            sandbox: one.id,
            interfaces: one.targets.all_interfaces().map(|pattern| pattern.as_str()).collect(),
            ports: self.ports.get(&one.id).map_or(&[], Vec::as_slice),
        });
        self.table = None;
        firewall::apply(
            &guarded.filter(|one| !one.interfaces.is_empty()).collect::<Vec<_>>(),
            &self.denied,
        )?;
        self.table = firewall::snapshot();
        Ok(())
    }

    fn enforce_cgroups(&mut self, id: u32, attachment: Option<&Attachment>) -> Result<()> {
        let (pins, was_sealed) = (
            Pins::of(id),
            Pins::of(id).exist() && !self.pinned.values().any(|(owner, ..)| *owner == id),
        );
        let wanted: Vec<_> = attachment.iter().flat_map(|one| one.targets.all_cgroups()).collect();
        self.pinned.retain(|path, (owner, ..)| {
            *owner != id || wanted.iter().any(|(wanted, _)| wanted == path)
        });
        for (path, role) in wanted.into_iter().filter(|(path, role)| !has_gone(path, *role)) {
            let cgroup = Cgroup::create(path)?;
            if self
                .pinned
                .get(path)
                .is_some_and(|(_, pinned, _)| cgroup.id().is_ok_and(|current| current == *pinned))
            {
                continue;
            }
            let links = self
                .programs
                .attach(&cgroup, Sandbox::new(id, role, self.namespace, Ipv4::default()))?;
            self.pinned.insert(path.into(), (id, cgroup.id()?, pins.add(links)?));
            sockets::adopt(path, role, &mut self.programs, self.namespace, !was_sealed)?;
        }
        let sets: Vec<_> = self
            .pinned
            .values()
            .filter(|(owner, ..)| *owner == id)
            .map(|(.., set)| set.as_str())
            .collect();
        Ok(pins.keep_only(&sets)?)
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

/// systemd removes the cgroup that Docker's daemon was found in. Its next one is in a slice that lasts.
fn has_gone(cgroup: &Path, role: Role) -> bool {
    role == Role::Daemon
        && cgroup.extension().is_some_and(|kind| kind == "service")
        && !cgroup.exists()
}
