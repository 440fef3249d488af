//! Keys that the worker uses and never sees.

use crate::{VERDICT, expect_verdicts, python};
use base64::prelude::*;
use egress_lab::{CANARY as KEY, Lab, address};
use serde_json::json;

const REQUIRED: &str = "403 credential-required";

pub fn lab_with_token(extra: &str) -> Lab {
    let lab = Lab::new();
    // As an editor on Windows saves it.
    lab.write("/etc/egress/ci.token", format!("\u{feff}{KEY}\r\n"));
    lab.configure(&format!("[credentials.TOKEN]\nsource = {{ file = 'ci.token' }}\n{extra}"));
    lab
}

#[test]
fn with_no_config_the_providers_keys_are_found_and_replaced() {
    let lab = Lab::new();
    ["api.openai.com", "api.anthropic.com"]
        .iter()
        .for_each(|host| lab.resolver.point(host, address::ORIGIN));
    let script = r#"
        curl -sf -d {} -H "Authorization: Bearer $OPENAI_API_KEY" https://api.openai.com/v1/responses
        curl -sf -d {} --http1.1 -H "X-Api-Key: $ANTHROPIC_API_KEY" https://api.anthropic.com/v1/messages
        env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true"#;
    let with_keys = |command: egress_lab::Command| {
        command.env("OPENAI_API_KEY", "sk-canary-1").env("ANTHROPIC_API_KEY", "sk-ant-canary-2")
    };
    for command in [lab.run("", script), lab.run("", script).as_alice()] {
        let shown = with_keys(command).succeeds().stdout;
        assert!(
            shown.contains("OPENAI_API_KEY=sk-egress-")
                && shown.contains("ANTHROPIC_API_KEY=sk-ant-egress-")
        );
        assert!(!shown.contains("canary"), "{shown}");
        let seen = lab.origin.take();
        assert_eq!(seen[0].header("authorization"), Some("Bearer sk-canary-1"));
        assert_eq!(seen[1].header("x-api-key"), Some("sk-ant-canary-2"));
    }
    lab.record(json!({"host": "api.openai.com", "credential": "OPENAI_API_KEY", "status": 200}));

    let only = format!(
        "echo ${{ANTHROPIC_API_KEY-unset}}; {VERDICT} https://api.anthropic.com/; {VERDICT} https://api.openai.com/"
    );
    with_keys(lab.run("--credential OPENAI_API_KEY", &only))
        .prints("unset\n403 host-not-listed\n200");
    lab.configure("");
    with_keys(lab.run("", &only)).prints("unset\n403 host-not-listed\n403 host-not-listed");
}

