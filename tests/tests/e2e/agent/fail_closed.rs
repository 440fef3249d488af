//! Whatever happens to the agent, no packet leaves.

use super::*;
use crate::{VERDICT, process};
use egress_lab::{Wire, eventually};
use rustix::process::{Signal, kill_process};

/// Every kind of direct flow, without pause, until the file `done` exists.
const PROBES: &str = r#"
import time
os.nice(10)
setdefaulttimeout(0)
print("up", flush=True)
sent, deadline = 0, time.time() + 1500
while not os.path.exists("done") and time.time() < deadline:
    for host, port in [("203.0.113.11", 443), ("203.0.113.11", 8443), ("169.254.77.1", 80), ("203.0.113.54", 53), ("2001:db8::10", 443), ("203.0.113.2", 22)]:
        with socket(family(host)) as stream, udp(host) as datagrams:
            stream.connect_ex((host, port))
            try:
                datagrams.sendto(query("leak.test"), (host, port))
            except OSError:
                pass
            sent += 2
print(sent)
"#;

fn confined_node() -> Lab {
    let lab = node("[http]\nread = ['a.test']");
    add_bridge(&lab, "br-one", 0);
    attach_cgroup(&lab, "job", "--interface 'br-*'");
    lab
}

fn expect_everywhere(lab: &Lab, url: &str, verdict: &str) {
    let fetch = format!("{VERDICT} {url}; true");
    worker(lab, "job", &fetch).prints(verdict);
    machine(lab, "br-one-2", &fetch).prints(verdict);
}

#[test]
fn a_hundred_rounds_of_kill_restart_reload_and_flush_let_no_probe_out() {
    let lab = confined_node();
    let hosts_port = lab.node.enter(|| std::net::TcpListener::bind((address::NODE, 22)).unwrap());
    hosts_port.set_nonblocking(true).unwrap();
    let wire = Wire::tap(&lab);
    let probes = [python_worker(&lab, "job", PROBES), python_machine(&lab, "br-one-2", PROBES)]
        .map(Command::start);
    assert!(probes.iter().all(|probe| probe.line() == "up"));
    for round in 0..100 {
        let (agent, proxy) = (agent(&lab), process(&lab, "egress-proxy"));
        let victims = &[vec![proxy], vec![agent], vec![agent, proxy], vec![]][round % 4];
        // The proxy may have followed the agent already.
        victims.iter().for_each(|pid| _ = kill_process(*pid, Signal::KILL));
        let stop = if victims.is_empty() { "egress stop;" } else { "" };
        lab.sh(&format!("set -e; {stop} nft flush ruleset; egress start; egress reload; nft flush ruleset; : > /var/lib/egress/audit.log")).succeeds();
    }
    lab.write("done", "");
    for probe in probes {
        assert!(probe.finish().stdout.trim().parse::<u32>().unwrap() > 1000);
    }
    assert_eq!(wire.packets(), []);
    assert!(hosts_port.accept().is_err());
    egress(&lab, "status");
    expect_everywhere(&lab, "https://a.test/", "200");

    // The same probes do get out once the sandbox is released.
    egress(&lab, "disable; rm done");
    for probe in [python_worker(&lab, "job", PROBES), python_machine(&lab, "br-one-2", PROBES)] {
        let (wire, probe) = (Wire::tap(&lab), probe.start());
        eventually("a probe arrives", || {
            wire.packets().iter().any(|packet| packet.to == address::METADATA)
        });
        probe.signal(Signal::KILL);
        probe.finish();
    }
}

#[test]
fn a_stopped_agent_leaves_its_sandboxes_sealed_and_a_new_binary_adopts_them() {
    let lab = confined_node();
    let pins = "find /run/egress/bpf -type f | wc -l";
    let before = lab.sh(pins).succeeds().stdout;
    egress(&lab, "stop");
    let wire = Wire::tap(&lab);
    expect_everywhere(&lab, "http://203.0.113.10/", "000");
    assert_eq!(wire.packets(), []);
    assert_eq!(status(&lab)["sandboxes"][0]["name"], "job");
    // The file is replaced while the agent runs, and the proxy then dies.
    lab.sh("cp /usr/local/bin/egress /srv/egress; /srv/egress start; rm /srv/egress; echo broken > /srv/egress").succeeds();
    kill_process(process(&lab, "egress-proxy"), Signal::KILL).unwrap();
    expect_everywhere(&lab, "https://a.test/", "200");
    lab.sh(pins).prints(&before);
}

