//! `egress reload`.

use super::*;
use crate::VERDICT;
use serde_json::json;

#[test]
fn no_request_fails_while_the_policy_is_swapped() {
    let policy = |other: &str| format!("{WITH_TOKEN}[http]\nread = ['a.test', '{other}']");
    let lab = node(&policy("b.test"));
    attach_cgroup(&lab, "job", "");
    let script = r#"echo up; for round in $(seq 1000); do test -e done && break
        for version in --http1.1 --http2; do
            curl -sf $version -Z -d x -H "Authorization: $TOKEN" 'https://api.test/[1-20]' >/dev/null || echo failed
        done; done"#;
    let job = worker(&lab, "job", script).start();
    assert_eq!(job.line(), "up");
    for round in 0..20 {
        lab.configure(&policy(&format!("round{round}.test")));
        egress(&lab, "reload");
        worker(
            &lab,
            "job",
            &format!("{VERDICT} http://round{round}.test/; {VERDICT} http://b.test/"),
        )
        .prints("200\n403 host-not-listed");
    }
    lab.write("done", "");
    assert_eq!(job.finish().stdout, "");
    assert!(
        lab.origin.take().iter().filter(|seen| seen.header("authorization") == Some(KEY)).count()
            >= 40
    );
}

#[test]
fn a_flow_that_lost_its_permission_is_closed_and_its_neighbours_go_on() {
    let lab = node("[http]\nread = ['kept.test', 'lost.test', 'h1.lost.test', 'moved.test']");
    lab.resolver.point("moved.test", address::STRANGER);
    attach_cgroup(&lab, "job", "");
    let stream = |flags: &str| {
        let stream = worker(&lab, "job", &format!("curl -sN {flags}/events")).start();
        assert_eq!(stream.line(), "first");
        stream
    };
    let kept = stream("https://kept.test");
    let lost =
        ["https://lost.test", "--http1.1 https://h1.lost.test", "https://moved.test"].map(stream);
    lab.configure(
        "[http]\nread = ['kept.test', 'moved.test']\n[network]\ndeny_cidrs = ['203.0.113.11']",
    );
    egress(&lab, "reload");
    assert!(lost.into_iter().all(|stream| !stream.finish().status.success()));
    lab.origin.release();
    assert_eq!(kept.finish().stdout, "second\n");
    worker(
        &lab,
        "job",
        &format!("{VERDICT} https://moved.test/; {VERDICT} http://203.0.113.11/; true"),
    )
    .prints("403 denied-address\n000");
    egress(&lab, "stop");
    lab.record(json!({"host": "lost.test", "path": "/events", "verdict": "deny", "reason": "host-not-listed"}));
}

const DIALS: &str = "[http]\nwrite = ['moved.test']\n[network]\ntcp = ['moved.test:8443']\n";

/// An agent whose sandbox `job` may reach `moved.test`, which is at the stranger's address.
fn node_with_stranger() -> Lab {
    let lab = node(DIALS);
    lab.resolver.point("moved.test", address::STRANGER);
    attach_cgroup(&lab, "job", "");
    lab
}

fn deny_stranger(lab: &Lab) {
    lab.configure(&format!("{DIALS}deny_cidrs = ['{}']", address::STRANGER));
    egress(lab, "reload");
}

#[test]
fn a_dial_in_progress_is_given_up_when_a_reload_denies_its_address() {
    let lab = node_with_stranger();
    let hold_up =
        "nft 'add table ip slow; add chain ip slow in { type filter hook input priority 0; }
                        add rule ip slow in tcp dport { 80, 8443 } drop'";
    lab.world.sh(hold_up).succeeds();
    let upgrade = "-H 'Connection: Upgrade' -H 'Upgrade: websocket' http://moved.test/";
    let jobs = ["http://moved.test/", upgrade, "-k https://moved.test:8443/"]
        .map(|request| worker(&lab, "job", &format!("{VERDICT} {request}")).start());
    egress_lab::eventually("all three are being dialled", || {
        lab.sh("ss -Htn state syn-sent").succeeds().stdout.lines().count() == 3
    });
    deny_stranger(&lab);
    egress_lab::eventually("none is", || {
        lab.sh("ss -Htn state syn-sent").succeeds().stdout.is_empty()
    });
    lab.world.sh("nft delete table ip slow").succeeds();
    let verdicts = jobs.map(|job| job.finish().stdout.trim().to_owned());
    assert_eq!(verdicts, ["403 denied-address", "403 denied-address", "000"]);
    assert_eq!(lab.origin.connections(), 0);
    egress(&lab, "stop");
    lab.record(json!({"kind": "connect", "port": 8443, "reason": "denied-address"}));
}

