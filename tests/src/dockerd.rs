//! A Docker daemon of the node's own, which egress has not started.

use crate::{Lab, Running, eventually};

/// In a cgroup namespace, with cgroup v2 alone, so that it touches no cgroup outside the lab.
pub fn start_fenced(lab: &Lab, own_cgroup: &str, script: &str) -> Running {
    let top = lab.node.cgroup.join("docker").display().to_string();
    let inside = format!(
        "mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; mount -o bind,ro /proc/sys/kernel /proc/sys/kernel
         echo $$ > /sys/fs/cgroup/{own_cgroup}/cgroup.procs; {script}"
    );
    let enter = format!(
        r#"mkdir -p {top}/{own_cgroup}; echo $$ > {top}/cgroup.procs; exec unshare --cgroup --mount sh -c "$1""#
    );
    lab.sh(&enter).argument(&inside).start()
}

pub fn start_daemon(lab: &Lab, own_cgroup: &str) -> Running {
    let daemon =
        start_fenced(lab, own_cgroup, "exec dockerd --data-root /srv/docker 2>/srv/dockerd.log");
    await_daemon(lab, "docker", "/srv/dockerd.log");
    daemon
}

pub fn await_daemon(lab: &Lab, docker: &str, log: &str) {
    eventually("dockerd answers", || {
        let log = std::fs::read_to_string(lab.path(log)).unwrap_or_default();
        assert!(
            !log.contains("failed to start daemon") && !log.contains("[rootlesskit:parent] error"),
            "{log}"
        );
        lab.sh(&format!("{docker} version")).output().status.success()
    });
}
