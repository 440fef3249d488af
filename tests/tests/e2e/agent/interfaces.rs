//! `attach --interface`.

use super::*;
use crate::{VERDICT, python_unconfined};
use egress_lab::{Running, Wire, eventually};
use rustix::process::{Signal, kill_process};
use serde_json::json;

/// Listens on every address of wherever it runs, on ports 22, 53 and 80.
const SERVICES: &str = r#"
import select
kept = []
setdefaulttimeout(None)
servers = [create_server(("::", port), family=AF_INET6, dualstack_ipv6=True) for port in [22, 53, 80]]
print("up", flush=True)
while True:
    peer = select.select(servers, [], [])[0][0].accept()[0]
    peer.sendall(b"service")
    kept.append(peer)
"#;

fn up(command: Command) -> Running {
    let running = command.start();
    assert_eq!(running.line(), "up");
    running
}

#[test]
fn web_and_dns_are_redirected_and_all_else_is_rejected_at_once_and_counted() {
    let lab = node(WITH_TOKEN);
    add_bridge(&lab, "br0", 0);
    let _services = up(python_unconfined(&lab, SERVICES));
    let probes = r#"
for host, port in [("203.0.113.11", 8443), ("169.254.77.1", 80), ("10.99.0.10", 443), ("172.30.0.1", 22), ("203.0.113.2", 80), ("2001:db8::2", 22)]:
    attempt(lambda: tcp(host, port))
"#;
    python_machine(&lab, "br0-2", probes).prints(&"ok\n".repeat(6));

    egress(
        &lab,
        "attach vms --interface br0 --read a.test --read alt.test:8444 && egress env vms > vms.env",
    );
    let wire = Wire::tap(&lab);
    let others = r#"
attempt(lambda: tcp("2001:db8::10", 443))
datagrams = udp("")
datagrams.connect(("203.0.113.11", 443))
attempt(lambda: (datagrams.send(b"quic"), datagrams.recv(1)))
attempt(lambda: tcp("203.0.113.11", 8444))
"#;
    python_machine(&lab, "br0-2", &format!("{probes}{others}"))
        .prints(&format!("{}EHOSTUNREACH\nok", "ECONNREFUSED\n".repeat(7)));
    assert_eq!(wire.packets(), []);
    assert!(status(&lab)["sandboxes"][0]["rejected_packets"].as_u64().unwrap() >= 8);

    let script = format!(
        r#". ./vms.env; {VERDICT} https://a.test/; {VERDICT} -d x http://a.test/; {VERDICT} https://b.test/
           {VERDICT} -d x -H "Authorization: $TOKEN" https://api.test/; dig +short @203.0.113.54 a.test; dig +short +tcp @172.30.0.1 a.test"#
    );
    machine(&lab, "br0-2", &script)
        .prints("200\n403 write-not-allowed\n403 host-not-listed\n200\n203.0.113.10\n203.0.113.10");
    assert_eq!(lab.origin.take()[1].header("authorization"), Some(KEY));
    assert!(lab.other_resolver.questions().is_empty());

    egress(&lab, "detach vms");
    assert!(lab.records(json!({"event": "firewall-restored"})).is_empty());
    lab.record(json!({"sandbox": "vms", "host": "b.test", "kind": "http", "port": 443}));
    python_machine(&lab, "br0-2", probes).prints(&"ok\n".repeat(6));
    lab.sh("nft list tables; ip rule | wc -l; ip route show table local | grep -c 198.19; ls /run/egress").prints("table ip host\n3\n0\nagent.lock\napi.sock\ncontrol.sock\nlock\nreaders.sock\ntrust");
}

