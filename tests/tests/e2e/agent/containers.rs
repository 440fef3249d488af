//! `attach --netns`: one container on a bridge that others share.

use super::*;
use crate::{
    VERDICT,
    docker::{await_daemon, start_fenced},
    python_unconfined,
};
use egress_lab::{Running, Wire, eventually};
use serde_json::json;

/// Each of its connections echoes what it is sent.
const ECHO: &str = r#"
import threading
setdefaulttimeout(None)
def echo(peer):
    while data := peer.recv(99): peer.sendall(data)
def serve(server):
    while True: threading.Thread(target=echo, args=[server.accept()[0]], daemon=True).start()
for port in [7000, 7001]: threading.Thread(target=serve, args=[create_server(("", port))], daemon=True).start()
print("up", flush=True); input()
"#;

const ECHOES: &str = r#"
def echoes(peer): peer.settimeout(2); peer.sendall(b"x"); assert peer.recv(1) == b"x"
def reaches(host, port):
    try: echoes(create_connection((host, port), 2)); print("yes")
    except OSError: print("no")
"#;

fn up(command: Command) -> Running {
    let running = command.start();
    assert_eq!(running.line(), "up");
    running
}

fn bridge(config: &str) -> Lab {
    let lab = node(config);
    add_bridge(&lab, "br0", 0);
    lab
}

#[test]
fn one_container_is_confined_and_its_neighbour_is_not() {
    let lab = bridge(&format!("[http]\nwrite = ['localhost:80']\n{WITH_TOKEN}"));
    egress(
        &lab,
        "attach one --interface port02 --read a.test --tcp db.test:80 && egress env one > one.env",
    );
    let wire = Wire::tap(&lab);
    let probes = r#"
for host, port in [("203.0.113.11", 22), ("169.254.77.1", 80), ("172.30.0.1", 80), ("172.30.0.3", 7000)]:
    attempt(lambda: tcp(host, port))
udp("").sendto(b"quic", ("203.0.113.11", 443))
"#;
    python_machine(&lab, "br0-2", probes).prints(&"ECONNREFUSED\n".repeat(4));
    machine(&lab, "br0-2", "! curl -sm 1 'http://[2001:db8::10]/'").succeeds();
    assert_eq!(wire.packets(), []);

    lab.origin.publish("/large", vec![7; 20 << 20]);
    let script = format!(
        r#". ./one.env; {VERDICT} https://a.test/; {VERDICT} -d x http://a.test/; {VERDICT} -H 'Host: localhost' http://a.test/
        {VERDICT} -d x -H "Authorization: $TOKEN" https://api.test/; curl -s http://db.test/ -o /dev/null -w '%{{http_code}}\n'
        curl -s https://a.test/large | wc -c; dig +short @203.0.113.54 a.test; dig +short +tcp @172.30.0.1 a.test"#
    );
    machine(&lab, "br0-2", &script).prints("200\n403 write-not-allowed\n403 denied-address\n200\n200\n20971520\n203.0.113.10\n203.0.113.10");
    assert_eq!(lab.origin.take()[1].header("authorization"), Some(KEY));
    machine(&lab, "br0-3", "curl -s http://169.254.77.1/").prints("hello from 169.254.77.1");
    egress(&lab, "verify one");
    assert_eq!(status(&lab)["sandboxes"][0]["container"]["address"], "172.30.0.2");

    egress(&lab, "detach one");
    lab.record(json!({"sandbox": "one", "address": "169.254.77.1", "reason": "denied-address"}));
    lab.record(json!({"sandbox": "one", "address": "203.0.113.11", "protocol": "udp"}));
    machine(&lab, "br0-2", "curl -s http://169.254.77.1/").prints("hello from 169.254.77.1");
}

#[test]
fn listed_ports_and_services_stay_open_through_a_restart_and_close_with_their_rule() {
    let lab = bridge("");
    let _servers = ["br0-2", "br0-3"].map(|name| up(python_machine(&lab, name, ECHO)));
    egress(&lab, "attach one --netns /run/netns/br0-2 --ingress 7000 --service db=172.30.0.3:7000");
    let both = |host: &str| format!("{ECHOES}\nreaches('{host}', 7000); reaches('{host}', 7001)");
    python_machine(&lab, "br0-2", &both("db")).prints("yes\nno");
    python_machine(&lab, "br0-3", &both("172.30.0.2")).prints("yes\nno");
    python_unconfined(&lab, &both("172.30.0.2")).prints("yes\nyes");

    let lasting = format!(
        "{ECHOES}\npeer = tcp('172.30.0.2', 7000)\nfor _ in range(4):\n    attempt(lambda: echoes(peer)); input()"
    );
    let client = python_machine(&lab, "br0-3", &lasting).env("PYTHONUNBUFFERED", "1").start();
    for step in ["stop", "start", "attach one --read a.test"] {
        assert_eq!(client.line(), "ok", "before {step}");
        egress(&lab, step);
        client.say("");
    }
    assert_ne!(client.line(), "ok");
    python_machine(&lab, "br0-2", &both("172.30.0.3")).prints("no\nno");
}

