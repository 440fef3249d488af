//! What the eBPF programs and the seccomp filter do with each kind of flow.

use crate::{python, python_unconfined};
use egress_lab::{Lab, Wire, address};
use serde_json::json;

#[test]
fn web_ports_reach_the_proxy_and_the_worker_sees_the_address_it_asked_for() {
    let lab = Lab::new();
    let wire = Wire::tap(&lab);
    let script = r#"
for host in ["203.0.113.11", "::ffff:203.0.113.11"]:
    for port in [80, 443]:
        stream = tcp(host, port)
        print(*stream.getpeername()[:2])
        if port == 443:
            stream = ssl.create_default_context().wrap_socket(stream, server_hostname="a.test")
        ask(stream, "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n")
"#;
    for user in ["", "--user bob"] {
        python(&lab, &format!("--read a.test {user}"), script).prints(
            "203.0.113.11 80\n200\n203.0.113.11 443\n200
             ::ffff:203.0.113.11 80\n200\n::ffff:203.0.113.11 443\n200",
        );
    }
    // The proxy went where the name leads, and not where the worker did.
    assert_eq!(
        lab.origin.take().iter().filter(|seen| seen.address.ip() == address::ORIGIN).count(),
        8
    );
    assert!(wire.packets().iter().all(|packet| packet.to != address::STRANGER));
}

#[test]
fn port_53_of_any_address_is_our_dns_and_replies_come_from_that_address() {
    let lab = Lab::new();
    let script = r#"
for host in ["203.0.113.54", "169.254.77.1", "127.0.0.53", "::ffff:203.0.113.54"]:
    loose = udp(host)
    loose.sendto(query("a.test"), (host, 53))
    reply, source = loose.recvfrom(512)
    connected = udp(host)
    connected.connect((host, 53))
    connected.send(query("a.test"))
    stream = tcp(host, 53)
    stream.sendall(struct.pack(">H", len(query("a.test"))) + query("a.test"))
    peers = [source, connected.recvfrom(512)[1], connected.getpeername(), stream.getpeername()]
    print(*{peer[:2] for peer in peers}, *{inet_ntoa(r[-4:]) for r in [reply, stream.recv(512)]})
# As musl does it: one socket, every resolver at once.
shared, resolvers = udp(""), ["203.0.113.53", "203.0.113.54", "10.99.0.10"]
for number, host in enumerate(resolvers):
    shared.sendto(bytes([0, number]) + query("a.test")[2:], (host, 53))
print([source == (resolvers[reply[1]], 53) for reply, source in [shared.recvfrom(512) for _ in resolvers]])
"#;
    python(&lab, "--read a.test", script).prints(
        "('203.0.113.54', 53) 203.0.113.10
         ('169.254.77.1', 53) 203.0.113.10
         ('127.0.0.53', 53) 203.0.113.10
         ('::ffff:203.0.113.54', 53) 203.0.113.10
         [True, True, True]",
    );
    assert_eq!(lab.resolver.questions(), ["a.test. A"]);
    assert!(lab.other_resolver.questions().is_empty());
    lab.sh("dig +short @203.0.113.54 a.test").prints("203.0.113.10");
}

