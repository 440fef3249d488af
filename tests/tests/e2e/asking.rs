//! Grants to a run, and requests that are held for a person.

use crate::{VERDICT, python_server};
use egress_lab::{CANARY, Lab, Running, address, eventually};
use serde_json::{Value, json};

/// A run of Alice's called `job`, which carries out each line that it is given.
fn shell(lab: &Lab, flags: &str) -> Running {
    let run = lab.run(&format!("--name job {flags}"), "echo up; exec sh").as_alice();
    let job = run.env("TOKEN", CANARY).start();
    assert_eq!(job.line(), "up");
    job
}

#[track_caller]
fn alice(lab: &Lab, arguments: &str) -> String {
    lab.sh(&format!("egress {arguments}")).as_alice().succeeds().stdout
}

fn pending(lab: &Lab) -> Vec<Value> {
    serde_json::from_str(&alice(lab, "pending --json")).unwrap()
}

/// Waits for the one question, and returns it with its ID.
fn question(lab: &Lab) -> (Value, String) {
    eventually("a request waits", || !pending(lab).is_empty());
    let [question] = pending(lab).try_into().unwrap();
    let id = question["id"].as_str().unwrap().into();
    (question, id)
}

fn verdict(job: &Running, request: &str) -> String {
    job.say(&format!("{VERDICT} {request}"));
    job.line()
}

#[test]
fn the_owner_of_a_run_grants_and_revokes_without_sudo_with_or_without_an_agent() {
    for has_agent in [false, true] {
        let lab = Lab::new();
        lab.configure("[http]\nread = ['kept.test']");
        lab.sh(if has_agent { "egress start" } else { "true" }).succeeds();
        let job = shell(&lab, "--write other.test");
        assert_eq!(verdict(&job, "https://a.test/"), "403 host-not-listed");

        lab.write("/home/alice/job.toml", "# Why\n[http]\nread = []  # None yet\n");
        lab.sh("chown alice /home/alice/job.toml").succeeds();
        alice(&lab, "allow job --read a.test --read a.test:8443 --save ../job.toml");
        assert_eq!(
            lab.read("/home/alice/job.toml"),
            "# Why\n[http]\nread = [\"a.test\", \"a.test:8443\"]  # None yet\n"
        );
        assert_eq!(verdict(&job, "https://a.test:8443/"), "200");
        assert_eq!(verdict(&job, "-d x https://a.test/"), "403 write-not-allowed");

        let shown = alice(&lab, "status job");
        for part in [
            "kept.test",
            "from /etc/egress/egress.toml",
            "from --write",
            "by alice, for the rest of the job",
        ] {
            assert!(shown.contains(part), "{part} in {shown}");
        }
        assert!(lab.sh("egress status").output().stdout.contains("sandbox job (egress run)"));
        let refused = lab.sh("egress allow job --read b.test").as_bob().output();
        assert!(refused.stderr.contains("another user has started job"), "{refused:?}");

        job.say("curl -sN https://a.test/events; echo ended $?");
        assert_eq!(job.line(), "first");
        alice(&lab, "revoke job --read a.test");
        assert!(!["second", "ended 0"].contains(&&*job.line()));
        assert_eq!(verdict(&job, "https://a.test/"), "403 host-not-listed");
        if has_agent {
            lab.sh("egress stop; egress start").succeeds();
            eventually("it has joined again", || verdict(&job, "https://a.test:8443/") == "200");
        }
        job.finish();
        for event in ["granted", "revoked"] {
            lab.record(json!({"sandbox": "job", "event": event, "list": "read", "rule": "a.test", "by": "alice"}));
        }
        // The next run of that name starts with none.
        assert_eq!(verdict(&shell(&lab, ""), "https://a.test:8443/"), "000");
    }
}

#[test]
fn a_held_request_shows_nothing_to_the_world_until_it_is_approved() {
    let lab = Lab::new();
    let job = shell(&lab, "--ask --fail-on-denial");
    job.say("curl -s https://new.test/docs?q=1");
    let (asked, id) = question(&lab);
    for (field, value) in [
        ("host", "new.test"),
        ("path", "/docs"),
        ("process", "curl"),
        ("rule", "new.test"),
        ("list", "read"),
    ] {
        assert_eq!(asked[field], value);
    }
    assert!(alice(&lab, "pending").contains("--read new.test"));
    assert_eq!((lab.origin.connections(), lab.resolver.queries().len()), (0, 0));
    alice(&lab, &format!("approve {id}"));
    assert_eq!(job.line(), "hello from new.test");
    assert_eq!(verdict(&job, "https://new.test/more"), "200");
    assert!(pending(&lab).is_empty());
    assert!(job.finish().status.success());
    lab.record(json!({"event": "asked", "id": id, "host": "new.test", "process": "curl"}));
    lab.record(json!({"event": "approved", "id": id, "rule": "new.test", "by": "alice"}));
    lab.record(json!({"path": "/docs", "verdict": "allow", "status": 200}));
}

