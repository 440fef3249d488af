//! No record is lost when the agent or its proxy is killed.

use super::*;
use crate::journal::{
    OPEN_FLOWS, POLICY, expect_interrupted, kill_all, lab_with_disk, wait_for_open_flows,
};
use egress_lab::eventually;
use rustix::process::{Signal, kill_process};
use serde_json::json;

#[test]
fn what_the_agent_has_forwarded_is_logged_once_whichever_of_its_processes_are_killed() {
    for (victim, next) in [("proxy", "stop"), ("agent", "start"), ("all", "start"), ("all", "logs")]
    {
        let lab = node(POLICY);
        attach_cgroup(&lab, "job", "");
        let job = python_worker(&lab, "job", OPEN_FLOWS).start();
        wait_for_open_flows(&lab, &job);
        match victim {
            "proxy" => {
                crate::kill(&lab, "egress-proxy");
                eventually("it has been replaced", || {
                    !lab.records(json!({"event": "proxy-restart"})).is_empty()
                });
            }
            "agent" => {
                kill_process(agent(&lab), Signal::KILL).unwrap();
                eventually("its proxy has ended too", || {
                    lab.node.processes().iter().all(|(_, name)| !name.starts_with("egress"))
                });
            }
            _ => kill_all(&lab),
        }
        egress(&lab, next);
        job.finish();
        expect_interrupted(&lab);
    }
}

#[test]
fn a_proxy_that_outlives_its_agent_adds_no_second_record() {
    let lab = node(POLICY);
    attach_cgroup(&lab, "job", "");
    let job = python_worker(&lab, "job", OPEN_FLOWS).start();
    wait_for_open_flows(&lab, &job);
    let (agent, proxy) = (agent(&lab), crate::process(&lab, "egress-proxy"));
    kill_process(proxy, Signal::STOP).unwrap();
    kill_process(agent, Signal::KILL).unwrap();
    job.finish();
    eventually("the journal is adopted", || egress(&lab, "logs").contains("interrupted"));
    kill_process(proxy, Signal::CONT).unwrap();
    eventually("the proxy has ended", || lab.node.processes().is_empty());
    egress(&lab, "start");
    expect_interrupted(&lab);
}

#[test]
fn a_request_reaches_docker_only_once_the_agent_has_put_it_on_record() {
    let lab = node("");
    // Like a rootless daemon, it has a user namespace of its own.
    let script = r#"
setdefaulttimeout(None)
daemon = socket(AF_UNIX); daemon.bind("/tmp/docker.sock"); daemon.listen()
print("up", flush=True)
while True:
    client = daemon.accept()[0]
    if b"/_ping" in client.recv(4096):
        print("pinged", file=open("/tmp/seen", "a"), flush=True)
        client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nOK")
    client.close()"#;
    let daemon = worker(&lab, "job", r#"exec unshare --user --net python3 -c "$1""#);
    let daemon = daemon.argument(&format!("{PRELUDE}{script}")).start();
    assert_eq!(daemon.line(), "up");
    attach_cgroup(&lab, "job", "--docker-socket /tmp/docker.sock");
    let ping =
        || worker(&lab, "job", "curl -s --unix-socket /run/egress/job.docker http://docker/_ping");
    ping().prints("OK");

    let agent = agent(&lab);
    kill_process(agent, Signal::STOP).unwrap();
    let second = ping().start();
    let has_unread = format!("ss -Hxp | awk '$3 > 0' | grep -q pid={agent},");
    eventually("the report waits for the agent", || lab.sh(&has_unread).output().status.success());
    kill_process(agent, Signal::KILL).unwrap();
    second.finish();
    egress(&lab, "start");
    assert_eq!(lab.read("/tmp/seen"), "pinged\n");
    assert_eq!(lab.records(json!({"kind": "docker"})).len(), 1);
}

#[test]
fn a_joined_run_that_ends_on_a_full_disk_says_how_many_records_the_agent_has_waiting() {
    let lab = lab_with_disk("16m");
    egress(&lab, "setup && egress start");
    let script = "echo up; read line; curl -s 'http://203.0.113.10/[1-400]' >/dev/null";
    let job = lab.run("--read '*'", script).start();
    assert_eq!(job.line(), "up");
    lab.sh("! cat /dev/zero > /var/lib/egress/filler").succeeds();
    job.say("");
    let ended = job.finish();
    let missing = 400 - lab.records(json!({"kind": "http"})).len();
    let said = format!("records waiting for it: {missing}; records lost: 0");
    assert!(!ended.status.success() && ended.stderr.contains(&said), "{said} in {ended:?}");
    lab.sh("rm /var/lib/egress/filler; egress logs").succeeds();
    assert_eq!(lab.records(json!({"kind": "http"})).len(), 400);
}
