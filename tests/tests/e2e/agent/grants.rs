//! Grants to attached sandboxes.

use super::{add_bridge, attach_cgroup, egress, launch, machine, node, refused, worker};
use crate::VERDICT;
use egress_lab::eventually;
use serde_json::{Value, json};

#[test]
fn a_grant_is_for_one_sandbox_outlasts_a_restart_and_goes_with_the_sandbox() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    attach_cgroup(&lab, "job", "--interface br0");
    attach_cgroup(&lab, "other", "");
    let fetch = format!("{VERDICT} https://a.test:8443/; true");
    egress(&lab, "allow job --read a.test:8443");
    for command in ["status job", "reload", "stop; egress start", "attach job --read b.test"] {
        egress(&lab, command);
        worker(&lab, "job", &fetch).prints("200");
        machine(&lab, "br0-2", &fetch).prints("200");
        worker(&lab, "other", &fetch).prints("000");
    }
    egress(&lab, "explain GET https://a.test:8443/ --sandbox job");
    let status: Value = serde_json::from_str(&egress(&lab, "status job --json")).unwrap();
    assert_eq!(status["rules"][0], json!({"list": "read", "rule": "b.test", "source": "flag"}));
    assert_eq!(
        (&status["rules"][1]["source"], &status["rules"][1]["by"]),
        (&json!("grant"), &json!("root"))
    );

    let said = lab.sh("egress attach job --write c.test").succeeds().stderr;
    assert!(said.contains("dropped the read rule \"b.test\""), "{said}");
    refused(lab.sh("egress revoke job --write c.test"), &["has no grant", "egress status job"]);
    refused(lab.sh("egress allow job --read @gthub"), &["did you mean @github"]);
    refused(lab.sh("egress allow jb --read a.test"), &["no sandbox called jb"]);

    egress(&lab, "stop; egress detach job; egress start");
    attach_cgroup(&lab, "job", "");
    worker(&lab, "job", &fetch).prints("000");
}

#[test]
fn a_grant_that_expires_breaks_off_what_it_allowed_and_is_recorded_once() {
    let lab = node("");
    attach_cgroup(&lab, "job", "");
    let job = worker(&lab, "job", "read line; curl -sN https://a.test/events").start();
    egress(&lab, "allow job --read a.test --for 1h");
    job.say("");
    assert_eq!(job.line(), "first");
    egress(&lab, "allow job --read a.test --for 100ms");
    assert!(!job.finish().status.success());
    // This one ends while the agent is down.
    egress(
        &lab,
        "allow job --read b.test --for 1h; egress stop; sed -i 's/\"until\": \"..../\"until\": \"2000/' /var/lib/egress/job.grants",
    );
    egress(&lab, "start; egress stop; egress start");
    worker(&lab, "job", &format!("{VERDICT} https://a.test/; {VERDICT} https://b.test/"))
        .prints("403 host-not-listed\n403 host-not-listed");
    let expired = lab.records(json!({"event": "expired", "by": "root"}));
    assert_eq!(Vec::from_iter(expired.iter().map(|record| &record["rule"])), ["a.test", "b.test"]);
}

#[test]
fn grants_that_cannot_be_used_any_more_keep_no_sandbox_from_being_served() {
    let lab = node("[presets]\nmine = ['a.test']");
    attach_cgroup(&lab, "job", "--read b.test");
    egress(&lab, "allow job --read @mine; egress stop");
    lab.configure("");
    egress(&lab, "start");
    worker(&lab, "job", &format!("{VERDICT} https://a.test/; {VERDICT} https://b.test/"))
        .prints("403 host-not-listed\n200");
    lab.record(json!({"sandbox": "job", "event": "grants-dropped"}));
}

#[test]
fn root_in_a_sandbox_can_neither_grant_nor_answer_for_any() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    attach_cgroup(&lab, "job", "--interface br0 --ask");
    // It has a config of its own, and so a node of its own.
    let run = lab.run("--name alone --config /dev/null", "echo up; read line").start();
    assert_eq!(run.line(), "up");
    let held = worker(&lab, "job", &format!("{VERDICT} https://a.test/")).start();
    eventually("it waits", || egress(&lab, "pending").contains("a.test"));
    let id = egress(&lab, "pending").lines().next().unwrap().to_owned();
    let api = "curl -s --unix-socket /run/egress/api.sock http://egress/v1/pending | grep 'in a sandbox' && false";
    for command in [
        &format!("egress approve {id}"),
        "egress allow job --read a.test",
        "egress attach job --read a.test",
        "egress allow alone --read a.test",
        api,
    ] {
        refused(launch(&lab, "job", "", command), &["in a sandbox"]);
        refused(machine(&lab, "br0-2", command), &["in a sandbox"]);
    }
    egress(&lab, &format!("reject {id}"));
    assert_eq!(held.finish().stdout.trim(), "403 host-not-listed");
    assert_eq!(lab.origin.connections(), 0);
}
