//! The cgroup controllers that limit memory and processes, in whichever hierarchy has them.

use anyhow::{Context, Result};
use egress_sys::Hierarchy;
use procfs_core::{FromRead, ProcessCGroups, process::MountInfos};
use std::{
    fs,
    path::{Path, PathBuf},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Resource {
    Memory,
    Processes,
}

/// One resource's controller, as this process finds it.
pub struct Controller {
    resource: Resource,
    /// This process's own cgroup in that hierarchy.
    own: PathBuf,
    pub is_v1: bool,
}

impl Resource {
    fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Processes => "pids",
        }
    }
}

impl Controller {
    /// `None` if no hierarchy lets this process's cgroup have it.
    pub fn find(resource: Resource) -> Result<Option<Self>> {
        let own = Hierarchy::find()?.directory_of("self")?;
        let offered = fs::read_to_string(own.join("cgroup.controllers"))?;
        if offered.split_whitespace().any(|name| name == resource.name()) {
            let is_usable = is_root(&own) || own.with_file_name("cgroup.procs").exists();
            return Ok(is_usable.then_some(Self { resource, own, is_v1: false }));
        }
        Ok(own_in_v1(resource).map(|own| Self { resource, own, is_v1: true }))
    }

    /// Where a cgroup with a limit of its own can be made. In v2, one that has processes cannot
    /// pass a controller on, so the new cgroup goes beside this process's own.
    pub fn parent(&self) -> &Path {
        match self.own.parent() {
            Some(above) if !self.is_v1 && !is_root(&self.own) => above,
            _ => &self.own,
        }
    }

    /// The lowest limit that binds this process.
    pub fn inherited_limit(&self) -> Option<u64> {
        let limit = |cgroup: &Path| {
            fs::read_to_string(cgroup.join(self.limit_file())).ok()?.trim().parse().ok()
        };
        self.own.ancestors().filter_map(limit).min()
    }

    /// Limits `cgroup`, which is a child of [`Self::parent`].
    pub fn limit(&self, cgroup: &Path, amount: u64) -> Result<()> {
        let file = cgroup.join(self.limit_file());
        if !self.is_v1 {
            if !file.exists() {
                let enable = format!("+{}", self.resource.name());
                fs::write(self.parent().join("cgroup.subtree_control"), enable)?;
            }
            // It is not beneath the caller's cgroup, and must still be no freer.
            for name in ["cpu.max", "cpuset.cpus", "memory.high", "memory.swap.max"] {
                if let Ok(value) = fs::read(self.own.join(name)) {
                    fs::write(cgroup.join(name), value)?;
                }
            }
        }
        fs::write(&file, amount.to_string())
            .with_context(|| format!("cannot write {}", file.display()))
    }

    /// Keeps `cgroup` from going past its `amount` of memory by swapping, if the kernel has swap.
    pub fn forbid_swap(&self, cgroup: &Path, amount: u64) -> Result<()> {
        let (name, value) = if self.is_v1 {
            ("memory.memsw.limit_in_bytes", amount)
        } else {
            ("memory.swap.max", 0)
        };
        if cgroup.join(name).exists() {
            fs::write(cgroup.join(name), value.to_string())?;
        }
        Ok(())
    }

    /// Whether the kernel has killed a process of `cgroup` for memory, or refused it a new one.
    pub fn was_exhausted(&self, cgroup: &Path) -> bool {
        let (file, key) = match (self.resource, self.is_v1) {
            (Resource::Memory, true) => ("memory.oom_control", "oom_kill "),
            (Resource::Memory, false) => ("memory.events", "oom_kill "),
            (Resource::Processes, _) => ("pids.events", "max "),
        };
        let events = fs::read_to_string(cgroup.join(file)).unwrap_or_default();
        events.lines().any(|line| line.strip_prefix(key).is_some_and(|count| count != "0"))
    }

    fn limit_file(&self) -> &'static str {
        match (self.resource, self.is_v1) {
            (Resource::Memory, true) => "memory.limit_in_bytes",
            (Resource::Memory, false) => "memory.max",
            (Resource::Processes, _) => "pids.max",
        }
    }
}

/// The top of a container's hierarchy is not the root, and has a type like any other cgroup.
fn is_root(cgroup: &Path) -> bool {
    !cgroup.join("cgroup.type").exists()
}

fn own_in_v1(resource: Resource) -> Option<PathBuf> {
    let cgroups = ProcessCGroups::from_file("/proc/self/cgroup").ok()?;
    let own = cgroups
        .into_iter()
        .find(|one| one.controllers.iter().any(|name| name == resource.name()))?;
    let mounts = String::from_utf8_lossy(&fs::read("/proc/self/mountinfo").ok()?).into_owned();
    MountInfos::from_read(mounts.as_bytes()).ok()?.into_iter().find_map(|mount| {
        let has_it = mount.fs_type == "cgroup"
            && mount.super_options.contains_key(resource.name())
            && mount.mount_options.contains_key("rw");
        let beneath = Path::new(&own.pathname).strip_prefix(&mount.root).ok().filter(|_| has_it)?;
        Some(mount.mount_point.join(beneath).components().collect())
    })
}
