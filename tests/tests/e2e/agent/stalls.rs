//! A job can stop what runs as its own user. The agent must not wait for any of it.

use super::*;
use crate::process;
use egress_lab::{Running, eventually};
use rustix::process::{Signal, kill_process};
use serde_json::json;

/// Attaches `job` with a filter for a daemon of Bob's that accepts nothing, and has room for
/// `queue` connections to wait. As in rootless Docker 29.5, it has only a user namespace of its own.
fn with_deaf_daemon(lab: &Lab, queue: u32) -> Running {
    let script = format!(
        "{PRELUDE}daemon = socket(AF_UNIX); daemon.bind('/tmp/docker.sock'); daemon.listen({queue})\nprint('up', flush=True); input()"
    );
    let daemon =
        worker(lab, "job", r#"exec unshare --user python3 -c "$1""#).argument(&script).start();
    assert_eq!(daemon.line(), "up");
    attach_cgroup(lab, "job", "--docker-socket /tmp/docker.sock");
    daemon
}

#[test]
fn a_docker_filter_that_is_stopped_in_mid_message_holds_nobody_up_and_loses_no_record() {
    let lab = node("");
    let _daemon = with_deaf_daemon(&lab, 100);
    let request = |path| {
        let curl = "curl -s -o /dev/null -w '%{http_code}' --unix-socket /run/egress/job.docker";
        worker(&lab, "job", &format!("{curl} http://docker/{path}"))
    };
    request("first").prints("403");
    // A message's length and its body are sent apart.
    let filter = process(&lab, "egress-docker");
    let stop = "strace -e trace=sendmsg -e inject=sendmsg:signal=STOP:when=1";
    let tracer = lab.sh(&format!("exec {stop} -p {filter} 2>&1")).start();
    assert!(tracer.line().contains("attached"));
    let waiting = request("second").start();
    while !tracer.line().contains("stopped by SIGSTOP") {}

    attach_cgroup(&lab, "other", "--read a.test");
    worker(&lab, "other", "curl -s https://a.test/").prints("hello from a.test");
    kill_process(filter, Signal::CONT).unwrap();
    assert_eq!(waiting.finish().stdout, "403");
    eventually("it is on record", || !lab.records(json!({"path": "/second"})).is_empty());
}

#[test]
fn nor_does_a_daemon_whose_queue_is_full() {
    let lab = node("");
    let _daemon = with_deaf_daemon(&lab, 0);
    // Each of these connects to it.
    egress(&lab, "status && egress status");
}
