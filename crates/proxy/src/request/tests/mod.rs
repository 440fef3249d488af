//! Requests through all of the proxy's logic, in this process.

mod harness;

use harness::{KEY, read_all, with_sandbox};
use tokio::io::AsyncWriteExt;

const CONFIG: &str = r#"
    [http]
    read = ["docs.test", "git.test"]
    write = ["POST upload.test/in/**"]
    deny = ["docs.test/private/**"]

    [credentials.API_KEY]
    hosts = ["api.test"]
    write = true
"#;

#[track_caller]
fn assert_refused(response: &str, reason: &str) {
    assert!(response.contains(&format!("\r\negress-reason: {reason}\r\n")), "{response}");
}

#[track_caller]
fn assert_ok(response: &str) {
    assert!(response.starts_with("HTTP/1.1 200 "), "{response}");
}

#[test]
fn only_what_a_rule_allows_reaches_an_origin() {
    with_sandbox(CONFIG, async |sandbox| {
        for (line, body, reason) in [
            ("GET other.test/", "", "host-not-listed"),
            ("POST docs.test/", "x", "write-not-allowed"),
            ("GET docs.test/", "a body", "write-not-allowed"),
            ("GET docs.test/?_method=DELETE", "", "write-not-allowed"),
            ("GET docs.test/private/plan", "", "denied-by-rule"),
            ("GET docs.test/a/../private/plan", "", "ambiguous-path"),
            ("POST upload.test/out", "x", "write-not-allowed"),
            ("TRACE docs.test/", "", "protocol-not-allowed"),
        ] {
            assert_refused(&sandbox.send(line, &[], body).await, reason);
            assert!(sandbox.log().contains(&format!(r#""reason":"{reason}""#)), "{line}");
        }
        assert!(sandbox.received().is_empty());

        assert_ok(&sandbox.send("GET docs.test/page", &[], "").await);
        assert_ok(&sandbox.send("POST upload.test/in/1", &[], "report").await);
        let bodies: Vec<_> = sandbox.received().into_iter().map(|one| one.into_body()).collect();
        assert_eq!(bodies, ["", "report"]);
    });
}

#[test]
fn the_key_replaces_its_placeholder_only_on_its_own_host() {
    with_sandbox(CONFIG, async |sandbox| {
        let header = format!("authorization: Bearer {}", sandbox.placeholder);
        assert_ok(&sandbox.send("POST api.test/v1", &[&header], "{}").await);
        assert_ok(&sandbox.send("GET docs.test/", &[&header], "").await);
        let received = sandbox.received();
        assert_eq!(received[0].headers()["authorization"], format!("Bearer {KEY}"));
        assert_eq!(
            received[1].headers()["authorization"],
            format!("Bearer {}", sandbox.placeholder)
        );
        assert!(sandbox.log().contains(r#""credential":"API_KEY""#));
    });
}

#[test]
fn a_host_that_is_writable_by_its_key_takes_no_other_key() {
    with_sandbox(CONFIG, async |sandbox| {
        let ours = format!("authorization: Bearer {}", sandbox.placeholder);
        for headers in [
            &[][..],
            &["authorization: Bearer theirs"],
            &[&ours, "x-api-key: theirs"],
            &[&ours, "connection: authorization"],
        ] {
            assert_refused(
                &sandbox.send("POST api.test/v1", headers, "{}").await,
                "credential-required",
            );
        }
        assert!(sandbox.received().is_empty());
    });
}

#[test]
fn a_real_key_leaves_in_no_part_of_a_request_and_is_not_logged() {
    with_sandbox(CONFIG, async |sandbox| {
        let (in_path, in_header) = (format!("GET docs.test/{KEY}"), format!("x-note: {KEY}"));
        assert_refused(&sandbox.send(&in_path, &[], "").await, "credential-leak");
        assert_refused(&sandbox.send("GET docs.test/", &[&in_header], "").await, "credential-leak");
        for padding in [0, 200_000] {
            let body = "a ".repeat(padding) + KEY;
            assert_refused(
                &sandbox.send("POST upload.test/in/1", &[], body).await,
                "credential-leak",
            );
        }
        assert!(sandbox.received().is_empty());
        assert!(!sandbox.log().contains(KEY));
    });
}

#[test]
fn a_key_that_its_origin_echoes_is_masked() {
    with_sandbox(CONFIG, async |sandbox| {
        let length = KEY.len() + 4;
        sandbox.answer_with(format!(
            "HTTP/1.1 200 OK\r\nx-seen: {KEY}\r\ncontent-length: {length}\r\n\r\nbad {KEY}"
        ));
        let response = sandbox.send("GET api.test/echo", &[], "").await;
        assert_ok(&response);
        assert!(!response.contains(KEY), "{response}");
        assert_eq!(response.split_once("\r\n\r\n").unwrap().1.len(), length);
        assert!(sandbox.log().contains(r#""masked":true"#));
    });
}

#[test]
fn a_post_is_a_read_only_if_its_body_is_a_git_fetch() {
    with_sandbox(CONFIG, async |sandbox| {
        let (line, kind) = (
            "POST git.test/app.git/git-upload-pack",
            "content-type: application/x-git-upload-pack-request",
        );
        assert_ok(&sandbox.send(line, &[kind], "0014command=ls-refs\n0000").await);
        assert_refused(
            &sandbox.send(line, &[kind], "the whole source tree").await,
            "write-not-allowed",
        );
        assert_eq!(sandbox.received().len(), 1);
    });
}

#[test]
fn a_reload_ends_an_open_request_that_it_no_longer_allows() {
    with_sandbox(CONFIG, async |sandbox| {
        for (config, is_allowed) in [(CONFIG, true), ("", false)] {
            let mut worker = sandbox.begin("POST upload.test/in/1", &["content-length: 4"]).await;
            sandbox.wait_for_open_request().await;
            sandbox.reload(config);
            worker.write_all(b"late").await.unwrap();
            let response = read_all(worker).await;
            if is_allowed {
                assert_ok(&response)
            } else {
                assert_refused(&response, "host-not-listed")
            }
            assert_eq!(sandbox.received().len(), usize::from(is_allowed));
        }
    });
}

#[test]
fn a_request_past_the_limit_is_refused_until_another_ends() {
    with_sandbox(&format!("{CONFIG}\n[limits]\nrequests = 1"), async |sandbox| {
        let mut first = sandbox.begin("POST upload.test/in/1", &["content-length: 1"]).await;
        sandbox.wait_for_open_request().await;
        assert_refused(&sandbox.send("GET docs.test/", &[], "").await, "limit-reached");
        first.write_all(b"x").await.unwrap();
        assert_ok(&read_all(first).await);
        assert_ok(&sandbox.send("GET docs.test/", &[], "").await);
    });
}

#[test]
fn an_origin_cannot_pass_its_answer_off_as_a_refusal_or_offer_quic() {
    with_sandbox(CONFIG, async |sandbox| {
        sandbox.answer_with("HTTP/1.1 403 No\r\negress-reason: host-not-listed\r\nalt-svc: h3=\":443\"\r\nx-kept: 1\r\ncontent-length: 0\r\n\r\n");
        let response = sandbox.send("GET docs.test/", &[], "").await;
        assert!(
            response.starts_with("HTTP/1.1 403 ") && response.contains("x-kept: 1"),
            "{response}"
        );
        assert!(!response.contains("egress-reason") && !response.contains("alt-svc"), "{response}");
    });
}