#[test]
fn an_idle_connection_outlasts_any_number_of_short_ones() {
    let lab = bridge("");
    let brief = "server = create_server(('', 7002), backlog=999); setdefaulttimeout(None); print('up', flush=True)
for _ in range(40000): server.accept()[0].close()";
    let _servers = [ECHO, brief].map(|script| up(python_machine(&lab, "br0-2", script)));
    egress(&lab, "attach one --netns /run/netns/br0-2 --ingress 7000 --ingress 7002");
    let script = format!(
        "{ECHOES}
idle = tcp('172.30.0.2', 7000); echoes(idle)
for port in range(10000, 50000):
    with socket() as peer:
        peer.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
        if port != idle.getsockname()[1]: peer.bind(('', port)); peer.connect(('172.30.0.2', 7002)); peer.recv(1)
echoes(idle)"
    );
    python_machine(&lab, "br0-3", &script).succeeds();
}

#[test]
fn attaching_it_again_does_not_trust_an_address_that_it_has_given_itself() {
    let lab = bridge("");
    let attach = "attach one --netns /run/netns/br0-2 --read a.test";
    egress(&lab, attach);
    machine(&lab, "br0-2", "ip address flush dev eth0 && ip address add 172.30.0.3/24 dev eth0")
        .succeeds();
    egress(&lab, attach);
    let status = lab.sh("egress status --json").succeeds().stdout;
    assert!(status.contains("172.30.0.2") && !status.contains("172.30.0.3"), "{status}");
}