#[test]
fn a_pattern_covers_a_new_bridge_from_its_first_packet_even_while_the_agent_is_down() {
    let lab = node("");
    egress(&lab, "attach vms --interface 'br-*' --read a.test");
    let probe = format!("curl -s http://169.254.77.1/; {VERDICT} https://a.test/; true");
    add_bridge(&lab, "br-one", 1);
    machine(&lab, "br-one-2", &probe).prints("200");
    egress(&lab, "stop");
    egress_lab::eventually("the proxy's own connection has closed", || {
        lab.sh("ss -Ht state connected exclude time-wait dst 203.0.113.10")
            .succeeds()
            .stdout
            .is_empty()
    });
    let wire = Wire::tap(&lab);
    add_bridge(&lab, "br-two", 2);
    machine(&lab, "br-two-2", &probe).prints("000");
    assert_eq!(wire.packets(), []);
    egress(&lab, "start");
    machine(&lab, "br-two-2", &probe).prints("200");
    add_bridge(&lab, "other", 3);
    machine(&lab, "other-2", "curl -s http://169.254.77.1/").prints("hello from 169.254.77.1");
}

#[test]
fn flows_from_before_the_attach_are_cut() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    let _services = up(python_unconfined(&lab, SERVICES));
    let script = r#"
outside, hosts, datagrams = tcp("203.0.113.11", 80), tcp("172.30.0.1", 22), udp("")
hosts.recv(99), datagrams.connect(("203.0.113.54", 53)), datagrams.send(query("before.test")), datagrams.recv(512)
print("up", flush=True); input()
for old in [outside, hosts, datagrams]:
    attempt(lambda: (old.send(query("after.test")), old.recv(1)))
"#;
    let old = up(python_machine(&lab, "br0-2", script));
    egress(&lab, "attach vms --interface br0 --write '*'");
    let wire = Wire::tap(&lab);
    old.say("");
    assert_eq!(old.finish().stdout, "ECONNRESET\nECONNRESET\nEHOSTUNREACH\n");
    assert_eq!(wire.packets(), []);
}

#[test]
fn neighbours_the_host_and_published_ports_still_reach_a_machine() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    add_bridge(&lab, "br1", 1);
    let publish = "nft add chain ip host in '{ type nat hook prerouting priority -100; }'; nft add rule ip host in tcp dport 8080 dnat to 172.30.0.3:80";
    lab.sh(publish).succeeds();
    let _services = up(python_machine(&lab, "br0-3", SERVICES));
    egress(&lab, "attach vms --interface br0 --interface br1");
    let greet = |host: &str, port| format!("print(tcp('{host}', {port}).recv(9).decode())");
    for port in [80, 53] {
        python_machine(&lab, "br0-2", &greet("172.30.0.3", port)).prints("service");
    }
    python_unconfined(&lab, &greet("172.30.0.3", 80)).prints("service");
    lab.world
        .sh(r#"python3 -c "$1""#)
        .argument(&format!("{PRELUDE}{}", greet("203.0.113.2", 8080)))
        .prints("service");
    python_machine(&lab, "br1-2", "attempt(lambda: tcp('172.30.0.3', 22))").prints("ECONNREFUSED");
}

#[test]
fn it_changes_no_other_table_and_names_what_a_closed_firewall_must_open() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    let firewall = "add table inet filter
        add chain inet filter input { type filter hook input priority 0; policy drop; }
        add chain inet filter forward { type filter hook forward priority 0; policy drop; }
        add rule inet filter input ct state established,related accept
        add rule inet filter input iif lo accept\n";
    lab.sh("nft -f -").input(firewall).succeeds();
    let others = "nft list table inet filter; nft list table ip host";
    let before = lab.sh(others).succeeds().stdout;
    let fix = "nft insert rule inet filter input ip daddr 198.19.252.0/22 accept";
    assert!(
        lab.sh("egress attach vms --interface br0 --read a.test").succeeds().stderr.contains(fix)
    );
    refused(lab.sh("egress status"), &[fix]);
    lab.sh(others).prints(&before);
    lab.sh(&format!("{fix}; egress status")).succeeds();
    machine(&lab, "br0-2", "curl -s https://a.test/").prints("hello from a.test");
    // That opening is of no use to anyone else.
    lab.world.sh("ip route add 198.19.252.1 via 203.0.113.2 dev wire onlink; ! dig +tries=1 +time=1 -p 3 @198.19.252.1 a.test").succeeds();
}