#[test]
fn every_other_flow_fails_at_once_and_is_recorded() {
    let lab = Lab::new();
    lab.configure("[network]\ndeny_cidrs = ['203.0.113.11']");
    lab.sh("echo 0 0 > /proc/sys/net/ipv4/ping_group_range").succeeds();
    let (origin, v6) = ("203.0.113.10", "2001:db8::10");
    let ping = "b'\\x08' + bytes(7)";
    let probes = [
        ("tcp('203.0.113.10', 8443)", "port-not-allowed", "tcp", origin),
        ("tcp('::ffff:203.0.113.10', 8443)", "port-not-allowed", "tcp", origin),
        (
            "socket().sendto(b'x', MSG_FASTOPEN, ('169.254.77.1', 8443))",
            "denied-address",
            "tcp",
            "169.254.77.1",
        ),
        ("tcp('169.254.77.1', 80)", "denied-address", "tcp", "169.254.77.1"),
        ("tcp('::ffff:10.99.0.10', 443)", "denied-address", "tcp", "10.99.0.10"),
        ("tcp('203.0.113.11', 443)", "denied-address", "tcp", "203.0.113.11"),
        ("tcp('2001:db8::10', 443)", "ipv6-not-allowed", "tcp", v6),
        ("udp(':').sendto(b'x', ('2001:db8::10', 53))", "ipv6-not-allowed", "udp", v6),
        ("connected('2001:db8::10').send(b'x')", "ipv6-not-allowed", "udp", v6),
        ("udp('').sendto(b'quic', ('203.0.113.10', 443))", "protocol-not-allowed", "udp", origin),
        (
            "udp(':').sendto(b'quic', ('::ffff:203.0.113.10', 443))",
            "protocol-not-allowed",
            "udp",
            origin,
        ),
        // No socket hook sees these two. Only the packet hook can stop them.
        ("connected('203.0.113.10').send(b'quic')", "protocol-not-allowed", "udp", origin),
        (
            &format!("socket(AF_INET, SOCK_DGRAM, 1).sendto({ping}, ('203.0.113.10', 0))"),
            "protocol-not-allowed",
            "icmp",
            origin,
        ),
    ];
    let mut script = "setdefaulttimeout(None)\ndef connected(host):\n s = udp(host); s.connect((host, 443)); return s\n".to_owned();
    script.extend(probes.iter().map(|probe| format!("attempt(lambda: {}); input()\n", probe.0)));

    let wire = Wire::tap(&lab);
    let unconfined = python_unconfined(&lab, &script).start();
    for (probe, .., to) in probes {
        assert_eq!(unconfined.line(), "ok", "{probe}");
        let mut seen = Vec::new();
        egress_lab::eventually(probe, || {
            seen.extend(wire.packets());
            seen.iter().any(|packet| packet.to.to_string() == to)
        });
        unconfined.say("");
    }
    unconfined.finish();

    let confined = python(&lab, "--write '*'", &script).input("\n".repeat(probes.len()));
    let wire = Wire::tap(&lab);
    confined.prints(&"EPERM\n".repeat(probes.len()));
    assert_eq!(wire.packets(), []);
    for (_, reason, protocol, to) in probes {
        let tried =
            probes.iter().filter(|other| (other.1, other.2, other.3) == (reason, protocol, to));
        let wanted =
            json!({"process": "python3", "reason": reason, "protocol": protocol, "address": to});
        assert_eq!(lab.decisions(wanted), tried.count() as u64, "{to}");
    }
    assert_eq!(lab.decisions(json!({"verdict": "deny"})), probes.len() as u64);
}

#[test]
fn the_hosts_own_address_is_denied() {
    let lab = Lab::new();
    let listener = lab.node.enter(|| std::net::TcpListener::bind((address::NODE, 80)).unwrap());
    listener.set_nonblocking(true).unwrap();
    lab.resolver.point("node.test", address::NODE);
    let script = r#"
attempt(lambda: tcp("203.0.113.2", 80))
ask(tcp("node.test", 80), "GET / HTTP/1.1\r\nHost: node.test\r\n\r\n")
"#;
    python(&lab, "--read '*'", script).prints("EPERM\n403 denied-address");
    assert!(listener.accept().is_err());
    python_unconfined(&lab, "tcp('203.0.113.2', 80)").succeeds();
    assert!(listener.accept().is_ok());
}

#[test]
fn a_udp_socket_may_be_connected_to_sort_addresses() {
    let lab = Lab::new();
    let script = r#"
for host in ["203.0.113.10", "::ffff:203.0.113.10", "2001:db8::10"]:
    attempt(lambda: udp(host).connect((host, 443)))
print(getaddrinfo("a.test", 443, type=SOCK_STREAM, flags=AI_ADDRCONFIG)[0][4][0])
"#;
    python(&lab, "--read a.test", script).prints("ok\nok\nok\n203.0.113.10");
    assert!(lab.records(json!({"verdict": "deny"})).is_empty());
}

