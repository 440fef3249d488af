//! Which requests the proxy lets through.

use crate::{expect_verdicts, python};
use egress_lab::{Lab, Wire, Zone, address};
use serde_json::json;

const WRITE_REFUSED: &str = "403 write-not-allowed";

#[test]
fn nothing_is_reachable_by_default() {
    let lab = Lab::new();
    let wire = Wire::tap(&lab);
    let unlisted = "403 host-not-listed";
    expect_verdicts(
        &lab,
        "",
        &[
            ("https://a.test/", unlisted),
            ("http://a.test/", unlisted),
            ("https://203.0.113.10/", unlisted),
        ],
    );
    assert_eq!(wire.packets(), []);
    lab.sh("curl -s https://a.test/").prints("hello from a.test");
}

#[test]
fn a_read_is_get_head_or_options_with_nothing_else_to_it() {
    let lab = Lab::new();
    for version in ["--http1.1", "--http2"] {
        let cases = [
            ("", "200"),
            ("-I", "200"),
            ("-X OPTIONS", "200"),
            ("-H 'Content-Length: 0'", "200"),
            ("-X POST", WRITE_REFUSED),
            ("-X PUT -d x", WRITE_REFUSED),
            ("-X DELETE", WRITE_REFUSED),
            ("-X GET -d x", WRITE_REFUSED),
            ("-X GET -T - </etc/passwd", WRITE_REFUSED),
            ("-H 'X-HTTP-Method-Override: DELETE'", WRITE_REFUSED),
            ("-H 'X_Method_Override: DELETE'", WRITE_REFUSED),
            ("--url-query %5Fmethod=DELETE", WRITE_REFUSED),
            ("--http1.1 -H 'Connection: upgrade' -H 'Upgrade: websocket'", WRITE_REFUSED),
        ]
        .map(|(arguments, verdict)| (format!("{version} https://a.test/ {arguments}"), verdict));
        expect_verdicts(
            &lab,
            "--read a.test",
            &cases.each_ref().map(|(arguments, verdict)| (arguments.as_str(), *verdict)),
        );
        assert_eq!(
            lab.origin.take_lines(),
            ["GET a.test/", "HEAD a.test/", "OPTIONS a.test/", "GET a.test/"]
        );
    }
}

#[test]
fn the_config_its_presets_and_the_flags_make_one_policy() {
    let lab = Lab::new();
    lab.resolver.point("codeload.github.com", address::ORIGIN);
    lab.configure(
        r#"
        [http]
        read = ["@github", "@mirrors", "alt.test:8443"]
        write = ["api.test", "POST ci.test/v1/builds/**"]
        deny = ["gist.github.com", "api.test/admin/**"]
        [presets]
        mirrors = ["*.pkg.test"]
        "#,
    );
    expect_verdicts(
        &lab,
        "--read flag.test --write gist.github.com",
        &[
            ("https://codeload.github.com/", "200"),
            ("https://gist.github.com/", "403 denied-by-rule"),
            ("-I https://gist.github.com/", "403 denied-by-rule"),
            ("https://eu.pkg.test/", "200"),
            ("https://pkg.test/", "403 host-not-listed"),
            ("https://FLAG.test./", "200"),
            ("https://alt.test:8443/", "200"),
            ("https://alt.test/", "403 host-not-listed"),
            ("https://api.test:8443/", "403 host-not-listed"),
            ("-X PUT -d x https://api.test/a", "200"),
            ("https://api.test/admin/keys", "403 denied-by-rule"),
            ("-d x https://ci.test/v1/builds/7", "200"),
            ("-X PUT https://ci.test/v1/builds/7", WRITE_REFUSED),
            ("https://ci.test/v1/secrets", "403 path-not-listed"),
            ("-X TRACE https://api.test/", "403 protocol-not-allowed"),
        ],
    );
    let hosts: Vec<_> = lab
        .origin
        .take()
        .iter()
        .map(|seen| seen.host.to_lowercase().replace("test.", "test"))
        .collect();
    assert_eq!(
        hosts,
        ["codeload.github.com", "eu.pkg.test", "flag.test", "alt.test:8443", "api.test", "ci.test"]
    );

    lab.write("job.toml", "[http]\nread = ['job.test', 'gist.github.com']");
    let cases = [
        ("https://job.test/", "200"),
        ("https://api.test/", "403 host-not-listed"),
        ("https://gist.github.com/", "403 denied-by-rule"),
    ];
    expect_verdicts(&lab, "--policy job.toml", &cases);
}

#[test]
fn a_refusal_says_why_and_what_would_allow_it() {
    let lab = Lab::new();
    let answer = lab.run("--read a.test", "curl -si -d x https://a.test/").succeeds().stdout;
    for part in [
        "HTTP/2 403",
        "egress-reason: write-not-allowed",
        "proxy-status: egress; error=http_request_denied",
        "`--write a.test`",
    ] {
        assert!(answer.contains(part), "{answer}");
    }
    expect_verdicts(
        &lab,
        "--write a.test",
        &[("-d x https://a.test/", "200"), ("https://a.test/forged", "200")],
    );
}

