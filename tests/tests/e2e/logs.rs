//! `egress logs`, and how the log is merged and rotated.

use crate::python;
use egress_lab::Lab;
use serde_json::{Value, json};

#[test]
fn each_kind_of_denial_is_one_line_that_names_its_process() {
    let lab = Lab::new();
    lab.run("--name other", "curl -s http://203.0.113.11/").succeeds();
    let script = "curl -s https://a.test/; curl -s -d x https://a.test/up; dig +short b.test; curl -s http://169.254.77.1/; true";
    lab.run("--name job --read a.test", script).succeeds();
    lab.sh(r"egress logs --sandbox job --denied | cut -d' ' -f3- | sed 's/\[[0-9]*\]//; s/by isc.*/by dig/'").prints(
        "job           deny   POST a.test/up  403  write-not-allowed  by curl
         job           deny   dns A b.test  host-not-listed  by dig
         job           deny   tcp 169.254.77.1:80  denied-address  by curl",
    );
    lab.sh("egress logs --json | cmp - /var/lib/egress/audit.log").succeeds();
}

#[test]
fn since_takes_a_time_a_day_or_a_duration() {
    let lab = Lab::new();
    lab.run("", "curl -s http://203.0.113.10/").succeeds();
    let backdate =
        r#"sed -i 's/"time":"[^"]*"/"time":"2020-02-02T12:00:00.000Z"/' /var/lib/egress/audit.log"#;
    lab.sh(backdate).succeeds();
    lab.run("", "curl -s http://203.0.113.11/").succeeds();
    let (both, last) = ("203.0.113.10\n203.0.113.11", "203.0.113.11");
    for (since, expected) in [
        ("1h", last),
        ("2020-02-02", both),
        ("2020-02-03", last),
        ("2020-02-02T13:00:00+01:00", both),
        ("2020-02-02T12:00:00.001Z", last),
    ] {
        lab.sh(&format!("egress logs --denied --since {since} | grep -o '203[.0-9]*'"))
            .prints(expected);
    }
    let refused = lab.sh("egress logs --since yesterday").output();
    assert!(refused.stderr.contains("expected a duration such as 10m"), "{refused:?}");
}

#[test]
fn repeats_of_a_denial_are_merged_and_what_was_allowed_is_not() {
    let lab = Lab::new();
    let script = r#"
for n in range(300):
    ask(tcp("203.0.113.10", 80), f"GET / HTTP/1.1\r\nHost: {'ab'[n % 2]}.test\r\n\r\n")
    attempt(lambda: tcp("169.254.77.1", 80))
    attempt(lambda: socket(AF_PACKET, SOCK_RAW))
"#;
    python(&lab, "--read a.test", script).succeeds();
    assert_eq!(lab.records(json!({"host": "a.test"})).len(), 150);
    for (denial, count) in [
        (json!({"host": "b.test"}), 150),
        (json!({"host": "169.254.77.1"}), 300),
        (json!({"protocol": "raw"}), 300),
    ] {
        assert!(lab.records(denial.clone()).len() < 10, "{denial}");
        assert_eq!(lab.decisions(denial), count);
    }
}

#[test]
fn following_misses_nothing_across_rotation_and_the_log_keeps_its_size() {
    let lab = Lab::new();
    lab.configure("[http]\nread = ['a.test']\n[audit]\nmax_mib = 1\nkeep = 2");
    let follower = lab.sh("exec egress logs --follow --json").start();
    let script = format!("curl -sf 'http://a.test/{}/[1-500]' >/dev/null", "a".repeat(2000));
    for _ in 0..4 {
        lab.run("", &script).succeeds();
        let records =
            std::iter::repeat_with(|| serde_json::from_str::<Value>(&follower.line()).unwrap());
        let paths = records
            .take_while(|record| record["event"] != "stop")
            .filter_map(|record| record["path"].as_str()?[2002..].parse::<u32>().ok());
        assert!(paths.eq(1..=500));
    }
    lab.sh("cd /var/lib/egress; stat -c '%n %a' audit.*; find . -size +1024k")
        .prints("audit.log 600\naudit.log.1 600\naudit.log.2 600");
    lab.sh("cd /var/lib/egress; egress logs --json > /tmp/all; cat audit.log.2 audit.log.1 audit.log | cmp - /tmp/all").succeeds();
    assert_eq!(lab.counted("requests", json!({"protocol": "http"})), 2000);
}

