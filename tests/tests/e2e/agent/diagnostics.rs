//! What egress says of itself: its messages, and each step with `EGRESS_LOG`.

use super::{KEY, WITH_TOKEN, agent, attach_cgroup, egress, node, status, worker};
use crate::{kill, python_unconfined};
use egress_lab::{Lab, eventually};
use rustix::process::{Signal, kill_process};
use serde_json::json;

const MESSAGES: &str = "/var/lib/egress/agent.log";

/// `parts` must stand in `text` in this order.
#[track_caller]
fn assert_in_order(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        rest = rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in order in {text}")).1;
    }
}

#[test]
fn a_run_is_followed_through_its_processes_with_no_secret_and_no_escape_sequence() {
    let lab = Lab::new();
    lab.configure(WITH_TOKEN);
    lab.write("/work/leak", KEY);
    let job = r#"curl -s -H "authorization: Bearer $TOKEN" https://api.test/first
        curl -s "https://api.test/$(cat leak)"; curl -s --request-target "$(printf '/\302\233[2J')" https://api.test/; true"#;
    let run = |filter| {
        lab.run("", job)
            .directory("/work")
            .env("TOKEN", KEY)
            .env("EGRESS_LOG", filter)
            .succeeds()
            .stderr
    };
    let said = run("trace");
    for process in ["egress-keeper", "egress-super", "egress-files", "egress-proxy", "egress-init"]
    {
        assert!(said.contains(&format!("process={process}")), "{process} in {said}");
    }
    assert_in_order(
        &said,
        &[
            "DNS query",
            "name=api.test",
            "accepted a connection",
            "received request=1",
            "path=/first",
            "policy allows it request=1",
            "dialling request=1",
            "sending request=1",
            r#"credential="TOKEN""#,
            "answering request=1 status=200",
            "path=/[secret]",
            r#"refused request=2 reason="credential-leak""#,
        ],
    );
    assert!(!said.contains(KEY) && !said.contains('\u{9b}'), "{said}");
    assert!(!run("").contains("DEBUG"));
}

#[test]
fn without_a_journal_the_agents_messages_go_to_a_file_that_stays_bounded() {
    let lab = Lab::new();
    lab.configure("[http]\nread = ['a.test']");
    lab.sh("egress start").env("EGRESS_LOG", "debug").succeeds();
    attach_cgroup(&lab, "job", "");
    worker(&lab, "job", "curl -sf https://a.test/page").succeeds();
    assert_in_order(
        &lab.read(MESSAGES),
        &["Z egress: the agent has started", r#"sandbox="job" method=GET path=/page"#],
    );

    lab.sh(&format!("head -c 9M /dev/zero >> {MESSAGES}")).succeeds();
    eventually("the file is emptied", || lab.read(MESSAGES).len() < 1 << 20);
    assert!(lab.read(&format!("{MESSAGES}.1")).contains("path=/page"));
    egress(&lab, "stop");
    assert!(lab.read(MESSAGES).contains("egress: the agent has stopped"));
}

#[test]
fn where_there_is_a_journal_they_go_there() {
    let lab = Lab::new();
    let journal = r#"
os.makedirs("/run/systemd/journal")
listener = socket(AF_UNIX)
listener.bind("/run/systemd/journal/stdout")
listener.listen()
print("up", flush=True)
stream = listener.accept()[0].makefile()
header = [stream.readline() for _ in range(7)]
print(header[0].strip(), stream.readline(), flush=True)"#;
    let journal = python_unconfined(&lab, journal).start();
    assert_eq!(journal.line(), "up");
    egress(&lab, "start");
    assert!(journal.line().starts_with("egress egress: the agent has started"));
    assert!(!lab.path(MESSAGES).exists());
}

#[test]
fn a_restart_of_the_proxy_is_recorded_with_its_cause() {
    let lab = node("");
    kill(&lab, "egress-proxy");
    let restart = json!({"event": "proxy-restart", "error": "the proxy was killed by SIGKILL"});
    eventually("it is on record", || lab.records(restart.clone()).len() == 1);
    assert!(lab.read(MESSAGES).contains("the proxy was killed by SIGKILL; starting another"));
}

#[test]
fn a_reload_by_signal_that_fails_shows_in_status_until_one_works() {
    let lab = node("");
    let pid = agent(&lab);
    lab.configure("[http]\nreed = []");
    kill_process(pid, Signal::HUP).unwrap();
    eventually("status shows it", || status(&lab)["healthy"] == false);
    let problems = status(&lab)["problems"].to_string();
    assert_in_order(&problems, &["the last reload failed", "egress.toml:2:1", "`read`"]);
    lab.configure("[http]\nread = []");
    kill_process(pid, Signal::HUP).unwrap();
    eventually("it is healthy again", || status(&lab)["healthy"] == true);
}