#[test]
fn after_a_reboot_sandboxes_are_sealed_even_if_the_agent_cannot_start() {
    let past_damage = "cd /var/lib/egress; cp -p format a.sandbox; ! egress start && rm a.sandbox";
    for command in ["egress internal seal", "! egress start", past_damage] {
        let lab = confined_node();
        reboot(&lab);
        eventually("the node is open", || {
            machine(&lab, "br-one-2", "curl -s http://203.0.113.10/").output().status.success()
        });
        lab.configure("broken");
        lab.sh(command).succeeds();
        let wire = Wire::tap(&lab);
        expect_everywhere(&lab, "http://203.0.113.10/", "000");
        assert_eq!(wire.packets(), []);
        lab.configure("[http]\nread = ['a.test']");
        egress(&lab, "start");
        expect_everywhere(&lab, "https://a.test/", "200");
    }
}

#[test]
fn a_sandbox_whose_files_are_damaged_or_lost_is_sealed_after_a_reboot_all_the_same() {
    for damage in ["echo junk | tee", "rm"] {
        let lab = confined_node();
        reboot(&lab);
        lab.sh(&format!("{damage} /var/lib/egress/job.sandbox*; egress internal seal; true"))
            .succeeds();
        let wire = Wire::tap(&lab);
        expect_everywhere(&lab, "http://203.0.113.10/", "000");
        assert_eq!(wire.packets(), []);
        refused(lab.sh("egress start"), &["egress disable"]);
        egress(&lab, "disable && egress start");
        expect_everywhere(&lab, "http://203.0.113.10/", "200");
    }
}

#[test]
fn only_detach_and_disable_open_the_network_and_they_work_without_the_agent() {
    for command in [
        "stop && egress detach job",
        "disable",
        "stop && echo junk | tee /var/lib/egress/job.sandbox* && ! egress start && egress disable",
    ] {
        let lab = confined_node();
        expect_everywhere(&lab, "http://169.254.77.1/", "000");
        egress(&lab, command);
        expect_everywhere(&lab, "http://169.254.77.1/", "200");
        lab.sh("nft list tables; ip rule | wc -l; grep -c egress/bpf /proc/self/mountinfo; egress start").prints("table ip host\n3\n0");
        assert_eq!(status(&lab)["sandboxes"], serde_json::json!([]));
    }
}

#[test]
fn pins_that_the_state_directory_does_not_know_stay_and_are_reported() {
    for lost in ["/var/lib/egress/job.sandbox", "-r /var/lib/egress"] {
        let lab = node("");
        attach_cgroup(&lab, "job", "--read '*'");
        egress(&lab, &format!("stop; rm {lost}; egress start"));
        attach_cgroup(&lab, "other", "--read '*'");
        let job = cgroup(&lab, "job");
        for command in ["egress status", &format!("egress attach other --cgroup {job}")] {
            refused(lab.sh(command), &["no record of", "egress disable"]);
        }
        let fetch = format!("{VERDICT} http://203.0.113.10/; true");
        worker(&lab, "job", &fetch).prints("000");
        lab.sh(&format!("rmdir {job}")).succeeds();
        worker(&lab, "job", &fetch).prints("000");
    }
}

#[test]
fn an_agent_that_does_not_know_the_sealed_sandboxes_does_not_start_and_open_them() {
    let lab = confined_node();
    egress(&lab, "stop");
    refused(lab.sh("egress start --state-dir /srv/other"), &["pass `--state-dir /var/lib/egress`"]);
    refused(
        lab.sh("rm /var/lib/egress/job.sandbox; egress start"),
        &["no record of", "egress disable"],
    );
    expect_everywhere(&lab, "http://203.0.113.10/", "000");
    egress(&lab, "disable && egress start --state-dir /srv/other");
}