#[test]
fn after_a_flush_nothing_gets_out_or_in_and_the_table_comes_back() {
    let lab = node("");
    add_bridge(&lab, "br-one", 0);
    let _services = up(python_unconfined(&lab, SERVICES));
    egress(&lab, "attach vms --interface 'br-*' --read a.test");
    let (agent, wire) = (agent(&lab), Wire::tap(&lab));
    kill_process(agent, Signal::STOP).unwrap();
    lab.sh("nft flush ruleset").succeeds();
    let probes = r#"
setdefaulttimeout(2)
for host, port in [("172.30.0.1", 22), ("172.30.0.1", 53), ("198.19.252.1", 22), ("2001:db8::2", 22), ("203.0.113.11", 443), ("2001:db8::10", 443)]:
    attempt(lambda: tcp(host, port))
"#;
    let outcomes = python_machine(&lab, "br-one-2", probes).succeeds().stdout;
    assert!(outcomes.lines().count() == 6 && !outcomes.contains("ok"), "{outcomes}");
    assert_eq!(wire.packets(), []);
    kill_process(agent, Signal::CONT).unwrap();
    let restored = |times| {
        eventually("the table is back", || {
            lab.records(json!({"event": "firewall-restored"})).len() == times
        })
    };
    restored(1);
    machine(&lab, "br-one-2", "curl -s https://a.test/").prints("hello from a.test");
    lab.sh("nft flush chain inet egress guard").succeeds();
    restored(2);
    lab.sh("nft delete table arp egress").succeeds();
    restored(3);
    machine(&lab, "br-one-3", "curl -s https://a.test/").prints("hello from a.test");
}

#[test]
fn one_more_sandbox_leaves_the_table_in_place_unless_someone_has_changed_it() {
    let lab = node("");
    let handle = || lab.sh("nft -a list table inet egress | head -1").succeeds().stdout;
    let restored = || lab.records(json!({"event": "firewall-restored"})).len();
    add_bridge(&lab, "br0", 0);
    egress(&lab, "attach first --interface 'tap*'");
    let before = handle();
    egress(&lab, "attach vms --interface br0 --read a.test");
    assert_eq!(handle(), before);
    let probe = format!("curl -s http://169.254.77.1/; {VERDICT} https://a.test/; true");
    machine(&lab, "br0-2", &probe).prints("200");
    lab.sh("nft add table ip other; egress status").succeeds();
    assert_eq!(restored(), 0);
    egress(&lab, "attach third --interface other0; nft flush chain inet egress steer");
    eventually("the table is back", || restored() == 1);
    machine(&lab, "br0-2", &probe).prints("200");
}

/// The last, honest packet is answered after all the others have been dealt with, if at all.
const FORGE: &str = r#"
for source, hosts in [("203.0.113.11", ["172.30.0.1", "203.0.113.10", "172.30.0.3"]), ("2001:db8::10", ["2001:db8:b0::1", "2001:db8::10"])]:
    for host in hosts:
        ping = b"\x80\0\0\0\0\0\0\0" if ":" in host else b"\x08\0\xf7\xff\0\0\0\0"
        for kind, protocol, port, data in [(SOCK_DGRAM, 0, 9, b"secret"), (SOCK_DGRAM, 0, 53, query("secret.test")), (SOCK_RAW, 58 if ":" in host else 1, 0, ping), (SOCK_STREAM, 0, 9, None)]:
            forger = socket(family(host), kind, protocol)
            transparent = (IPPROTO_IPV6, 75) if ":" in host else (SOL_IP, IP_TRANSPARENT)
            forger.setblocking(False); forger.setsockopt(*transparent, 1); forger.bind((source, 0))
            forger.sendto(data, (host, port)) if data else forger.connect_ex((host, port))
setdefaulttimeout(2)
attempt(lambda: tcp("172.30.0.1", 9))
"#;

/// With these, the machine needs no answer from the host before it sends.
const NEIGHBOURS: &str = "mac=$(ip -br link show br0 | awk '{print $3}')
    for ip in 172.30.0.1 2001:db8:b0::1; do ip -n br0-2 neigh replace $ip lladdr $mac dev eth0; done";

