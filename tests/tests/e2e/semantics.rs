//! What HTTP promises beyond a body that arrives, against servers that show every byte.

use crate::{VERDICT, credentials::lab_with_token, expect_verdicts, python, python_server};
use egress_lab::{Lab, Running};
use serde_json::json;

/// `converse(stream, head)` answers each request's head on port 80 of `raw.test`.
fn raw_origin(lab: &Lab, converse: &str) -> Running {
    lab.certify("raw.test");
    let script = format!(
        r#"
import threading
def converse(stream, head):
{converse}
def serve(stream):
    with stream, stream.makefile("rb", 0) as lines:
        while head := b"".join(iter(lambda: lines.readline() or b"\r\n", b"\r\n")).decode():
            if converse(stream, head):
                return
listener = create_server(("203.0.113.20", 80))
print("up")
while True:
    threading.Thread(target=serve, args=[listener.accept()[0]]).start()
"#
    );
    python_server(lab, &script)
}

#[test]
fn pipelined_requests_keep_their_order_case_and_lengths() {
    let lab = lab_with_token("hosts = ['other.test']");
    let origin = raw_origin(
        &lab,
        r#"
    print(*[line for line in head.split("\r\n") if line.lower().startswith(("x-", "range", "content-", "transfer-"))])
    stream.recv(2 if "POST" in head else 0)
    stream.sendall(b"HTTP/1.1 " + {
        "/head": b"200 OK\r\nContent-Length: 99\r\n\r\n",
        "/empty": b"204 No Content\r\nX-mIxEd: a\r\n\r\n",
        "/same": b"304 Not Modified\r\nETag: 1\r\n\r\n",
        "/part": b"206 Partial Content\r\nContent-Range: bytes 1-2/9\r\nContent-Length: 2\r\n\r\nbc",
    }[head.split()[1]])"#,
    );
    let script = r#"
stream = tcp("raw.test", 80)
requests = [("HEAD /head", "X-oDd: 1", ""), ("POST /empty", "Content-Length: 2", "hi"), ("GET /same", "x-low: 1", ""), ("GET /part", "Range: bytes=1-2", "")]
stream.sendall("".join(f"{line} HTTP/1.1\r\nHost: raw.test\r\n{field}\r\n\r\n{body}" for line, field, body in requests).encode())
got = b""
while not got.endswith(b"bc"):
    got += stream.recv(4096)
print(got.decode().replace("\r\n", "|"))
"#;
    python(&lab, "--write raw.test", script).prints(
        "HTTP/1.1 200 OK|Content-Length: 99||HTTP/1.1 204 No Content|X-mIxEd: a||HTTP/1.1 304 Not Modified|ETag: 1||\
         HTTP/1.1 206 Partial Content|Content-Range: bytes 1-2/9|Content-Length: 2||bc",
    );
    assert_eq!(
        [(); 4].map(|()| origin.line()),
        ["X-oDd: 1", "Content-Length: 2", "x-low: 1", "Range: bytes=1-2"]
    );
}

#[test]
fn a_client_that_is_refused_before_its_body_is_told_not_to_use_the_connection_again() {
    let lab = Lab::new();
    let script = "for expect in 100-continue ''; do curl -s -o /dev/null -d body -H \"Expect: $expect\" -w '%{http_code} %header{connection}\\n' http://a.test/; done";
    lab.run("--read a.test", script).prints("403 close\n403");
}

#[test]
fn the_origin_decides_whether_a_client_that_expects_continue_sends_its_body() {
    let lab = lab_with_token("hosts = ['other.test']");
    let _origin = raw_origin(
        &lab,
        r#"
    if "/no" in head:
        return stream.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
    if "/yes" in head:
        stream.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    stream.recv(4, MSG_WAITALL)
    stream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")"#,
    );
    let script = r"for path in no yes silent; do
        curl -s -d body -H 'Expect: 100-continue' --expect100-timeout 80 -w '%{http_code} %{size_upload}\n' http://raw.test/$path; done";
    lab.run("--write raw.test", script).prints("413 0\n200 4\n200 4");
}

#[test]
fn a_client_that_hangs_up_cancels_its_request() {
    let lab = Lab::new();
    let origin = raw_origin(
        &lab,
        r#"
    if "/body" in head:
        stream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nsome")
    print("asked")
    try:
        print("closed" if stream.recv(1) == b"" else "more")
    except ConnectionResetError:
        # The proxy had not read the answer yet.
        print("closed")"#,
    );
    for target in ["--http1.1 http://raw.test/head", "--http1.1 http://raw.test/body"] {
        let worker = lab
            .run("--read raw.test", &format!("curl -s {target} & read line; kill $!; cat"))
            .start();
        assert_eq!(origin.line(), "asked");
        worker.say("");
        assert_eq!(origin.line(), "closed");
        worker.finish();
    }
    let worker = lab
        .run("--read h2.test", "curl -sN https://h2.test/events & read line; kill $!; cat")
        .start();
    assert_eq!(worker.line(), "first");
    worker.say("");
    egress_lab::eventually("the stream is over", || {
        !lab.records(json!({"path": "/events"})).is_empty()
    });
    worker.finish();
}

#[test]
fn a_write_after_the_origin_closed_an_idle_connection_goes_on_a_new_one() {
    let lab = Lab::new();
    let origin = raw_origin(
        &lab,
        r#"
    stream.recv(1)
    stream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    input()
    stream.shutdown(SHUT_RDWR)
    print("closed")
    return True"#,
    );
    let worker = lab
        .run(
            "--write raw.test",
            &format!("while read line; do {VERDICT} -d x http://raw.test/; done"),
        )
        .start();
    for _ in 0..20 {
        worker.say("");
        assert_eq!(worker.line(), "200");
        origin.say("");
        assert_eq!(origin.line(), "closed");
    }
    worker.finish();
}

