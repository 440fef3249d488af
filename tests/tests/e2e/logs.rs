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
fn following_misses_nothing_across_rotation_and_old_files_go() {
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
