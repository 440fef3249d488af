//! The HTTP API, and reading without root.

use super::{KEY, WITH_TOKEN, attach_cgroup, cgroup, egress, node, refused, worker};
use crate::{VERDICT, python_unconfined};
use egress_lab::{Command, Lab};
use serde_json::{Value, json};

const CURL: &str = "curl -sN --unix-socket /run/egress/api.sock";
const AS_READER: &str = "setpriv --reuid bob --regid bob --groups egress";

fn request(lab: &Lab, wrapper: &str, line: &str, body: &str) -> Command {
    let (method, path) = line.split_once(' ').unwrap();
    let data = if body.is_empty() { "" } else { "--data-binary @-" };
    lab.sh(&format!(
        "{wrapper} {CURL} -w '%{{stderr}}%{{http_code}}' -X {method} {data} 'http://egress{path}'"
    ))
    .input(body)
}

#[track_caller]
fn call(command: Command) -> (u16, Value) {
    let output = command.succeeds();
    assert!(!output.stdout.contains(KEY));
    (output.stderr.parse().unwrap(), serde_json::from_str(&output.stdout).unwrap_or_default())
}

#[test]
fn put_enforces_at_once_can_be_repeated_and_replaces_the_policy() {
    let lab = node(WITH_TOKEN);
    let put = |body: Value| call(request(&lab, "", "PUT /v1/sandboxes/job", &body.to_string()));
    let spec = json!({"cgroups": [cgroup(&lab, "job")], "read": ["a.test"], "policy": "[http]\nwrite = ['b.test']"});
    let (status, first) = put(spec.clone());
    assert_eq!((status, &first), (200, &put(spec).1));
    let job = |script: &str| {
        let variables = first["variables"].as_object().unwrap().iter();
        variables.fold(worker(&lab, "job", script), |job, (name, value)| {
            job.env(name, value.as_str().unwrap())
        })
    };
    job(&format!("{VERDICT} https://a.test/; {VERDICT} -d x https://b.test/; {VERDICT} -H \"Authorization: $TOKEN\" https://api.test/")).prints("200\n200\n200");
    assert_eq!(lab.origin.take()[2].header("authorization"), Some(KEY));

    assert_eq!(put(json!({})).1["dropped"].as_array().unwrap().len(), 2);
    job(&format!("{VERDICT} https://a.test/")).prints("403 host-not-listed");
    assert_eq!(call(request(&lab, "", "DELETE /v1/sandboxes/job", "")).0, 204);
    assert_eq!(
        call(request(&lab, "", "GET /v1/sandboxes/job", "")).1["error"]["code"],
        "not-found"
    );
    worker(&lab, "job", &format!("{VERDICT} http://c.test/")).prints("200");
    // The agent has taken its own lock in none of this, and so still holds it.
    assert!(lab.sh("egress stop").succeeds().stderr.contains("stopped"));
}

