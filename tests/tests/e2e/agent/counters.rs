//! The counters, on each of the three ways in.

use super::*;
use egress_lab::{Wire, eventually};
use rustix::process::{Signal, kill_process};
use serde_json::json;

const POLICY: &str = "[http]\nwrite = ['a.test', 'h1.test']\n[network]\ntcp = ['raw.test:80']";

/// 16 threads, so that the proxy uses more than one of its own.
const WORKLOAD: &str = r#"
import http.client, threading
context = ssl.create_default_context()
def work(thread):
    client = http.client.HTTPSConnection(["a.test", "h1.test"][thread % 2], context=context)
    for n in range(100):
        client.request("POST", "/", b"x" * n), client.getresponse().read()
    raw = tcp("raw.test", 80)
    raw.sendall(b"GET / HTTP/1.0\r\nHost: raw.test\r\n\r\n")
    while raw.recv(4096): pass
    for to in [("169.254.77.1", 80), ("203.0.113.11", 8443)] * 5:
        try: tcp(*to)
        except OSError: pass
threads = [threading.Thread(target=work, args=[n]) for n in range(16)]
[one.start() for one in threads], [one.join() for one in threads]
"#;

#[test]
fn they_equal_what_the_world_counted_on_each_way_in_and_survive_every_restart() {
    let lab = node(POLICY);
    attach_cgroup(&lab, "unit", "");
    add_bridge(&lab, "br0", 0);
    egress(&lab, "attach vms --interface br0");
    for (sandbox, job) in [
        ("job", crate::python(&lab, "--name job", WORKLOAD)),
        ("unit", python_worker(&lab, "unit", WORKLOAD)),
        ("vms", python_machine(&lab, "br0-2", WORKLOAD)),
    ] {
        job.succeeds();
        let (raw, seen): (Vec<_>, Vec<_>) =
            lab.origin.take().into_iter().partition(|one| one.host == "raw.test");
        let counted = |counter, mut wanted: Value| {
            wanted["sandbox"] = sandbox.into();
            lab.counted(counter, wanted)
        };
        let in_world = [
            16,
            seen.len(),
            seen.iter().map(|one| one.body.len()).sum(),
            seen.iter().map(|one| format!("hello from {}\n", one.host).len()).sum(),
        ];
        assert_eq!(seen.len(), 1600);
        let https = ["connections", "requests", "bytes_out", "bytes_in"]
            .map(|name| counted(name, json!({"protocol": "https"})) as usize);
        assert_eq!(https, in_world, "{sandbox}");
        eventually("the tunnels have ended", || {
            counted("connections", json!({"host": "raw.test", "protocol": "tcp"}))
                == raw.len() as u64
        });
        for (host, reason) in
            [("169.254.77.1", "denied-address"), ("203.0.113.11", "port-not-allowed")]
        {
            assert_eq!(
                counted("connections", json!({"host": host, "reason": reason})),
                80,
                "{sandbox}"
            );
        }
    }
    lab.record(json!({"sandbox": "vms", "reason": "port-not-allowed", "source": "172.30.0.2", "port": 8443}));

    let requests = || lab.counted("requests", json!({"sandbox": "unit", "protocol": "https"}));
    let (fetch, mut expected) =
        (|| worker(&lab, "unit", "curl -sf https://a.test/").succeeds(), 1600);
    for restart in ["proxy", "stop", "kill"] {
        match restart {
            "proxy" => kill_process(crate::process(&lab, "egress-proxy"), Signal::KILL).unwrap(),
            "stop" => drop(egress(&lab, "stop")),
            _ => {
                kill_process(agent(&lab), Signal::KILL).unwrap();
                egress(&lab, "stop");
            }
        }
        assert_eq!(requests(), expected, "{restart}");
        egress(&lab, "start");
        fetch();
        expected += 1;
    }
    assert_eq!(requests(), expected);
}

#[test]
fn a_flood_at_an_interface_is_counted_exactly_and_drowns_no_other_sandbox() {
    let lab = node("");
    for (n, name) in ["loud", "quiet"].into_iter().enumerate() {
        add_bridge(&lab, name, n as u8);
        // IPv6 sends packets of its own accord.
        for host in [2, 3] {
            machine(&lab, &format!("{name}-{host}"), "sysctl -qw net.ipv6.conf.all.disable_ipv6=1")
                .succeeds();
        }
        egress(&lab, &format!("attach {name} --interface {name}"));
    }
    let send = |count| {
        format!(
            "datagrams = udp('')\nfor n in range({count}): datagrams.sendto(b'', ('203.0.113.11', 9))"
        )
    };
    let (proxy, wire) = (crate::process(&lab, "egress-proxy"), Wire::tap(&lab));
    kill_process(proxy, Signal::STOP).unwrap();
    python_machine(&lab, "loud-2", &send(20_000)).succeeds();
    python_machine(&lab, "quiet-2", &send(3)).succeeds();
    kill_process(proxy, Signal::CONT).unwrap();
    eventually("they equal nftables' own counts", || {
        let sandboxes = status(&lab)["sandboxes"].as_array().unwrap().clone();
        sandboxes.iter().all(|one| {
            one["rejected_packets"] == lab.counted("connections", json!({"sandbox": one["name"]}))
        })
    });
    assert!(lab.counted("connections", json!({"sandbox": "loud", "reason": "overflow"})) > 10_000);
    assert_eq!(
        lab.counted(
            "connections",
            json!({"sandbox": "quiet", "host": "203.0.113.11", "port": 9, "protocol": "udp"})
        ),
        3
    );
    assert_eq!(wire.packets(), []);
}

