//! Credentials under the agent: `setup`, `status`, Bitwarden and leases.

use super::*;
use crate::sources::{SEND, last_key};
use egress_lab::{answer, eventually};
use serde_json::json;

const PROJECT: &str = "0b5c1a52-7f0e-4c43-9d8e-2a6f3c9e1d77";

/// Stands in for `bws`, which needs Bitwarden's own servers. It takes the same arguments and
/// variable, and prints the same fields.
fn install_bws(lab: &Lab, secrets: &[(&str, &str)]) {
    let item = |(key, value): &(&str, &str)| json!({"id": "1", "organizationId": "2", "projectId": PROJECT, "key": key, "value": value, "note": ""});
    lab.write("/etc/bws.json", Value::from_iter(secrets.iter().map(item)).to_string());
    let script = format!(
        r#"#!/bin/sh
        echo >> /tmp/bws-calls
        test "$BWS_ACCESS_TOKEN" = 0.machine-account-token || {{ echo 'Error: Missing access token' >&2; exit 1; }}
        test "$*" = 'secret list {PROJECT} --output json' || {{ echo 'Error: [404 Not Found]' >&2; exit 1; }}
        cat /etc/bws.json"#
    );
    lab.write("/usr/local/bin/bws", script);
    lab.sh("chmod +x /usr/local/bin/bws").succeeds();
}

#[test]
fn setup_enters_bitwarden_and_leaves_it_only_when_told() {
    let lab = Lab::new();
    install_bws(&lab, &[("TOKEN", KEY), ("GH_TOKEN", "github-token"), ("UNRELATED", "x")]);
    lab.configure("# Ours.\n[credentials.TOKEN]\nhosts = ['ci.test']  # the CI\n");
    let setup = |flags: &str| {
        lab.sh(&format!("egress setup {flags}")).env("BWS_ACCESS_TOKEN", "0.machine-account-token")
    };
    refused(setup("--from-bitwarden"), &["--bitwarden-project"]);
    refused(setup("--from-bitwarden --bitwarden-project 1234"), &["project 1234", "404 Not Found"]);
    setup("--from-bitwarden").env("BWS_PROJECT_ID", PROJECT).succeeds();
    let config = lab.read("/etc/egress/egress.toml");
    assert!(
        config.starts_with("# Ours.\n[credentials.TOKEN]\nhosts = ['ci.test']  # the CI\n")
            && config.contains("[credentials.GITHUB_TOKEN]"),
        "{config}"
    );
    for flags in ["", "--from-bitwarden"] {
        setup(flags).env("TOKEN", "from-the-environment").succeeds();
        assert_eq!(lab.read("/etc/egress/egress.toml"), config);
    }

    lab.sh("rm /tmp/bws-calls; egress start; wc -l < /tmp/bws-calls").prints("1");
    lab.run("", SEND).succeeds();
    assert_eq!(last_key(&lab), KEY);

    setup("--no-bitwarden")
        .env("TOKEN", "from-the-environment")
        .env("GH_TOKEN", "another-token")
        .succeeds();
    egress(&lab, "reload");
    lab.run("", SEND).succeeds();
    assert_eq!(last_key(&lab), "from-the-environment");
    assert!(!lab.read("/var/lib/egress/keys.json").contains("BWS"));
}

#[test]
fn what_bitwarden_lacks_stops_the_start_unless_a_fallback_is_allowed() {
    let lab = Lab::new();
    install_bws(&lab, &[("OTHER", KEY)]);
    for (project, token, cause) in [
        (PROJECT, None, "no Bitwarden access token: $BWS_ACCESS_TOKEN is not set"),
        ("1234", Some("0.machine-account-token"), "cannot list the Bitwarden project 1234"),
        (PROJECT, Some("0.machine-account-token"), "has no secret called TOKEN"),
    ] {
        let with_keys = |command: Command| {
            token.iter().fold(command.env("TOKEN", "from-the-environment"), |command, token| {
                command.env("BWS_ACCESS_TOKEN", token)
            })
        };
        let config = format!(
            "[credentials.TOKEN]\nhosts = ['ci.test']\nsource.bitwarden.project = '{project}'\n"
        );
        lab.configure(&config);
        refused(with_keys(lab.sh("egress start")), &[cause]);
        lab.configure(&format!("{config}source.bitwarden.allow_env_fallback = true"));
        with_keys(lab.run("", SEND)).succeeds();
        assert_eq!(last_key(&lab), "from-the-environment");
    }
}

#[test]
fn secrets_that_are_not_covered_are_named_and_kept_from_the_worker() {
    let lab = Lab::new();
    let with_secrets = |command: Command| {
        let names = [
            "GROQ_API_KEY",
            "AWS_SECRET_ACCESS_KEY",
            "GOOGLE_APPLICATION_CREDENTIALS",
            "NPM_TOKEN",
        ];
        names.iter().fold(command, |command, name| command.env(name, KEY))
    };
    let said = with_secrets(lab.sh("egress setup")).succeeds().stderr;
    assert!(
        said.contains("$NPM_TOKEN looks like a secret") && !said.contains("$GROQ_API_KEY looks"),
        "{said}"
    );
    lab.sh("egress start").env("DB_PASSWORD", KEY).succeeds();
    let shown = status(&lab);
    assert_eq!(
        shown["uncovered"],
        json!([
            "AWS_SECRET_ACCESS_KEY",
            "DB_PASSWORD",
            "GOOGLE_APPLICATION_CREDENTIALS",
            "NPM_TOKEN"
        ])
    );
    assert_eq!(
        (&shown["credentials"], &shown["healthy"]),
        (&json!(["GROQ_API_KEY"]), &json!(true))
    );
    assert!(egress(&lab, "status").contains("kept from workers: $NPM_TOKEN"));
    with_secrets(lab.run("", "echo ${NPM_TOKEN-unset}; env > /dev/stderr")).prints("unset");
}

