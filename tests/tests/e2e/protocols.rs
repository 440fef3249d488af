//! HTTP on both sides of the proxy.

mod compatibility;
mod differential;

use crate::{PRELUDE, VERDICT, expect_verdicts, python};
use egress_lab::{Lab, Pki, Zone, address};
use http::Version;
use serde_json::json;

/// curl's flag, the origin, and the version that the origin must see.
const PAIRS: [(&str, &str, Version); 4] = [
    ("--http1.1", "h1.test", Version::HTTP_11),
    ("--http1.1", "h2.test", Version::HTTP_2),
    ("--http2", "h1.test", Version::HTTP_11),
    ("--http2", "h2.test", Version::HTTP_2),
];

#[test]
fn bodies_arrive_byte_for_byte_between_any_two_versions() {
    let lab = Lab::new();
    let data: Vec<u8> =
        (0..3_000_000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    lab.write("data", &data);
    lab.origin.publish("/data", data.clone());
    for (flag, host, version) in PAIRS {
        let script = format!(
            "curl -s {flag} -w '%{{http_version}}\n' -o got https://{host}/data && cmp got data
             curl -sI {flag} https://{host}/data | grep -i content-length
             curl -s {flag} -b a=1 -T data https://{host}/sized; curl -s {flag} -T - https://{host}/unsized < data"
        );
        let greeting = format!("hello from {host}");
        lab.run("--write '*.test'", &script)
            .prints(&format!("{}\ncontent-length: 3000000\n{greeting}\n{greeting}", &flag[6..]));
        let seen = lab.origin.take();
        assert!(
            seen.iter().all(|seen| seen.version == version && seen.host == host),
            "{flag} {host}"
        );
        assert!(seen[2].body == data && seen[3].body == data);
        assert_eq!(
            (seen[2].header("content-length"), seen[2].header("cookie")),
            (Some("3000000"), Some("a=1"))
        );
    }
    assert_eq!(lab.records(json!({"path": "/unsized", "bytes_out": 3_000_000})).len(), 4);
    assert_eq!(lab.records(json!({"path": "/data", "bytes_in": 3_000_000})).len(), 4);
}

#[test]
fn a_response_streams_and_one_that_breaks_off_is_an_error() {
    let lab = Lab::new();
    for (flag, host, _) in PAIRS {
        let worker = lab
            .run(
                "--read '*'",
                &format!(
                    "curl -sN {flag} https://{host}/events; curl -sN {flag} https://{host}/cut"
                ),
            )
            .start();
        assert_eq!(worker.line(), "first");
        lab.origin.release();
        assert_eq!([worker.line(), worker.line()], ["second", "first"]);
        lab.origin.release();
        assert!(!worker.finish().status.success(), "{flag} {host}");
    }
    assert_eq!(lab.records(json!({"path": "/cut", "error": "http_response_incomplete"})).len(), 4);
}

#[test]
fn a_request_streams_while_its_response_does() {
    let lab = Lab::new();
    let script = r#"
for name in ["h1.test", "h2.test"]:
    stream = tls(name)
    stream.sendall(f"POST /echo HTTP/1.1\r\nHost: {name}\r\nTransfer-Encoding: chunked\r\n\r\n".encode())
    for word in [b"ping", b"pong"]:
        stream.sendall(b"4\r\n" + word + b"\r\n")
        while word not in stream.recv(4096):
            pass
        print(word.decode())
"#;
    python(&lab, "--write '*'", script).prints("ping\npong\nping\npong");
}

#[test]
fn connections_to_an_origin_are_pooled_by_name() {
    let lab = Lab::new();
    for (flag, host, _) in PAIRS {
        let before = lab.origin.connections();
        lab.run("--read '*'", &format!("for n in 1 2 3; do curl -sf {flag} https://{host}/; done; curl -sf {flag} https://other.{host}/")).succeeds();
        let used: Vec<_> = lab.origin.take().iter().map(|seen| seen.connection).collect();
        assert!(
            used[0] > before && used[..3] == [used[0]; 3] && used[3] != used[0],
            "{flag} {host}: {used:?}"
        );
    }
    // Streams that start together share the first connection too. With more memory, a handshake
    // that a busy machine has slowed would get some of them a connection with wide windows.
    lab.configure("[limits]\nmemory_mib = 32");
    let before = lab.origin.connections();
    lab.run("--read '*'", "curl -sf --parallel 'https://h2.test/[1-30]'").succeeds();
    assert_eq!((lab.origin.take().len(), lab.origin.connections() - before), (30, 1));
}

#[test]
fn a_read_survives_a_stale_connection_and_a_write_is_not_sent_twice() {
    let lab = Lab::new();
    let cases = [
        ("https://h1.test/", "200"),
        ("https://h1.test/drop", "200"),
        ("-d x https://h1.test/drop", "502"),
    ];
    expect_verdicts(&lab, "--write '*'", &cases);
    assert_eq!(
        lab.origin.take_lines(),
        ["GET h1.test/", "GET h1.test/drop", "GET h1.test/drop", "POST h1.test/drop"]
    );
}

#[test]
fn an_origin_must_prove_its_name() {
    let lab = Lab::new();
    let answer = lab.run("--read '*'", "curl -ski https://impostor.test/").succeeds().stdout;
    assert!(
        answer.contains("HTTP/2 502") && answer.contains("error=tls_certificate_error"),
        "{answer}"
    );

    lab.write("world.pem", lab.pki.root_pem());
    lab.write("/etc/ssl/certs/ca-certificates.crt", Pki::new().root_pem());
    expect_verdicts(&lab, "--read '*'", &[("https://a.test/", "502")]);
    assert!(lab.origin.take().is_empty());
    lab.run("--read '*'", &format!("{VERDICT} https://a.test/"))
        .env("SSL_CERT_FILE", "/srv/job/world.pem")
        .prints("200");
    lab.write("egress.toml", "[upstream]\nca_files = ['world.pem']");
    expect_verdicts(&lab, "--config egress.toml --read '*'", &[("https://a.test/", "200")]);
}

#[test]
fn trouble_upstream_names_its_cause() {
    let lab = Lab::new();
    lab.resolver.point("closed.test", address::SPARE);
    lab.resolver.set("silent.test", Zone::Silent);
    let script = r"for host in closed.test missing.example silent.test; do
        curl -s -o /dev/null -w '%{http_code} %header{proxy-status}\n' -H Host:$host http://203.0.113.10/; done";
    lab.run("--read '*'", script).prints(
        "502 egress; error=connection_refused
         502 egress; error=dns_error
         504 egress; error=dns_timeout",
    );
    lab.record(json!({"host": "closed.test", "status": 502, "verdict": "allow", "error": "connection_refused"}));
}

#[test]
fn headers_for_one_hop_stay_on_it() {
    let lab = Lab::new();
    let script = "curl -si --http1.1 -H 'Connection: x-hop' -H 'X-Hop: 1' -H 'Proxy-Authorization: x' -H 'X-End: 1' https://a.test/forged";
    let answer = lab.run("--read a.test", script).succeeds().stdout;
    assert!(
        answer.contains("200 OK")
            && !answer.contains("egress-reason")
            && !answer.contains("alt-svc"),
        "{answer}"
    );
    let headers = lab.origin.take().remove(0).headers;
    let mut names: Vec<_> = headers.keys().map(|name| name.as_str()).collect();
    names.sort();
    assert_eq!(names, ["accept", "host", "user-agent", "x-end"]);
}

#[test]
fn a_client_that_is_still_sending_gets_to_read_its_refusal() {
    let lab = Lab::new();
    let script = r#"
import http.client
for name in ["a.test", "impostor.test"]:
    connection = http.client.HTTPSConnection(name)
    connection.request("PUT", "/", bytes(20_000_000))
    print(connection.getresponse().status)
"#;
    python(&lab, "--read a.test --write impostor.test", script).prints("403\n502");
}

#[test]
fn what_is_not_http_goes_nowhere_and_harms_nothing() {
    let lab = Lab::new();
    let script = r#"
import random
random.seed(1)
samples = [b"SSH-2.0-OpenSSH_9.2\r\n", b"\x16\x03\x01\x00\x05hello", b"GET / HTTP/1.1\r\nX: " + b"a" * 1_000_000]
for data in samples + [random.randbytes(300) for _ in range(30)]:
    stream = tcp("a.test", 443)
    try:
        stream.sendall(data)
        stream.shutdown(SHUT_WR)
        while stream.recv(4096):
            pass
    except OSError:
        pass
    udp("").sendto(data[:1000], ("203.0.113.53", 53))
ask(tls("a.test"), "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
"#;
    python(&lab, "--write '*'", script).prints("200");
    assert_eq!(lab.origin.connections(), 1);
    assert!(lab.decisions(json!({"kind": "connect", "reason": "protocol-not-allowed"})) >= 3);
    assert!(lab.records(json!({"event": "proxy-restart"})).is_empty());
}

#[test]
fn a_stream_that_the_origin_turned_away_is_sent_again() {
    let lab = Lab::new();
    expect_verdicts(
        &lab,
        "--write '*'",
        &[("https://h2.test/", "200"), ("-X DELETE https://h2.test/refuse", "200")],
    );
    assert_eq!(lab.origin.take().iter().map(|seen| seen.connection).collect::<Vec<_>>(), [1, 1, 2]);
}

/// Starts a server at `raw.test` that runs `body` with each connection as `peer`, after the head.
fn raw_origin(lab: &Lab, body: &str) -> egress_lab::Running {
    lab.resolver.point("raw.test", address::SPARE);
    let script = format!(
        "{PRELUDE}\nserver = create_server(('{}', 80)); print('up', flush=True)\nwhile True:\n peer = server.accept()[0]; file = peer.makefile('rb')\n while file.readline().strip(): pass\n {body}",
        address::SPARE
    );
    let server = lab.world.sh(r#"exec python3 -c "$1""#).argument(&script).start();
    assert_eq!(server.line(), "up");
    server
}

#[test]
fn an_upload_goes_on_and_is_counted_after_an_early_answer() {
    let script = r#"
stream = tcp("raw.test", 80)
stream.sendall(b"PUT / HTTP/1.1\r\nHost: raw.test\r\nContent-Length: 30000000\r\n\r\n" + bytes(30_000_000))
input()
"#;
    // The second answer is too long to be sent until the worker reads, which it never does.
    for length in [0, 30_000_000] {
        let lab = Lab::new();
        let answer =
            format!(r"b'HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n' + bytes({length})");
        let body = format!(
            "import threading; threading.Thread(target=peer.sendall, args=[{answer}]).start(); print(len(file.read(30_000_000)), flush=True)"
        );
        let (origin, worker) =
            (raw_origin(&lab, &body), python(&lab, "--write raw.test", script).start());
        assert_eq!(origin.line(), "30000000");
        worker.finish();
        lab.record(json!({"host": "raw.test", "status": 200, "bytes_out": 30_000_000}));
    }
}

#[test]
fn a_sloppy_origin_that_closes_without_notice_still_works() {
    let lab = Lab::new();
    let head = r"b'HTTP/1.1 200 OK\r\nFolded: a\r\n b\r\nSpaced : c\r\nContent-Length: 3, 3\r\n' + b'Many: x\r\n' * 150";
    let origin = raw_origin(
        &lab,
        &format!(
            r"peer.sendall({head} + b'\r\nok\n'); file.close(); peer.close(); print('closed', flush=True)"
        ),
    );
    let worker = lab
        .run("--write raw.test", "while read method; do curl -s -X $method http://raw.test/; done")
        .start();
    for method in ["GET", "POST", "GET"] {
        worker.say(method);
        assert_eq!([worker.line(), origin.line()], ["ok", "closed"]);
    }
}