#[test]
fn once_lets_one_request_pass_and_a_write_with_a_key_is_warned_of() {
    let lab = Lab::new();
    lab.configure("mode = 'ask'\n[credentials.TOKEN]\nhosts = ['api.test']");
    let job = shell(&lab, "");
    let post = format!("{VERDICT} -d x -H \"Authorization: $TOKEN\" https://api.test/v1/things");
    job.say(&post);
    let (asked, first) = question(&lab);
    assert_eq!(asked["rule"], "POST api.test/v1/things");
    assert!(asked["warnings"][0].as_str().unwrap().contains("write with the managed key TOKEN"));
    alice(&lab, &format!("approve {first} --once"));
    assert_eq!(job.line(), "200");
    assert_eq!(lab.origin.take()[0].header("authorization"), Some(CANARY));

    job.say(&post);
    let (_, second) = question(&lab);
    assert_ne!(first, second);
    alice(&lab, &format!("reject {second}"));
    assert_eq!(job.line(), "403 write-not-allowed");
    // It is remembered, for the other paths too.
    job.say("curl -s -d x https://api.test/v1/other | grep -c 'A person has rejected'");
    assert_eq!(job.line(), "1");
    crate::kill(&lab, "egress-proxy");
    assert_eq!(verdict(&job, "-d x https://api.test/v1/things"), "403 write-not-allowed");
    assert!(lab.origin.take().is_empty());
    job.finish();
    assert_eq!(lab.records(json!({"event": "asked"})).len(), 2);
    lab.record(json!({"event": "rejected", "id": second, "by": "alice"}));
}