#[test]
fn each_sandbox_has_a_lease_of_its_own_for_as_long_as_it_lasts() {
    let lab = node(
        "[credentials.TOKEN]\nhosts = ['ci.test']\nsource.service.url = 'https://keys.test/v1'",
    );
    let calls = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let heard = calls.clone();
    lab.origin.on("/v1", move |seen| {
        let call: Value = serde_json::from_slice(&seen.body).unwrap();
        let [action, sandbox] = ["action", "sandbox"].map(|field| call[field].as_str().unwrap());
        heard.lock().unwrap().push(format!("{action} {sandbox}"));
        match sandbox {
            "barred" => answer(403, ""),
            _ => answer(
                200,
                json!({"value": format!("value-for-{sandbox}"), "lease": sandbox}).to_string(),
            ),
        }
    });
    let taken = || std::mem::take(&mut *calls.lock().unwrap());
    attach_cgroup(&lab, "job", "");
    lab.run("--name run", &format!("{SEND}; {} https://ci.test/value-for-job", crate::VERDICT))
        .prints("403 credential-leak");
    assert_eq!(
        (last_key(&lab), taken()),
        ("value-for-run".into(), ["issue job", "issue run", "revoke run"].map(String::from).into())
    );

    let good = lab.read("/etc/egress/egress.toml");
    lab.configure(&good.replace("keys.test", "impostor.test"));
    refused(lab.sh("egress reload"), &["the old policy stays", "sandbox job: credential TOKEN"]);
    lab.configure(&good);
    egress(&lab, "reload");
    crate::kill(&lab, "egress-proxy");
    eventually("another proxy serves", || worker(&lab, "job", SEND).output().status.success());
    assert_eq!((last_key(&lab), taken().len()), ("value-for-job".into(), 0));
    egress(&lab, "stop; egress start");
    worker(&lab, "job", SEND).succeeds();
    egress(&lab, "detach job");
    assert_eq!(taken(), ["revoke job", "issue job", "revoke job"]);

    refused(
        lab.sh(&format!("egress attach barred --cgroup {}", cgroup(&lab, "barred"))),
        &["attached, but lacks a key", "403"],
    );
    assert!(
        status(&lab)["problems"][0]
            .as_str()
            .unwrap()
            .starts_with("sandbox barred: credential TOKEN")
    );
}

#[test]
fn once_bitwarden_has_served_a_reload_does_not_fall_back() {
    let lab = Lab::new();
    install_bws(&lab, &[("TOKEN", KEY)]);
    lab.configure(&format!("[credentials.TOKEN]\nhosts = ['ci.test']\nsource.bitwarden = {{ project = '{PROJECT}', allow_env_fallback = true }}"));
    lab.sh("egress start")
        .env("TOKEN", "an-older-key")
        .env("BWS_ACCESS_TOKEN", "0.machine-account-token")
        .succeeds();
    install_bws(&lab, &[]);
    refused(lab.sh("egress reload"), &["has no secret called TOKEN"]);
}

#[test]
fn a_write_that_posed_as_a_read_is_judged_by_the_terms_that_hold_when_it_shows_itself() {
    let lab = node(
        "[credentials.TOKEN]\nhosts = ['api.github.com']\nwrite = true\n[credentials.OTHER]\nhosts = ['api.github.com']\nsource.env = 'TOKEN'",
    );
    lab.resolver.point("api.github.com", address::ORIGIN);
    attach_cgroup(&lab, "job", "");
    let script = r#"
stream, body = tls("api.github.com"), '{"query": "mutation { a }"}'
head = f"POST /graphql HTTP/1.1\r\nHost: api.github.com\r\nAuthorization: {os.environ['TOKEN']}\r\nContent-Length: {len(body)}\r\n"
ask(stream, head + "Expect: 100-continue\r\n\r\n")
input()
ask(stream, body)
"#;
    let job = python_worker(&lab, "job", script).start();
    assert_eq!(job.line(), "100");
    egress(&lab, "attach job --credential OTHER");
    job.say("");
    assert_eq!((job.line().as_str(), lab.origin.connections()), ("403 write-not-allowed", 0));
}

#[test]
fn the_reply_to_attach_holds_no_secret() {
    let lab = node(WITH_TOKEN);
    let attach = r#"
import json
targets = dict(cgroups=[sys.argv[1]], units=[], interfaces=[], docker_networks={}, daemon_cgroups=[])
request = json.dumps({"Attach": {"name": "job", "targets": targets, "policy": {}}}).encode()
agent = socket(AF_UNIX)
agent.connect("/run/egress/control.sock")
agent.sendall(struct.pack("<I", len(request)) + request)
print(agent.makefile("rb").read()[4:].decode())"#;
    let attach = attach.replace("sys.argv[1]", &format!("{:?}", super::cgroup(&lab, "job")));
    crate::python_unconfined(&lab, &attach)
        .prints(r#"{"Ok":{"Attached":{"readiness":{"notes":[],"troubles":[]},"dropped":[]}}}"#);
}