#[test]
fn no_forgery_is_answered_at_an_interface_that_is_made_after_a_flush_with_no_agent() {
    let lab = node("");
    egress(
        &lab,
        "attach vms --interface 'br*' --read a.test && egress stop && egress start && egress stop",
    );
    lab.sh("nft flush ruleset; sysctl -qw net.ipv4.conf.all.rp_filter=2").succeeds();
    add_bridge(&lab, "br0", 0);
    lab.sh(NEIGHBOURS).succeeds();
    let wire = Wire::tap(&lab);
    python_machine(&lab, "br0-2", FORGE).prints("timed out");
    assert_eq!(wire.packets(), []);
    // All the rest that egress has in the kernel lets those answers out.
    lab.sh("rm /run/egress/bpf/0/*/netfilter-*").succeeds();
    eventually("the forged sources have been answered", || {
        python_machine(&lab, "br0-2", FORGE).succeeds();
        !wire.packets().is_empty()
    });
}

#[test]
fn the_host_answers_no_forged_source_with_or_without_the_table() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    lab.sh("sysctl -qw net.ipv4.conf.all.rp_filter=2").succeeds();
    lab.sh(NEIGHBOURS).succeeds();
    let wire = Wire::tap(&lab);
    python_machine(&lab, "br0-2", FORGE).prints("ECONNREFUSED");
    let mut answered = Vec::new();
    eventually("the forged sources have been answered", || {
        answered.extend(wire.packets().into_iter().map(|one| one.protocol));
        [1, 58].iter().all(|icmp| answered.contains(icmp))
    });

    egress(&lab, "attach vms --interface br0 --read a.test");
    let wire = Wire::tap(&lab);
    python_machine(&lab, "br0-2", FORGE).prints("ECONNREFUSED");
    assert_eq!(wire.packets(), []);
    egress(&lab, "stop; nft flush ruleset");
    python_machine(&lab, "br0-2", FORGE).prints("timed out");
    assert_eq!(wire.packets(), []);
}

#[test]
fn it_works_where_the_rule_for_local_addresses_has_been_moved_and_leaves_that_rule_as_it_was() {
    for change in ["true", "ip rule add priority 100 lookup local; ip rule del priority 0"] {
        let lab = node("");
        add_bridge(&lab, "br-one", 0);
        let rules = "ip rule; ip -6 rule";
        let before = lab.sh(&format!("{change}; {rules}")).succeeds().stdout;
        egress(&lab, "attach vms --interface 'br-*' --read a.test");
        machine(&lab, "br-one-2", "curl -s https://a.test/").prints("hello from a.test");
        lab.sh(&format!("egress detach vms; {rules}")).prints(&before);
    }
}

#[test]
fn the_routing_rules_of_the_first_release_are_replaced() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    egress(&lab, &format!("attach vms --interface br0 --read a.test && egress stop; {UNGUARD}"));
    let earlier = "ip rule add priority 1 iif br0 fwmark 0/0x1000 prohibit protocol kernel";
    lab.sh(&format!("{earlier}; egress start; ip rule | grep br0 | grep -o '[a-z]*$'"))
        .prints("blackhole");
    machine(&lab, "br0-2", "curl -s https://a.test/").prints("hello from a.test");
}

