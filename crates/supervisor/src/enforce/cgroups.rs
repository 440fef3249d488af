//! Keeps the programs on each attached path, whichever cgroup is there.
//!
//! They are attached to the cgroup that is there at first. They are also attached to the anchor, a
//! cgroup above all sandboxes that outlasts them, where they know each later one by its path.

use super::{Targets, sockets};
use anyhow::{Context, Result, anyhow};
use egress_common::{Ipv4, NamedCgroup, Role, Sandbox};
use egress_kernel::{Cgroup, Names, Pins, Programs};
use egress_sys::Hierarchy;
use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub struct Cgroups {
    held: BTreeMap<PathBuf, Held>,
    /// Or else why this kernel lets no program read them.
    names: Result<Names, String>,
    /// The smallest cgroup that holds the host's own processes.
    host: PathBuf,
    anchor: Option<PathBuf>,
    /// The sandboxes that have changed since the names and pins were last brought up to date.
    changed: BTreeSet<u32>,
    namespace: u64,
}

struct Held {
    sandbox: Sandbox,
    /// The ID of the cgroup that was last found at this path.
    seen: Option<u64>,
    /// The ID of the one that the programs are attached to, and its set of pins.
    attached: Option<(u64, String)>,
}

impl Cgroups {
    pub fn load(hierarchy: &Hierarchy, namespace: u64) -> Result<(Self, Programs)> {
        let (names, programs) = match Names::load(hierarchy, namespace) {
            Ok((names, programs)) => (Ok(names), programs),
            // Runs and units need no names.
            Err(error) => (Err(error.to_string()), Programs::load_for_agent()?),
        };
        Ok((Self::new(names, hierarchy, namespace)?, programs))
    }

    pub fn new(
        names: Result<Names, String>,
        hierarchy: &Hierarchy,
        namespace: u64,
    ) -> Result<Self> {
        Ok(Self {
            held: BTreeMap::new(),
            names,
            host: hierarchy.of_host()?,
            anchor: None,
            changed: BTreeSet::new(),
            namespace,
        })
    }

    pub fn names(&self) -> Result<&Names> {
        self.names.as_ref().map_err(|cause| anyhow!("{cause}"))
    }

    /// Fails unless a cgroup that is made anew at `path` is confined from its first instant.
    pub fn check(&self, path: &Path) -> Result<()> {
        self.names()?.check(path)
    }

    pub fn host(&self) -> &Path {
        &self.host
    }

    /// Whether these programs see to `cgroup` right now.
    pub fn is_enforced(&self, cgroup: &Path) -> bool {
        let is_attached = |held: &Held, path| {
            held.attached.as_ref().is_some_and(|(id, _)| Some(*id) == id_at(path))
        };
        let is_named = |held: &Held, path| {
            self.check(path).is_ok() && !self.changed.contains(&held.sandbox.id)
        };
        cgroup.ancestors().any(|path| {
            self.held.get(path).is_some_and(|held| is_attached(held, path) || is_named(held, path))
        })
    }

    /// Gives each of these sandboxes these cgroups and no others. One that fails does not leave the
    /// others open. Returns those that had a cgroup made anew.
    pub fn enforce<'a>(
        &mut self,
        programs: &mut Programs,
        sandboxes: impl IntoIterator<Item = (u32, &'a Targets)>,
    ) -> Result<Vec<u32>> {
        let (mut renewed, mut failed, mut outcome) = (Vec::new(), BTreeSet::new(), Ok(()));
        for (id, targets) in sandboxes {
            match self.enforce_one(programs, id, targets) {
                Ok(is_renewed) => renewed.extend(is_renewed.then_some(id)),
                Err(error) => {
                    failed.insert(id);
                    outcome = outcome.and(Err(error));
                }
            }
        }
        let settled = self.settle(programs, &failed);
        outcome.and(settled).map(|()| renewed)
    }

    /// Has the next [`Self::enforce`] remove whatever else is pinned for this sandbox.
    pub fn note_change(&mut self, sandbox: u32) {
        self.changed.insert(sandbox);
    }

