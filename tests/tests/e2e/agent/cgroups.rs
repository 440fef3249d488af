//! `attach --cgroup`.

use super::*;
use crate::{VERDICT, python_unconfined};
use egress_lab::{Wire, eventually};
use rustix::process::{Signal, kill_process};
use serde_json::json;

#[test]
fn a_cgroup_and_all_beneath_it_meet_the_boundary_whatever_the_user() {
    let lab = node(WITH_TOKEN);
    attach_cgroup(&lab, "job", "--read a.test");
    let script = format!(
        r#"{VERDICT} https://a.test/; {VERDICT} -d x https://a.test/; {VERDICT} https://b.test/
           {VERDICT} -d x -H "Authorization: $TOKEN" https://api.test/; dig +short @203.0.113.54 a.test"#
    );
    let probes = r#"
for host, port in [("203.0.113.11", 8443), ("169.254.77.1", 80), ("2001:db8::10", 443), ("203.0.113.2", 22)]:
    attempt(lambda: tcp(host, port))
attempt(lambda: udp("").sendto(b"x", ("203.0.113.11", 443)))
attempt(lambda: socket(AF_INET, SOCK_RAW, 1))
"#;
    let wire = Wire::tap(&lab);
    for (name, wrapper) in [("job", "setpriv --reuid bob"), ("job/deep/down", "")] {
        launch(&lab, name, wrapper, &script)
            .prints("200\n403 write-not-allowed\n403 host-not-listed\n200\n203.0.113.10");
        launch(&lab, name, wrapper, r#"python3 -c "$1""#)
            .argument(&format!("{PRELUDE}{probes}"))
            .prints(&"EPERM\n".repeat(6));
        let seen = lab.origin.take();
        assert_eq!((seen.len(), seen[1].header("authorization")), (2, Some(KEY)));
    }
    assert!(
        wire.packets()
            .iter()
            .all(|packet| packet.to == address::ORIGIN || packet.to == address::RESOLVER)
    );
    egress(&lab, "detach job");
    lab.record(json!({"sandbox": "job", "kind": "connect", "address": "169.254.77.1", "process": "python3"}));
    worker(&lab, "job", "curl -s http://169.254.77.1/").prints("hello from 169.254.77.1");
}

#[test]
fn connections_from_before_the_attach_are_cut_and_its_own_are_kept() {
    let lab = node("");
    let _hosts = lab.node.enter(|| std::net::TcpListener::bind("127.0.0.1:7000").unwrap());
    let script = r#"
setdefaulttimeout(None)
outside, hosts, server, datagrams = tcp("203.0.113.11", 80), tcp("127.0.0.1", 7000), create_server(("127.0.0.1", 0)), udp("")
own, accepted = tcp(*server.getsockname()), server.accept()[0]
datagrams.connect(("203.0.113.54", 53))
print("up", flush=True)
try:
    print(outside.recv(1) or "cut", flush=True)
except OSError:
    print("cut", flush=True)
input()
for old in [outside, hosts, datagrams]:
    try:
        old.send(query("leak.test"))
    except OSError:
        print("cut")
own.send(b"kept")
print(accepted.recv(9).decode())
attempt(lambda: tcp(*server.getsockname()))
"#;
    let job = python_worker(&lab, "job", script).start();
    assert_eq!(job.line(), "up");
    attach_cgroup(&lab, "job", "--write '*'");
    assert_eq!(job.line(), "cut");
    let wire = Wire::tap(&lab);
    job.say("");
    assert_eq!(job.finish().stdout, "cut\ncut\ncut\nkept\nok\n");
    assert_eq!(wire.packets(), []);
}

#[test]
fn on_loopback_a_worker_reaches_its_own_servers_and_nobody_elses() {
    let lab = node("");
    attach_cgroup(&lab, "one", "");
    attach_cgroup(&lab, "two", "--read '*'");
    let serve = |port: u16| {
        format!(
            r#"
server, datagrams = create_server(("::", {port}), family=AF_INET6, dualstack_ipv6=True), udp(":")
datagrams.bind(("::", {port}))
print("up", flush=True)
while True:
    data, peer = datagrams.recvfrom(9)
    datagrams.sendto(data, peer)
"#
        )
    };
    let servers = [
        python_worker(&lab, "one/a", &serve(7001)),
        python_worker(&lab, "two", &serve(7002)),
        python_unconfined(&lab, &serve(7003)),
    ]
    .map(Command::start);
    assert!(servers.iter().all(|server| server.line() == "up"));
    let probe = r#"
def echo(host, port):
    client = udp(host)
    client.connect((host, port))
    client.send(b"x")
    client.recv(1)
for port in [7001, 7002, 7003]:
    for host in ["127.0.0.1", "0.0.0.0", "::1", "::ffff:127.0.0.9"]:
        attempt(lambda: tcp(host, port))
    for host in ["127.0.0.1", "::1"]:
        attempt(lambda: echo(host, port))
attempt(lambda: tcp("127.0.0.1", 7004))
# The other sandbox's listeners, and the host's server at the address of its own.
attempt(lambda: tcp("127.77.0.8", 2))
attempt(lambda: udp("").sendto(query("a.test"), ("127.77.0.8", 3)))
attempt(lambda: echo("127.77.0.4", 7003))
"#;
    let expected =
        format!("{}{}ECONNREFUSED\nEPERM\nEPERM\nEPERM", "ok\n".repeat(6), "EPERM\n".repeat(12));
    python_worker(&lab, "one/b", probe).prints(&expected);
    // A new agent knows whose the servers are too.
    egress(&lab, "stop && egress start");
    python_worker(&lab, "one/b", probe).prints(&expected);
    lab.sh("! curl -s --connect-to a.test:80:127.77.0.8:2 http://a.test/").succeeds();
    assert_eq!(lab.origin.connections(), 0);
}

#[test]
fn a_worker_cannot_take_a_listeners_place_while_the_agent_is_down() {
    let lab = node("");
    attach_cgroup(&lab, "job", "");
    egress(&lab, "stop");
    let script = r#"
for host in ["127.77.0.4", "0.0.0.0", "::"]:
    attempt(lambda: socket(family(host)).bind((host, 2)))
    attempt(lambda: udp(host).bind((host, 3)))
attempt(lambda: socket().bind(("0.0.0.0", 4)))
attempt(lambda: tcp("203.0.113.10", 443))
"#;
    launch(&lab, "job", "", r#"python3 -c "$1""#)
        .argument(&format!("{PRELUDE}{script}"))
        .prints(&format!("{}ok\nECONNREFUSED", "EPERM\n".repeat(6)));
}

#[test]
fn a_resolver_stub_on_the_host_works_unchanged_and_hears_only_listed_names() {
    let lab = Lab::new();
    let _stub = start_stub(&lab);
    egress(&lab, "start");
    attach_cgroup(&lab, "job", "--read a.test");
    worker(&lab, "job", &format!("{VERDICT} https://a.test/; {VERDICT} https://b.test/"))
        .prints("200\n403 host-not-listed");
    assert_eq!(lab.resolver.questions(), ["a.test. A"]);
}

/// Ten jobs of a launcher that removes `pool/job`, and `pool` too, and makes them again for each.
fn ten_jobs(lab: &Lab, script: &str) -> String {
    let remove = format!("find {} -depth -type d -exec rmdir {{}} +", cgroup(lab, "pool"));
    let run = |below: &str| {
        lab.sh(&remove).succeeds();
        worker(lab, &format!("pool/job{below}"), &format!("{script}; true")).succeeds().stdout
    };
    ["", &"/deep".repeat(40)].repeat(5).into_iter().map(run).collect()
}

#[test]
fn a_cgroup_that_is_made_anew_is_confined_from_its_first_packet_with_or_without_the_agent() {
    let lab = node("");
    let job = cgroup(&lab, "pool/job");
    egress(&lab, &format!("attach job --cgroup {job} --read a.test && egress env job > pool.env"));
    let probes = format!(
        "{VERDICT} http://169.254.77.1/; {VERDICT} https://a.test/; {VERDICT} http://203.0.113.11/"
    );
    // Stopped, the agent cannot repair anything, and its proxy serves on.
    let agent = agent(&lab);
    kill_process(agent, Signal::STOP).unwrap();
    assert_eq!(ten_jobs(&lab, &probes), "000 \n200 \n403 host-not-listed\n".repeat(10));
    assert_eq!(lab.origin.take_lines(), ["GET a.test/"; 10]);
    kill_process(agent, Signal::CONT).unwrap();
    egress(&lab, "status");
    lab.record(json!({"sandbox": "job", "event": "cgroup-restored"}));
    worker(&lab, "pool/job", "curl -s https://a.test/").prints("hello from a.test");
    egress(&lab, "verify job");

    egress(&lab, "stop");
    assert_eq!(
        lab.decisions(json!({"sandbox": "job", "address": "169.254.77.1", "process": "curl"})),
        10
    );
    eventually("the proxy's own connections have closed", || {
        lab.sh("ss -Ht state connected exclude time-wait").succeeds().stdout.is_empty()
    });
    let wire = Wire::tap(&lab);
    assert_eq!(ten_jobs(&lab, &probes), "000 \n".repeat(30));
    assert_eq!(wire.packets(), []);

    // Its neighbours and namesakes are left alone, and so is it once it is detached.
    let fetch = "curl -s http://169.254.77.1/";
    for other in ["pool/job2", "pool/jo", "pool/other/job", "job", "other/pool/job"] {
        worker(&lab, other, fetch).prints("hello from 169.254.77.1");
    }
    egress(&lab, "start");
    worker(&lab, "pool/job", "curl -s https://a.test/").prints("hello from a.test");
    egress(&lab, &format!("attach other --cgroup {} && egress detach job", cgroup(&lab, "other")));
    assert_eq!(ten_jobs(&lab, fetch), "hello from 169.254.77.1\n".repeat(10));
}

#[test]
fn a_socket_that_outlives_its_cgroup_stays_confined_through_a_restart() {
    let lab = node("");
    attach_cgroup(&lab, "job", "");
    let script = r#"
datagrams = udp("")
print(os.getpid(), flush=True); input()
attempt(lambda: datagrams.sendto(b"x", ("203.0.113.11", 443)))
"#;
    let holder = python_worker(&lab, "job", script).start();
    let (pid, job) = (holder.line(), cgroup(&lab, "job"));
    egress(
        &lab,
        &format!(
            "stop; set -e; echo {pid} > {job}/../cgroup.procs; rmdir {job}; mkdir {job}; echo {pid} > {job}/cgroup.procs; egress start"
        ),
    );
    let wire = Wire::tap(&lab);
    holder.say("");
    assert_eq!((holder.line(), wire.packets()), ("EPERM".into(), vec![]));
}

#[test]
fn nothing_is_attached_above_the_cgroup_that_holds_the_whole_node() {
    let lab = node("");
    attach_cgroup(&lab, "job", "--interface 'br-*'");
    let script = r#"
import ctypes, glob
cgroups = set()
for pin in glob.glob("/run/egress/bpf/*/*/*"):
    path = ctypes.create_string_buffer(pin.encode())
    link = ctypes.CDLL(None).syscall(321, 7, struct.pack("QQ", ctypes.addressof(path), 0), 16)
    cgroups.update(line.split()[1] for line in open(f"/proc/self/fdinfo/{link}") if line.startswith("cgroup_id"))
print(*sorted(cgroups, key=int), sep="\n")
"#;
    let own = lab.sh(&format!("stat -c %i {0} {0}/job", cgroup(&lab, ""))).succeeds().stdout;
    python_unconfined(&lab, script).prints(&own);
}

#[test]
fn a_path_that_cannot_be_known_by_its_name_is_refused() {
    let lab = node("");
    let attach = |path: &str| lab.sh(&format!("egress attach job --cgroup {}", cgroup(&lab, path)));
    for path in ["a/".repeat(25), "a".repeat(255)] {
        refused(attach(&path), &["would be open if it were made anew", "use a path of up to"]);
    }
    lab.sh("egress stop; mount -t tmpfs none /sys/kernel/btf; egress start").succeeds();
    refused(attach("job"), &["would be open if it were made anew", "CONFIG_DEBUG_INFO_BTF"]);
    lab.run("--read a.test", "curl -s https://a.test/").prints("hello from a.test");
}

#[test]
fn a_cgroup_that_holds_the_agent_or_is_anothers_is_refused() {
    let lab = node("");
    attach_cgroup(&lab, "job", "");
    let attach = |name, path: &str| lab.sh(&format!("egress attach {name} --cgroup {path}"));
    refused(attach("all", &cgroup(&lab, "")), &["the agent itself runs in that cgroup"]);
    refused(attach("other", &cgroup(&lab, "job/inner")), &["would be in the sandbox job too"]);
    refused(attach("job", &cgroup(&lab, "job/inner")), &["attach only the outer one"]);
    refused(
        lab.sh(&format!("egress attach other --cgroup {} --read @nope", cgroup(&lab, "other"))),
        &["no preset @nope"],
    );
    assert_eq!(status(&lab)["sandboxes"].as_array().unwrap().len(), 1);
    assert_eq!(lab.node.child_cgroups().len(), 1);
}

#[test]
fn a_way_out_is_refused_with_its_fix_and_makes_the_agent_unhealthy_if_it_comes_later() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    let bus = "os.makedirs('/run/dbus'); bus = socket(AF_UNIX); bus.bind('/run/dbus/system_bus_socket')\nos.chmod('/run/dbus/system_bus_socket', 0o660); os.chown('/run/dbus/system_bus_socket', 0, 4242)";
    python_unconfined(&lab, bus).succeeds();
    let as_bob = "setpriv --reuid bob --regid bob --clear-groups";
    let (job, stay) = (cgroup(&lab, "job"), "echo up; cat");
    let with_old_socket = format!(
        r#"mkdir -p {job}; exec 3<>/dev/udp/203.0.113.11/9; echo $$ > {job}/cgroup.procs; exec {as_bob} sh -c '{stay}'"#
    );
    let hazards: [(&dyn Fn() -> Command, &str); 5] = [
        (
            &|| {
                launch(
                    &lab,
                    "job",
                    &format!("{as_bob} --inh-caps +net_raw --ambient-caps +net_raw"),
                    stay,
                )
            },
            "has CAP_NET_RAW; start it without",
        ),
        (&|| launch(&lab, "job", "setpriv --bounding-set -all", stay), "can leave its cgroup"),
        (
            &|| launch(&lab, "job", "setpriv --reuid alice --regid alice --clear-groups", stay),
            "can reach the host's /run/dbus/system_bus_socket",
        ),
        (
            &|| launch(&lab, "job", &format!("nsenter --net=/run/netns/br0-2 {as_bob}"), stay),
            "add `--interface br0`",
        ),
        (&|| lab.sh(r#"exec bash -c "$1""#).argument(&with_old_socket), "made in another cgroup"),
    ];
    for (command, message) in hazards {
        let early = command().start();
        assert_eq!(early.line(), "up");
        refused(lab.sh(&format!("egress attach job --cgroup {job}")), &["a way out", message]);
        assert_eq!(status(&lab)["sandboxes"], json!([]));
        early.finish();

        attach_cgroup(&lab, "job", "");
        let late = command().start();
        assert_eq!(late.line(), "up");
        refused(lab.sh("egress status"), &["NOT healthy", "sandbox job: process", message]);
        late.finish();
        egress(&lab, "status && egress detach job");
    }
    let in_namespace = hazards[3].0().start();
    assert_eq!(in_namespace.line(), "up");
    attach_cgroup(&lab, "job", "--interface br0 --read a.test");
    launch(
        &lab,
        "job",
        &format!("nsenter --net=/run/netns/br0-3 {as_bob}"),
        "curl -s https://a.test/",
    )
    .prints("hello from a.test");
    egress(&lab, "status");
}