#[test]
fn a_record_names_the_container_whose_cgroup_the_process_is_in() {
    let lab = node("[http]\nread = ['a.test']");
    attach_cgroup(&lab, "ci", "");
    let inside = format!("ci/docker-0123456789ab{}.scope", "c".repeat(52));
    worker(&lab, &inside, "curl -s https://a.test/; curl -s http://169.254.77.1/; true").succeeds();
    worker(&lab, "ci/plain", "curl -s https://a.test/plain").succeeds();
    egress(&lab, "stop");
    for kind in ["dns", "http", "connect"] {
        lab.record(json!({"kind": kind, "process": "curl", "container": "0123456789ab"}));
    }
    lab.record(json!({"path": "/plain", "container": null}));
}

#[test]
fn a_record_names_the_container_even_if_it_has_gone_before_the_proxy_looks() {
    let lab = node("");
    attach_cgroup(&lab, "ci", "");
    let proxy = crate::process(&lab, "egress-proxy");
    kill_process(proxy, Signal::STOP).unwrap();
    let scope = format!("ci/libpod-0123456789ab{}.scope", "c".repeat(52));
    worker(&lab, &format!("{scope}/container"), "! curl -s http://169.254.77.1/").succeeds();
    lab.sh(&format!("rmdir {0}/container {0}", cgroup(&lab, &scope))).succeeds();
    kill_process(proxy, Signal::CONT).unwrap();
    egress(&lab, "stop");
    lab.record(json!({"kind": "connect", "process": "curl", "container": "0123456789ab"}));
}

#[test]
fn what_a_cgroup_is_refused_while_the_agent_is_down_is_recorded_when_it_is_back() {
    let lab = node("");
    attach_cgroup(&lab, "job", "");
    // That is more than the kernel's ring holds.
    let script = r#"
for n in range(20000):
    try: tcp("169.254.77.1", 80)
    except PermissionError: pass"#;
    let refusals = || lab.counted("connections", json!({"sandbox": "job", "host": "169.254.77.1"}));
    for (is_killed, expected) in [(false, 20_000), (true, 40_000)] {
        if is_killed {
            crate::journal::kill_all(&lab);
        }
        egress(&lab, "stop");
        python_worker(&lab, "job", script).succeeds();
        egress(&lab, "start && egress stop && egress start");
        assert_eq!(refusals(), expected);
    }
    lab.record(json!({"sandbox": "job", "reason": "denied-address", "process": "python3"}));
    lab.sh("egress detach job; test ! -e /run/egress/bpf").succeeds();
}

#[test]
fn what_an_interface_is_refused_while_the_agent_is_down_is_counted_when_it_is_back() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    // IPv6 sends packets of its own accord.
    for name in ["br0-2", "br0-3"] {
        machine(&lab, name, "sysctl -qw net.ipv6.conf.all.disable_ipv6=1").succeeds();
    }
    egress(&lab, "attach vms --interface br0");
    let send = || {
        let script = "for n in range(7): udp('').sendto(b'', ('203.0.113.11', 9))";
        python_machine(&lab, "br0-2", script).succeeds();
    };
    let counted = |reason| lab.counted("connections", json!({"sandbox": "vms", "reason": reason}));
    for (round, change) in
        [(1, "true"), (2, "egress attach more --interface tap0"), (3, "nft flush ruleset")]
    {
        send();
        eventually("those are recorded", || counted("protocol-not-allowed") == 7 * round);
        lab.sh(change).succeeds();
        eventually("the table is there", || {
            lab.sh("nft list table inet egress").output().status.success()
        });
        match round {
            1 => drop(egress(&lab, "stop")),
            _ => {
                egress(&lab, "status");
                crate::journal::kill_all(&lab);
            }
        }
        send();
        egress(&lab, "start && egress stop && egress start");
        assert_eq!([counted("protocol-not-allowed"), counted("overflow")], [7 * round; 2]);
    }
}

#[test]
fn an_interface_can_learn_too_and_explain_knows_its_flags() {
    let lab = node("");
    add_bridge(&lab, "br0", 0);
    egress(&lab, "attach vms --interface br0 --learn");
    assert_eq!(status(&lab)["sandboxes"][0]["mode"], "learn");
    let job = "curl -sf https://a.test:8443/; curl -s http://169.254.77.1:8443/; true";
    machine(&lab, "br0-2", job).prints("hello from a.test:8443");
    egress(&lab, "suggest --sandbox vms > vms.toml && egress attach vms --policy vms.toml");
    machine(&lab, "br0-2", job).prints("hello from a.test:8443");
    assert!(egress(&lab, "explain GET https://a.test:8443/ --sandbox vms").contains("vms.toml:"));
    refused(lab.sh("egress explain GET https://b.test/ --sandbox vms"), &["host-not-listed"]);
}