#[test]
fn a_flood_erases_neither_a_neighbours_records_nor_its_own_first_and_leaves_its_counts() {
    let lab = Lab::new();
    lab.configure(
        "[credentials.TOKEN]\nhosts = ['api.test']\nwrite = true\n[audit]\nmax_mib = 1\nkeep = 2",
    );
    let run = |flags, script| lab.run(flags, script).env("TOKEN", egress_lab::CANARY).succeeds();
    run("--name neighbour", r#"curl -s -d x -H "Authorization: $TOKEN" https://api.test/pay"#);
    let flood = format!(
        "curl -s http://first.test/; curl -s 'http://b.test/{}/[1-2000]'; curl -s -d x http://c.test/
         curl -s 'http://b.test/{0}/[2001-5000]'",
        "a".repeat(2000)
    );
    run("--name loud", &format!("({flood}) >/dev/null"));
    let log = lab.sh("egress logs --json").succeeds();
    let records: Vec<Value> = log.stdout.lines().map(|line| line.parse().unwrap()).collect();
    let decisions = |fields: Value| -> u64 {
        let fields = fields.as_object().unwrap();
        let wanted = records.iter().filter(|one| fields.iter().all(|(key, is)| one[key] == *is));
        wanted.map(|record| record["count"].as_u64().unwrap_or(1)).sum()
    };
    assert_eq!(
        decisions(json!({"sandbox": "neighbour", "path": "/pay", "credential": "TOKEN"})),
        1
    );
    assert_eq!(decisions(json!({"host": "first.test", "path": "/"})), 1);
    assert_eq!(decisions(json!({"host": "b.test", "method": "GET", "verdict": "deny"})), 5000);
    assert_eq!(
        decisions(json!({"host": "c.test", "method": "POST", "event": "records-dropped"})),
        1
    );
    assert!(log.stdout.len() <= 3 << 20 && log.stderr.is_empty(), "{}", log.stderr);
    lab.sh("egress logs --denied | grep -o 'POST c.test.*'")
        .prints("POST c.test:80  host-not-listed  records-dropped  x1");
    assert!(lab.sh("egress suggest --sandbox loud").succeeds().stdout.contains("POST c.test"));
}

#[test]
fn a_kill_at_any_step_of_making_room_loses_no_count_and_repeats_none() {
    let lab = Lab::new();
    lab.configure("[audit]\nmax_mib = 1\nkeep = 3");
    lab.run("", "true").succeeds();
    // Each has 1 KiB, so the next record finds the log full.
    let line = |sandbox: &str| {
        let start = format!(r#"{{"time":"2027","sandbox":"{sandbox}","kind":"http","path":""#);
        format!("{start:a<1021}\"}}\n")
    };
    let decisions = r#"egress logs --json | python3 -c 'import json, sys
print(sum(one.get("count", 1) for one in map(json.loads, sys.stdin) if one["kind"] == "http"))'"#;
    for call in ["/^rename", "/^link", "fsync", "/^unlink"] {
        let was_killed = |nth: &u32| {
            for (ending, sandbox) in [(".3", "quiet"), (".2", "loud"), (".1", "loud"), ("", "loud")]
            {
                lab.write(&format!("/tmp/audit.log{ending}"), line(sandbox).repeat(1024));
            }
            let strace = format!(
                "strace -f -o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={nth}"
            );
            let restore =
                "rm /var/lib/egress/audit.log*; install -m 600 /tmp/audit.log* /var/lib/egress";
            let run = lab.sh(&format!("{restore}; {strace} egress run -- true")).output();
            lab.sh(decisions).prints("4096");
            !run.status.success()
        };
        let kills = (1..=40).take_while(was_killed).count();
        assert!((1..40).contains(&kills), "{kills} kills at {call}");
    }
}

#[test]
fn a_torn_line_is_named_and_spoils_no_other() {
    let lab = Lab::new();
    lab.sh(r#"egress run -- true; printf '{"time":"20' >> /var/lib/egress/audit.log; egress run -- true"#).succeeds();
    let output = lab.sh("egress logs").succeeds();
    assert_eq!(output.stdout.lines().count(), 4, "{output:?}");
    assert!(output.stderr.contains("1 damaged line"), "{output:?}");
}

#[test]
fn colour_is_for_a_terminal_that_wants_it() {
    let lab = Lab::new();
    lab.run("", "curl -s http://203.0.113.11/").succeeds();
    for command in ["logs", "flows", "explain GET a.test", "doctor"] {
        for (variables, pipe, is_coloured) in
            [("", "", true), ("NO_COLOR=1", "", false), ("", "| cat", false)]
        {
            let shown = lab
                .sh(&format!("TERM=xterm {variables} egress {command} {pipe}; echo ended; read x"))
                .in_terminal()
                .expect("ended");
            assert_eq!(
                shown.contains('\u{1b}'),
                is_coloured,
                "{variables} {command} {pipe}: {shown}"
            );
        }
    }
}