#[test]
fn a_request_that_a_reload_overtakes_gets_no_connection_to_an_address_that_it_denies() {
    // After the first, the old pool has a connection. After the second, one has to be dialled.
    for (earlier, verdict) in [("moved.test", "200"), ("other.test", "403 host-not-listed")] {
        let lab = node_with_stranger();
        let script = format!(
            r#"
stream = tcp("moved.test", 80)
ask(stream, "HEAD / HTTP/1.1\r\nHost: {earlier}\r\n\r\n")
stream.sendall(b"POST /late HTTP/1.1\r\nHost: moved.test\r\nContent-Length: 2\r\n\r\nx")
input()
ask(stream, "x")"#
        );
        let job = python_worker(&lab, "job", &script).start();
        assert_eq!(job.line(), verdict);
        deny_stranger(&lab);
        let connections = lab.origin.connections();
        job.say("");
        assert_eq!(job.line(), "403 denied-address");
        assert_eq!(lab.origin.connections(), connections);
        assert!(lab.origin.take().iter().all(|seen| seen.target != "/late"));
    }
}

#[test]
fn a_bad_config_leaves_the_old_policy_in_force() {
    let lab = node("[presets]\nmine = ['a.test']");
    attach_cgroup(&lab, "job", "--read @mine");
    for (config, cause) in [
        ("[http]\nread = ['a b c']", "egress.toml:2:9"),
        ("[http]\ndeny = ['a.test']", "sandbox job: --read: there is no preset @mine"),
    ] {
        lab.configure(config);
        refused(lab.sh("egress reload"), &["the old policy stays", cause]);
        worker(&lab, "job", "curl -s https://a.test/").prints("hello from a.test");
    }
}

#[test]
fn a_port_that_a_new_rule_names_is_steered_for_cgroups_and_interfaces() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    attach_cgroup(&lab, "job", "--interface br0");
    let fetch = format!("{VERDICT} https://a.test:8443/; true");
    for (config, verdict) in [("[http]\nread = ['a.test:8443']", "200"), ("", "000")] {
        lab.configure(config);
        egress(&lab, "reload");
        worker(&lab, "job", &fetch).prints(verdict);
        machine(&lab, "br0-2", &fetch).prints(verdict);
    }
}

#[test]
fn the_agent_follows_a_change_of_the_hosts_resolvers() {
    let lab = node("[http]\nread = ['a.test']");
    attach_cgroup(&lab, "job", "");
    lab.other_resolver.point("a.test", address::STRANGER);
    lab.write("/etc/resolv.conf", "nameserver 203.0.113.54\n");
    egress_lab::eventually("it asks the new one", || {
        worker(&lab, "job", "dig +short a.test").succeeds().stdout == "203.0.113.11\n"
    });
}

#[test]
fn sandboxes_that_share_their_rules_part_ways_when_one_is_given_others() {
    let lab = node("[http]\nread = ['a.test']");
    let names = ["one", "two", "three"];
    names.iter().for_each(|name| attach_cgroup(&lab, name, ""));
    let expect = |verdicts: [&str; 3]| {
        for (name, verdict) in names.into_iter().zip(verdicts) {
            worker(&lab, name, &format!("{VERDICT} https://b.test/")).prints(verdict);
        }
    };
    egress(&lab, "attach one --read b.test");
    expect(["200", "403 host-not-listed", "403 host-not-listed"]);
    lab.configure("[http]\nread = ['*.test']");
    egress(&lab, "reload");
    expect(["200"; 3]);
    lab.configure("");
    egress(&lab, "reload");
    crate::kill(&lab, "egress-proxy");
    expect(["200", "403 host-not-listed", "403 host-not-listed"]);
}

#[test]
fn a_run_with_no_agent_follows_a_change_of_the_hosts_resolvers_too() {
    let lab = egress_lab::Lab::new();
    lab.other_resolver.point("a.test", address::STRANGER);
    let job = lab.run("--read a.test", "while read line; do dig +short a.test; done").start();
    let ask = || {
        job.say("");
        job.line()
    };
    assert_eq!(ask(), address::ORIGIN.to_string());
    lab.write("/etc/resolv.conf", "nameserver 203.0.113.54\n");
    egress_lab::eventually("it asks the new one", || ask() == address::STRANGER.to_string());
}

#[test]
fn traffic_flows_and_is_recorded_while_a_command_is_stuck() {
    let lab = node("[http]\nread = ['a.test']");
    attach_cgroup(&lab, "job", "");
    let lock = lab.sh("exec flock /var/lib/egress sh -c 'echo held; read line'").start();
    assert_eq!(lock.line(), "held");
    let reload = lab.sh("exec egress reload").start();
    egress_lab::eventually("the agent waits for the lock", || {
        let inode =
            std::os::unix::fs::MetadataExt::ino(&lab.path("/var/lib/egress").metadata().unwrap());
        let locks = std::fs::read_to_string("/proc/locks").unwrap();
        locks.lines().any(|line| line.contains("->") && line.contains(&format!(":{inode} ")))
    });
    // Their records would fill the proxy's ring three times over.
    let requests = r#"
stream = tcp("a.test", 80)
for number in range(1500):
    stream.sendall(b"HEAD /%d/%s HTTP/1.1\r\nHost: a.test\r\n\r\n" % (number, b"x" * 2000))
    assert stream.recv(65536).startswith(b"HTTP/1.1 ")"#;
    super::python_worker(&lab, "job", requests).succeeds();
    lock.say("");
    assert!(reload.finish().status.success());
    assert_eq!(lab.records(serde_json::json!({"method": "HEAD"})).len(), 1500);
}
