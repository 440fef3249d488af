//! Each fault ends closed, says why, and passes unaided where it can.

use super::*;
use crate::{VERDICT, clock, process};
use aya::maps::{HashMap, Map, MapData};
use egress_lab::{Wire, Zone, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use std::{fs, os::unix::process::CommandExt, path::Path};

const READ: &str = "[http]\nread = ['*.test']\n";

fn fetch(lab: &Lab, url: &str) -> String {
    worker(lab, "job", &format!("{VERDICT} {url}; true")).succeeds().stdout.trim().into()
}

fn job(config: &str) -> Lab {
    let lab = node(config);
    attach_cgroup(&lab, "job", "");
    lab
}

#[track_caller]
fn expect_sealed(lab: &Lab) {
    let wire = Wire::tap(lab);
    assert_eq!(fetch(lab, "http://169.254.77.1/"), "000");
    assert_eq!(wire.packets(), []);
}

/// Until the result is called, the process can open nothing.
fn exhaust_descriptors(pid: Pid) -> impl FnOnce() {
    // Only a process with CAP_SYS_RESOURCE may change another user's limits, and the lab may lack that.
    let set = move |current: &str| {
        let owner = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let owner = owner.lines().find_map(|line| line.strip_prefix("Uid:")).unwrap();
        let id = owner.split_whitespace().next().unwrap().parse().unwrap();
        let mut command = std::process::Command::new("prlimit");
        command.args([format!("--pid={pid}"), format!("--nofile={current}:")]);
        assert!(command.uid(id).gid(id).status().unwrap().success());
    };
    let is_free = |fd: &u32| fs::symlink_metadata(format!("/proc/{pid}/fd/{fd}")).is_err();
    // It may have a file open for a moment.
    let lowest_free = (0..100).filter_map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(1));
        (0..).find(is_free)
    });
    set(&lowest_free.min().unwrap().to_string());
    move || set("1024")
}

#[test]
fn a_full_disk_fails_a_change_whole_and_what_was_sealed_stays_so() {
    let lab = Lab::new();
    lab.sh("mkdir /var/lib/egress; mount -t tmpfs -o size=256k,mode=700 tmpfs /var/lib/egress")
        .succeeds();
    lab.configure(READ);
    egress(&lab, "start");
    attach_cgroup(&lab, "job", "");
    let stored = "cd /var/lib/egress; ls -A | grep -v -e filler -e flows; cat ca.* *.sandbox";
    let before = lab.sh(stored).succeeds().stdout;
    lab.sh("! cat /dev/zero > /var/lib/egress/filler").succeeds();
    let other = format!("egress attach other --cgroup {}", cgroup(&lab, "other"));
    for command in [&other, "egress attach job --read more.example", "egress setup --rotate-ca"] {
        refused(lab.sh(command), &["No space left"]);
    }
    expect_sealed(&lab);
    lab.sh(stored).prints(&before);
    lab.sh("rm /var/lib/egress/filler").succeeds();
    eventually("requests pass", || fetch(&lab, "https://a.test/") == "200");
    assert_eq!(fetch(&lab, "https://more.example/"), "403 host-not-listed");
    lab.sh(&format!("{other} && egress status")).succeeds();
}

#[test]
fn a_proxy_with_no_descriptor_left_says_so_and_serves_what_waited() {
    let lab = job(READ);
    let script = r#"
stream = tcp("a.test", 80)
ask(stream, "HEAD / HTTP/1.1\r\nHost: a.test\r\n\r\n")
input()
stream.sendall(b"GET / HTTP/1.0\r\nHost: b.test\r\n\r\n")
answer = stream.makefile().read()
print(answer.split()[1], "Too many open files" in answer, flush=True)
held = [tcp("203.0.113.10", 80) for _ in range(10)]
ask(held[-1], "GET / HTTP/1.1\r\nHost: b.test\r\n\r\n")"#;
    let job = python_worker(&lab, "job", script).start();
    assert_eq!(job.line(), "200");
    let restore = exhaust_descriptors(process(&lab, "egress-proxy"));
    job.say("");
    assert_eq!(job.line(), "502 True");
    eventually("it is on record", || !lab.records(json!({"limit": "descriptors"})).is_empty());
    restore();
    assert_eq!(job.line(), "200");
}

