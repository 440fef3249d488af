//! `egress doctor`.

use super::*;

/// The checks that did not pass, each as `STATUS CHECK: DETAIL`.
fn complaints(command: Command) -> Vec<String> {
    let output = command.output();
    let report: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    assert_eq!(report["ok"], output.status.success());
    let checks =
        report["checks"].as_array().unwrap().iter().filter(|check| check["status"] != "ok");
    checks
        .map(|check| {
            ["status", "check", "detail"].map(|key| check[key].as_str().unwrap()).join(" ")
        })
        .collect()
}

#[test]
fn a_sound_host_passes_and_is_left_as_it_was() {
    let lab = Lab::new();
    assert_eq!(complaints(lab.sh("egress doctor --json")), [""; 0]);
    lab.sh("test ! -e /var/lib/egress && nft list ruleset").prints("");
    assert!(lab.node.child_cgroups().is_empty());
    let lab = node(WITH_TOKEN);
    assert!(egress(&lab, "doctor").contains("ok    credential TOKEN"));
}

#[test]
fn an_older_kernels_number_is_only_a_warning() {
    let found = complaints(Lab::new().sh("setarch --uname-2.6 egress doctor --json"));
    assert!(found[0].starts_with("warning version this is Linux 2.6"), "{found:?}");
}

#[test]
fn each_fault_is_named_with_its_fix() {
    let lab = Lab::new();
    for (fault, expected) in [
        (
            "echo 'nameserver 203.0.113.20' > /tmp/r; mount --bind /tmp/r /etc/resolv.conf",
            ["failed resolver 203.0.113.20:53", "[dns] resolvers"],
        ),
        ("mount --bind /dev/null /usr/sbin/nft", ["warning nft", "nftables package"]),
        ("mount -t tmpfs none /sys/kernel/btf", ["warning BTF", "CONFIG_DEBUG_INFO_BTF"]),
        ("mount -t tmpfs none /sys/fs/cgroup", ["failed cgroup v2", "mount -t cgroup2"]),
        (
            "echo '[htp]' > /tmp/c; export EGRESS_CONFIG=/tmp/c",
            ["failed file /tmp/c:1:2", "`http`"],
        ),
        (
            "echo '[credentials.OPENAI_API_KEY]' > /tmp/c; export EGRESS_CONFIG=/tmp/c",
            ["failed credential OPENAI_API_KEY", "not set"],
        ),
        (
            "export EGRESS_STATE_DIR=/tmp/s; egress run -- true; echo x > /tmp/s/ca.key",
            ["failed CA", "remove ca.crt"],
        ),
        (
            "export EGRESS_STATE_DIR=/tmp/s; mount -t tmpfs -o size=1m,mode=700 none /tmp/s",
            ["failed directory", "free some space"],
        ),
        (
            "nft 'add table inet own; add chain inet own in { type filter hook input priority 0; policy drop; }; add rule inet own in udp sport 53 accept'",
            ["warning other firewalls", "nft insert rule inet own in"],
        ),
    ] {
        let found = complaints(
            lab.sh(r#"exec unshare -m sh -c "$1; egress doctor --json""#).argument(fault),
        );
        assert!(
            matches!(&found[..], [one] if expected.iter().all(|part| one.contains(part))),
            "{fault}: {found:?}"
        );
    }
}
