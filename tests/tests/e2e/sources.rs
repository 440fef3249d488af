//! Where values come from, and how they are kept fresh.

use crate::{VERDICT, github::verified_claims, not_run, python};
use base64::prelude::*;
use egress_lab::{CANARY, Lab, Running, Seen, address, answer, eventually};
use serde_json::{Value, json};
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

pub const SEND: &str = r#"curl -sf -o /dev/null -H "Authorization: $TOKEN" https://ci.test/"#;

fn lab_with_source(source: &str) -> Lab {
    let lab = Lab::new();
    lab.configure(&format!("[credentials.TOKEN]\nhosts = ['ci.test']\nsource = {source}"));
    lab
}

/// A worker with one connection, on which it sends a request for each line that it is given.
fn asker(lab: &Lab) -> Running {
    let script = r#"
import http.client
connection = http.client.HTTPSConnection("ci.test")
connection.connect()
print("up", flush=True)
for line in sys.stdin:
    connection.request("GET", "/", headers={"Authorization": os.environ["TOKEN"], "X-Note": line.strip()})
    response = connection.getresponse()
    response.read()
    print(response.status, response.getheader("egress-reason", ""), flush=True)
"#;
    let worker = python(lab, "--name job", script).start();
    assert_eq!(worker.line(), "up");
    worker
}

/// The key that the origin got, or the refusal.
fn ask(lab: &Lab, worker: &Running, note: &str) -> String {
    worker.say(note);
    match worker.line().as_str() {
        "200" => last_key(lab),
        refusal => refusal.into(),
    }
}

pub fn last_key(lab: &Lab) -> String {
    let seen = lab.origin.take().into_iter().rfind(|seen| seen.host == "ci.test");
    seen.unwrap().header("authorization").unwrap().into()
}

fn form(seen: &Seen) -> BTreeMap<String, String> {
    form_urlencoded::parse(&seen.body).into_owned().collect()
}

#[test]
fn a_file_is_followed_however_it_is_changed() {
    let lab = lab_with_source("{ file = 'token' }");
    lab.write("/etc/egress/token", CANARY);
    let worker = asker(&lab);
    assert_eq!(ask(&lab, &worker, ""), CANARY);
    for (change, expected) in [
        ("echo written-in-place > token", "written-in-place"),
        ("echo moved-over-it > new; mv new token", "moved-over-it"),
        (
            r#"echo '{"value": "short-lived", "expires_in": 60}' > new; touch -d -2min new; mv new token"#,
            "502 credential-unavailable",
        ),
        ("echo back-again > token", "back-again"),
        ("rm token", "502 credential-unavailable"),
        // As Kubernetes does it.
        (
            "mkdir 1; echo behind-a-link > 1/token; ln -s 1 data; ln -s data/token new; mv new token",
            "behind-a-link",
        ),
        ("mkdir 2; echo behind-another > 2/token; ln -s 2 new; mv -T new data", "behind-another"),
    ] {
        lab.sh(change).directory("/etc/egress").succeeds();
        eventually(change, || ask(&lab, &worker, "") == expected);
    }
    for earlier in [CANARY, "moved-over-it"] {
        assert_eq!(ask(&lab, &worker, earlier), "403 credential-leak");
    }
    assert!(worker.finish().stderr.contains("credential TOKEN: cannot use /etc/egress/token"));
    lab.record(json!({"event": "credential-failed", "credential": "TOKEN"}));
    lab.record(json!({"event": "credential-refreshed", "credential": "TOKEN"}));
}