#[test]
fn an_agent_with_no_descriptor_left_keeps_its_sandboxes_and_recovers() {
    let lab = job(READ);
    let restore = exhaust_descriptors(agent(&lab));
    refused(lab.sh("egress status"), &["Too many open files", "raise"]);
    expect_sealed(&lab);
    restore();
    eventually("it is healthy", || status(&lab)["healthy"] == true);
    assert_eq!(fetch(&lab, "https://b.test/"), "200");
}

#[test]
fn a_resolver_that_is_down_or_silent_is_named_and_holds_up_nothing_else() {
    let lab = job(READ);
    let ask = |name: &str| {
        format!(
            "curl -si --resolve {name}:443:203.0.113.10 https://{name}/ | grep -i -e ^proxy-status -e ^hello"
        )
    };
    for (zone, name, error) in
        [(Zone::Failing, "down.test", "dns_error"), (Zone::Silent, "slow.test", "dns_timeout")]
    {
        lab.resolver.set(name, zone);
        let waiting = worker(&lab, "job", &ask(name)).start();
        assert_eq!(fetch(&lab, "https://a.test/"), "200");
        assert_eq!(waiting.line(), format!("proxy-status: egress; error={error}"));
        lab.resolver.point(name, address::ORIGIN);
        worker(&lab, "job", &ask(name)).prints(&format!("hello from {name}"));
    }
}