    fn enforce_one(&mut self, programs: &mut Programs, id: u32, targets: &Targets) -> Result<bool> {
        // An earlier agent's programs have kept its connections to the proxy, so none need be cut.
        let mut was_sealed = false;
        if self.changed.contains(&id) {
            was_sealed = Pins::of(id).exist() && self.of(id).next().is_none();
            self.held.retain(|path, held| {
                held.sandbox.id != id || targets.all_cgroups().any(|(wanted, _)| wanted == path)
            });
        }
        let outcomes: Vec<_> = (targets.all_cgroups())
            .map(|(path, role)| self.hold(programs, path, id, role, was_sealed))
            .collect();
        outcomes.into_iter().try_fold(false, |any, is_renewed| Ok(is_renewed? || any))
    }

    /// Returns whether the cgroup at `path` is another than last time.
    fn hold(
        &mut self,
        programs: &mut Programs,
        path: &Path,
        id: u32,
        role: Role,
        was_sealed: bool,
    ) -> Result<bool> {
        let (is_new, is_named) = (!self.held.contains_key(path), self.check(path).is_ok());
        let sandbox = Sandbox::new(id, role, self.namespace, Ipv4::default());
        let held =
            self.held.entry(path.into()).or_insert(Held { sandbox, seen: None, attached: None });
        if has_gone(path, role) || held.seen.is_some() && held.seen == id_at(path) {
            return Ok(false);
        }
        // Its launcher may remove it between the making and the opening.
        let cgroup = Cgroup::create(path).or_else(|_| Cgroup::create(path))?;
        let found = cgroup.id()?;
        // Once the anchor has taken over, a second set of programs would redirect each flow twice.
        if is_new || !is_named {
            self.changed.insert(id);
            match programs.attach(&cgroup, sandbox) {
                Ok(links) => held.attached = Some((found, Pins::of(id).add(links)?)),
                Err(_) if is_named && id_at(path) != Some(found) => {}
                Err(error) => return Err(error),
            }
            sockets::adopt(path, role, programs, self.namespace, !was_sealed)?;
        }
        held.seen = Some(found);
        Ok(!is_new)
    }

    /// Old pins go last, once all that replaces them holds. Those of `failed` stay.
    fn settle(&mut self, programs: &mut Programs, failed: &BTreeSet<u32>) -> Result<()> {
        if self.changed.is_empty() {
            return Ok(());
        }
        self.name(programs)?;
        while let Some(&id) = self.changed.first() {
            if !failed.contains(&id) {
                let attached = self.of(id).filter_map(|held| held.attached.as_ref());
                Pins::of(id).keep_only(&Vec::from_iter(attached.map(|(_, set)| set.as_str())))?;
            }
            self.changed.remove(&id);
        }
        programs.pin_denials()
    }

    fn name(&mut self, programs: &mut Programs) -> Result<()> {
        let pins = Pins::of_anchor();
        if let Ok(names) = &mut self.names {
            let named = self.held.iter().map(|(path, held)| {
                let attached = held.attached.as_ref().map_or(0, |(id, _)| *id);
                (path.as_path(), NamedCgroup { sandbox: held.sandbox, attached })
            });
            names.set_cgroups(programs, named)?;
        }
        let parents = self.held.keys().filter(|path| self.check(path).is_ok());
        let parents: Vec<_> = parents.filter_map(|path| path.parent()).collect();
        if parents.is_empty() {
            self.anchor = None;
            return Ok(pins.keep_only(&[])?);
        }
        let anchor =
            Hierarchy::common_ancestor(self.anchor.as_ref().unwrap_or(&self.host), &parents);
        if self.anchor.as_ref() != Some(&anchor) {
            let links = (programs.attach_anchor(&Cgroup::create(&anchor)?))
                .with_context(|| format!("cannot use the cgroup {}", anchor.display()))?;
            pins.keep_only(&[&pins.add(links)?])?;
            self.anchor = Some(anchor);
        }
        Ok(())
    }

    fn of(&self, sandbox: u32) -> impl Iterator<Item = &Held> {
        self.held.values().filter(move |held| held.sandbox.id == sandbox)
    }
}

fn id_at(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|found| found.ino())
}

/// systemd removes the cgroup that Docker's daemon was found in. Its next one is in a slice that lasts.
fn has_gone(cgroup: &Path, role: Role) -> bool {
    role == Role::Daemon
        && cgroup.extension().is_some_and(|kind| kind == "service")
        && !cgroup.exists()
}
