//! Interfaces whose packets something forwards before netfilter sees them.

use super::*;
use crate::python_unconfined;
use egress_lab::{Wire, eventually};

/// Loads a program of type KIND that only returns 2, attaches it to LINK at HOOK, and holds it there.
const ATTACH: &str = r#"
import ctypes
def bpf(command, fields):
    descriptor = ctypes.CDLL(None).syscall(321, command, fields, len(fields))
    assert descriptor >= 0
    return descriptor
code, licence = ctypes.create_string_buffer(struct.pack("<QQ", 2 << 32 | 0xb7, 0x95)), ctypes.create_string_buffer(b"MIT")
program = bpf(5, struct.pack("IIQQ", KIND, 2, ctypes.addressof(code), ctypes.addressof(licence)))
bpf(28, struct.pack("4I", program, if_nametoindex(LINK), HOOK, 0))
print("up", flush=True); sys.stdin.read()
"#;

/// `attach` must refuse the bridge while `add` is in force, and `status` must notice it later.
#[track_caller]
fn expect_noticed<T>(lab: &Lab, message: &str, add: impl Fn() -> T, remove: impl Fn(T)) {
    let early = add();
    refused(lab.sh("egress attach vms --interface br0"), &["a way out", message]);
    remove(early);
    egress(lab, "attach vms --interface br0 && egress status");
    let late = add();
    refused(lab.sh("egress status"), &["NOT healthy", message]);
    remove(late);
    egress(lab, "status && egress detach vms");
}

#[test]
fn a_rule_or_a_link_that_takes_packets_ahead_of_the_firewall_is_refused_or_reported() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    let forward = |link| {
        format!(
            "nft 'add table netdev fast; add chain netdev fast in {{ type filter hook ingress device {link} priority 0; }}
                  add rule netdev fast in ip daddr 203.0.113.11 fwd to wire'"
        )
    };
    let filter = |hook, action| {
        format!(
            "tc qdisc add dev port02 clsact; tc filter add dev port02 {hook} u32 match ip dst 203.0.113.11 {action}"
        )
    };
    let redirect = "action mirred egress redirect dev wire";
    let (no_table, no_filter) = ("nft delete table netdev fast", "tc qdisc del dev port02 clsact");
    let patch = "ip link add patch master br0 up type veth peer name outlet; ip link set outlet up";
    for (add, remove, message) in [
        (&*forward("br0"), no_table, "br0 has the nftables table `netdev fast`"),
        (&forward("port02"), no_table, "port02 has the nftables table `netdev fast`"),
        (&filter("ingress", redirect), no_filter, "port02 has a tc filter"),
        (&filter("egress", redirect), no_filter, "port02 has a tc filter"),
        (
            "ip link add outlet link br0 up type macvlan",
            "ip link del outlet",
            "outlet takes frames from br0",
        ),
        (patch, "ip link del outlet", "outlet takes frames from patch"),
    ] {
        let run = |script: &str| drop(lab.sh(script).succeeds());
        expect_noticed(&lab, message, || run(add), |()| run(remove));
    }

    // One that cannot forward is in nobody's way.
    let harmless = forward("br0").replace("fwd to wire", "drop");
    lab.sh(&format!("set -e; {harmless}; {}", filter("ingress", "classid 1:1"))).succeeds();
    egress(&lab, "attach vms --interface br0 && egress status");
    // One that can does get past the firewall.
    lab.sh(&format!("{no_table}; {}", forward("port02"))).succeeds();
    let wire = Wire::tap(&lab);
    python_machine(&lab, "br0-2", "udp('').sendto(b'x', ('203.0.113.11', 9))").succeeds();
    eventually("it arrives", || wire.packets().iter().any(|one| one.to == address::STRANGER));
}

#[test]
fn a_program_on_an_interface_or_its_port_is_refused_or_reported() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    let mut programs = vec![(6, 37, "an XDP program")];
    // Linux has had these since 6.6.
    if lab.sh("printf '6.6\\n%s\\n' $(uname -r) | sort -CV").output().status.success() {
        programs.push((3, 46, "a tcx program"));
    }
    for (kind, hook, what) in programs {
        for link in ["br0", "port03"] {
            let script = format!("KIND, HOOK, LINK = {kind}, {hook}, '{link}'{ATTACH}");
            let add = || {
                let holder = python_unconfined(&lab, &script).start();
                assert_eq!(holder.line(), "up");
                holder
            };
            expect_noticed(&lab, &format!("{link} has {what}"), add, |holder| {
                drop(holder.finish())
            });
        }
    }
}
