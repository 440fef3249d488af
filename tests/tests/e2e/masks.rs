//! The response guard.

use crate::{credentials::lab_with_token, python};
use base64::prelude::*;
use bytes::Bytes;
use egress_lab::{Answer, CANARY, Lab, answer};
use http::{HeaderMap, Response};
use serde_json::json;

const HOSTS: &str = "hosts = ['h1.test', 'h2.test']";
const CURL: &str = r#"curl -sS -H "Authorization: $TOKEN""#;

fn mask() -> String {
    "*".repeat(CANARY.len())
}

fn with(mut answer: Answer, name: &'static str, value: &str) -> Answer {
    answer.headers_mut().insert(name, value.parse().unwrap());
    answer
}

fn packed(lab: &Lab, program: &str, text: &str) -> Bytes {
    lab.write("/tmp/text", text);
    lab.sh(&format!("{program} < /tmp/text > /tmp/packed; rm /tmp/text")).succeeds();
    std::fs::read(lab.path("/tmp/packed")).unwrap().into()
}

#[test]
fn an_echoed_key_is_masked_in_headers_bodies_and_trailers() {
    let lab = lab_with_token(HOSTS);
    lab.origin.on("/whole", |seen| {
        let key = seen.header("authorization").unwrap();
        let mut answer = with(answer(401, format!("bad key {key}")), "x-key", &format!("<{key}>"));
        answer.extensions_mut().insert(hyper::ext::ReasonPhrase::try_from(key.to_owned()).unwrap());
        answer
    });
    lab.origin.on("/bytes", |seen| {
        let key = seen.headers["authorization"].clone();
        let mut answer =
            Response::new(key.as_bytes().chunks(1).map(Bytes::copy_from_slice).collect());
        answer.extensions_mut().insert(HeaderMap::from_iter([("x-key".parse().unwrap(), key)]));
        with(with(answer, "content-type", "application/json"), "trailer", "x-key")
    });
    for flags in ["--http1.1 https://h1.test", "https://h1.test", "https://h2.test"] {
        let shown = lab
            .run(
                "",
                &format!(
                    "{CURL} -i {flags}/whole; echo; {CURL} -i -H 'TE: trailers' {flags}/bytes"
                ),
            )
            .succeeds()
            .stdout;
        for part in [
            format!("x-key: <{}>", mask()),
            format!("bad key {}\n", mask()),
            format!("\r\n\r\n{}", mask()),
        ] {
            assert!(shown.contains(&part), "{flags}: {shown}");
        }
    }
    // On a path of that host which the key does not go to.
    lab.configure("[credentials.TOKEN]\nhosts = ['h1.test/whole']\nsource.file = 'ci.token'");
    lab.origin.publish("/logs", CANARY);
    lab.run("--read h1.test", "curl -s https://h1.test/logs").prints(&mask());
    // The header as the origin got it, where the key is inside Base64.
    let shown = lab.run("", r#"curl -s -u "me:$TOKEN" https://h1.test/whole"#).succeeds().stdout;
    assert_eq!(
        shown.len(),
        "bad key Basic ".len() + BASE64_STANDARD.encode(format!("me:{CANARY}")).len()
    );
    lab.record(json!({"path": "/bytes", "masked": true, "credential": "TOKEN"}));
}

#[test]
fn a_compressed_echo_is_masked_and_a_clean_body_is_unchanged() {
    let lab = lab_with_token(HOSTS);
    let noise = lab.sh("head -c 2M /dev/urandom | base64").succeeds().stdout;
    for (coding, program) in [("gzip", "gzip"), ("br", "brotli -q 3"), ("zstd", "zstd")] {
        for (size, before) in [("small", ""), ("large", &noise)] {
            for (path, word) in [("echo", CANARY), ("clean", "nothing")] {
                let body = packed(&lab, program, &format!("{before}key {word}\n"));
                lab.write(&format!("{path}.{size}"), &body);
                let pieces: Vec<_> =
                    body.chunks(body.len() / 7 + 1).map(Bytes::copy_from_slice).collect();
                lab.origin.on(&format!("/{path}/{size}"), move |seen| {
                    match seen.target.ends_with("?stream") {
                        true => with(Response::new(pieces.clone()), "content-encoding", coding),
                        false => with(answer(200, body.clone()), "content-encoding", coding),
                    }
                });
            }
        }
        let script = format!(
            "for path in small large small?stream large?stream; do {CURL} --compressed https://h1.test/echo/$path | tail -n 1; done
            for size in small large; do {CURL} https://h2.test/clean/$size | cmp - clean.$size && echo same; done
            {CURL} https://h2.test/echo/large -o cut || echo broken off"
        );
        lab.run("", &script)
            .prints(&(format!("key {}\n", mask()).repeat(4) + "same\nsame\nbroken off"));
        lab.sh(&format!("{} -d < cut | tail -n 1; true", program.split(' ').next().unwrap()))
            .succeeds();
    }
}

#[test]
fn an_origin_is_offered_only_codings_that_can_be_read() {
    let lab = lab_with_token(HOSTS);
    lab.origin.on("/odd", |_| with(answer(200, "?"), "content-encoding", "compress"));
    let script =
        format!("{CURL} -H 'Accept-Encoding: compress, gzip;q=0.5, *' https://h1.test/odd");
    assert!(lab.run("", &script).succeeds().stdout.contains("cannot be searched"));
    assert_eq!(lab.origin.take()[0].header("accept-encoding"), Some("gzip;q=0.5, identity"));
}

#[test]
fn each_event_arrives_before_the_next_is_sent() {
    let lab = lab_with_token(&format!("{HOSTS}\nwrite = true"));
    for flags in ["--http1.1 https://h1.test", "https://h2.test"] {
        let stream = lab.run("", &format!("{CURL} -N {flags}/events")).start();
        assert_eq!(stream.line(), "first");
        lab.origin.release();
        assert_eq!(stream.finish().stdout, "second\n");
    }
    // A gRPC message ends where its header says, even within a word.
    let script = r#"
stream = tls("h2.test")
head = "POST /echo HTTP/1.1\r\nHost: h2.test\r\nTransfer-Encoding: chunked\r\nContent-Type: application/grpc\r\n"
stream.sendall(f"{head}Authorization: {os.environ['TOKEN']}\r\n\r\n".encode())
for word in [b"ping", b"pong"]:
    stream.sendall(b"9\r\n\0\0\0\0\4" + word + b"\r\n")
    while word not in stream.recv(4096):
        pass
    print(word.decode())
"#;
    python(&lab, "", script).prints("ping\npong");
}