#[test]
fn a_command_is_run_once_however_many_requests_wait() {
    let lab = lab_with_source("{ command = ['./fetch'], pass_env = ['VAULT_ADDR'] }");
    let fetch = r#"#!/bin/sh
        env | cut -d= -f1 | sort | xargs >> runs
        test -e gate || { mkfifo gate; echo '{"value": "first-value", "expires_in": 1}'; exit; }
        sleep 1; echo expired > /srv/job/state; cat gate"#;
    lab.write("/etc/egress/fetch", fetch);
    lab.sh("chmod +x /etc/egress/fetch; touch state").succeeds();
    let script = r#"until test -s state; do sleep 0.05; done; curl -sfv -Z -H "Authorization: $TOKEN" 'https://ci.test/[1-30]' 2>&1 | grep --line-buffered -o '^> GET'"#;
    let worker = lab.run("", script).env("VAULT_ADDR", "x").env("OTHER_SECRET", "y").start();
    (0..30).for_each(|_| assert_eq!(worker.line(), "> GET"));
    assert!(lab.origin.take().is_empty());
    lab.sh(r#"echo "$1" > /etc/egress/gate"#).argument(CANARY).succeeds();
    worker.finish();
    let seen = lab.origin.take();
    assert!(
        seen.len() == 30 && seen.iter().all(|seen| seen.header("authorization") == Some(CANARY))
    );
    assert_eq!(lab.read("/etc/egress/runs"), "HOME PATH PWD USER VAULT_ADDR\n".repeat(2));
}

#[test]
fn a_command_that_fails_is_named_and_nothing_stands_in_for_it() {
    let lab = Lab::new();
    lab.write("/etc/egress/secret", CANARY);
    lab.write("helper.sh", "echo key");
    for (command, cause) in [
        (
            "'sh', '-c', 'cat secret; echo permission denied for $(cat secret) >&2; exit 3'",
            "sh failed (exit status: 3): permission denied for …",
        ),
        ("'sh', '-c', 'echo a warning; cat secret'", "several lines"),
        ("'no-such-program'", "cannot run no-such-program"),
        ("'yes'", "printed over 16 MiB"),
        ("'sh', '/srv/job/helper.sh'", "which the worker can write"),
    ] {
        lab.configure(&format!(
            "[credentials.TOKEN]\nhosts = ['ci.test']\nsource.command = [{command}]"
        ));
        not_run(
            lab.run("", "true").env("TOKEN", "from-the-environment"),
            &["egress.toml:1:14: credential TOKEN", cause],
        );
    }
}

#[test]
fn a_command_runs_as_the_configs_owner_and_never_from_the_workspace() {
    let lab = Lab::new();
    let script = format!(
        r#"printf '#!/bin/sh\necho planted' > id; chmod +x id
        echo "credentials.TOKEN = {{ hosts = ['ci.test'], source.command = ['id', '-un'] }}" > ../egress.toml
        PATH=$PWD:.:$PATH egress run --config ../egress.toml -- sh -c '{SEND}'"#
    );
    lab.sh(&script).as_alice().succeeds();
    assert_eq!(last_key(&lab), "alice");
}

#[test]
fn a_service_leases_a_value_renews_it_and_may_take_it_back() {
    let lab = lab_with_source(
        "{ service = { url = 'https://keys.test:8443/v1', token = { env = 'NODE_TOKEN' } } }",
    );
    lab.resolver.point("keys.test", address::INNER);
    let (status, calls) =
        (Arc::new(AtomicU16::new(200)), Arc::new(std::sync::Mutex::new(Vec::new())));
    let (wanted, heard) = (status.clone(), calls.clone());
    lab.origin.on("/v1", move |seen| {
        assert_eq!(seen.header("authorization").unwrap(), format!("Bearer {CANARY}"));
        let mut heard = heard.lock().unwrap();
        heard.push(serde_json::from_slice::<Value>(&seen.body).unwrap());
        let issued = json!({"value": format!("leased-value-{}", heard.len()), "lease": "L1", "expires_in": 600, "refresh_in": 0.3});
        match wanted.load(Relaxed) {
            200 => answer(200, issued.to_string()),
            status => answer(status, json!({"error": format!("no more for {CANARY}")}).to_string()),
        }
    });
    not_run(lab.run("", "true"), &["$NODE_TOKEN is not set"]);
    lab.write("/etc/egress/node.token", CANARY);
    lab.configure(
        &lab.read("/etc/egress/egress.toml").replace("env = 'NODE_TOKEN'", "file = 'node.token'"),
    );
    let worker = asker(&lab);
    let first = ask(&lab, &worker, "");
    eventually("it is renewed", || ask(&lab, &worker, "") != first);
    assert_eq!(ask(&lab, &worker, CANARY), "403 credential-leak");
    // An outage leaves the value in use, and a refusal does not.
    status.store(503, Relaxed);
    eventually("it fails", || !lab.records(json!({"event": "credential-failed"})).is_empty());
    assert!(ask(&lab, &worker, "").starts_with("leased-value-"));
    status.store(410, Relaxed);
    eventually("it is withdrawn", || ask(&lab, &worker, "") == "502 credential-unavailable");
    status.store(200, Relaxed);
    eventually("it is back", || ask(&lab, &worker, "").starts_with("leased-value-"));
    assert!(worker.finish().stderr.contains("answered 410 Gone: no more for …"));

    let call = |action, lease| json!({"version": 1, "action": action, "credential": "TOKEN", "hosts": ["ci.test"], "sandbox": "job", "repository": null, "lease": lease});
    let mut heard = calls.lock().unwrap().clone();
    heard.dedup();
    assert_eq!(heard, [call("issue", None), call("issue", Some("L1")), call("revoke", Some("L1"))]);
    status.store(403, Relaxed);
    not_run(lab.run("", "true"), &["credential TOKEN", "403 Forbidden"]);
    lab.configure(&lab.read("/etc/egress/egress.toml").replace("keys.test", "impostor.test"));
    not_run(lab.run("", "true"), &["no answer from https://impostor.test", "certificate"]);
}

#[test]
fn oauth_client_credentials_are_sent_either_way() {
    for auth in ["basic", "body"] {
        let lab = lab_with_source(&format!(
            "{{ oauth2 = {{ token_url = 'https://id.test/token?p=sign%20in', client_id = 'my app', client_secret = {{ env = 'SECRET' }}, client_auth = '{auth}', scopes = ['a', 'b'] }} }}"
        ));
        lab.origin.on("/token", |_| {
            answer(
                200,
                r#"{"access_token": "access-token", "token_type": "Bearer", "expires_in": "3600"}"#,
            )
        });
        lab.run("", &format!("{SEND}; {SEND}; env")).env("SECRET", CANARY).succeeds();
        let seen = lab.origin.take();
        assert_eq!((seen.len(), seen[2].header("authorization")), (3, Some("access-token")));
        assert_eq!(seen[0].target, "/token?p=sign%20in");
        let sent = form(&seen[0]);
        assert_eq!((&*sent["grant_type"], &*sent["scope"]), ("client_credentials", "a b"));
        let pair = format!("my+app:{}", CANARY.replace('/', "%2F").replace('+', "%2B"));
        match seen[0].header("authorization") {
            Some(header) => assert_eq!(
                (auth, header, sent.len()),
                ("basic", &*format!("Basic {}", BASE64_STANDARD.encode(pair)), 2)
            ),
            None => assert_eq!(
                (auth, &*sent["client_id"], &*sent["client_secret"]),
                ("body", "my app", CANARY)
            ),
        }
        lab.origin.on("/token", |_| answer(401, r#"{"error": "invalid_client"}"#));
        not_run(lab.run("", "true").env("SECRET", CANARY), &["401 Unauthorized: invalid_client"]);
    }
}

#[test]
fn a_refresh_token_that_is_replaced_is_never_used_twice() {
    let lab = lab_with_source(
        "{ oauth2 = { token_url = 'https://id.test/token', client_id = 'app', refresh_token = { file = 'first' } } }",
    );
    lab.write("/etc/egress/first", "refresh-token-0");
    let mut issued = 0;
    lab.origin.on("/token", move |seen| {
        if form(seen)["refresh_token"] != format!("refresh-token-{issued}") {
            return answer(400, r#"{"error": "invalid_grant"}"#);
        }
        issued += 1;
        answer(200, json!({"access_token": CANARY, "expires_in": 3600, "refresh_token": format!("refresh-token-{issued}")}).to_string())
    });
    let runs = [(); 4].map(|()| lab.run("", SEND).start());
    runs.map(Running::finish)
        .iter()
        .for_each(|output| assert!(output.status.success(), "{output:?}"));
    lab.run("", &format!("{SEND}; {VERDICT} https://ci.test/refresh-token-5"))
        .prints("403 credential-leak");
    assert_eq!(last_key(&lab), CANARY);
}

#[test]
fn a_google_service_account_signs_for_its_token() {
    let lab = lab_with_source(
        "{ oauth2 = { service_account = { file = 'account.json' }, scopes = ['https://scope.test/all'] } }",
    );
    lab.sh("openssl genrsa -out /tmp/key.pem 2048").succeeds();
    let account = json!({
        "type": "service_account", "client_email": "job@project.example", "private_key_id": "k1",
        "private_key": lab.read("/tmp/key.pem"), "token_uri": "https://id.test/token",
    });
    lab.write("/etc/egress/account.json", account.to_string());
    lab.origin.on("/token", |_| {
        answer(200, json!({"access_token": CANARY, "expires_in": 3599}).to_string())
    });
    lab.run("", SEND).succeeds();
    let seen = lab.origin.take();
    let sent = form(&seen[0]);
    assert_eq!(
        (&*sent["grant_type"], seen[1].header("authorization")),
        ("urn:ietf:params:oauth:grant-type:jwt-bearer", Some(CANARY))
    );
    let claims = verified_claims(&lab, &sent["assertion"], "/tmp/key.pem");
    assert_eq!(
        ["iss", "scope", "aud"].map(|claim| &claims[claim]),
        ["job@project.example", "https://scope.test/all", "https://id.test/token"]
    );
}

#[test]
fn a_revocation_that_fails_is_tried_again() {
    let lab = lab_with_source("{ service = { url = 'https://keys.test/v1' } }");
    let mut statuses = [200, 503].into_iter();
    let issued = json!({"value": CANARY, "lease": "L1"}).to_string();
    lab.origin.on("/v1", move |_| answer(statuses.next().unwrap_or(200), issued.clone()));
    lab.run("", "true").succeeds();
    let action = |seen: egress_lab::Seen| {
        serde_json::from_slice::<Value>(&seen.body).unwrap()["action"].take()
    };
    assert_eq!(
        lab.origin.take().into_iter().map(action).collect::<Vec<_>>(),
        ["issue", "revoke", "revoke"]
    );
    lab.record(json!({"event": "credential-revoked"}));
}

#[test]
fn what_a_killed_run_had_leased_is_revoked_by_the_next_and_a_live_runs_lease_is_not() {
    let lab = lab_with_source("{ service = { url = 'https://keys.test/v1' } }");
    lab.origin.on("/v1", |seen| {
        let sandbox = serde_json::from_slice::<Value>(&seen.body).unwrap()["sandbox"].take();
        answer(200, json!({"value": CANARY, "lease": sandbox}).to_string())
    });
    let revoked = || {
        let calls = lab.origin.take().into_iter();
        let calls = calls.map(|seen| serde_json::from_slice::<Value>(&seen.body).unwrap());
        let revocations = calls.filter(|call| call["action"] == "revoke");
        revocations.map(|mut call| call["lease"].take()).collect::<Vec<_>>()
    };
    let start = |name: &str| {
        let job = lab.run(&format!("--name {name}"), "echo up; read line").start();
        assert_eq!(job.line(), "up");
        job
    };
    let killed = start("killed");
    lab.run("--name neighbour", "true").succeeds();
    assert_eq!(revoked(), ["neighbour"]);
    crate::journal::kill_all(&lab);
    killed.finish();
    let next = start("next");
    assert_eq!(revoked(), ["killed"]);
    next.finish();
    assert_eq!(revoked(), ["next"]);
    lab.record(json!({"sandbox": "killed", "event": "credential-revoked", "credential": "TOKEN"}));
    lab.sh("ls /var/lib/egress | grep -c lease; true").prints("0");
}
