//! `--memory` and `--pids`, and their defaults.

use crate::run_lock::RunLock;
use anyhow::{Context, Result, ensure};
use egress_kernel::{Controller, Resource};
use egress_sys::{self as sys, Hierarchy, Size};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    os::fd::OwnedFd,
    path::PathBuf,
};

/// What the default leaves to egress and the host, if that is more than a tenth.
const RESERVED_BYTES: u64 = 256 << 20;
const DEFAULT_PROCESSES: u64 = 16_384;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LimitFlags {
    pub memory_bytes: Option<u64>,
    pub processes: Option<u64>,
}

pub struct Limits {
    applied: Vec<Limit>,
    /// What the job may take, even where no controller holds it to that.
    pub memory_bytes: u64,
}

struct Limit {
    resource: Resource,
    controller: Controller,
    amount: u64,
    is_stated: bool,
    /// Empty until it is applied.
    cgroup: PathBuf,
}

impl Limits {
    pub fn choose(flags: LimitFlags) -> Result<Self> {
        let system = rustix::system::sysinfo();
        let pid_max = fs::read_to_string("/proc/sys/kernel/pid_max")?.trim().parse()?;
        let mut limits = Self { applied: Vec::new(), memory_bytes: 0 };
        for (resource, flag, stated, total) in [
            (
                Resource::Memory,
                "--memory",
                flags.memory_bytes,
                system.totalram * u64::from(system.mem_unit),
            ),
            (Resource::Processes, "--pids", flags.processes, pid_max),
        ] {
            let controller = Controller::find(resource)?;
            ensure!(
                controller.is_some() || stated.is_none(),
                "{flag} cannot be enforced, since egress's cgroup does not have that controller; \
                 enable it in `cgroup.subtree_control` of each cgroup above, or remove the flag"
            );
            let available = controller
                .as_ref()
                .and_then(Controller::inherited_limit)
                .map_or(total, |limit| limit.min(total));
            let amount =
                stated.map_or(default_of(resource, available), |stated| stated.min(available));
            if resource == Resource::Memory {
                limits.memory_bytes = amount;
            }
            let limit = |controller| Limit {
                resource,
                controller,
                amount,
                is_stated: stated.is_some(),
                cgroup: PathBuf::new(),
            };
            limits.applied.extend(controller.map(limit));
        }
        Ok(limits)
    }

    /// The v2 cgroup beneath which the job's own goes.
    pub fn parent(&self) -> Result<PathBuf> {
        match self.applied.iter().find(|limit| !limit.controller.is_v1) {
            Some(limit) => Ok(limit.controller.parent().into()),
            None => Hierarchy::find()?.directory_of("self"),
        }
    }

    /// Call it once the lock's cgroup exists.
    pub fn apply(&mut self, lock: &mut RunLock) -> Result<()> {
        let name = format!("egress-{}", sys::random_hex::<8>()?);
        for Limit { resource, controller, amount, is_stated, cgroup } in &mut self.applied {
            *cgroup = lock.cgroup.clone();
            if controller.is_v1 {
                *cgroup = controller.parent().join(&name);
                lock.add(cgroup)?;
                fs::create_dir_all(&*cgroup)
                    .with_context(|| format!("cannot make the cgroup {}", cgroup.display()))?;
            }
            controller.limit(cgroup, *amount)?;
            if *resource == Resource::Memory && *is_stated {
                controller.forbid_swap(cgroup, *amount)?;
            }
        }
        Ok(())
    }

    /// A thread that writes `0` to these joins the job's cgroups of v1.
    pub fn entrances(&self) -> Result<Vec<OwnedFd>> {
        let in_v1 = self.applied.iter().filter(|limit| limit.controller.is_v1);
        in_v1
            .map(|limit| Ok(File::options().write(true).open(limit.cgroup.join("tasks"))?.into()))
            .collect()
    }

    /// Says which of them the job has run into.
    pub fn reached(&self) -> Vec<String> {
        let reached =
            self.applied.iter().filter(|limit| limit.controller.was_exhausted(&limit.cgroup));
        let describe = |limit: &Limit| match limit.resource {
            Resource::Memory => format!(
                "the job ran out of memory, and the kernel killed a process of it; its limit was {}, which --memory sets",
                Size(limit.amount)
            ),
            Resource::Processes => format!(
                "the job was refused a new process or thread; its limit was {}, which --pids sets",
                limit.amount
            ),
        };
        reached.map(describe).collect()
    }
}

/// So that the job runs out before egress and the host do.
fn default_of(resource: Resource, available: u64) -> u64 {
    match resource {
        Resource::Memory => {
            available.saturating_sub(RESERVED_BYTES.max(available / 10)).max(available / 2)
        }
        Resource::Processes => DEFAULT_PROCESSES.min(available - available / 4),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_leave_room_for_egress() {
        let memory = [200, 1024, 10_240].map(|mib| default_of(Resource::Memory, mib << 20) >> 20);
        assert_eq!(memory, [100, 768, 9216]);
        assert_eq!(
            [100, 1 << 22].map(|count| default_of(Resource::Processes, count)),
            [75, 16_384]
        );
    }
}
