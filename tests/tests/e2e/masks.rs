//! The response guard.

use crate::{credentials::lab_with_token, python};
use base64::prelude::*;
use bytes::Bytes;
use egress_lab::{Answer, CANARY, Lab, Running, WORKSPACE, address, answer, eventually};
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
    let noise = lab.sh("head -c 5M /dev/urandom | base64").succeeds().stdout;
    for (coding, program) in [("gzip", "gzip -1"), ("br", "brotli -q 1"), ("zstd", "zstd")] {
        for (size, before) in [("small", ""), ("large", &noise)] {
            for (path, word) in [("echo", CANARY), ("clean", "nothing")] {
                let body = packed(&lab, program, &format!("{before}key {word}\n"));
                lab.write(&format!("{path}.{size}"), &body);
                let pieces: Vec<_> =
                    body.chunks(body.len() / 7 + 1).map(Bytes::copy_from_slice).collect();
                lab.origin.on(&format!("/{path}/{size}"), move |seen| {
                    if seen.target.ends_with("?stream") {
                        with(Response::new(pieces.clone()), "content-encoding", coding)
                    } else {
                        with(answer(200, body.clone()), "content-encoding", coding)
                    }
                });
            }
        }
        let script = format!(
            "for path in small small?stream; do {CURL} --compressed https://h1.test/echo/$path; done
            for path in small large small?stream large?stream; do for offer in identity {coding}; do
                {CURL} -H \"Accept-Encoding: $offer\" https://h2.test/clean/$path | cmp - clean.${{path%\\?*}}
            done; done
            {CURL} https://h2.test/echo/large -o cut || echo broken off"
        );
        lab.run("", &format!("set -e; {script}"))
            .prints(&(format!("key {}\n", mask()).repeat(2) + "broken off"));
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

/// nginx with its defaults, serving the workspace's `www` as the credential's host `files.test`.
fn lab_with_nginx(files: &str) -> (Lab, Running) {
    let lab = lab_with_token("hosts = ['files.test']");
    lab.certify("files.test");
    let config = format!(
        "daemon off; master_process off; pid /tmp/nginx.pid; events {{}}
        http {{ log_format bytes $body_bytes_sent; access_log {WORKSPACE}/sent bytes;
             default_type application/octet-stream; root {WORKSPACE}/www;
            client_body_temp_path /tmp/nginx; proxy_temp_path /tmp/nginx; fastcgi_temp_path /tmp/nginx;
            uwsgi_temp_path /tmp/nginx; scgi_temp_path /tmp/nginx;
            server {{ listen {}:443 ssl http2;
                ssl_certificate /srv/pki/files.test.pem; ssl_certificate_key /srv/pki/files.test.pem;
                location /stored {{ add_header Content-Encoding gzip; }} }} }}",
        address::SPARE
    );
    lab.write("nginx.conf", config);
    lab.sh(&format!("set -e; mkdir -p www/stored; cd www; {files}")).env("KEY", CANARY).succeeds();
    let nginx = lab.world.sh(&format!("exec nginx -e stderr -c {WORKSPACE}/nginx.conf")).start();
    eventually("nginx answers", || lab.sh("curl -s https://files.test/").output().status.success());
    (lab, nginx)
}

#[test]
fn no_range_shows_a_part_of_a_key() {
    let (lab, _nginx) = lab_with_nginx(r#"printf "%100000s$KEY%100000s" > log"#);
    let end = 100_000 + CANARY.len();
    let script = format!(
        "set -e; get() {{ curl -sSf \"$@\" https://files.test/log | tr -d ' '; }}
        for version in --http1.1 --http2; do
            get $version -r 0-100019; get $version -r 100020-; echo
            get $version -r 99999-100003; get $version -r -{}; echo
        done
        for at in $(seq 100000 {}); do get -r $at-$at; done; echo
        get -r 100000-100019,100020-{end}; echo; get -H 'Range: bytes= 100000 - 100019'",
        100_000 + CANARY.len() - 4,
        end - 1
    );
    lab.run("", &script).prints(&(format!("{}\n", mask()).repeat(6) + &"*".repeat(20)));
}

#[test]
fn a_range_of_a_clean_file_is_what_it_is_unconfined() {
    let (lab, _nginx) = lab_with_nginx(
        "head -c 9M /dev/urandom > big; gzip -1 < big > big.gz; cp big.gz stored/big; seq 9 > small",
    );
    let script = r"for file in big big.gz stored/big small; do
        for range in 0-0 1-8 17- 18- 70000-300000 8500000-8500009 9437000- 9437184- 99999999- -1 -200000; do
            curl -s -o got -r $range -w $file' %{http_code} %header{content-range} %{exitcode} ' -f https://files.test/$file
            touch got; cksum < got; rm got
        done; done";
    let unconfined = lab.sh(script).succeeds().stdout;
    assert!(unconfined.contains("206 bytes 1-8/18 0") && unconfined.contains("416 bytes */18"));
    let confined = lab.run("", script).succeeds().stdout;
    let difference = confined.lines().zip(unconfined.lines()).find(|(one, other)| one != other);
    assert_eq!((difference, confined.len()), (None, unconfined.len()));
}

#[test]
fn a_key_in_a_compressed_file_is_not_shown_whole_or_in_ranges() {
    let (lab, _nginx) = lab_with_nginx(
        r#"{ head -c 200K /dev/urandom | od; echo "key $KEY"; seq 99; } > ../log
        gzip < ../log > log.gz; zstd < ../log > log.zst; xz < ../log > log.xz; bzip2 < ../log > log.bz2
        (cd ..; python3 -m zipfile -c www/log.zip log); tar cf logs.tar log.gz; cp log.gz stored/log
        tail -n 100 ../log | gzip > blob; rm ../log"#,
    );
    let script = r"for file in log.gz log.zst log.xz log.bz2 log.zip logs.tar; do
            curl -sf -o got https://files.test/$file || echo failed
        done
        for file in log.gz log.zst stored/log blob; do for range in 1- -300; do
            curl -sf -o got -r $range https://files.test/$file || echo failed
        done; done
        curl -s https://files.test/log.gz | grep -c 'secret within compressed bytes'";
    lab.run("", script).prints(&("failed\n".repeat(14) + "1"));
    lab.record(json!({"path": "/log.gz", "masked": true, "status": 502}));
}

#[test]
fn a_key_deep_in_a_compressed_file_is_in_no_range_whatever_the_file_is_called() {
    let (lab, _nginx) = lab_with_nginx(
        r#"head -c 10M /dev/urandom > ../noise; { cat ../noise; seq 50000; echo "key $KEY"; seq 99; } > ../log
        gzip -1 < ../log > log.gz; cp log.gz blob; cp log.gz stored/log; zstd < ../log > other
        gzip -1 < ../noise > replaced; cp -p replaced clean; rm ../log"#,
    );
    let script = r"get() { curl -s -o got -w '%{http_code} ' -r $2 https://files.test/$1; }
        for file in log.gz blob stored/log other; do
            get $file 10400000-; get $file -300; get $file 9000000-9000009
            tail -c +9000001 www/$file | head -c 10 | cmp - got
            curl -sf -o got -r 100000- https://files.test/$file || echo failed
        done
        get replaced -300; cp www/log.gz www/replaced; get replaced -300
        cp www/clean www/replaced; get replaced -300; echo end";
    lab.sh("chmod a+w www/replaced").succeeds();
    lab.run("", script).prints(&("502 502 206 failed\n".repeat(4) + "206 502 206 end"));
    lab.record(json!({"path": "/blob", "masked": true, "status": 502}));
}

#[test]
fn a_download_in_parts_costs_a_plain_file_once_and_a_compressed_one_twice() {
    let (lab, _nginx) =
        lab_with_nginx("head -c 20M /dev/urandom > plain; gzip -1 < plain > packed");
    for (file, most_mib) in [("plain", 22), ("packed", 44)] {
        let script = format!(
            "set -e; seq 0 20 | xargs -P 4 -I N sh -c \
                'curl -s -o part.N -r $((N << 20))-$(((N + 1 << 20) - 1)) https://files.test/{file}'
            cat $(seq -f part.%g 0 20) | cmp -n $(wc -c < www/{file}) - www/{file}"
        );
        lab.sh(": > sent").succeeds();
        lab.run("", &script).succeeds();
        let sent = lab.sh("awk '{ sum += $1 } END { print int(sum / 2 ^ 20) }' sent").succeeds();
        let sent_mib: u32 = sent.stdout.trim().parse().unwrap();
        assert!((20..=most_mib).contains(&sent_mib), "{file}: {sent_mib}");
    }
}

#[test]
fn a_very_compressible_or_mislabelled_download_arrives_as_it_was_sent() {
    let (lab, _nginx) = lab_with_nginx(
        "head -c 128M /dev/zero | gzip > stored/small; cp stored/small image.gz
        for part in 1 2 3 4 5 6 7 8; do cat image.gz; done > stored/large; seq 99 > stored/plain",
    );
    let script = "for file in stored/small stored/large image.gz stored/plain; do
        curl -sS https://files.test/$file | cmp - www/$file && echo same; done";
    lab.run("", script).prints(&"same\n".repeat(4));
}
