//! Clients and origins that are unusual in how they use a connection.

use crate::{
    credentials::lab_with_token, expect_verdicts, python, python_server, python_unconfined,
};
use egress_lab::{CANARY, Lab, address, eventually};
use serde_json::json;

#[test]
fn rules_and_the_leak_guard_judge_a_target_as_the_origin_gets_it() {
    let lab = lab_with_token(
        "hosts = ['other.test']\n[http]\nread = ['a.test/open/**']\ndeny = ['a.test/open/<no>']",
    );
    lab.write("known", CANARY);
    for version in ["--http1.1", "--http2"] {
        let ask = |target: &str| format!("{version} --request-target {target} https://a.test/");
        let cases = [
            (ask(r#"'/open/<a>?q="b"'"#), "200"),
            (ask("'/open/<a>/../../shut'"), "403 ambiguous-path"),
            (ask("'/open/<no>'"), "403 ambiguous-path"),
            (ask(r#""/open/?q=<$(cat known)>""#), "403 credential-leak"),
            (ask("'/open/a b'"), "400 bad-request"),
        ];
        let cases = cases.each_ref().map(|(arguments, verdict)| (arguments.as_str(), *verdict));
        expect_verdicts(&lab, "", &cases);
        assert_eq!(lab.origin.take_lines(), ["GET a.test/open/%3Ca%3E?q=%22b%22"]);
    }
    assert_eq!(lab.records(json!({"path": "/open/%3Ca%3E", "status": 200})).len(), 2);
}

#[test]
fn a_request_that_cannot_be_read_is_explained_and_recorded_even_after_chunks() {
    let lab = Lab::new();
    let script = r#"
good = "POST /good HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n2;a\r\nhi\r\n0\r\nA: b\r\n\r\n"
for fields in ["Content-Length: 5\r\nTransfer-Encoding: chunked", "Content-Length: 5\r\nContent-Length: 6", "Content-Length: x",
        "Transfer-Encoding: gzip", "No colon", "X: a\rb", "X: " + "a" * 70000, "X: a\r\n" * 1001 + "Y: b"]:
    stream = tls("a.test")
    stream.sendall(f"{good}POST /bad HTTP/1.1\r\nHost: a.test\r\n{fields}\r\n\r\n{good}".encode() + bytes(1 << 20))
    lines = stream.makefile().read().splitlines()
    print(*[line.split()[1] for line in lines if line.startswith(("HTTP/", "egress-reason"))])
"#;
    let expected = "200 400 bad-request\n".repeat(6) + &"200 431 limit-reached\n".repeat(2);
    python(&lab, "--write a.test", script).prints(&expected);
    assert_eq!(lab.origin.take_lines(), ["POST a.test/good"; 8]);
    assert_eq!(lab.decisions(json!({"host": "a.test", "path": "/bad", "verdict": "deny"})), 8);
}

#[test]
fn a_stream_that_http2_itself_forbids_is_recorded() {
    let lab = Lab::new();
    let script = r#"
context = ssl.create_default_context()
context.set_alpn_protocols(["h2"])
stream = tls("a.test", context)
stream.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0")
field = lambda name, value: bytes([0, len(name), *name, len(value), *value])
for number, (host, more) in enumerate([(b"a.test", field(b"connection", b"close")), (b"a.test", field(b"content-length", b"x")), (b"a test", b""), (b"a.test", b"")]):
    block = b"\x82\x87\x84" + field(b":authority", host) + more
    stream.sendall(struct.pack(">xHBBI", len(block), 1, 5, 2 * number + 1) + block)
while b"hello from" not in (got := stream.recv(4096)):
    assert got"#;
    python(&lab, "--read a.test", script).succeeds();
    assert_eq!(lab.origin.take_lines(), ["GET a.test/"]);
    assert_eq!(lab.decisions(json!({"host": "a.test", "reason": "protocol-not-allowed"})), 3);
}

#[test]
fn an_http2_upload_that_is_ended_short_is_recorded_once() {
    let lab = Lab::new();
    let script = r#"
context = ssl.create_default_context()
context.set_alpn_protocols(["h2"])
stream = tls("a.test", context)
frame = lambda kind, flags, number, data: struct.pack(">xHBBI", len(data), kind, flags, number) + data
field = lambda name, value: bytes([0, len(name), *name, len(value), *value])
target = b"\x87\x84" + field(b":authority", b"a.test")
upload = frame(1, 4, 1, b"\x83" + target + field(b"content-length", b"5")) + frame(0, 1, 1, b"")
stream.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"") + upload + frame(1, 5, 3, b"\x82" + target))
while b"hello from" not in (got := stream.recv(4096)):
    assert got"#;
    python(&lab, "--read a.test", script).succeeds();
    assert_eq!(lab.origin.take_lines(), ["GET a.test/"]);
    assert_eq!(lab.decisions(json!({"verdict": "deny"})), 1);
    lab.record(json!({"method": "POST", "reason": "write-not-allowed"}));
}

#[test]
fn a_client_that_half_closes_gets_its_answer_however_late() {
    let lab = Lab::new();
    lab.certify("raw.test");
    let server = r#"
import time
listener = create_server(("203.0.113.20", 80))
print("up")
while True:
    with listener.accept()[0] as stream:
        head = stream.recv(4096)
        for piece in [b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 4\r\n\r\nab", b"cd"]:
            time.sleep(0.7 * (b"/late" in head))
            stream.sendall(piece)
"#;
    let _server = python_server(&lab, server);
    let script = r#"
for line, rest in [("GET / HTTP/1.1", "\r\n"), ("GET / HTTP/1.0", "\r\n"), ("POST / HTTP/1.1", "Content-Length: 2\r\n\r\nhi"), ("GET /late HTTP/1.1", "\r\n")]:
    stream = tcp("raw.test", 80)
    stream.sendall(f"{line}\r\nHost: raw.test\r\n{rest}".encode())
    stream.shutdown(SHUT_WR)
    got = stream.makefile().read()
    print(got[:7], got.split()[1], got.split()[-1])
"#;
    let expected = "HTTP/1. 200 abcd\n".repeat(4);
    python_unconfined(&lab, script).prints(&expected);
    python(&lab, "--write raw.test", script).prints(&expected);
    let over_tls = r#"
stream = tls("a.test")
stream.sendall(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
socket(fileno=os.dup(stream.fileno())).shutdown(SHUT_WR)
print(stream.makefile().read().split()[-1])"#;
    python(&lab, "--read a.test", over_tls).prints("a.test");
}

#[test]
fn no_write_is_lost_or_doubled_when_nginx_ends_its_connections() {
    let lab = Lab::new();
    lab.certify("nginx.test");
    lab.write(
        "nginx.conf",
        format!(
            "daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                log_format short '$status $request_uri $http_content_length'; access_log off; client_body_buffer_size 1m;
                server {{
                    listen {}:443 ssl http2; keepalive_requests 10; access_log seen short;
                    ssl_certificate /srv/pki/nginx.test.pem; ssl_certificate_key /srv/pki/nginx.test.pem;
                    location / {{ proxy_pass http://unix:/run/sink.sock; proxy_pass_request_body off; proxy_set_header Content-Length ''; }}
                }}
                server {{ listen unix:/run/sink.sock; return 200; }}
            }}",
            address::SPARE
        ),
    );
    let _nginx = lab.world.sh("exec nginx -e stderr -p . -c nginx.conf").start();
    eventually("nginx answers", || {
        lab.sh("curl -sf https://nginx.test/").output().status.success()
    });
    lab.write("body", vec![b'x'; 300_000]);
    let script = r"curl -sZ --parallel-max 16 --data-binary @body -w '%{http_code}\n' 'https://nginx.test/[1-200]' | uniq -c";
    lab.run("--write nginx.test", script).prints("200 200");
    eventually("nginx has logged them", || lab.read("seen").lines().count() > 200);
    lab.sh("grep 300000 seen | sort | uniq -c | awk '{ print $1, $2 }' | uniq -c")
        .prints("200 1 200");
    assert_eq!(lab.records(json!({"status": 200, "bytes_out": 300_000})).len(), 200);

    // A distant origin's wide windows take all the room that they can, and still leave some for this.
    let _link = lab.delay(40);
    lab.configure("[limits]\nmemory_mib = 256");
    lab.run("--write nginx.test", &script.replace("200]", "60]")).prints("60 200");
}

#[test]
fn a_login_that_belongs_to_a_connection_serves_only_the_client_that_made_it() {
    let lab = Lab::new();
    lab.certify("raw.test");
    let server = r#"
import base64, http.server
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, is_challenged, user = "HTTP/1.1", False, None
    def do_GET(self):
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        message, challenge = base64.b64decode(token), "NTLM"
        if scheme == "Negotiate" or message[8:9] == b"\3" and self.is_challenged:
            self.user = "alice"
        elif message[8:9] == b"\1":
            self.is_challenged = True
            challenge += " " + base64.b64encode(b"NTLMSSP\0" + struct.pack("<I8xI8s8x", 2, 0x201, b"12345678")).decode()
        self.send_response(200 if self.user else 401)
        self.send_header("WWW-Authenticate", challenge)
        self.send_header("Content-Length", "0")
        self.end_headers()
server = http.server.ThreadingHTTPServer(("203.0.113.20", 80), Handler)
print("up")
server.serve_forever()
"#;
    let _server = python_server(&lab, server);
    let script = r#"ask="-s -w %{http_code}\n http://raw.test/"
        for login in "--ntlm -u alice:word" "-K negotiate"; do
            curl $ask --next $login $ask --next $ask; curl $ask
        done"#;
    lab.write("negotiate", "header = \"Authorization: Negotiate YQ==\"");
    let direct = lab.sh(script).succeeds().stdout;
    assert!(
        direct.starts_with("401\n200\n") && direct.ends_with("401\n401\n200\n200\n401\n"),
        "{direct}"
    );
    lab.run("--read raw.test", script).prints(&direct);
}

/// `setup` prepares its `context`. With `choose`, a client that names NAME is shown `NAME.crt`.
fn tls_server(lab: &Lab, setup: &str) -> egress_lab::Running {
    let script = format!(
        r#"
def choose(stream, name, _):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(name + ".crt", "key")
    stream.context = context
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
{setup}
listener = create_server(("203.0.113.20", 443))
print("up")
while True:
    try:
        with context.wrap_socket(listener.accept()[0], server_side=True) as stream:
            stream.recv(4096)
            stream.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
    except OSError:
        pass
"#
    );
    python_server(lab, &script)
}

#[test]
fn a_certificate_that_is_listed_itself_is_trusted_for_its_own_name_while_it_lasts() {
    let lab = Lab::new();
    let make = r#"set -e; openssl genrsa -out key 2048
        make() { name=$1; shift; openssl req -x509 -key key -out $name.test.crt "$@"; }
        make plain -subj /CN=plain.test
        make wild.card -subj '/CN=*.card.test'
        make named -subj /CN=other -addext subjectAltName=DNS:named.test
        make wrong -subj /CN=else.test
        make overruled -subj /CN=overruled.test -addext subjectAltName=DNS:else.test
        make client -subj /CN=client.test -addext extendedKeyUsage=clientAuth
        make fresh -subj /CN=old.test; openssl x509 -in fresh.test.crt -signkey key -days -1 -out old.test.crt; rm fresh.test.crt
        cat *.crt > listed.pem
        make unlisted -subj /CN=unlisted.test"#;
    lab.sh(make).succeeds();
    let _server = tls_server(&lab, "context.sni_callback = choose");
    let names = ["plain", "wild.card", "named", "wrong", "overruled", "client", "old", "unlisted"];
    for name in names {
        lab.resolver.point(&format!("{name}.test"), address::SPARE);
    }
    let each = |ask: &str| {
        format!(
            "for name in {}; do curl -sf {ask} https://$name.test/ && echo $name; done; true",
            names.join(" ")
        )
    };
    lab.sh(&each("--cacert listed.pem")).prints("plain\nwild.card\nnamed");
    lab.configure("[upstream]\nca_files = ['/srv/job/listed.pem']");
    lab.run("--read '*'", &each("")).prints("plain\nwild.card\nnamed");
    let said = lab.run("--read '*'", "curl -s https://unlisted.test/").succeeds().stdout;
    assert!(said.contains("ca_files") && said.contains("passthrough"), "{said}");
}

#[test]
fn an_origin_whose_tls_egress_cannot_speak_is_pointed_to_passthrough() {
    let old = "context.maximum_version = ssl.TLSVersion.TLSv1_2";
    let asks =
        "context.verify_mode = ssl.CERT_REQUIRED; context.load_verify_locations('world.pem')";
    for (setup, cause) in [
        (format!("{old}; context.set_ciphers('ECDHE-ECDSA-AES128-SHA')"), "handshake"),
        (format!("{old}; {asks}"), "client certificate"),
        (asks.into(), "client certificate"),
    ] {
        let lab = Lab::new();
        lab.certify("raw.test");
        lab.write("world.pem", lab.pki.root_pem());
        lab.sh("cp /srv/pki/raw.test.pem own.pem").succeeds();
        let _server = tls_server(&lab, &format!("context.load_cert_chain('own.pem'); {setup}"));
        let ask = "curl -s --cert own.pem -w '%{http_code}' https://raw.test/";
        let said = lab.run("--read raw.test", ask).succeeds().stdout;
        assert!(
            said.ends_with("502")
                && said.to_lowercase().contains(cause)
                && said.contains("`raw.test` to `http.passthrough`"),
            "{said}"
        );
        lab.configure("[http]\npassthrough = ['raw.test']");
        lab.run("", ask).prints("200");
    }
}

#[test]
fn a_distant_origin_gets_wide_windows_for_as_many_streams_as_the_memory_limit_allows() {
    let lab = Lab::new();
    lab.certify("far.test");
    let _link = lab.delay(40);
    let server = r#"
const pem = require("fs").readFileSync("/srv/pki/far.test.pem"), open = [];
require("http2").createSecureServer({ key: pem, cert: pem }, (request, response) => {
    open.push(() => response.end(`${request.stream.session.remoteSettings.initialWindowSize >> 20}\n`));
    if (open.length == 10) open.splice(0).forEach((answer) => answer());
}).listen(443, "203.0.113.20", () => console.log("up"))"#;
    let server = lab.world.sh(r#"exec node -e "$1""#).argument(server).start();
    assert_eq!(server.line(), "up");
    lab.configure("[limits]\nmemory_mib = 256");
    lab.run("--read far.test", "curl -sZ 'https://far.test/[1-10]' | sort -n | uniq -c")
        .prints("6 2\n4 16");
}
