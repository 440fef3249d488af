//! The end of a run, `egress teardown` for one, and single-use nodes.

use crate::not_run;
use egress_lab::{Lab, answer};
use serde_json::Value;
use std::sync::{Arc, Mutex};

pub const LEASED: &str =
    "[credentials.TOKEN]\nhosts = ['api.test']\nsource.service.url = 'https://keys.test/lease'\n";
pub const SINGLE_USE: &str = "single_use = true\nteardown.hook = ['sh', '-c', 'echo $EGRESS_SANDBOX $EGRESS_TEARDOWN >> /srv/asked']\n";

/// Serves leases, and answers a revocation with `status`. Returns whether `sleep` was alive at each.
pub fn lease(lab: &Lab, status: u16) -> Arc<Mutex<Vec<bool>>> {
    let (revocations, cgroup) = (Arc::<Mutex<Vec<bool>>>::default(), lab.node.cgroup.clone());
    let noted = revocations.clone();
    lab.origin.on("/lease", move |seen| {
        match serde_json::from_slice::<Value>(&seen.body).unwrap()["action"].as_str() {
            Some("revoke") => {
                let lists = cgroup.read_dir().unwrap().filter_map(|child| {
                    std::fs::read_to_string(child.ok()?.path().join("cgroup.procs")).ok()
                });
                let is_sleep = |pid: &str| {
                    std::fs::read_to_string(format!("/proc/{pid}/comm"))
                        .is_ok_and(|name| name == "sleep\n")
                };
                noted.lock().unwrap().push(lists.collect::<String>().lines().any(is_sleep));
                answer(status, "{}")
            }
            _ => answer(200, r#"{"value": "a-leased-key-of-some-length", "lease": "one"}"#),
        }
    });
    revocations
}

/// Each as `STATUS STEP`, and whether it exited 0.
pub fn teardown(lab: &Lab, name: &str) -> (Vec<String>, bool) {
    let output = lab.sh(&format!("egress teardown --json {name}")).output();
    let report: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    let steps = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|step| ["status", "check"].map(|key| step[key].as_str().unwrap()).join(" "));
    (steps.collect(), output.status.success())
}

#[test]
fn a_run_loses_its_keys_and_then_its_processes_with_or_without_an_agent() {
    let lab = Lab::new();
    lab.configure(LEASED);
    let revocations = lease(&lab, 200);
    for with_agent in [false, true] {
        with_agent.then(|| lab.sh("egress start").succeeds());
        let job = lab.run("--name job", "trap '' TERM; setsid sleep 600 & until pgrep -x sleep >/dev/null; do :; done; echo up; wait").start();
        assert_eq!(job.line(), "up");
        let (steps, is_clean) = teardown(&lab, "job");
        assert!(
            is_clean
                && steps.len() == 4
                && steps[0].contains("revoke")
                && steps[1].contains("kill"),
            "{steps:?}"
        );
        assert!(lab.node.child_cgroups().is_empty());
        let ended = job.finish();
        assert_eq!(
            (ended.status.code(), &*ended.stderr),
            (Some(137), "egress: job was torn down\n")
        );
        assert_eq!(
            teardown(&lab, "job"),
            (vec!["ok nothing of it is left on this node".into()], true)
        );
    }
    assert_eq!(*revocations.lock().unwrap(), [true, true]);
}

#[test]
fn a_failed_step_fails_the_run_and_stops_no_other_and_the_node_is_used_up_all_the_same() {
    let lab = Lab::new();
    lab.configure(&format!("{SINGLE_USE}{LEASED}"));
    lease(&lab, 500);
    not_run(lab.run("--ro missing", "true"), &["--ro"]);
    lab.sh("egress verify").succeeds();
    not_run(
        lab.run("--name only", "true"),
        &[
            "FAIL  cut the network and revoke",
            "TOKEN: it stays valid",
            "ok    remove the kernel objects",
        ],
    );
    assert!(lab.node.child_cgroups().is_empty());
    assert_eq!(lab.read("/srv/asked"), "only failed\n");

    // As after a reboot, and with the setting gone.
    lab.sh("rm -r /run/egress").succeeds();
    assert!(teardown(&lab, "only").1);
    assert_eq!(lab.read("/srv/asked"), "only failed\nonly ok\n");
    lab.configure("");
    not_run(lab.run("", "true"), &["single-use", "only"]);
    assert!(lab.sh("egress start && egress attach other").output().stderr.contains("single-use"));
}

#[test]
fn of_runs_that_start_at_once_on_a_single_use_node_just_one_does() {
    let lab = Lab::new();
    lab.configure(SINGLE_USE);
    let runs: Vec<_> = (0..6).map(|_| lab.run("", "true").start()).collect();
    assert_eq!(
        runs.into_iter().map(|run| run.finish()).filter(|output| output.status.success()).count(),
        1
    );
    assert_eq!(lab.read("/srv/asked").lines().count(), 1);
}

#[test]
fn the_set_id_files_of_containers_go_after_a_reboot_too() {
    let lab = Lab::new();
    lab.prepare_for_docker();
    let script = r#"docker import image.tar tools >/dev/null
        docker run --rm -v "$PWD:/w" tools sh -c 'cp /bin/busybox /w/shell; chmod 6755 /w/shell'; echo up; read line"#;
    for next in ["internal seal", "run -- true", "clean"] {
        let running = lab.run("--docker", script).start();
        assert_eq!(running.line(), "up");
        crate::kill_all(&lab);
        running.finish();
        let reboot = "umount -l /srv/job; cd /srv/job; rm -r /run/egress";
        let mode = "stat -c %a shell";
        lab.sh(&format!("{reboot}; {mode}; egress {next} >/dev/null; {mode}; rm shell"))
            .prints("6755\n755");
    }
    lab.sh("ls /var/lib/egress | grep cleanup; true").prints("");
}