#[test]
fn a_mutation_to_a_host_that_may_only_be_read_is_asked_about() {
    let lab = Lab::new();
    lab.resolver.point("api.github.com", address::ORIGIN);
    let job = shell(&lab, "--ask --read api.github.com");
    job.say(&format!(
        r#"{VERDICT} --json '{{"query": "mutation {{ a }}"}}' https://api.github.com/graphql"#
    ));
    let (asked, id) = question(&lab);
    assert_eq!(asked["rule"], "POST api.github.com/graphql");
    alice(&lab, &format!("approve {id} --for 10m"));
    assert_eq!(job.line(), "200");
    assert_eq!(lab.origin.take()[0].body, r#"{"query": "mutation { a }"}"#);
}

#[test]
fn a_flow_that_is_not_http_is_asked_about_with_a_warning_whoever_speaks_first() {
    let lab = Lab::new();
    lab.resolver.point("db.test", address::SPARE);
    let serve = r#"
import threading
def serve(server):
    while True:
        stream = server.accept()[0]
        stream.sendall(b"welcome\n")
        stream.recv(100)
for port in 22, 6379:
    threading.Thread(target=serve, args=[create_server(("203.0.113.20", port))]).start()
print("up")"#;
    let _server = python_server(&lab, serve);
    let job = shell(&lab, "--ask");
    for (port, greeting) in [(22, "true"), (6379, r#"printf "PING\r\n" >&3"#)] {
        job.say(&format!("bash -c 'exec 3<>/dev/tcp/db.test/{port}; {greeting}; head -1 <&3'"));
        let (asked, id) = question(&lab);
        assert_eq!(
            (&asked["list"], &asked["rule"]),
            (&json!("tcp"), &json!(format!("db.test:{port}")))
        );
        assert!(asked["warnings"][0].as_str().unwrap().contains("does not read"));
        alice(&lab, &format!("approve {id}"));
        assert_eq!(job.line(), "welcome");
    }
}

#[test]
fn like_requests_share_a_question_few_wait_and_no_answer_is_a_refusal() {
    let lab = Lab::new();
    let job = shell(&lab, "--ask");
    let many = format!("{VERDICT} -Z --parallel-immediate --no-progress-meter");
    job.say(&format!("{many} 'https://one.test/[1-30]' | grep -c ^200"));
    eventually("all wait", || pending(&lab).first().is_some_and(|one| one["waiting"] == 30));
    // A grant answers it too.
    alice(&lab, "allow job --read one.test");
    assert_eq!(job.line(), "30");
    job.say(&format!("{many} -w '%{{stderr}}%{{http_code}}\\n' 'https://h[1-40].test/' 2>&1 &"));
    assert!((0..24).all(|_| job.line() == "403"));
    assert_eq!(pending(&lab).len(), 16);
    job.finish();
    lab.origin.take();

    lab.configure("[limits]\nask_seconds = 1");
    let output = lab.run("--ask", "curl -s https://a.test/").succeeds();
    assert!(output.stdout.contains("has not answered in time"), "{output:?}");
    assert!(output.stderr.contains("GET a.test/ waits. `egress approve "), "{output:?}");
    lab.record(json!({"event": "unanswered", "host": "a.test"}));
    assert!(lab.origin.take().is_empty());
}

#[test]
fn deny_rules_denied_ranges_and_the_guards_are_never_asked_about() {
    let lab = Lab::new();
    lab.configure("[http]\ndeny = ['bad.test', 'part.test/admin/**']\n[credentials.TOKEN]\nhosts = ['api.test']");
    lab.write("/home/alice/project/found", CANARY);
    let job = shell(&lab, "--ask");
    for (request, expected) in [
        ("https://bad.test/", "403 denied-by-rule"),
        ("https://part.test/admin/x", "403 denied-by-rule"),
        ("http://169.254.77.1/", "000"),
        ("-H 'Host: 169.254.77.1' http://a.test/", "403 host-not-listed"),
        ("-H \"X: $(cat found)\" https://a.test/", "403 credential-leak"),
    ] {
        assert_eq!(verdict(&job, request), expected, "{request}");
    }
    let refused = lab.sh("egress allow job --read bad.test").output();
    assert!(refused.stderr.contains("no grant beats it"), "{refused:?}");
    job.finish();
    assert!(lab.records(json!({"event": "asked"})).is_empty());
    assert_eq!(lab.origin.connections(), 0);
}

#[test]
fn a_job_cannot_answer_for_itself_even_with_the_sockets_in_sight() {
    let lab = Lab::new();
    lab.sh("groupadd egress; usermod -aG egress alice; egress start").succeeds();
    let job = shell(&lab, "--ask");
    job.say(&format!("{VERDICT} https://a.test/"));
    let (_, id) = question(&lab);
    // As if the job had been given all of the host's files, and were root.
    let inside =
        format!("nsenter --net=/proc/{}/ns/net", crate::process(&lab, "egress-init").as_raw_pid());
    for user in ["", "setpriv --reuid alice --regid alice --init-groups"] {
        for command in [format!("approve {id}"), "allow job --read a.test".into()] {
            let output = lab.sh(&format!("{inside} {user} egress {command}")).output();
            assert!(output.stderr.contains("is in a sandbox"), "{output:?}");
        }
        let api = format!(
            "curl -s -X POST --unix-socket /run/egress/api.sock http://egress/v1/pending/{id}/approve"
        );
        assert!(
            lab.sh(&format!("{inside} {user} {api}")).succeeds().stdout.contains("is in a sandbox")
        );
    }
    assert_eq!((question(&lab).1, lab.origin.connections()), (id.clone(), 0));
    alice(&lab, &format!("approve {id}"));
    assert_eq!(job.line(), "200");
}

#[test]
fn once_is_for_the_request_that_was_shown_and_not_for_one_like_it() {
    let lab = Lab::new();
    let job = shell(&lab, "--ask");
    job.say("curl -s -d shown https://a.test/x & first=$!");
    let (_, id) = question(&lab);
    job.say("curl -s -d other https://a.test/x &");
    eventually("both wait", || pending(&lab)[0]["waiting"] == 2);
    job.say("kill $first");
    eventually("one has left", || pending(&lab)[0]["waiting"] == 1);
    alice(&lab, &format!("approve {id} --once"));
    assert_ne!(question(&lab).1, id);
    assert_eq!(lab.origin.connections(), 0);
}

#[test]
fn an_owner_who_stalls_holds_nobody_up_and_no_link_leads_a_saved_rule_astray() {
    let lab = Lab::new();
    lab.configure("");
    lab.sh("egress start").succeeds();
    let job = shell(&lab, "");
    let stall = r#"stream = socket(AF_UNIX); stream.connect("/run/egress/job.ask"); stream.send(b"\x10\0\0\0{"); print("up", flush=True); input()"#;
    let staller = crate::python_unconfined(&lab, stall).as_alice().start();
    assert_eq!(staller.line(), "up");
    job.say("ln -s /etc/egress/egress.toml job.toml; ln -s /etc/egress etc; echo done");
    assert_eq!(job.line(), "done");
    for file in ["job.toml", "etc/egress.toml"] {
        let refused = lab
            .sh(&format!("egress allow job --read a.test --save /home/alice/project/{file}"))
            .output();
        assert!(refused.stderr.contains("goes through a symlink"), "{refused:?}");
    }
    assert_eq!(
        (verdict(&job, "https://a.test/"), lab.read("/etc/egress/egress.toml")),
        ("403 host-not-listed".into(), String::new())
    );
    alice(&lab, "allow job --read a.test");
    assert_eq!(verdict(&job, "https://a.test/"), "200");
}
