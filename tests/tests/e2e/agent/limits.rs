//! A sandbox that floods or stalls is refused, and its neighbour is not.

use super::*;
use crate::{
    VERDICT,
    load::{heap, peak_memory},
    process,
};
use egress_lab::{Running, eventually};
use rustix::process::{Signal, kill_process};
use serde_json::json;

/// Frames of HTTP/2, for what no client library would send.
const HTTP2: &str = r#"
def frame(kind, flags, stream, payload=b""):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload
def get(stream, name, path):
    return frame(1, 5, stream, b"\x82\x87\x04" + bytes([len(path)]) + path.encode() + b"\x01" + bytes([len(name)]) + name.encode())
context = ssl.create_default_context()
context.set_alpn_protocols(["h2"])
def http2(name, settings=b""):
    stream = tls(name, context)
    stream.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, settings))
    return stream
"#;

const UNREAD_DOWNLOADS: &str = r#"
held = []
for _ in range(400):
    held.append(tcp("a.test", 80))
    held[-1].sendall(b"GET /zeros?100000000 HTTP/1.1\r\nHost: a.test\r\n\r\n")"#;

fn two_sandboxes(limits: &str) -> Lab {
    let lab = node(&format!("[http]\nread = ['*.test']\n[limits]\n{limits}"));
    ["hostile", "quiet"].iter().for_each(|name| attach_cgroup(&lab, name, ""));
    lab
}

/// `script` holds on to what it has taken until its input ends.
fn hostile(lab: &Lab, script: &str) -> Running {
    python_worker(
        lab,
        "hostile",
        &format!("{HTTP2}{script}\nprint('done', flush=True)\nsys.stdin.read()"),
    )
    .start()
}

fn fetch(lab: &Lab, sandbox: &str) -> String {
    let fetched = worker(lab, sandbox, &format!("{VERDICT} https://fresh.test/; true")).succeeds();
    fetched.stdout.trim().into()
}

/// The limit is on record, the neighbour is served, and so is the sandbox once it has let go.
#[track_caller]
fn expect_only_it_is_refused(lab: &Lab, flood: Running, limit: &str) {
    assert_eq!(flood.line(), "done");
    let refusal = json!({"sandbox": "hostile", "reason": "limit-reached", "limit": limit});
    eventually("the refusal is on record", || !lab.records(refusal.clone()).is_empty());
    assert!(egress(lab, "logs --denied").contains(&format!("limit-reached: {limit}")));
    assert_eq!(fetch(lab, "quiet"), "200");
    flood.finish();
    eventually("it is served again", || fetch(lab, "hostile") == "200");
    assert!(lab.records(json!({"sandbox": "quiet", "verdict": "deny"})).is_empty());
    assert!(lab.records(json!({"event": "proxy-restart"})).is_empty());
}

#[test]
fn connections_past_the_limit_are_closed_at_once() {
    let lab = two_sandboxes("connections = 20");
    let flood = hostile(
        &lab,
        "held = [tls('a.test') for _ in range(20)]\nprint(tcp('a.test', 443).recv(1))",
    );
    assert_eq!(flood.line(), "b''");
    expect_only_it_is_refused(&lab, flood, "connections");
}

#[test]
fn requests_past_the_limit_get_a_503_that_names_the_key() {
    let lab = two_sandboxes("requests = 5");
    let script = r#"
held = [tcp("a.test", 80) for _ in range(6)]
for stream in held[:5]:
    ask(stream, "GET /events HTTP/1.1\r\nHost: a.test\r\n\r\n")
held[5].sendall(b"GET / HTTP/1.0\r\nHost: a.test\r\n\r\n")
answer = held[5].makefile().read()
print(answer.split()[1], "limits.requests" in answer)"#;
    let flood = hostile(&lab, script);
    assert_eq!([(); 6].map(|()| flood.line()), ["200", "200", "200", "200", "200", "503 True"]);
    expect_only_it_is_refused(&lab, flood, "requests");
}

#[test]
fn downloads_that_are_never_read_cannot_grow_the_proxy_past_the_limit() {
    // With a window of nothing, each stream would hold 2 MiB.
    let over_http2 = r#"
held = [http2("h2.test", struct.pack(">HI", 4, 0)) for _ in range(2)]
for stream in held:
    stream.sendall(b"".join(get(2 * n + 1, "h2.test", "/zeros?100000000") for n in range(250)))"#;
    for script in [UNREAD_DOWNLOADS, over_http2] {
        let lab = two_sandboxes("memory_mib = 16");
        let before = peak_memory(&lab);
        let flood = hostile(&lab, script);
        expect_only_it_is_refused(&lab, flood, "memory_mib");
        // The smallest blocks are not counted, and the allocator rounds the others up.
        assert!(peak_memory(&lab) < before + 16 + 12, "from {before} to {} MiB", peak_memory(&lab));
    }
}