#[test]
fn each_redirect_hop_and_each_request_of_a_connection_is_judged() {
    let lab = Lab::new();
    let cases = [
        ("-L https://a.test/redirect?https://b.test/", "200"),
        ("-L https://a.test/redirect?https://c.test/", "403 host-not-listed"),
    ];
    expect_verdicts(&lab, "--read a.test --read b.test", &cases);
    let script = r#"
stream = tcp("a.test", 80)
for request in ["GET /1 HTTP/1.1\r\nHost: a.test", "DELETE /2 HTTP/1.1\r\nHost: a.test", "GET /3 HTTP/1.1\r\nHost: c.test", "GET /4 HTTP/1.1\r\nHost: a.test"]:
    ask(stream, request + "\r\n\r\n")
"#;
    python(&lab, "--read a.test", script)
        .prints("200\n403 write-not-allowed\n403 host-not-listed\n200");
    let seen = lab.origin.take_lines();
    assert_eq!(seen[3..], ["GET a.test/1", "GET a.test/4"]);
}

#[test]
fn every_name_in_a_request_must_be_the_same_valid_name() {
    let lab = Lab::new();
    let mismatch = "403 host-mismatch";
    let cases = [
        ("--http2 -H 'Host: b.test' https://a.test/", mismatch),
        ("--http1.1 -H 'Host: b.test' https://a.test/", mismatch),
        ("-H 'Host: a.test' https://203.0.113.10/", mismatch),
        ("-H 'Host: a.test:8443' https://a.test/", mismatch),
        ("--http1.1 --request-target https://b.test/ https://a.test/", mismatch),
        ("-H 'Host: a.test@b.test' http://a.test/", "400 bad-request"),
        ("-H 'Host: 0xa63000a' http://a.test/", "400 bad-request"),
        ("-H 'Host:' http://a.test/", "400 bad-request"),
        ("--http1.1 -H 'Host: A.test.:443' https://a.test/", "200"),
    ];
    expect_verdicts(&lab, "--read '*'", &cases);
    let script = r#"
ask(tls("a.test"), "GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n")
unchecked = ssl.create_default_context()
unchecked.check_hostname = False
for name in ["0x7f.0x1", "a b.test"]:
    try:
        unchecked.wrap_socket(tcp("a.test", 443), server_hostname=name)
    except OSError:
        print("no handshake")
ask(tcp("a.test", 80), "CONNECT b.test:80 HTTP/1.1\r\nHost: b.test:80\r\n\r\n")
"#;
    python(&lab, "--write '*'", script)
        .prints("403 host-mismatch\nno handshake\nno handshake\n403 protocol-not-allowed");
    assert_eq!(lab.origin.take().len(), 1);
}

#[test]
fn a_path_that_reads_two_ways_is_refused_and_an_escaped_slash_passes_unchanged() {
    let lab = Lab::new();
    let ambiguous = "403 ambiguous-path";
    let cases = [
        ("--path-as-is https://a.test/public/../secret", ambiguous),
        ("--path-as-is https://a.test/public/%2e%2e/secret", ambiguous),
        ("https://a.test/public/..%2fsecret", ambiguous),
        ("https://a.test/public/@scope%2fname", "200"),
        ("--path-as-is https://b.test/x/../%2Fy", "200"),
    ];
    expect_verdicts(&lab, "--read 'a.test/public/**' --read b.test", &cases);
    assert_eq!(
        lab.origin.take_lines(),
        ["GET a.test/public/@scope%2fname", "GET b.test/x/../%2Fy"]
    );
}

#[test]
fn the_dialler_checks_the_address_that_it_connects_to() {
    let lab = Lab::new();
    lab.resolver.set("rebind.test", Zone::Rebinding(address::ORIGIN, address::METADATA));
    lab.resolver.point("inner.test", address::INNER);
    let (wire, denied) = (Wire::tap(&lab), "403 denied-address");
    let cases = [
        ("http://rebind.test/", denied),
        ("https://inner.test/", denied),
        ("-H 'Host: 169.254.77.1' http://a.test/", denied),
        ("-H 'Host: [::ffff:10.99.0.10]' http://a.test/", denied),
        ("-H 'Host: [2001:db8::10]' http://a.test/", "403 ipv6-not-allowed"),
    ];
    expect_verdicts(&lab, "--read '*'", &cases);
    assert!(wire.packets().iter().all(|packet| packet.to == address::RESOLVER));
    lab.record(json!({"kind": "dns", "host": "rebind.test", "verdict": "allow"}));
    lab.record(json!({"kind": "http", "host": "rebind.test", "verdict": "deny", "reason": "denied-address"}));
    lab.sh("curl -s http://rebind.test/ https://inner.test/")
        .prints("hello from rebind.test\nhello from inner.test");
}

#[test]
fn a_denied_range_opens_only_where_the_config_says_so() {
    let lab = Lab::new();
    ["inner.test", "other.test"].iter().for_each(|name| lab.resolver.point(name, address::INNER));
    lab.configure("[network]\nprivate = { 'inner.test' = ['10.99.0.0/16'] }");
    let cases = [
        ("https://inner.test/", "200"),
        ("https://other.test/", "403 denied-address"),
        ("http://10.99.0.10/", "000"),
    ];
    expect_verdicts(&lab, "--read '*'", &cases);
    lab.configure("[network]\nbuiltin_deny_cidrs = false\ndeny_cidrs = ['203.0.113.10/32']");
    expect_verdicts(
        &lab,
        "--read '*'",
        &[("http://10.99.0.10/", "200"), ("https://a.test/", "403 denied-address")],
    );
}
