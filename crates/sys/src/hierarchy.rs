//! The cgroup v2 hierarchy, wherever that is mounted.

use anyhow::{Context, Result, ensure};
use procfs_core::{FromRead, ProcessCGroups, process::MountInfos};
use std::{
    fmt::Display,
    fs,
    path::{Component, Path, PathBuf},
};

/// The v2 hierarchy, as this process sees it.
pub struct Hierarchy {
    mount_point: PathBuf,
    /// The cgroup that is mounted there.
    root: PathBuf,
}

impl Hierarchy {
    pub fn find() -> Result<Self> {
        let own = cgroup_of("self");
        let mounts = Self::mounted_for("self")?.into_iter().map(|(hierarchy, _)| hierarchy);
        // A mount that another has covered is listed all the same.
        let holds_own = |hierarchy: &Self| {
            own.as_ref()
                .and_then(|own| hierarchy.directory(own))
                .is_some_and(|own| own.join("cgroup.procs").exists())
        };
        mounts.into_iter().find(holds_own).context(
            "cgroup v2 is not mounted; mount it with `mount -t cgroup2 none /sys/fs/cgroup`",
        )
    }

    /// The directory of a process's cgroup. `process` is an ID or `self`.
    pub fn directory_of(&self, process: impl Display) -> Result<PathBuf> {
        cgroup_of(&process)
            .and_then(|cgroup| self.directory(&cgroup))
            .with_context(|| format!("cannot find the cgroup of process {process}"))
    }

    pub fn top(&self) -> &Path {
        &self.mount_point
    }

    /// The smallest cgroup that holds this process and, if it is on this network, process 1. On a
    /// whole machine that is the root, and in a container or a lab it is no more than their own.
    pub fn of_host(&self) -> Result<PathBuf> {
        let own = self.directory_of("self")?;
        if crate::namespace_of(1, "net") != crate::namespace_of("self", "net") {
            return Ok(own);
        }
        // From within a cgroup namespace, a cgroup outside it has `..` in its path.
        let first = self.directory_of(1).ok().filter(|path| path.iter().all(|name| name != ".."));
        Ok(Self::common_ancestor(&own, &[first.as_deref().unwrap_or(self.top())]))
    }

    /// The smallest cgroup that holds `one` and all `others`.
    pub fn common_ancestor(one: &Path, others: &[&Path]) -> PathBuf {
        let holds_all = |above: &&Path| others.iter().all(|other| other.starts_with(above));
        one.ancestors().find(holds_all).unwrap_or(one).into()
    }

    /// The directory for what a user wrote: the directory itself, or a path as `/proc/PID/cgroup` has it.
    pub fn resolve(&self, written: &Path) -> Result<PathBuf> {
        let shown = (written.display(), self.mount_point.display());
        ensure!(
            written.components().all(|part| part != Component::ParentDir),
            "{} has `..` in it; write it out",
            shown.0
        );
        if written.starts_with(&self.mount_point) {
            return Ok(written.components().collect());
        }
        ensure!(
            !written.starts_with("/sys/fs/cgroup"),
            "{} is not in cgroup v2, which is at {}",
            shown.0,
            shown.1
        );
        Ok(self
            .mount_point
            .join(written.strip_prefix("/").unwrap_or(written))
            .components()
            .collect())
    }

    /// The topmost cgroup of each mount that `process` could write through.
    pub fn writable_for(&self, process: u32) -> Result<Vec<PathBuf>> {
        let writable =
            Self::mounted_for(process)?.into_iter().filter(|(_, is_writable)| *is_writable);
        Ok(writable
            .map(|(theirs, _)| self.directory(&theirs.root).unwrap_or(self.mount_point.clone()))
            .collect())
    }

    fn directory(&self, cgroup: &Path) -> Option<PathBuf> {
        Some(self.mount_point.join(cgroup.strip_prefix(&self.root).ok()?).components().collect())
    }

    fn mounted_for(process: impl Display) -> Result<Vec<(Self, bool)>> {
        let mounts =
            String::from_utf8_lossy(&fs::read(format!("/proc/{process}/mountinfo"))?).into_owned();
        let mounts = MountInfos::from_read(mounts.as_bytes())?
            .into_iter()
            .filter(|mount| mount.fs_type == "cgroup2");
        Ok(mounts
            .map(|mount| {
                (
                    Self { mount_point: mount.mount_point, root: mount.root.into() },
                    mount.mount_options.contains_key("rw"),
                )
            })
            .collect())
    }
}

fn cgroup_of(process: impl Display) -> Option<PathBuf> {
    let cgroups = ProcessCGroups::from_file(format!("/proc/{process}/cgroup")).ok()?;
    cgroups.into_iter().find(|cgroup| cgroup.hierarchy == 0).map(|cgroup| cgroup.pathname.into())
}
