//! Finds a process of each pod by its cgroup, so that no container runtime has to be asked.

use egress_sys::{self as sys, Hierarchy};
use procfs_core::{FromRead, process::Stat};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::{
    collections::HashMap,
    fs,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

/// The oldest of its pod, which is as a rule the one that holds the pod's namespaces.
pub struct Process {
    pid: u32,
    pidfd: OwnedFd,
}

/// The cgroups of the node's pods, by their UIDs.
pub struct PodCgroups(HashMap<String, PathBuf>);

impl PodCgroups {
    pub fn read(hierarchy: &Hierarchy) -> Self {
        let (mut found, mut waiting) = (HashMap::new(), vec![hierarchy.top().to_owned()]);
        while let Some(parent) = waiting.pop() {
            for child in children(&parent) {
                let name = child.file_name().unwrap_or_default().to_string_lossy();
                match uid_in(&name) {
                    // A pod may make any cgroups within its own, so none of those is looked at.
                    Some(uid) => drop(found.insert(uid, child)),
                    None if name.starts_with("kube")
                        || ["burstable", "besteffort"].contains(&&*name) =>
                    {
                        waiting.push(child)
                    }
                    None => {}
                }
            }
        }
        Self(found)
    }

    pub fn oldest_process(&self, uid: &str) -> Option<Process> {
        let lists = children(self.0.get(uid)?)
            .filter_map(|one| fs::read_to_string(one.join("cgroup.procs")).ok());
        let pids = lists.flat_map(|list| {
            Vec::from_iter(list.lines().filter_map(|pid| pid.parse::<u32>().ok()))
        });
        // CRI-O keeps a monitor on the host's network there.
        let host = sys::namespace_of("self", "net");
        let inside =
            pids.filter(|pid| sys::namespace_of(pid, "net").is_some_and(|own| Some(own) != host));
        let started =
            |pid: u32| Some((Stat::from_file(format!("/proc/{pid}/stat")).ok()?.starttime, pid));
        let (_, pid) = inside.filter_map(started).min()?;
        Some(Process {
            pid,
            pidfd: pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?,
        })
    }
}

impl Process {
    pub fn network(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.pid).into()
    }

    pub fn has_ended(&self) -> bool {
        sys::wait_readable([self.pidfd.as_fd()], Some(Duration::ZERO)).is_ok_and(|[ended]| ended)
    }
}

fn children(cgroup: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
}

/// Reads the name that either of the kubelet's drivers gives a pod's cgroup.
fn uid_in(name: &str) -> Option<String> {
    let by_systemd = || Some(name.strip_suffix(".slice")?.rsplit_once("-pod")?.1.replace('_', "-"));
    name.strip_prefix("pod").map(String::from).or_else(by_systemd)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pods_cgroup_is_known_under_both_drivers() {
        for name in
            ["pod12-ab", "kubepods-pod12_ab.slice", "kubelet-kubepods-burstable-pod12_ab.slice"]
        {
            assert_eq!(super::uid_in(name).as_deref(), Some("12-ab"));
        }
        assert_eq!(["kubepods", "kubepods-burstable.slice"].map(super::uid_in), [None, None]);
    }
}