#[test]
fn a_flood_gets_only_its_share_of_the_nodes_memory_and_that_is_given_back() {
    let lab = two_sandboxes("node_memory_mib = 64");
    let (before, idle) = (peak_memory(&lab), heap(&lab));
    let flood = hostile(&lab, UNREAD_DOWNLOADS);
    expect_only_it_is_refused(&lab, flood, "node_memory_mib");
    let grown = peak_memory(&lab) - before;
    assert!((16..32 + 16).contains(&grown), "it grew by {grown} MiB");
    egress(&lab, "detach hostile");
    eventually("the proxy has shrunk", || heap(&lab) < idle + 8);
}

#[test]
fn one_sandbox_cannot_take_all_the_descriptors() {
    let lab = two_sandboxes("");
    lab.sh("egress stop && prlimit --nofile=600 egress start").succeeds();
    let flood =
        hostile(&lab, "held = [tcp('a.test', port) for port in [80, 53] for _ in range(400)]");
    expect_only_it_is_refused(&lab, flood, "descriptors");
}

#[test]
fn a_flood_of_names_does_not_reach_the_resolver_and_cached_ones_are_still_answered() {
    let lab = two_sandboxes("lookups_per_second = 1");
    let script = r#"
asker = udp("")
def code(name):
    asker.sendto(query(name), ("203.0.113.53", 53))
    return asker.recv(512)[3] & 15
print(sum(code(f"n{n}.test") == 0 for n in range(300)))
print({code("n0.test") for _ in range(300)}, code("n299.test"))"#;
    let flood = hostile(&lab, script);
    let answered: usize = flood.line().parse().unwrap();
    assert!(["{0} 5", "{0} 0"].contains(&flood.line().as_str()));
    assert!((4..150).contains(&answered) && lab.resolver.questions().len() <= answered + 1);
    expect_only_it_is_refused(&lab, flood, "lookups_per_second");
}

#[test]
fn a_flood_of_hosts_gets_no_more_certificates_and_known_ones_still_do() {
    let lab = two_sandboxes("certificates_per_second = 1");
    let script = r#"
def is_shown(name):
    try:
        return bool(context.wrap_socket(tcp("a.test", 443), server_hostname=name))
    except OSError:
        return False
print(4 <= sum(is_shown(f"n{n}.test") for n in range(300)) < 150, is_shown("n0.test"))"#;
    let flood = hostile(&lab, script);
    assert_eq!(flood.line(), "True True");
    expect_only_it_is_refused(&lab, flood, "certificates_per_second");
}

#[test]
fn a_storm_of_resets_ends_its_connection() {
    let lab = two_sandboxes("");
    let script = r#"
stream = http2("h2.test")
try:
    stream.sendall(b"".join(get(n, "h2.test", "/") + frame(3, 0, n, struct.pack(">I", 8)) for n in range(1, 20000, 2)))
    while stream.recv(65536):
        pass
except (ConnectionError, ssl.SSLError):
    pass"#;
    expect_only_it_is_refused(&lab, hostile(&lab, script), "resets");
}

#[test]
fn a_hello_that_stalls_or_never_ends_is_cut_off() {
    let lab = two_sandboxes("handshake_seconds = 3");
    let long = r#"
stream = tcp("a.test", 443)
hello = b"\x01\x00\xff\x00" + bytes(40000)
attempt(lambda: [stream.sendall(b"\x16\x03\x01\x03\xe8" + hello[at:at + 1000]) for at in range(0, 40000, 1000)])"#;
    let flood = hostile(&lab, long);
    flood.line();
    expect_only_it_is_refused(&lab, flood, "client_hello");
    let flood = hostile(
        &lab,
        "stream = tcp('a.test', 443)\nstream.sendall(b'\\x16\\x03')\nassert not stream.recv(1)",
    );
    expect_only_it_is_refused(&lab, flood, "handshake_seconds");
}

