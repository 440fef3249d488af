//! `egress flows`, after and during a run.

use crate::python;
use egress_lab::{Lab, eventually};
use serde_json::json;

#[test]
fn a_row_has_the_documented_fields_and_names_what_dns_named() {
    let lab = Lab::new();
    let script =
        "curl -s -d 12345 https://a.test/ https://a.test/; curl -s http://a.test:8000/; true";
    lab.run("--name job --write a.test", script).succeeds();
    let row = |protocol, port, verdict, reason: Option<&str>, counts: [u64; 4]| {
        json!({"sandbox": "job", "host": "a.test", "port": port, "protocol": protocol, "verdict": verdict, "reason": reason,
               "connections": counts[0], "requests": counts[1], "bytes_out": counts[2], "bytes_in": counts[3],
               "tokens_in": 0, "tokens_out": 0})
    };
    let queries = lab.decisions(json!({"kind": "dns"}));
    let expected = [
        row("tcp", 8000, "deny", Some("port-not-allowed"), [1, 0, 0, 0]),
        row("https", 443, "allow", None, [1, 2, 10, 36]),
        row("dns", 53, "allow", None, [0, queries, 0, 0]),
    ];
    assert_eq!(lab.flows(json!({})), expected);
    lab.sh("egress flows --sandbox job | head -3; egress flows --sandbox other --json").prints(
        "SANDBOX  DESTINATION  PROTOCOL  VERDICT  REASON            CONNS  REQUESTS   OUT    IN
         job      a.test:8000  tcp       deny     port-not-allowed      1         0   0 B   0 B
         job      a.test:443   https     allow                          1         2  10 B  36 B
         []",
    );
    assert!(lab.sh("egress flows").as_bob().output().stderr.contains("run this with sudo"));
}

#[test]
fn a_flood_that_overflows_the_kernels_buffer_is_counted_exactly() {
    let lab = Lab::new();
    let script = r#"
datagrams = udp("")
def send(port):
    try: datagrams.sendto(b"", ("203.0.113.11", port))
    except PermissionError: pass
print("up", flush=True); input()
for n in range(30000): send(9)
for port in range(1000, 6000): send(port)
print("sent", flush=True); input()
"#;
    let worker = python(&lab, "", script).start();
    assert_eq!(worker.line(), "up");
    // With the proxy stopped, the buffer is sure to fill.
    let proxy = crate::process(&lab, "egress-proxy");
    rustix::process::kill_process(proxy, rustix::process::Signal::STOP).unwrap();
    worker.say("");
    assert_eq!(worker.line(), "sent");
    // Its successor finds it all in the kernel.
    rustix::process::kill_process(proxy, rustix::process::Signal::KILL).unwrap();
    eventually("all are counted", || {
        lab.counted("connections", json!({"verdict": "deny"})) == 35_000
    });
    worker.say("");
    assert!(worker.finish().status.success());
    assert_eq!(lab.counted("connections", json!({"port": 9})), 30_000);
    assert_eq!(lab.decisions(json!({"verdict": "deny"})), 35_000);
    assert!(
        lab.decisions(json!({"reason": "overflow"})) > 0
            && lab.records(json!({"port": 9})).len() <= 3
    );
}

#[test]
fn a_spray_fills_the_other_row_and_hides_nothing_that_was_allowed() {
    let lab = Lab::new();
    let script = r#"
datagrams = udp("")
for n in range(3000):
    datagrams.sendto(query(f"n{n}.test"), ("203.0.113.53", 53)), datagrams.recv(512)
ask(tcp("a.test", 80), "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
"#;
    python(&lab, "--read a.test", script).prints("200");
    assert_eq!(lab.flows(json!({"verdict": "deny"})).len(), 1001);
    assert_eq!(
        lab.counted(
            "requests",
            json!({"host": "other", "port": null, "reason": "host-not-listed"})
        ),
        2000
    );
    assert_eq!(lab.counted("requests", json!({"host": "a.test", "protocol": "http"})), 1);
}

#[test]
fn a_stream_shows_while_it_is_open_and_is_counted_once() {
    let lab = Lab::new();
    let worker = lab.run("--read a.test", "curl -sN https://a.test/events").start();
    let counts = || {
        ["connections", "requests", "bytes_in"]
            .map(|name| lab.counted(name, json!({"protocol": "https"})))
    };
    assert_eq!(worker.line(), "first");
    eventually("its bytes show", || counts() == [1, 0, 6]);
    lab.origin.release();
    assert_eq!(worker.finish().stdout, "second\n");
    assert_eq!(counts(), [1, 1, 13]);
}

#[test]
fn the_live_view_shows_rates_and_denials_and_gives_the_terminal_back() {
    let lab = Lab::new();
    lab.sh("tmux new -d -x 120 -y 30 'egress flows --watch; echo left $?; stty | grep -c -e -icanon; sleep 100' >/dev/null 2>&1").succeeds();
    let shows = |text: &str| {
        eventually(text, || lab.sh("tmux capture-pane -p").succeeds().stdout.contains(text))
    };
    shows("No flows yet");
    let script = "curl -s https://b.test/secret; for n in $(seq 600); do curl -s https://a.test/; sleep 0.1; done";
    let _worker = lab.run("--name job --read a.test", script).start();
    ["a.test:443", "job  GET b.test/secret  403  host-not-listed  by curl", "█"]
        .into_iter()
        .for_each(shows);
    lab.sh("tmux resize-window -x 10 -y 3 && tmux send-keys End && tmux resize-window -x 80 -y 24")
        .succeeds();
    shows("a.test:443");
    lab.sh("tmux send-keys q").succeeds();
    shows("left 0\n0");
    assert!(lab.sh("egress flows --watch").output().stderr.contains("needs a terminal"));
    lab.sh("egress flows --watch --json | head -2 | grep -c a.test").prints("2");
}