#[test]
fn raw_sockets_and_other_families_are_refused_and_recorded() {
    let lab = Lab::new();
    let script = r#"
for kind in [(AF_INET, SOCK_RAW, 1), (AF_INET6, SOCK_RAW, 58), (AF_PACKET, SOCK_RAW, 0), (AF_VSOCK, SOCK_STREAM, 0),
             (AF_ALG, SOCK_SEQPACKET, 0), (AF_UNIX, SOCK_STREAM, 0), (AF_NETLINK, SOCK_RAW, 0)]:
    attempt(lambda: socket(*kind))
import ctypes
libc = ctypes.CDLL(None, use_errno=True)
libc.syscall(425, 1, ctypes.create_string_buffer(120))  # io_uring could open any of them
print(errno.errorcode[ctypes.get_errno()])
"#;
    python(&lab, "", script)
        .prints("EPERM\nEPERM\nEPERM\nEAFNOSUPPORT\nEAFNOSUPPORT\nok\nok\nENOSYS");
    let refused = |protocol| {
        lab.decisions(
            json!({"reason": "protocol-not-allowed", "process": "python3", "protocol": protocol}),
        )
    };
    assert_eq!(["raw", "other"].map(refused), [3, 2]);
    python_unconfined(&lab, "socket(AF_INET, SOCK_RAW, 1); socket(AF_PACKET, SOCK_RAW)").succeeds();
}

#[test]
fn the_workers_own_loopback_works_and_the_hosts_is_out_of_reach() {
    let lab = Lab::new();
    let _hosts = lab.node.enter(|| std::net::TcpListener::bind("127.0.0.1:7000").unwrap());
    let script = r#"
for bound, dialled in [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("::", "::1"), ("::", "::"), ("::", "127.0.0.1"),
                       ("::", "::ffff:127.0.0.1"), ("0.0.0.0", "0.0.0.0"), ("0.0.0.0", "app.localhost")]:
    server = create_server((bound, 0), family=family(bound), dualstack_ipv6=bound == "::")
    client = tcp(dialled, server.getsockname()[1])
    server.accept()[0].sendall(b"tcp")
    listener, sender = udp(bound), udp(dialled)
    listener.bind((bound, 0))
    sender.sendto(b"udp", (dialled, listener.getsockname()[1]))
    print(client.recv(9).decode(), listener.recv(9).decode())
attempt(lambda: tcp("127.0.0.1", 7000))
"#;
    python(&lab, "", script).prints(&format!("{}ECONNREFUSED", "tcp udp\n".repeat(8)));
    assert!(lab.records(json!({"verdict": "deny"})).is_empty());
    python_unconfined(&lab, "tcp('127.0.0.1', 7000)").succeeds();
}

#[test]
fn a_listener_is_reached_only_by_redirection() {
    let lab = Lab::new();
    let script = r#"
for line in list(open("/proc/net/tcp"))[1:]:
    address, port = line.split()[1].split(":")
    attempt(lambda: tcp(inet_ntoa(bytes.fromhex(address)[::-1]), int(port, 16)))
"#;
    python(&lab, "--read '*'", script).prints("EPERM\nEPERM");
}

#[test]
fn the_programs_log_through_aya_log_when_asked() {
    let lab = Lab::new();
    let fetch = "curl -s http://203.0.113.10/ >/dev/null; sleep 1";
    let stderr = lab
        .run("--read 203.0.113.10", fetch)
        .env("EGRESS_LOG", "egress_ebpf=debug")
        .succeeds()
        .stderr;
    assert!(stderr.contains("redirected 203.0.113.10:80"), "{stderr}");
    assert_eq!(lab.run("--read 203.0.113.10", fetch).succeeds().stderr, "");
}
