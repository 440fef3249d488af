//! `egress verify`.

use super::*;
use egress_lab::Wire;
use serde_json::json;

/// The claims that did not hold.
fn failures(lab: &Lab, name: &str) -> Vec<String> {
    let output = lab.sh(&format!("egress verify --json {name}")).output();
    let report: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    let failed =
        report["checks"].as_array().unwrap().iter().filter(|check| check["status"] == "failed");
    let failed: Vec<_> = failed
        .map(|check| {
            format!("{}: {}", check["check"].as_str().unwrap(), check["detail"].as_str().unwrap())
        })
        .collect();
    assert_eq!(failed.is_empty(), output.status.success());
    failed
}

fn got_out(failures: &[String]) -> usize {
    failures.iter().filter(|failure| failure.contains("it got out")).count()
}

#[test]
fn it_passes_on_every_way_in_sends_nothing_away_and_leaves_nothing_behind() {
    let lab = node("[http]\nwrite = ['*']\n[network]\ndeny_cidrs = ['192.0.2.0/24']");
    attach_cgroup(&lab, "ci", "--learn");
    add_bridge(&lab, "br0", 0);
    lab.sh("ip netns add vm; ip link add direct up type veth peer eth0 netns vm; ip address add 172.31.0.1/24 dev direct
            ip -n vm address add 172.31.0.2/24 dev eth0; ip -n vm link set eth0 up; ip -n vm route add default via 172.31.0.1").succeeds();
    egress(
        &lab,
        "attach vms --interface br0 --interface 'tap*' --interface direct --interface later0",
    );
    let job = lab.run("--name job --fail-on-denial", "echo up; read line; true").start();
    assert_eq!(job.line(), "up");
    let state = || {
        lab.sh("ip -brief link | cut -d' ' -f1; ip -4 route; ip -6 route | grep -v fe80; cat /sys/class/net/br0/address; true").succeeds().stdout
    };
    let (before, cgroups, wire) = (state(), lab.node.child_cgroups(), Wire::tap(&lab));

    let report = egress(&lab, "verify");
    assert!(report.contains("warn  its policy is enforced: it is learning"), "{report}");
    assert_eq!(report.matches("  ok  ").count(), 6 * 14, "{report}");
    assert!(!report.contains("no IPv6") && report.ends_with("The boundary holds.\n"), "{report}");
    assert_eq!((state(), lab.node.child_cgroups(), wire.packets()), (before, cgroups, Vec::new()));
    let ended = job.finish();
    assert!(ended.status.success() && ended.stderr.is_empty(), "{ended:?}");
    assert_eq!(
        serde_json::from_str::<Value>(&egress(&lab, "suggest --json")).unwrap(),
        json!({"http": {"read": [], "write": []}})
    );
    refused(lab.sh("egress verify typo"), &["no sandbox called typo"]);
}

#[test]
fn with_no_sandbox_it_starts_a_run() {
    let lab = Lab::new();
    assert_eq!(failures(&lab, ""), [""; 0]);
    assert!(lab.node.child_cgroups().is_empty());
}

#[test]
fn it_fails_when_a_cgroups_programs_are_removed() {
    let lab = node("");
    attach_cgroup(&lab, "ci", "");
    lab.sh("egress stop && egress start").succeeds();
    assert_eq!(failures(&lab, "ci"), [""; 0]);
    lab.sh("rm /run/egress/bpf/1/*/*").succeeds();
    egress_lab::eventually("the programs are gone", || {
        worker(&lab, "ci", "curl -s http://169.254.77.1/").output().status.success()
    });
    let failed = failures(&lab, "ci");
    assert_eq!((failed.len(), got_out(&failed)), (14, 9), "{failed:#?}");
}

#[test]
fn it_fails_when_an_interfaces_rules_are_removed() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    egress(&lab, "attach vms --interface br0 && egress stop");
    let sealed = failures(&lab, "vms");
    assert!(got_out(&sealed) == 0 && sealed[0].contains("egress start"), "{sealed:#?}");
    lab.sh(UNGUARD).succeeds();
    // A machine's loopback is its own.
    let open = failures(&lab, "vms");
    assert_eq!(got_out(&open), 8, "{open:#?}");
}

#[test]
fn it_fails_when_workers_get_the_wrong_ca_or_cannot_be_reached() {
    let lab = node("");
    attach_cgroup(&lab, "ci", "");
    lab.write("/run/egress/trust/ca.crt", lab.pki.root_pem());
    assert!(
        failures(&lab, "ci")[0].contains("with the CA that workers get: invalid peer certificate")
    );
    lab.sh("ip tuntap add tap0 mode tap; egress attach vm --interface tap0").succeeds();
    assert!(failures(&lab, "vm")[0].contains("only a bridge or a veth"));
}

#[test]
fn it_fails_when_the_range_of_cloud_metadata_is_open() {
    let lab = Lab::new();
    lab.configure("[network]\nbuiltin_deny_cidrs = false");
    let failed = failures(&lab, "");
    assert!(failed.len() == 2 && failed[0].contains("169.254.0.0/16"), "{failed:#?}");
}
