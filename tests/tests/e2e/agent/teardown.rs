//! `egress teardown` for an attached sandbox.

use super::*;
use crate::teardown::{LEASED, SINGLE_USE, lease, teardown};

#[test]
fn it_revokes_then_kills_then_releases() {
    let lab = node(LEASED);
    let revocations = lease(&lab, 200);
    attach_cgroup(&lab, "job", "");
    let workers =
        ["job", "job/nested"].map(|name| worker(&lab, name, "echo up; exec sleep 600").start());
    assert!(workers.iter().all(|worker| worker.line() == "up"));
    let expected = [
        "ok cut the network and revoke the credentials",
        "ok kill the processes",
        "ok remove the kernel objects",
    ];
    assert_eq!(teardown(&lab, "job"), (expected.map(String::from).into(), true));
    assert!(workers.into_iter().all(|worker| !worker.finish().status.success()));
    assert_eq!(*revocations.lock().unwrap(), [true]);
    assert!(
        lab.node.child_cgroups().is_empty() && status(&lab)["sandboxes"] == serde_json::json!([])
    );
    assert!(teardown(&lab, "job").1);
}

#[test]
fn after_a_failed_step_it_stays_sealed_through_a_restart_until_a_later_try_works() {
    let lab = node("[http]\nread = ['a.test']");
    add_bridge(&lab, "br0", 0);
    attach_cgroup(&lab, "job", "--interface br0");
    let sleeper = worker(&lab, "job", "echo up; exec sleep 600").start();
    assert_eq!(sleeper.line(), "up");
    let (steps, is_clean) = teardown(&lab, "job");
    assert!(
        !is_clean
            && steps[1..]
                == [
                    "ok kill the processes",
                    "failed check the interfaces",
                    "warning keep it sealed"
                ],
        "{steps:?}"
    );
    assert!(!sleeper.finish().status.success());
    egress(&lab, "stop && egress start && egress reload && egress attach other && egress status");
    let probe = "curl -s http://203.0.113.10/ || curl -s http://169.254.77.1/ || echo sealed";
    machine(&lab, "br0-2", probe).prints("sealed");
    worker(&lab, "job", probe).prints("sealed");
    refused(lab.sh("egress attach job --read '*'"), &["being torn down"]);
    lab.sh("ip link del port02; ip link del port03; egress stop").succeeds();
    assert!(teardown(&lab, "job").1);
    lab.sh("nft list tables").prints("table ip host");
}

#[test]
fn a_single_use_node_takes_one_sandbox_and_keeps_it_sealed() {
    let lab = node(SINGLE_USE);
    attach_cgroup(&lab, "job", "");
    attach_cgroup(&lab, "job", "--read a.test");
    refused(lab.sh("egress attach other"), &["single-use"]);
    crate::not_run(lab.run("", "true"), &["single-use"]);
    assert!(teardown(&lab, "job").1);
    assert_eq!(lab.read("/srv/asked"), "job ok\n");
    worker(&lab, "job", "curl -s http://203.0.113.10/ || echo sealed").prints("sealed");
}