#[test]
fn a_credential_service_that_hangs_or_is_down_costs_only_its_own_key_and_only_meanwhile() {
    let lab = Lab::new();
    let source = "{ service = { url = 'https://keys.test/v1' } }";
    lab.configure(&format!("{READ}[credentials.TOKEN]\nhosts = ['api.test']\nsource = {source}"));
    lab.certify("keys.test");
    let script = r#"
import http.server
class Service(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"value": "leased-value", "expires_in": 2}')
server = http.server.HTTPServer(("203.0.113.20", 443), Service)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/pki/keys.test.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print("up")
server.serve_forever()"#;
    let mut service = crate::python_server(&lab, script);
    egress(&lab, "start");
    attach_cgroup(&lab, "job", "");
    let with_key = || fetch(&lab, r#"-H "Authorization: $TOKEN" https://api.test/"#);
    for (signal, cause) in [(Signal::STOP, "did not answer"), (Signal::KILL, "keys.test")] {
        assert_eq!(with_key(), "200");
        service.signal(signal);
        eventually("the key has expired", || {
            assert_eq!(fetch(&lab, "https://a.test/"), "200");
            with_key() == "502 credential-unavailable"
        });
        refused(lab.sh("egress status"), &["credential TOKEN", cause]);
        service.signal(Signal::KILL);
        service.finish();
        service = crate::python_server(&lab, script);
        eventually("it is back", || with_key() == "200");
    }
    let seen = lab.origin.take();
    assert!(
        seen.iter()
            .filter_map(|seen| seen.header("authorization"))
            .all(|key| key == "leased-value")
    );
}

#[test]
fn a_body_that_the_origin_cuts_short_is_an_error_however_either_side_frames_it() {
    let lab = job(READ);
    lab.certify("cut.test");
    let script = r#"
import threading
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/pki/cut.test.pem")
ENDS = {"/length": b"content-length: 9\r\n\r\npart", "/chunks": b"transfer-encoding: chunked\r\n\r\n4\r\npart\r\n", "/reset": b"\r\npart", "/whole": b"\r\nwhole"}
def serve(listener, wrap):
    while True:
        with wrap(listener.accept()[0]) as stream:
            path = stream.recv(4096).split()[1].decode()
            stream.sendall(b"HTTP/1.1 200 OK\r\n" + ENDS[path])
            stream.setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", path == "/reset", 0))
for port, wrap in [(80, lambda stream: stream), (443, lambda stream: context.wrap_socket(stream, server_side=True))]:
    threading.Thread(target=serve, args=(create_server(("203.0.113.20", port)), wrap)).start()
print("up")"#;
    let _origin = crate::python_server(&lab, script);
    for client in
        ["--http1.0 http", "--http1.1 http", "--http1.0 https", "--http1.1 https", "--http2 https"]
    {
        let each = format!(
            "for path in length chunks reset whole; do curl -sf -o /dev/null {client}://cut.test/$path && echo {client} $path; done"
        );
        worker(&lab, "job", &each).prints(&format!("{client} whole"));
    }
}

#[test]
fn a_tunnel_whose_proxy_is_killed_is_reset_and_not_ended() {
    let lab = job("[network]\ntcp = ['a.test:80']");
    let script = "stream = tcp('a.test', 80)\nask(stream, 'GET /events HTTP/1.1\\r\\nHost: a.test\\r\\n\\r\\n')\nattempt(stream.makefile().read)";
    let job = python_worker(&lab, "job", script).start();
    assert_eq!(job.line(), "200");
    kill_process(process(&lab, "egress-proxy"), Signal::KILL).unwrap();
    assert_eq!(job.line(), "ECONNRESET");
}

#[test]
fn a_clock_that_jumps_either_way_gets_fresh_keys_and_certificates() {
    let lab = Lab::new();
    clock::install(&lab);
    let source = r#"{ command = ['sh', '-c', 'echo "{\"value\": \"key-of-day-$(wc -c < /etc/days)\", \"expires_in\": 3600}"'] }"#;
    lab.configure(&format!("[credentials.TOKEN]\nhosts = ['api.test']\nsource = {source}"));
    egress(&lab, "start");
    attach_cgroup(&lab, "job", "");
    for days in [0, 400, 1] {
        clock::set_ahead(&lab, days);
        eventually("the key is that day's", || {
            assert_eq!(fetch(&lab, r#"-H "Authorization: $TOKEN" https://api.test/"#), "200");
            let sent = lab.origin.take()[0].header("authorization").unwrap().to_owned();
            assert!(days != 400 || sent == "key-of-day-400", "an expired key was sent");
            sent == format!("key-of-day-{days}")
        });
    }
    egress(&lab, "status");
}

#[test]
fn with_the_kernels_table_of_names_full_a_sandbox_reuses_its_own_places_or_is_refused() {
    let lab = job(READ);
    attach_cgroup(&lab, "late", "");
    assert_eq!(fetch(&lab, "https://first.example/"), "403 host-not-listed");
    let descriptors =
        fs::read_dir(format!("/proc/{}/fdinfo", process(&lab, "egress-proxy"))).unwrap();
    let ids = descriptors.filter_map(|entry| {
        let info = fs::read_to_string(entry.ok()?.path()).ok()?;
        info.lines().find_map(|line| line.strip_prefix("map_id:")?.trim().parse().ok())
    });
    let mut maps = ids.map(|id| MapData::from_id(id).unwrap());
    let map = maps.find(|map| map.info().unwrap().name() == b"SYNTHETIC").unwrap();
    let mut map = HashMap::<_, [u32; 2], [u8; 256]>::try_from(Map::HashMap(map)).unwrap();
    let added =
        (0..1 << 20).take_while(|n| map.insert([u32::MAX, *n], [0; 256], 0).is_ok()).count();
    assert!(added < 1 << 20);

    let late = || {
        worker(&lab, "late", &format!("{VERDICT} https://b.example/; {VERDICT} https://a.test/"))
    };
    assert_eq!(fetch(&lab, "https://second.example/"), "403 host-not-listed");
    late().prints("000\n200");
    eventually("it is on record", || {
        !lab.records(json!({"sandbox": "late", "limit": "names"})).is_empty()
    });
    expect_sealed(&lab);
    map.remove(&[u32::MAX, 0]).unwrap();
    late().prints("403 host-not-listed\n200");
}

#[test]
fn with_the_kernels_table_of_ports_full_an_attach_fails_whole() {
    let lab = job(READ);
    let rules: Vec<_> = (2000..3000).map(|port| format!("'a.test:{port}'")).collect();
    lab.write("ports.toml", format!("[http]\nread = [{}]", rules.join(",")));
    let attach = |n| {
        format!(
            "egress attach s{n} --cgroup {} --policy ports.toml",
            cgroup(&lab, &format!("s{n}"))
        )
    };
    (0..16).for_each(|n| drop(lab.sh(&attach(n)).succeeds()));
    refused(lab.sh(&attach(16)), &["PORTS is full", "name fewer"]);
    refused(lab.sh("egress attach job --policy ports.toml"), &["PORTS is full"]);
    assert_eq!(status(&lab)["sandboxes"].as_array().unwrap().len(), 17);
    assert_eq!(fetch(&lab, "https://a.test/"), "200");
    lab.sh(&format!("egress detach s0 && {} && egress status", attach(16))).succeeds();
}

/// Has `round` kill what it traces at each call that changes a file or the kernel in turn, until
/// it says that there was no such call left.
fn at_every_step(calls: &[&str], mut round: impl FnMut(&str) -> bool) {
    for call in calls {
        let strace = |n| {
            format!("strace -o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={n}")
        };
        let kills = (1..200).take_while(|n| round(&strace(*n))).count();
        assert!((1..199).contains(&kills), "{kills} kills at {call}");
    }
}

#[test]
fn setup_may_be_killed_at_any_step_and_run_again() {
    let lab = Lab::new();
    at_every_step(&["write", "/^rename", "fsync"], |strace| {
        lab.sh("rm -rf /var/lib/egress /etc/egress").succeeds();
        let setup = |prefix| lab.sh(&format!("{prefix} egress setup")).env("OPENAI_API_KEY", KEY);
        let was_killed = !setup(strace).output().status.success();
        setup("").succeeds();
        lab.sh("egress config show | grep -c credentials.OPENAI_API_KEY]; egress config check >&2 && ls -A /var/lib/egress")
            .prints("1\nca.crt\nca.key\nformat\nkeys.json");
        was_killed
    });
}

#[test]
fn a_rotation_may_be_killed_at_any_step_and_never_loses_the_old_ca() {
    let lab = Lab::new();
    at_every_step(&["/^rename", "/^unlink"], |strace| {
        lab.sh("rm -rf /var/lib/egress; egress setup").succeeds();
        let old = lab.read("/var/lib/egress/ca.crt");
        let was_killed =
            !lab.sh(&format!("{strace} egress setup --rotate-ca")).output().status.success();
        egress(&lab, "start && egress stop");
        assert!(lab.read("/run/egress/trust/ca.crt").contains(&old));
        was_killed
    });
}

#[test]
fn the_agent_may_be_killed_at_any_step_of_an_attach_and_the_next_start_completes_or_forgets_it() {
    let lab = node(READ);
    let attach = format!("egress attach job --cgroup {}", cgroup(&lab, "job"));
    at_every_step(&["/^rename", "/^mkdir", "fsync"], |strace| kill_during(&lab, strace, &attach));
    for step in [1, 10, 25, 40] {
        assert!(kill_during(
            &lab,
            &format!("strace -o /dev/null -e trace=bpf -e inject=bpf:signal=KILL:when={step}"),
            &attach
        ));
    }
}

fn kill_during(lab: &Lab, strace: &str, attach: &str) -> bool {
    let tracer = lab.sh(&format!("exec {strace} -p {} 2>&1", agent(lab))).start();
    assert!(tracer.line().contains("attached"));
    let attached = lab.sh(attach).output();
    assert!(
        attached.status.success() || attached.stderr.contains("the agent ended"),
        "{attached:?}"
    );
    tracer.signal(Signal::TERM);
    tracer.finish();
    egress(lab, "start");
    let status = status(lab);
    assert_eq!(status["problems"], json!([]));
    let is_attached = status["sandboxes"] != json!([]);
    assert!(is_attached || !attached.status.success());
    assert_eq!(fetch(lab, "http://169.254.77.1/"), if is_attached { "000" } else { "200" });
    lab.sh(attach).succeeds();
    expect_sealed(lab);
    egress(lab, "detach job");
    !attached.status.success()
}

#[test]
fn a_damaged_file_of_a_sandbox_is_mended_from_its_copy_even_after_a_reboot() {
    let lab = job(READ);
    let files = ["job.sandbox", "job.sandbox-copy"].map(|file| format!("/var/lib/egress/{file}"));
    let good = lab.read(&files[0]);
    for damage in ["truncate -s 40 $1", ": > $1", "head -c 300 /dev/urandom > $1"] {
        for file in &files {
            reboot(&lab);
            lab.sh(damage).argument(file).succeeds();
            let said = lab.sh("egress internal seal").succeeds().stderr;
            assert_eq!(said.contains("job.sandbox is damaged"), *file == files[0], "{said}");
            assert!(Path::new(&cgroup(&lab, "job")).exists());
            expect_sealed(&lab);
            assert_eq!(lab.read(file), good);
        }
    }
    // A release that kept no copy, and did not note the CA.
    let mut earlier: Value = serde_json::from_str(&good).unwrap();
    earlier.as_object_mut().unwrap().remove("ca").unwrap();
    lab.sh(&format!("rm {}; cat > {}; egress start", files[1], files[0]))
        .input(earlier.to_string())
        .succeeds();
    assert_eq!(
        (fetch(&lab, "https://a.test/"), lab.read(&files[1])),
        ("200".into(), earlier.to_string())
    );
}