#[test]
fn verify_enters_it_and_no_namespace_whose_links_have_the_same_numbers() {
    let lab = bridge("");
    lab.sh("set -e; index=$(ip -o link show port02 | cut -d: -f1); peer=$(ip -n br0-2 -o link show eth0 | cut -d: -f1)
        ip netns add decoy; ip netns add other; ip -n decoy link add eth0 index $peer type veth peer index $index netns other")
        .succeeds();
    egress(&lab, "attach one --netns /run/netns/br0-2 && egress verify one");
}

#[test]
fn no_frame_that_root_forges_reaches_a_neighbour_or_the_world() {
    let lab = bridge("");
    let listen = r#"
tap = socket(AF_PACKET, SOCK_RAW, htons(3)); tap.settimeout(None); print("up", flush=True); count = 0
while b"the end" not in (frame := tap.recv(2000)): count += b"secret" in frame
print(count)"#;
    let forge = r#"
import struct
raw = socket(AF_PACKET, SOCK_RAW); raw.bind(("eth0", 0))
own, all = raw.getsockname()[4], b"\xff" * 6
def ip(source, to, protocol, body, options=b"", fragment=0):
    head = struct.pack("!BBHHHBBH4s4s", 0x45 + len(options) // 4, 0, 20 + len(options) + len(body), 1, fragment, 64, protocol, 0, inet_aton(source), inet_aton(to)) + options
    total = sum(struct.unpack(f"!{len(head) // 2}H", head)); total = (total & 0xffff) + (total >> 16)
    return b"\x08\x00" + head[:10] + struct.pack("!H", ~total & 0xffff) + head[12:] + body
def segment(port, flags=16): return struct.pack("!HHIIBBHHH", 7000, port, 1, 1, 0x50, flags, 99, 0, 0) + b"secret"
arp = lambda operation: b"\x08\x06" + struct.pack("!HHBBH6s4s6s4s", 1, 0x800, 6, 4, operation, b"secret", inet_aton("172.30.0.2"), all, inet_aton("172.30.0.3"))
me, service = "172.30.0.2", "203.0.113.10"
for body in [arp(1), arp(2), b"\x88\xb5secret", b"\x81\x00\x00\x05" + ip(me, service, 6, segment(8443)), b"\x86\xdd\x60" + bytes(39) + b"secret",
        ip(me, service, 6, segment(8443)), ip(me, "172.30.0.3", 6, segment(7000, 18)), ip("172.30.0.9", "172.30.0.3", 17, segment(53)),
        ip(me, "172.30.0.3", 6, segment(80), fragment=5), ip(me, "172.30.0.3", 6, segment(80), options=b"\x01" * 4)]:
    raw.send(all + own + body.ljust(60, b"\0"))
"#;
    let heard = || {
        let neighbour = up(python_machine(&lab, "br0-3", listen));
        python_machine(&lab, "br0-2", forge).succeeds();
        python_unconfined(&lab, "udp('').sendto(b'the end', ('172.30.0.3', 9))").succeeds();
        neighbour.line().parse::<u32>().unwrap()
    };
    assert!(heard() >= 8);
    egress(
        &lab,
        "attach one --netns /run/netns/br0-2 --write '*' --ingress 7000 --service 203.0.113.10:8443",
    );
    assert_eq!(heard(), 0);
    egress(&lab, "stop");
    assert_eq!(heard(), 0);
}

#[test]
fn it_stays_shut_while_the_agent_is_dead_and_until_it_has_gone() {
    let lab = bridge("");
    egress(&lab, "attach one --netns /run/netns/br0-2 --read a.test");
    rustix::process::kill_process(agent(&lab), rustix::process::Signal::KILL).unwrap();
    let wire = Wire::tap(&lab);
    machine(&lab, "br0-2", "! curl -sm 1 http://203.0.113.11/ && ! dig +time=1 +tries=1 a.test")
        .succeeds();
    assert_eq!(wire.packets(), []);
    egress(&lab, "start");
    machine(&lab, "br0-2", &format!("{VERDICT} https://a.test/")).prints("200");

    refused(lab.sh("egress teardown one"), &["still has its veth"]);
    machine(&lab, "br0-2", "! curl -sm 1 http://203.0.113.11/").succeeds();
    lab.sh("ip link delete port02; egress teardown one").succeeds();

    egress(&lab, "attach two --netns /run/netns/br0-3");
    egress(&lab, "disable");
    machine(&lab, "br0-3", "curl -s http://169.254.77.1/").prints("hello from 169.254.77.1");
    lab.sh("ip link | grep -c egress; grep -c /run/egress /proc/mounts; true").prints("0\n0");
}

#[test]
fn a_container_that_cannot_be_captured_is_refused_and_one_that_has_gone_is_reported() {
    let lab = bridge("");
    egress(&lab, "attach one --netns /run/netns/br0-2");
    lab.sh("ip netns add bare; ip link add second up type veth peer eth1 netns br0-3").succeeds();
    for (arguments, said) in [
        ("other --netns /run/netns/br0-2", "would be in the sandbox one too"),
        ("other --interface br0", "would be in the sandbox one too"),
        ("other --netns /proc/self/ns/net", "the host's own network"),
        ("other --netns /etc/passwd", "not a network namespace"),
        ("other --netns /run/netns/bare", "no link to the host"),
        ("other --netns /run/netns/br0-3", "both eth0 and eth1 lead out"),
        ("other --ingress 80", "name it with --netns"),
        ("one --tcp localhost:5432", "`localhost` is the worker's own"),
    ] {
        refused(lab.sh(&format!("egress attach {arguments}")), &[said]);
    }
    refused(
        lab.sh("ip link delete second; egress attach one --netns /run/netns/br0-3"),
        &["a sandbox of its own"],
    );
    lab.sh("ip link delete port02").succeeds();
    eventually("status says so", || {
        status(&lab)["problems"].to_string().contains("port02 has gone")
    });
    egress(&lab, "attach one --netns /run/netns/br0-3 --read a.test && egress status");
    machine(&lab, "br0-3", &format!("{VERDICT} https://a.test/; {VERDICT} https://b.test/"))
        .prints("200\n403 host-not-listed");
}

#[test]
fn a_docker_daemon_inside_it_is_confined_with_all_of_its_containers() {
    let lab = bridge("");
    lab.write_image();
    egress(&lab, "attach one --netns /run/netns/br0-2 --read a.test");
    let wire = Wire::tap(&lab);
    let start =
        "exec nsenter --net=/run/netns/br0-2 dockerd --data-root /srv/docker 2>/srv/dockerd.log";
    let _daemon = start_fenced(&lab, "daemon", start);
    await_daemon(&lab, "docker", "/srv/dockerd.log");
    let script = r#"docker import image.tar tools >/dev/null
        for network in bridge host; do
            docker run --rm --cap-add NET_ADMIN --network $network tools sh -c 'curl -s http://a.test/; curl -s http://169.254.77.1/; ! ping -c 1 -W 1 203.0.113.11 >/dev/null'
        done"#;
    lab.sh(script).prints("hello from a.test\nhello from a.test");
    assert!(
        wire.packets()
            .iter()
            .all(|packet| [address::ORIGIN, address::RESOLVER].iter().any(|ip| packet.to == *ip))
    );
    egress(&lab, "attach one --netns /run/netns/br0-2 && egress detach one");
    // A packet that the container has routed no longer tells its socket.
    assert!(lab.records(json!({"host": "a.test", "kind": "http"}))[1]["container"].is_string());
}