#[test]
fn a_bad_request_gets_a_clear_4xx_and_changes_nothing() {
    let lab = node(WITH_TOKEN);
    attach_cgroup(&lab, "job", "--read a.test");
    let state = || {
        lab.sh("egress status --json; egress status job --json; egress logs; ls -R /var/lib/egress")
            .succeeds()
            .stdout
    };
    let (before, taken, fresh) = (state(), cgroup(&lab, "job"), cgroup(&lab, "fresh"));
    let with = |more: &str| format!(r#"{{"cgroups": ["{fresh}"], {more}}}"#);
    for (line, body, status, cause) in [
        ("PUT /v1/sandboxes/new", "{".into(), 400, "EOF"),
        ("PUT /v1/sandboxes/new", with(r#""reed": []"#), 400, "unknown field `reed`"),
        (
            "PUT /v1/sandboxes/new",
            with(r#""read": ["https://a.test"]"#),
            400,
            "leave out `https://`",
        ),
        ("PUT /v1/sandboxes/job", with(r#""read": ["@nope"]"#), 400, "no preset @nope"),
        ("PUT /v1/sandboxes/new", with(r#""tcp": ["api.test:443"]"#), 400, "credential TOKEN"),
        ("PUT /v1/sandboxes/new", with(r#""credentials": ["NOPE"]"#), 400, "no credential NOPE"),
        ("PUT /v1/sandboxes/new", with(r#""policy": "[http""#), 400, "policy:1"),
        ("PUT /v1/sandboxes/new", with(r#""ask": true, "learn": true"#), 400, "choose one"),
        ("PUT /v1/sandboxes/new", with(r#""units": ["a"]"#), 400, "systemd"),
        ("PUT /v1/sandboxes/new", r#"{"cgroups": ["/a/../b"]}"#.into(), 400, "`..`"),
        ("PUT /v1/sandboxes/new", r#"{"cgroups": [""]}"#.into(), 400, "not a cgroup"),
        ("PUT /v1/sandboxes/new", r#"{"cgroups": ["/a\u0000b"]}"#.into(), 400, "not a cgroup"),
        ("PUT /v1/sandboxes/new", format!(r#"{{"cgroups": ["{taken}"]}}"#), 409, "sandbox job too"),
        ("PUT /v1/sandboxes/new", " ".repeat(9 << 20), 413, "8 MiB"),
        ("PUT /v1/sandboxes/-x", "{}".into(), 400, "a name is"),
        ("DELETE /v1/sandboxes/new", String::new(), 404, "no sandbox"),
        ("PATCH /v1/sandboxes/job", String::new(), 405, "PUT"),
        ("POST /v1/sandboxes/job/grants", "{}".into(), 400, "`read`"),
        (
            "POST /v1/sandboxes/job/grants",
            r#"{"read": ["b.test", "POST c.test"]}"#.into(),
            400,
            "is a write",
        ),
        (
            "POST /v1/sandboxes/job/grants",
            r#"{"read": ["b.test"], "for": "9000y"}"#.into(),
            400,
            "a year",
        ),
        ("DELETE /v1/sandboxes/job/grants/1", String::new(), 404, "no grant"),
        ("POST /v1/pending/1/approve", String::new(), 404, "is waiting"),
        ("GET /v0/status", String::new(), 404, "no such path"),
    ] {
        let (got, reply) = call(request(&lab, "", line, &body));
        assert!(
            got == status && reply["error"]["message"].as_str().unwrap().contains(cause),
            "{line} {body:.80}: {got} {reply}"
        );
    }
    assert_eq!(state(), before);
    assert_eq!(lab.node.child_cgroups().len(), 1);
}

#[test]
fn the_group_may_read_without_sudo_and_do_nothing_else() {
    let lab = node("");
    attach_cgroup(&lab, "job", "--read a.test");
    worker(&lab, "job", "curl -s https://a.test/seen").succeeds();
    lab.sh("groupadd egress").succeeds();
    for (command, part) in [
        ("flows", "a.test:443"),
        ("logs", "a.test/seen"),
        ("status", "healthy"),
        ("status job", "--read"),
        ("suggest", "a.test"),
    ] {
        let shown = lab.sh(&format!("{AS_READER} egress {command}")).succeeds().stdout;
        assert!(shown.contains(part) && shown == egress(&lab, command), "{command}: {shown}");
        assert!(!lab.sh(&format!("egress {command}")).as_bob().output().status.success());
    }
    refused(lab.sh(&format!("{AS_READER} egress allow job --read b.test")), &["as root"]);
    refused(
        lab.sh(&format!("mkdir -m 700 /srv/other; {AS_READER} egress logs --state-dir /srv/other")),
        &["another state directory"],
    );
    assert_eq!(call(request(&lab, AS_READER, "GET /v1/flows", "")).0, 200);
    for line in [
        "PUT /v1/sandboxes/job",
        "DELETE /v1/sandboxes/job",
        "POST /v1/sandboxes/job/teardown",
        "GET /v1/sandboxes/job/variables",
        "POST /v1/sandboxes/job/grants",
        "POST /v1/pending/1/reject",
    ] {
        assert_eq!(call(request(&lab, AS_READER, line, "")).0, 403, "{line}");
    }
    let (status, reply) = call(request(&lab, "", "GET /v1/status", "").as_bob());
    assert_eq!((status, &reply["error"]["code"]), (403, &json!("forbidden")));
}

#[test]
fn the_stream_of_records_resumes_after_any_of_them_across_restarts_and_rotations() {
    let lab = node("[audit]\nmax_mib = 1");
    attach_cgroup(&lab, "job", "--read a.test");
    let fetch = |paths: &str| {
        worker(&lab, "job", &format!("curl -s 'http://a.test/{paths}/{}'", "x".repeat(2000)))
            .succeeds()
    };
    let read = |query: &str| -> Vec<Value> {
        let text = lab
            .sh(&format!("{CURL} 'http://egress/v1/records?sandbox=job&{query}'"))
            .succeeds()
            .stdout;
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    let after = |record: &Value| format!("after={}", record["cursor"].as_str().unwrap());
    fetch("[1-3]");
    let first = read("");
    egress(&lab, "stop; egress start");
    fetch("[4-700]");
    let all = read("");
    assert!(
        lab.path("/var/lib/egress/audit.log.1").exists()
            && all.len() > 700
            && all.starts_with(&first)
    );
    for seen in [1, first.len(), 650, all.len()] {
        assert_eq!(read(&after(&all[seen - 1])), all[seen..]);
    }
    let stream = lab
        .sh(&format!(
            "exec {CURL} 'http://egress/v1/records?denied=true&follow=true&{}'",
            after(&all[5])
        ))
        .start();
    worker(&lab, "job", "curl -s http://b.test/").succeeds();
    assert!(stream.line().contains("b.test"));
    // A file that has been written anew is searched by time.
    egress(&lab, "stop; cd /var/lib/egress; sed -i 1d audit.log.1; egress start");
    let paths = |records: &[Value]| {
        Vec::from_iter(records.iter().filter_map(|one| one["path"].as_str().map(String::from)))
    };
    let (resumed, expected) = (paths(&read(&after(&all[100]))), paths(&all[101..]));
    assert!(
        resumed[..resumed.len() - 1].ends_with(&expected) && resumed.len() < expected.len() + 20
    );
}

#[test]
fn each_reply_is_as_the_schema_describes_it() {
    let lab = node(WITH_TOKEN);
    let script = r##"
import http.client, json, jsonschema, subprocess
schema, cgroup = json.loads(subprocess.check_output(["egress", "api", "schema"])), sys.argv[1]
api, left = http.client.HTTPConnection("egress"), {(method, path) for path in schema["paths"] for method in schema["paths"][path]}
api.sock = socket(AF_UNIX); api.sock.connect("/run/egress/api.sock")
def check(value, part):
    jsonschema.Draft202012Validator.check_schema(part)
    jsonschema.validate(value, part | {"components": schema["components"]})
def call(method, path, body=None, **names):
    described = schema["paths"][path][method]
    left.discard((method, path))
    if body: check(body, described["requestBody"]["content"]["application/json"]["schema"])
    api.request(method.upper(), path.format(name="job", **names), body and json.dumps(body))
    response = api.getresponse()
    values = [json.loads(line) for line in response.read().splitlines()]
    reply = described["responses"].get(str(response.status), described["responses"]["default"])
    for value in values: check(value, reply["content"][response.headers["content-type"]]["schema"])
    assert (response.status < 300) == (names.get("id") != "none"), values
    return values[0] if values else None
one = "/v1/sandboxes/{name}"
call("put", one, {"cgroups": [cgroup], "ask": True, "read": ["a.test"]})
grant, = call("post", one + "/grants", {"write": ["b.test"], "for": "1h"})
for answer in "approve", "reject":
    job = subprocess.Popen(["sh", "-c", f"echo $$ > {cgroup}/cgroup.procs; exec curl -so /dev/null http://{answer}.test/"])
    while not (waiting := call("get", "/v1/pending")): pass
    call("post", "/v1/pending/{id}/" + answer, id=waiting[0]["id"])
    job.wait()
for path in one, one + "/grants", one + "/variables", "/v1/sandboxes", "/v1/status", "/v1/flows", "/v1/records":
    assert call("get", path)
call("delete", one + "/grants/{id}", id=grant["id"])
call("delete", one + "/grants/{id}", id="none")
call("delete", one)
call("put", one, {"cgroups": [cgroup]})
print(call("post", one + "/teardown")["ok"], left)"##;
    let script = script.replace("sys.argv[1]", &format!("'{}'", cgroup(&lab, "job")));
    python_unconfined(&lab, &script).prints("True set()");
}