#[test]
fn ambiguous_framing_is_refused() {
    let lab = Lab::new();
    let script = r#"
good = "POST /good HTTP/1.1\r\nHost: a.test\r\nContent-Length: 22\r\n\r\ncontent-length: 1\r\n\r\n."
for fields in ["Content-Length: 5\r\nTransfer-Encoding: chunked", "Transfer-Encoding: chunked\r\ncontent-length: 5",
        "Content-Length: 5\r\nContent-Length: 6", "Content-Length: +5", "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding : chunked", "X-A: b\r\n Transfer-Encoding: chunked"]:
    stream = tls("a.test")
    stream.sendall(good.encode())
    stream.recv(4096)
    ask(stream, f"POST /bad HTTP/1.1\r\nHost: a.test\r\n{fields}\r\n\r\n0\r\n\r\n")
ask(tls("a.test"), "POST /good HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n11\r\ncontent-length: 1\r\n0\r\n\r\n")
"#;
    let answers = python(&lab, "--write a.test", script).succeeds().stdout;
    assert_eq!(
        answers.lines().map(|line| &line[..3]).collect::<Vec<_>>(),
        [&["400"; 7][..], &["200"]].concat()
    );
    assert_eq!(lab.origin.take_lines(), ["POST a.test/good"; 8]);
}

#[test]
fn an_event_of_any_type_arrives_before_the_next_is_sent() {
    let lab = lab_with_token("hosts = ['h1.test', 'h2.test']");
    for (kind, event) in [
        ("application/x-ndjson", "{}\n"),
        ("application/json", "[{}"),
        ("text/plain", "a word"),
        ("application/octet-stream", "\0x"),
    ] {
        lab.origin.stream("/stream", kind, [event, "end"].map(String::from));
        for host in ["h1.test", "h2.test", "unguarded.test"] {
            let script = format!(
                r#"curl -sN https://{host}/stream | (dd bs=1 count={} of=/dev/null 2>&1 | head -n 1; cat)"#,
                event.len()
            );
            let worker = lab.run("--read '*'", &script).start();
            assert_eq!(worker.line(), format!("{}+0 records in", event.len()));
            lab.origin.release();
            assert_eq!(worker.finish().stdout, "end");
        }
    }
}

#[test]
fn dns_over_https_needs_its_host_named_and_no_other_upgrade_passes() {
    let lab = Lab::new();
    let lookups = [
        "https://doh.test/dns-query",
        "https://doh.test/any?dns=q80BAAABAAAAAAAAAWEEdGVzdAAAAQAB",
        "https://doh.test/resolve?name=a.test",
        "-H 'Accept: application/DNS-json' https://doh.test/any",
    ];
    expect_verdicts(&lab, "--read '*'", &lookups.map(|lookup| (lookup, "403 dns-over-https")));
    expect_verdicts(
        &lab,
        "--read '*'",
        &[("'https://doh.test/zones?dns=example.com&name=a'", "200")],
    );
    expect_verdicts(&lab, "--read '*' --read doh.test", &lookups.map(|lookup| (lookup, "200")));
    lab.origin.take();
    expect_verdicts(
        &lab,
        "--write a.test",
        &[("--http1.1 -H 'Connection: upgrade' -H 'Upgrade: SPDY/3.1' https://a.test/", "200")],
    );
    assert_eq!(lab.origin.take()[0].header("upgrade"), None);
}

#[test]
fn a_connection_that_pauses_at_any_point_loses_nothing() {
    let lab = Lab::new();
    lab.origin.publish("/large", vec![b'x'; 8 << 20]);
    let script = r#"
import http.client, socket, ssl, time
def status(stream):
    response = http.client.HTTPResponse(stream)
    response.begin()
    return response.status, len(response.read())
plain = socket.create_connection(("a.test", 80))
secure = ssl.create_default_context().wrap_socket(socket.create_connection(("a.test", 443)), server_hostname="a.test")
for stream in plain, secure:
    seen = []
    for request in [b"POST / HTTP/1.1\r\nHost: a.test\r\nContent-Length: 4\r\n\r\nbody", b"GET /large HTTP/1.1\r\nHost: a.test\r\n\r\n"]:
        for cut in 0, 5, len(request) - 5, len(request) - 2:
            for part in request[:cut], request[cut:]:
                stream.sendall(part)
                time.sleep(0.05)
            seen.append(status(stream))
    print(*sorted(set(seen)), len(seen))
"#;
    python(&lab, "--write a.test", script).prints(&"(200, 18) (200, 8388608) 8\n".repeat(2));
    assert_eq!(lab.origin.take().iter().filter(|seen| seen.body == "body").count(), 8);
}

#[test]
fn a_refusal_that_says_close_closes() {
    let script = r#"
import socket
stream = socket.create_connection(("a.test", 80))
stream.sendall(b"POST / HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\nbody")
print(b"HTTP/1.1 403" in stream.makefile("rb").read())
"#;
    python(&Lab::new(), "--read a.test", script).prints("True");
}

#[test]
fn a_whole_url_with_no_path_asks_for_the_root() {
    let lab = Lab::new();
    let script = r#"
for target in ["http://a.test", "http://a.test?x=1", "http://a.test#part"]:
    ask(tcp("a.test", 80), f"GET {target} HTTP/1.1\r\nHost: a.test\r\n\r\n")"#;
    python(&lab, "--read a.test", script).prints("200\n200\n200");
    assert_eq!(lab.origin.take_lines(), ["GET a.test/", "GET a.test/?x=1", "GET a.test/"]);
}