#[test]
fn a_bridge_that_is_made_after_a_flush_with_no_agent_reaches_neither_the_world_nor_the_host() {
    let lab = node("");
    add_bridge(&lab, "old", 0);
    let _services = up(python_unconfined(&lab, SERVICES));
    egress(&lab, "attach vms --interface 'br-*' --read a.test && egress stop");
    let fetch = "curl -s http://169.254.77.1/";
    // While the table is there, an interface of the host's own needs no agent.
    add_bridge(&lab, "new", 1);
    machine(&lab, "new-2", fetch).prints("hello from 169.254.77.1");

    lab.sh("nft flush ruleset").succeeds();
    add_bridge(&lab, "br-two", 2);
    let listen = "server = udp(''); server.bind(('', 5353)); print('up', flush=True); print(server.recv(9).decode())";
    let host = up(python_unconfined(&lab, listen));
    let probes = r#"
setdefaulttimeout(2)
sender = udp(""); sender.setsockopt(SOL_SOCKET, SO_BROADCAST, 1)
for address in ["172.30.2.255", "172.30.2.1"]:
    sender.sendto(WORD, (address, 5353))
for host, port in [("172.30.2.1", 22), ("2001:db8::2", 22), ("203.0.113.11", 443), ("10.99.0.10", 80), ("2001:db8::10", 443)]:
    attempt(lambda: tcp(host, port))
"#;
    let probe = |word| python_machine(&lab, "br-two-2", &format!("WORD = b'{word}'{probes}"));
    let wire = Wire::tap(&lab);
    let outcomes = probe("confined").succeeds().stdout;
    assert!(!outcomes.contains("ok"), "{outcomes}");
    assert_eq!(wire.packets(), []);
    // The host still answers, routes what it knew, and finds an interface for a multicast group.
    machine(&lab, "old-2", fetch).prints("hello from 169.254.77.1");
    python_machine(&lab, "new-2", "attempt(lambda: tcp('172.30.1.1', 22))").prints("ok");
    let join = "attempt(lambda: udp(':').setsockopt(IPPROTO_IPV6, IPV6_JOIN_GROUP, inet_pton(AF_INET6, 'ff05::7') + bytes(4)))";
    python_unconfined(&lab, join).prints("ok");

    egress(&lab, "start");
    machine(&lab, "br-two-2", "curl -s https://a.test/").prints("hello from a.test");
    // The machine may be about to give up its search for the gateway.
    egress(&lab, "detach vms; ip -n br-two-2 neigh flush all");
    let outcomes = probe("free").succeeds().stdout;
    assert!(outcomes.starts_with(&"ok\n".repeat(4)), "{outcomes}");
    assert_eq!(host.line(), "free");
}

#[test]
fn the_packets_of_an_interface_that_the_agent_has_seen_keep_their_mark() {
    let lab = node("");
    egress(&lab, "attach vms --interface 'br-*'");
    add_bridge(&lab, "other", 0);
    let drop_marked = "add table inet marks; add chain inet marks early { type filter hook prerouting priority 0; }; add rule inet marks early meta mark != 0 drop";
    lab.sh("egress status && nft -f -").input(drop_marked).succeeds();
    machine(&lab, "other-2", "curl -s http://169.254.77.1/").prints("hello from 169.254.77.1");
    assert!(lab.records(json!({"event": "firewall-restored"})).is_empty());
}

#[test]
fn an_interface_that_cannot_be_guarded_is_refused() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    egress(&lab, "attach vms --interface 'tap*'");
    refused(
        lab.sh("egress attach other --interface 'port0*'"),
        &["port02 is a port of br0", "attach br0"],
    );
    refused(lab.sh("egress attach other --interface tap7"), &["would be in the sandbox vms too"]);
    refused(lab.sh("ip route add default dev wire; egress attach other --interface wire; status=$?; ip route del default; exit $status"), &["the host's own way out"]);
    assert!(lab.sh("egress attach other --interface 'l*'").output().stderr.contains("loopback"));
    assert_eq!(status(&lab)["sandboxes"].as_array().unwrap().len(), 1);
}

#[test]
fn a_broadcast_reaches_the_neighbours_and_not_the_host() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    let listen = "server = udp(''); server.bind(('', 5353)); print('up', flush=True); print(server.recv(9).decode())";
    let [host, neighbour] =
        [python_unconfined(&lab, listen), python_machine(&lab, "br0-3", listen)].map(up);
    let shout = |word| {
        format!(
            "sender = udp(''); sender.setsockopt(SOL_SOCKET, SO_BROADCAST, 1); sender.sendto(b'{word}', ('172.30.0.255', 5353))"
        )
    };
    egress(&lab, "attach vms --interface br0");
    python_machine(&lab, "br0-2", &shout("confined")).succeeds();
    egress(&lab, "detach vms");
    python_machine(&lab, "br0-2", &shout("free")).succeeds();
    assert_eq!([neighbour.line(), host.line()], ["confined", "free"]);
}
