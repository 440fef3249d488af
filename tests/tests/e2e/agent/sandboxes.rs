//! Many sandboxes on one agent.

use super::*;
use crate::{VERDICT, process};
use egress_lab::eventually;
use rustix::process::{Signal, kill_process};
use serde_json::json;

#[test]
fn each_has_its_own_policy_placeholders_and_connections() {
    let lab = node(&format!("{WITH_TOKEN}[http]\nread = ['both.test']"));
    attach_cgroup(&lab, "one", "--read one.test");
    attach_cgroup(&lab, "two", "--read two.test");
    let script = format!("for host in both one two; do {VERDICT} https://$host.test/; done");
    worker(&lab, "one", &script).prints("200\n200\n403 host-not-listed");
    worker(&lab, "two", &script).prints("200\n403 host-not-listed\n200");
    let seen = lab.origin.take();
    assert_ne!(seen[0].connection, seen[2].connection);

    let with_ones = format!(
        r#". ./one.env; {VERDICT} -d x -H "Authorization: $TOKEN" https://api.test/; {VERDICT} -H "Authorization: $TOKEN" https://api.test/"#
    );
    worker(&lab, "one", &with_ones).prints("200\n200");
    worker(&lab, "two", &with_ones).prints("403 credential-required\n200");
    let keys: Vec<_> =
        lab.origin.take().iter().map(|seen| seen.header("authorization") == Some(KEY)).collect();
    assert_eq!(keys, [true, true, false]);

    egress(&lab, "detach one");
    worker(&lab, "two", &script).prints("200\n403 host-not-listed\n200");
    assert_eq!(lab.records(json!({"sandbox": "one", "kind": "http"})).len(), 5);
}

#[test]
fn a_target_can_be_added_later_and_the_policy_stays_unless_it_is_given_again() {
    let lab = node("");
    egress(&lab, "attach job --read a.test");
    attach_cgroup(&lab, "job", "");
    let script = format!("{VERDICT} https://a.test/; {VERDICT} https://b.test/");
    worker(&lab, "job", &script).prints("200\n403 host-not-listed");
    egress(&lab, "attach job --read b.test");
    worker(&lab, "job", &script).prints("403 host-not-listed\n200");
}

#[test]
fn a_run_joins_the_agent_and_outlasts_its_restart() {
    let lab = node(WITH_TOKEN);
    egress(&lab, "attach taken");
    let script = format!(
        r#"while read line; do {VERDICT} -d x -H "Authorization: $TOKEN" https://api.test/; done; {VERDICT} https://a.test:8443/"#
    );
    let run = lab.run("--name joined --read a.test:8443", &script).as_alice().start();
    let call = || {
        run.say("");
        run.line()
    };
    assert_eq!(call(), "200");
    // There is one proxy, and the key came from the agent.
    process(&lab, "egress-proxy");
    assert_eq!(lab.origin.take()[0].header("authorization"), Some(KEY));
    assert_eq!(status(&lab)["sandboxes"][1]["made_by"], "run");
    assert!(lab.run("--name taken", "true").output().stderr.contains("pass another --name"));

    kill_process(agent(&lab), Signal::KILL).unwrap();
    eventually("the proxy is gone", || {
        lab.node.processes().iter().all(|(_, name)| name != "egress-proxy")
    });
    assert_eq!(call(), "000");
    egress(&lab, "start");
    eventually("it has joined again", || status(&lab)["sandboxes"][1]["mode"].is_string());
    assert_eq!(call(), "200");
    assert_eq!(run.finish().stdout, "200 \n");
    assert_eq!(lab.records(json!({"sandbox": "joined", "kind": "http", "status": 200})).len(), 3);
    assert_eq!(status(&lab)["sandboxes"].as_array().unwrap().len(), 1);
}

#[test]
fn a_run_with_a_config_of_its_own_does_not_join() {
    let lab = node("[http]\nread = ['a.test']");
    lab.write("own.toml", "[http]\nread = ['b.test']");
    let script = format!("{VERDICT} https://a.test/; {VERDICT} https://b.test/");
    lab.run("--config own.toml", &script).prints("403 host-not-listed\n200");
    lab.run("", &script).prints("200\n403 host-not-listed");
}