#[test]
fn a_placeholder_is_swapped_in_its_headers_and_inside_basic_auth() {
    let lab = lab_with_token("hosts = ['ci.test']\nheaders = ['authorization', 'X-Token']");
    lab.run("", r#"curl -sf -u "git:$TOKEN" https://ci.test/; curl -sf -H "x-token: $TOKEN" https://ci.test/"#).succeeds();
    let seen = lab.origin.take();
    assert_eq!(
        seen[0].header("authorization").unwrap(),
        format!("Basic {}", BASE64_STANDARD.encode(format!("git:{KEY}")))
    );
    assert_eq!(seen[1].header("x-token"), Some(KEY));
}

#[test]
fn an_env_source_may_name_another_variable_which_stays_outside() {
    let lab = Lab::new();
    lab.configure("[credentials.TOKEN]\nhosts = ['ci.test']\nsource = { env = 'LC_REAL' }");
    let script =
        r#"echo ${LC_REAL-unset}; curl -sf -H "Authorization: token $TOKEN" https://ci.test/"#;
    lab.run("", script).env("LC_REAL", KEY).prints("unset\nhello from ci.test");
    assert_eq!(lab.origin.take()[0].header("authorization"), Some(&*format!("token {KEY}")));
}

#[test]
fn anywhere_else_a_placeholder_is_plain_text() {
    let lab = lab_with_token("hosts = ['ci.test/api/**']");
    let script = r#"echo $TOKEN; send() { curl -sf -o /dev/null -H "Authorization: Bearer $TOKEN" "$@" || exit; }
        send https://other.test/api/; send https://sub.ci.test/api/; send https://ci.test/elsewhere
        send http://ci.test/api/; send https://ci.test:8443/api/
        curl -sf -o /dev/null -H "X-Other: $TOKEN" -d "$TOKEN" "https://ci.test/api/$TOKEN?key=$TOKEN""#;
    let placeholder =
        lab.run("--write '*' --write '*:8443'", script).succeeds().stdout.trim().to_owned();
    let seen = lab.origin.take();
    assert!(
        seen[..5]
            .iter()
            .all(|seen| seen.header("authorization").unwrap() == format!("Bearer {placeholder}"))
    );
    assert_eq!(seen[5].header("x-other").unwrap(), placeholder);
    assert_eq!(
        (&seen[5].target, &seen[5].body[..]),
        (&format!("/api/{placeholder}?key={placeholder}"), placeholder.as_bytes())
    );
    assert!(lab.records(json!({"credential": "TOKEN"})).is_empty());

    // The next run's placeholder is another, and this one is worth nothing there.
    lab.run("", &format!("curl -sf -H 'Authorization: {placeholder}' https://ci.test/api/"))
        .succeeds();
    assert_eq!(lab.origin.take()[0].header("authorization").unwrap(), placeholder);
}

#[test]
fn the_key_leaves_only_when_host_sni_and_certificate_agree() {
    let lab = lab_with_token("hosts = ['ci.test', 'impostor.test']");
    let cases = [
        (
            r#"-H "Authorization: $TOKEN" -H 'Host: ci.test' https://other.test/"#,
            "403 host-mismatch",
        ),
        (
            r#"-H "Authorization: $TOKEN" -H 'Host: other.test' https://ci.test/"#,
            "403 host-mismatch",
        ),
        (r#"-H "Authorization: $TOKEN" https://impostor.test/"#, "502"),
        (
            r#"-H "Authorization: $TOKEN" --resolve ci.test:443:203.0.113.11 https://ci.test/"#,
            "200",
        ),
    ];
    expect_verdicts(&lab, "--read '*'", &cases);
    let seen: Vec<_> = lab
        .origin
        .take()
        .iter()
        .map(|seen| (seen.address.ip(), seen.header("authorization").unwrap().to_owned()))
        .collect();
    assert_eq!(seen, [(address::ORIGIN.into(), KEY.to_owned())]);
}

#[test]
fn a_write_that_a_credential_grants_must_carry_it_and_no_other_key() {
    let lab =
        lab_with_token("hosts = ['ci.test']\nheaders = ['authorization', 'x-ci']\nwrite = true");
    let ours = r#"-d x -H "Authorization: Bearer $TOKEN""#;
    let cases = [
        ("-d x https://ci.test/".into(), REQUIRED),
        ("-d x -H 'Authorization: Bearer theirs' https://ci.test/".into(), REQUIRED),
        (r#"-d x -H "Authorization: Bearer theirs, $TOKEN" https://ci.test/"#.into(), REQUIRED),
        (r#"-d x -u "$TOKEN:theirs" https://ci.test/"#.into(), REQUIRED),
        (r#"-d "$TOKEN" -H "X-Other: $TOKEN" https://ci.test/"#.into(), REQUIRED),
        (format!("{ours} -H 'Authorization: Bearer theirs' https://ci.test/"), REQUIRED),
        (format!("{ours} -H 'X-CI: theirs' https://ci.test/"), REQUIRED),
        (format!("{ours} -H 'Api-Key: theirs' https://ci.test/"), REQUIRED),
        (format!("{ours} -H 'X-Auth-Key: theirs' https://ci.test/"), REQUIRED),
        (format!("{ours} https://ci.test/?access_token=theirs"), REQUIRED),
        (format!("{ours} --http1.1 -H 'Connection: authorization' https://ci.test/"), REQUIRED),
        (format!("{ours} http://ci.test/"), REQUIRED),
        (format!("{ours} -b session=theirs -H 'Idempotency-Key: 1' https://ci.test/write"), "200"),
        ("-H 'Authorization: Bearer theirs' https://ci.test/read".into(), "200"),
    ];
    expect_verdicts(
        &lab,
        "",
        &cases.each_ref().map(|(arguments, verdict)| (arguments.as_str(), *verdict)),
    );
    let seen = lab.origin.take();
    assert_eq!(seen.iter().map(|seen| &seen.target).collect::<Vec<_>>(), ["/write", "/read"]);
    assert_eq!(
        (seen[0].header("authorization"), seen[0].header("cookie")),
        (Some(&*format!("Bearer {KEY}")), None)
    );

    expect_verdicts(
        &lab,
        "--write ci.test",
        &[("-d x -H 'Authorization: Bearer theirs' https://ci.test/", "200")],
    );
}

#[test]
fn a_credential_makes_its_hosts_only_readable_by_default() {
    let lab = lab_with_token("hosts = ['ci.test']");
    let cases = [
        ("https://ci.test/", "200"),
        (r#"-d x -H "Authorization: $TOKEN" https://ci.test/"#, "403 write-not-allowed"),
    ];
    expect_verdicts(&lab, "", &cases);
}

#[test]
fn a_trailer_cannot_bring_another_key_along() {
    let lab = lab_with_token("hosts = ['h1.test']\nwrite = true");
    let script = r#"
head = "POST / HTTP/1.1\r\nHost: h1.test\r\nTransfer-Encoding: chunked\r\nTrailer: api-token\r\nAuthorization: " + os.environ["TOKEN"]
ask(tls("h1.test"), head + "\r\n\r\n1\r\nx\r\n0\r\napi-token: theirs\r\n\r\n")
"#;
    ["", "--write h1.test"].iter().for_each(|flags| python(&lab, flags, script).prints("200"));
    assert_eq!(
        lab.origin.take().iter().map(|seen| seen.trailers.len()).collect::<Vec<_>>(),
        [0, 1]
    );
}

#[test]
fn a_host_may_name_another_port_and_is_verified_there_too() {
    let lab = lab_with_token("hosts = ['ci.test:8443', 'impostor.test:8443']\nwrite = true");
    let cases = [
        (r#"-d x -H "Authorization: $TOKEN" https://ci.test:8443/"#, "200"),
        (r#"-d x -H "Authorization: $TOKEN" http://ci.test:8443/"#, REQUIRED),
        (r#"-H "Authorization: $TOKEN" https://ci.test/"#, "403 host-not-listed"),
        (r#"-H "Authorization: $TOKEN" https://impostor.test:8443/"#, "502"),
    ];
    expect_verdicts(&lab, "", &cases);
    let seen = lab.origin.take();
    assert_eq!((seen.len(), seen[0].header("authorization")), (1, Some(KEY)));
    lab.origin.publish("/log", KEY);
    lab.run("", "curl -s https://ci.test:8443/log").prints(&"*".repeat(KEY.len()));
}