#[test]
fn a_head_that_is_too_long_gets_a_431_in_either_version() {
    let lab = two_sandboxes("");
    let fetch_with = |bytes: usize, version: &str| {
        let headers = format!(
            "for n in 1 2 3 4; do echo x-$n: $(head -c {} /dev/zero | tr '\\0' a); done",
            bytes / 4
        );
        let script = format!(
            "{headers} | curl -s -o /dev/null -w '%{{http_code}}' {version} -H @- https://h1.test/"
        );
        worker(&lab, "hostile", &script).output().stdout
    };
    assert_eq!([fetch_with(60_000, "--http1.1"), fetch_with(70_000, "--http1.1")], ["200", "431"]);
    let script = r#"
stream = http2("a.test")
field = b"\x00\x01x\x7f\x81\x7d" + b"a" * 16128
head = get(1, "a.test", "/")
stream.sendall(head[:4] + b"\x01" + head[5:] + frame(9, 0, 1, field) * 4 + frame(9, 4, 1, field))
while b"head is too long" not in (got := stream.recv(4096)):
    assert got"#;
    expect_only_it_is_refused(&lab, hostile(&lab, script), "head");
    egress(&lab, "status");
    assert_eq!(lab.decisions(json!({"limit": "head"})), 2);
    // This one is so long that the HTTP/2 library answers it, and the connection serves on.
    let script = r#"
stream = http2("a.test")
field = b"\x00\x01x\x7f\x81\x7d" + b"a" * 16128
head = get(1, "a.test", "/")
stream.sendall(head[:4] + b"\x01" + head[5:] + frame(9, 0, 1, field) * 16 + frame(9, 4, 1, field))
stream.sendall(get(3, "a.test", "/"))
while b"hello from" not in (got := stream.recv(4096)):
    assert got"#;
    assert_eq!(hostile(&lab, script).line(), "done");
    egress(&lab, "status");
    assert_eq!(lab.decisions(json!({"limit": "head"})), 3);
}

#[test]
fn an_idle_connection_is_closed_and_one_with_an_open_request_is_not() {
    let lab = two_sandboxes("idle_seconds = 2");
    let script = r#"
busy = tcp("a.test", 80)
ask(busy, "GET /events HTTP/1.1\r\nHost: a.test\r\n\r\n")
silent, used, slow, multiplexed = tcp("a.test", 443), tcp("a.test", 80), tcp("a.test", 80), http2("a.test")
used.sendall(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
slow.sendall(b"GET / HTTP/1.1\r\nHo")
for stream in [silent, used, slow, multiplexed]:
    while stream.recv(4096):
        pass
print("closed", flush=True)
while b"second" not in (got := busy.recv(4096)):
    assert got"#;
    let job = hostile(&lab, script);
    assert_eq!([job.line(), job.line()], ["200", "closed"]);
    lab.origin.release();
    assert_eq!(job.line(), "done");
    eventually("each is on record", || lab.records(json!({"event": "idle-closed"})).len() >= 4);
    assert!(lab.records(json!({"verdict": "deny"})).is_empty());
}

#[test]
fn a_reload_changes_the_limits_and_a_bad_one_is_named() {
    let lab = two_sandboxes("connections = 1");
    let flood = hostile(&lab, "held = tls('a.test')");
    assert_eq!([flood.line(), fetch(&lab, "hostile")], ["done", "000"]);
    lab.configure("[http]\nread = ['*.test']\n[limits]\nconnections = 0");
    refused(lab.sh("egress reload"), &["egress.toml:4:15", "from 1 to"]);
    lab.configure("[http]\nread = ['*.test']");
    egress(&lab, "reload");
    assert_eq!(fetch(&lab, "hostile"), "200");
}

#[test]
fn a_sandboxs_threads_and_descriptors_go_with_it() {
    let lab = two_sandboxes("");
    let proxy = process(&lab, "egress-proxy").as_raw_nonzero();
    let held = || {
        ["task", "fd"]
            .map(|kind| std::fs::read_dir(format!("/proc/{proxy}/{kind}")).unwrap().count())
    };
    let before = held();
    let parallel = "curl -sfZ --parallel-immediate --http1.1 'https://a.test/[1-20]'";
    lab.run("", parallel).succeeds();
    attach_cgroup(&lab, "third", "");
    worker(&lab, "third", parallel).succeeds();
    egress(&lab, "detach third");
    eventually("they have gone", || held() == before);
}

#[test]
fn a_flood_while_the_proxy_is_away_costs_no_other_sandbox_its_waiting_connections() {
    let lab = two_sandboxes("");
    let proxy = process(&lab, "egress-proxy");
    let script = r#"
request = "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
address = gethostbyname("a.test")
print("resolved", flush=True); input()
eager, silent = tcp(address, 80), tcp(address, 80)
eager.sendall(request.encode())
print("waiting", flush=True); input()
ask(eager, "")
# The proxy gives up on a connection that it cannot place, and this one must outlast that.
import select
assert not select.select([silent], [], [], 4)[0]
ask(silent, request)"#;
    let quiet = python_worker(&lab, "quiet", script).start();
    assert_eq!(quiet.line(), "resolved");
    kill_process(proxy, Signal::STOP).unwrap();
    quiet.say("");
    assert_eq!(quiet.line(), "waiting");
    let flood = r#"
for n in range(40000):
    with socket() as stream:
        stream.setblocking(False); stream.bind((f"127.1.{n // 250}.{n % 250 + 1}", 0))
        stream.connect_ex(("203.0.113.10", 80))"#;
    python_worker(&lab, "hostile", flood).succeeds();
    kill_process(proxy, Signal::CONT).unwrap();
    quiet.say("");
    assert_eq!([quiet.line(), quiet.line()], ["200", "200"]);
}
