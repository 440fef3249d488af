//! What is left when something ends or is killed.

use crate::{VERDICT, process};
use egress_lab::{Lab, Running, eventually};
use rustix::process::{Signal, kill_process};
use serde_json::json;

/// Leaves a daemon behind, and stays.
const JOB: &str = "setsid sleep 600 >/dev/null 2>&1 & curl -s https://a.test/; cat";

fn leftovers(lab: &Lab) -> Vec<String> {
    let records = std::fs::read_dir(lab.path("/run/egress"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let processes = lab.node.processes().into_iter().map(|(_, name)| name);
    let cgroups = lab.node.child_cgroups().into_iter().map(|path| path.display().to_string());
    records.filter(|name| name != "lock").chain(processes).chain(cgroups).collect()
}

fn start(command: egress_lab::Command) -> Running {
    let worker = command.start();
    assert_eq!(worker.line(), "hello from a.test");
    worker
}

#[test]
fn when_the_command_ends_nothing_is_left() {
    let lab = Lab::new();
    let host_state = || {
        lab.sh(r#"cat /proc/self/mountinfo; ip -4 -oneline address; ip -4 route show table all | cut -d" " -f1-4; ls -A . /tmp"#)
            .succeeds()
            .stdout
    };
    let before = host_state();
    let worker = start(lab.run("--read a.test", JOB));
    let supervisor = process(&lab, "egress-super").as_raw_nonzero();
    let programs = lab
        .sh(&format!("grep -h ^prog_id /proc/{supervisor}/fdinfo/* | cut -f2 | sort -u"))
        .succeeds()
        .stdout;
    assert_eq!(programs.lines().count(), 15);
    assert!(worker.finish().status.success());
    assert_eq!(leftovers(&lab), [""; 0]);
    assert_eq!(host_state(), before);
    eventually("the programs are unloaded", || {
        let loaded: Vec<_> = aya::programs::loaded_programs()
            .flatten()
            .map(|program| program.id().to_string())
            .collect();
        programs.lines().all(|id| !loaded.iter().any(|loaded| loaded == id))
    });
}

#[test]
fn when_egress_is_killed_nothing_is_left() {
    let lab = Lab::new();
    for command in [lab.run("--read a.test", JOB), lab.run("--read a.test", JOB).as_alice()] {
        let worker = start(command);
        worker.signal(Signal::KILL);
        eventually("all is gone", || leftovers(&lab).is_empty());
        worker.finish();
    }
    assert_eq!(lab.records(json!({"kind": "http", "status": 200})).len(), 2);
}

#[test]
fn when_the_supervisor_or_process_1_is_killed_the_job_ends_and_nothing_is_left() {
    let lab = Lab::new();
    for (victim, as_alice) in
        [("egress-super", false), ("egress-super", true), ("egress-init", false)]
    {
        let command = lab.run("--read a.test", JOB);
        let worker = start(if as_alice { command.as_alice() } else { command });
        kill_process(process(&lab, victim), Signal::KILL).unwrap();
        eventually("all is gone", || leftovers(&lab).is_empty());
        let output = worker.finish();
        assert_eq!(output.status.code(), Some(125));
        assert!(output.stderr.contains("ended unexpectedly"), "{}", output.stderr);
    }
}

#[test]
fn when_every_process_is_killed_at_once_the_next_run_removes_the_empty_cgroup() {
    let lab = Lab::new();
    let worker = start(lab.run("--name job --read a.test", JOB));
    std::fs::write(lab.node.cgroup.join("cgroup.kill"), "1").unwrap();
    worker.finish();
    eventually("the processes are gone", || lab.node.processes().is_empty());
    assert_eq!(lab.node.child_cgroups().len(), 1);
    lab.run("--name job", "true").succeeds();
    assert_eq!(leftovers(&lab), [""; 0]);
}

#[test]
fn a_killed_proxy_is_replaced_and_its_records_and_names_survive() {
    let lab = Lab::new();
    let script = format!(
        "address=$(dig +short unlisted.test); curl -s https://a.test/; read line
         {VERDICT} https://a.test/after; {VERDICT} --resolve unlisted.test:80:$address http://unlisted.test/; ! curl -s $address:22"
    );
    let worker = start(lab.run("--read a.test", &script));
    kill_process(process(&lab, "egress-proxy"), Signal::KILL).unwrap();
    eventually("the restart is on record", || {
        !lab.records(json!({"kind": "agent", "event": "proxy-restart"})).is_empty()
    });
    worker.say("");
    assert_eq!(worker.finish().stdout, "200 \n403 host-not-listed\n");
    assert_eq!(lab.records(json!({"kind": "http", "status": 200})).len(), 2);
    lab.record(json!({"kind": "connect", "host": "unlisted.test", "port": 22}));
}

#[test]
fn a_name_is_held_by_one_run_at_a_time() {
    let lab = Lab::new();
    let first = start(lab.run("--name job --read a.test", JOB));
    let second = lab.run("--name job", "echo ran").output();
    assert_eq!((second.status.code(), second.stdout.as_str()), (Some(125), ""));
    assert!(second.stderr.contains("pass another --name"), "{}", second.stderr);
    assert!(first.finish().status.success());
    lab.run("--name job", "echo ran").prints("ran");
}
