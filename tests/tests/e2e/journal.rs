//! No record is lost to a kill or to a full disk.

use crate::{VERDICT, kill, python};
use egress_lab::{CANARY, Lab, Running, Zone, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

pub const POLICY: &str = "[credentials.TOKEN]\nhosts = ['api.test']\nwrite = true\n\
                          [http]\nwrite = ['ws.test']\n[network]\ntcp = ['raw.test:80']";

/// Leaves a keyed POST, a tunnel and a WebSocket's handshake open, after three equal denials.
pub const OPEN_FLOWS: &str = r#"
for n in range(3):
    ask(tcp("203.0.113.10", 80), "GET / HTTP/1.1\r\nHost: other.example\r\n\r\n")
flows = [tls("api.test"), tcp("raw.test", 80), tcp("ws.test", 80)]
ask(flows[0], f"POST /events HTTP/1.1\r\nHost: api.test\r\nAuthorization: {os.environ['TOKEN']}\r\nContent-Length: 2\r\n\r\n{{}}")
ask(flows[1], "GET /events HTTP/1.1\r\nHost: raw.test\r\n\r\n")
ask(flows[2], "GET /events HTTP/1.1\r\nHost: ws.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
sys.stdin.read()
"#;

pub fn wait_for_open_flows(lab: &Lab, job: &Running) {
    let expected = ["403 host-not-listed"; 3].into_iter().chain(["200"; 3]);
    expected.for_each(|verdict| assert_eq!(job.line(), verdict));
    assert_eq!(lab.origin.take()[0].header("authorization"), Some(CANARY));
}

/// Each of [`OPEN_FLOWS`] is in the log and in the counters just once.
#[track_caller]
pub fn expect_interrupted(lab: &Lab) {
    for mut flow in [
        json!({"kind": "http", "host": "api.test", "method": "POST", "credential": "TOKEN"}),
        json!({"kind": "connect", "host": "raw.test"}),
        json!({"kind": "http", "host": "ws.test"}),
    ] {
        assert_eq!(lab.records(flow.clone()).len(), 1, "{flow}");
        flow["error"] = "interrupted".into();
        lab.record(flow);
    }
    assert_eq!(lab.decisions(json!({"host": "other.example"})), 3);
    for (host, protocol, requests) in [("api.test", "https", 1), ("other.example", "http", 3)] {
        assert_eq!(lab.counted("requests", json!({"host": host, "protocol": protocol})), requests);
    }
}

/// All are stopped first, so that none can act on the death of another.
pub fn kill_all(lab: &Lab) {
    let own = || {
        let all = lab.node.processes().into_iter().filter(|(_, name)| name.starts_with("egress"));
        all.filter_map(|(pid, _)| Pid::from_raw(pid as i32)).collect::<Vec<_>>()
    };
    let pids = own();
    for signal in [Signal::STOP, Signal::KILL] {
        // One may have ended with its PID namespace.
        pids.iter().for_each(|pid| _ = kill_process(*pid, signal));
    }
    eventually("they have ended", || own().is_empty());
}

fn run_with_open_flows() -> (Lab, Running) {
    let lab = Lab::new();
    lab.configure(POLICY);
    let job = python(&lab, "", OPEN_FLOWS).env("TOKEN", CANARY).start();
    wait_for_open_flows(&lab, &job);
    (lab, job)
}

fn expect_no_journal(lab: &Lab) {
    lab.sh("ls /var/lib/egress /run/egress | grep -c journal; true").prints("0");
}

/// The state directory is a file system of this size.
pub fn lab_with_disk(size: &str) -> Lab {
    let lab = Lab::new();
    let mount = format!("mount -t tmpfs -o size={size},mode=700 tmpfs /var/lib/egress");
    lab.sh(&format!("mkdir /var/lib/egress; {mount}")).succeeds();
    lab
}

#[test]
fn what_a_run_has_forwarded_is_logged_once_if_its_proxy_or_its_supervisor_is_killed() {
    for victim in ["egress-proxy", "egress-super"] {
        let (lab, job) = run_with_open_flows();
        // Or else it might see the flows end in the instant before it finds its supervisor gone.
        let proxy = crate::process(&lab, "egress-proxy");
        kill_process(proxy, Signal::STOP).unwrap();
        kill(&lab, victim);
        eventually("they are logged", || lab.records(json!({"error": "interrupted"})).len() == 3);
        if victim == "egress-super" {
            kill_process(proxy, Signal::CONT).unwrap();
        }
        job.finish();
        expect_interrupted(&lab);
        expect_no_journal(&lab);
    }
}

#[test]
fn what_a_run_has_forwarded_is_logged_once_after_all_of_them_are_killed_and_a_reboot() {
    for next in ["egress logs", "egress run -- true"] {
        let (lab, job) = run_with_open_flows();
        kill_all(&lab);
        job.finish();
        lab.sh("mount -t tmpfs tmpfs /run/egress").succeeds();
        lab.sh(&format!("{next} && {next}")).env("TOKEN", CANARY).succeeds();
        expect_interrupted(&lab);
        expect_no_journal(&lab);
    }
}

#[test]
fn an_interrupted_request_has_its_status_and_its_bytes_so_far() {
    let (lab, job) = run_with_open_flows();
    let bytes_in = || lab.counted("bytes_in", json!({"host": "api.test"}));
    eventually("its progress is noted", || bytes_in() == 6);
    kill_all(&lab);
    job.finish();
    assert_eq!(bytes_in(), 6);
    lab.record(json!({"host": "api.test", "status": 200, "bytes_in": 6, "error": "interrupted"}));
}

#[test]
fn a_name_that_a_resolver_has_seen_is_logged_after_a_kill() {
    let lab = Lab::new();
    lab.resolver.set("slow.test", Zone::Silent);
    let job = lab.run("--read slow.test", "dig +tries=1 +time=60 slow.test; read line").start();
    eventually("it is asked for", || !lab.resolver.queries().is_empty());
    kill_all(&lab);
    job.finish();
    lab.sh("egress logs").succeeds();
    assert_eq!(lab.records(json!({"kind": "dns", "host": "slow.test"})).len(), 1);
}

#[test]
fn a_supervisor_may_be_killed_at_any_step_of_a_write_and_so_may_the_one_who_takes_over() {
    let script = r#"echo up; read line; curl -s 'http://a.test/[1-200]' >/dev/null; read line"#;
    // The second `flock` of a write comes when the lines are in the log, and the journal does not know.
    // Each `pwrite64` is to the journal or to a file of counters.
    let steps = [("flock", 1), ("write", 1), ("flock", 2), ("flock", 4)];
    for (call, nth) in steps.into_iter().chain((1..=3).map(|nth| ("pwrite64", nth))) {
        let lab = Lab::new();
        let job = lab.run("--read a.test", script).start();
        assert_eq!(job.line(), "up");
        kill(&lab, "egress-keeper");
        let strace = |call, nth| {
            format!("strace -o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={nth}")
        };
        let supervisor = crate::process(&lab, "egress-super");
        let recorder =
            format!("$(grep -l egress-records /proc/{supervisor}/task/*/comm | cut -d/ -f5)");
        let tracer = lab.sh(&format!("exec {} -p {recorder} 2>&1", strace(call, nth))).start();
        assert!(tracer.line().contains("attached"));
        job.say("");
        tracer.finish();
        job.finish();
        // This one is killed just after its own append.
        lab.sh(&format!("{} egress logs; egress logs", strace("flock", 3))).succeeds();
        let path = |record: &Value| record["path"].as_str().unwrap().to_owned();
        let mut logged: Vec<_> = lab.records(json!({"kind": "http"})).iter().map(path).collect();
        logged.sort();
        assert!(logged.is_sorted_by(|a, b| a < b), "{call} {nth}: {logged:?}");
        assert!(lab.origin.take().iter().all(|seen| logged.contains(&seen.target)), "{call} {nth}");
        assert_eq!(lab.records(json!({"kind": "dns", "query": "A"})).len(), 1, "{call} {nth}");
        let counted = lab.counted("requests", json!({"protocol": "http"}));
        assert_eq!(counted, logged.len() as u64, "{call} {nth}");
    }
}

#[test]
fn a_batch_is_counted_once_if_its_supervisor_is_killed_just_after_storing_the_counters() {
    let lab = Lab::new();
    crate::preload(
        &lab,
        r#"
        #define _GNU_SOURCE
        #include <signal.h>
        #include <stdio.h>
        #include <string.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset) {
            char link[64], path[256] = "";
            ssize_t written = syscall(SYS_pwrite64, file, data, size, offset);
            sprintf(link, "/proc/self/fd/%d", file);
            readlink(link, path, sizeof path - 1);
            if (strstr(path, "/flows/") && unlink("/tmp/armed") == 0) kill(getpid(), SIGKILL);
            return written;
        }"#,
    );
    lab.write("/tmp/armed", "");
    lab.run("--read '*'", "curl -s 'http://203.0.113.10/[1-20]' >/dev/null").output();
    lab.sh("test ! -e /tmp/armed && egress logs").succeeds();
    let logged = lab.records(json!({"kind": "http"})).len() as u64;
    assert!(logged > 0);
    assert_eq!(lab.counted("requests", json!({"protocol": "http"})), logged);
}

#[test]
fn a_run_that_ends_on_a_full_disk_counts_what_waits_and_that_is_logged_once_there_is_room() {
    // The first has no room for a journal, which then goes to `/run`.
    for size in ["1m", "8m"] {
        let lab = lab_with_disk(size);
        let script = "echo up; read line; curl -s 'http://203.0.113.10/[1-400]' >/dev/null";
        let job = lab.run("--read '*'", script).start();
        assert_eq!(job.line(), "up");
        lab.sh("! cat /dev/zero > /var/lib/egress/filler").succeeds();
        job.say("");
        let ended = job.finish();
        let missing = 401 - lab.records(json!({"kind": "http"})).len();
        let said = format!("records waiting for it: {missing}; records lost: 0");
        assert!(!ended.status.success() && ended.stderr.contains(&said), "{said} in {ended:?}");
        assert!(lab.sh("egress logs").succeeds().stderr.contains("No space left"));
        lab.sh("rm /var/lib/egress/filler; egress logs").succeeds();
        assert_eq!(lab.records(json!({"kind": "http"})).len(), 400);
        assert_eq!(lab.records(json!({"status": 200})).len(), lab.origin.take().len());
        assert_eq!(lab.counted("requests", json!({"protocol": "http"})), 400);
        lab.record(json!({"event": "stop"}));
        expect_no_journal(&lab);
    }
}

#[test]
fn refusals_that_a_full_disk_leaves_no_room_for_are_counted_and_no_query_leaves_meanwhile() {
    let lab = lab_with_disk("8m");
    let flood = format!("curl -s 'http://203.0.113.10/{}/[1-1000]' >/dev/null", "a".repeat(2000));
    let script = format!(
        "echo up; read line; {flood}; {VERDICT} http://203.0.113.10/; dig a.test | grep -o SERVFAIL"
    );
    let job = lab.run("--read '*'", &script).start();
    assert_eq!(job.line(), "up");
    lab.sh("! cat /dev/zero > /var/lib/egress/filler").succeeds();
    job.say("");
    assert_eq!([job.line(), job.line()], ["503", "SERVFAIL"]);
    let said = job.finish().stderr;
    lab.sh("rm /var/lib/egress/filler; egress logs").succeeds();
    let lost = lab.decisions(json!({"event": "records-lost"}));
    assert!(lost > 0 && said.contains(&format!("records lost: {lost};")), "{lost} in {said}");
    assert_eq!(lab.decisions(json!({"event": null})) + lost, 1002);
    assert_eq!(lab.records(json!({"status": 200})).len(), lab.origin.take().len());
    assert!(lab.resolver.queries().is_empty());
}
