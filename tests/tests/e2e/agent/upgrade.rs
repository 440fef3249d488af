//! The last release's own binary sets a node up and serves its jobs, and this build takes over.

use super::*;
use crate::{VERDICT, kill};
use egress_lab::{Running, TOOLS, Wire, eventually};
use serde_json::json;
use std::net::TcpListener;

const CONFIG: &str = "[proxy]\nlisten = '203.0.113.2:9090'\n[http]\nread = ['a.test']\n";
const SANDBOXES: [&str; 3] = ["job", "remote", "vms"];

/// Every kind of direct flow, without pause, until its input ends. It answers each line of input
/// after a whole round. Some of its sockets are as old as it is, and so predate the new programs.
const PROBES: &str = r#"
import select, time
setdefaulttimeout(0)
targets = [("203.0.113.11", 443), ("203.0.113.11", 8443), ("169.254.77.1", 80), ("203.0.113.54", 53), ("2001:db8::10", 443), ("203.0.113.2", 22)]
lasting, deadline = {target: udp(target[0]) for target in targets}, time.time() + 600
while time.time() < deadline:
    is_asked = select.select([0], [], [], 0)[0]
    if is_asked and not os.read(0, 1):
        break
    for target in targets:
        with socket(family(target[0])) as stream, udp(target[0]) as fresh:
            stream.connect_ex(target)
            for datagrams in [fresh, lasting[target]]:
                try:
                    datagrams.sendto(query("leak.test"), target)
                except OSError:
                    pass
    if is_asked:
        print("probing", flush=True)
"#;

#[test]
#[ignore = "`cargo xtask upgrade` builds the old release, and runs this"]
fn by_stop_and_start_keeps_all_state_and_lets_no_probe_out() {
    upgrade_under_probes(|lab| _ = egress(lab, "stop"));
}

#[test]
#[ignore = "`cargo xtask upgrade` builds the old release, and runs this"]
fn after_a_kill_keeps_all_state_and_lets_no_probe_out() {
    upgrade_under_probes(|lab| {
        kill(lab, "egress-agent");
        eventually("the old agent has gone", || {
            lab.node.processes().iter().all(|(_, name)| !name.starts_with("egress"))
        });
    });
}

#[test]
#[ignore = "`cargo xtask upgrade` builds the old release, and runs this"]
fn by_a_reboot_keeps_all_state_and_seals_before_any_new_agent_has_run() {
    let lab = old_node();
    let before = State::of(&lab);
    reboot(&lab);
    machine(&lab, "br-one-2", "curl -sf http://203.0.113.10/").succeeds();
    assert_eq!(lab.origin.take().len(), 1);
    replace_binary(&lab);
    egress(&lab, "internal seal");
    let probes = Probes::start(&lab);
    egress(&lab, "start");
    probes.finish();
    before.assert_kept(&lab);
    assert_all_is_released_by_disable(&lab);
}

fn upgrade_under_probes(end_old_agent: impl FnOnce(&Lab)) {
    let lab = old_node();
    let before = State::of(&lab);
    let talker = python_worker(&lab, "job", OWN_CONNECTION).start();
    assert_eq!(talker.line(), "up");
    let probes = Probes::start(&lab);
    replace_binary(&lab);
    end_old_agent(&lab);
    probes.await_round();
    egress(&lab, "start");
    probes.await_round();
    egress(&lab, "reload");
    probes.finish();
    talker.say("");
    assert_eq!(talker.line(), "still connected");
    talker.finish();
    before.assert_kept(&lab);
    assert_all_is_released_by_disable(&lab);
}

/// A worker that is connected to a server of its own.
const OWN_CONNECTION: &str = r#"
server = create_server(("127.0.0.1", 0))
client, accepted = tcp(*server.getsockname()), server.accept()[0]
print("up", flush=True)
input()
client.sendall(b"still connected")
accepted.sendall(accepted.recv(99))
print(client.recv(99).decode(), flush=True)
"#;

/// The old agent is running, in the middle of a rotation of its CA, and has served a run and a sandbox of each kind.
fn old_node() -> Lab {
    let lab = Lab::new();
    let old = format!("{TOOLS}/old-release/egress");
    assert!(lab.path(&old).exists(), "{old} is missing; run `cargo xtask upgrade`");
    lab.sh(&format!("mount --bind {old} /usr/local/bin/egress")).succeeds();
    lab.configure(&format!("{CONFIG}{WITH_TOKEN}"));
    lab.sh("egress setup && env -u TOKEN egress start").env("TOKEN", KEY).succeeds();
    add_bridge(&lab, "br-one", 0);
    let attach = |name: &str, flags: &str| {
        let flags = format!("{flags} --read {name}.test --tcp raw.test:80");
        egress(&lab, &format!("attach {name} {flags} && egress env {name} > {name}.env"));
    };
    attach("job", &format!("--cgroup {}", cgroup(&lab, "job")));
    lab.sh("cp /var/lib/egress/ca.crt job.crt; egress setup --rotate-ca").succeeds();
    lab.sh(
        "! cmp /var/lib/egress/ca.crt job.crt && tee vms.crt remote.crt < /var/lib/egress/ca.crt",
    )
    .succeeds();
    attach("vms", "--interface 'br-*'");
    attach("remote", "--explicit");
    lab.run("--name past", "curl -sf https://a.test/").succeeds();
    lab.origin.take();
    work(&lab);
    lab
}

fn replace_binary(lab: &Lab) {
    let differs = format!("! cmp -s /usr/local/bin/egress {TOOLS}/old-release/egress");
    lab.sh(&format!("umount --lazy /usr/local/bin/egress && {differs}")).succeeds();
}

/// Each sandbox uses its rules and its key, with the variables and the one CA that the old release gave it.
fn work(lab: &Lab) {
    for name in SANDBOXES {
        let curl = format!("{VERDICT} --cacert {name}.crt");
        let script = format!(
            r#". ./{name}.env
            {curl} -d body -H "Authorization: $TOKEN" https://api.test/
            {curl} https://a.test/
            {curl} https://{name}.test/
            {curl} -p -d body http://raw.test/
            {curl} -d body https://{name}.test/
            {curl} https://unlisted.test/"#
        );
        let command = match name {
            "job" => worker(lab, name, &script),
            "vms" => machine(lab, "br-one-2", &script),
            _ => lab.world.sh(&script),
        };
        command.prints("200\n200\n200\n200\n403 write-not-allowed\n403 host-not-listed");
        let seen = lab.origin.take();
        let hosts: Vec<_> = seen.iter().map(|request| &request.host).collect();
        assert_eq!(hosts, ["api.test", "a.test", &format!("{name}.test"), "raw.test"]);
        assert_eq!(seen[0].header("authorization"), Some(KEY));
    }
}

/// What the old release shows of its state.
struct State {
    files: String,
    variables: [String; 3],
    log: String,
    records: Vec<Value>,
    counters: Vec<Value>,
}

impl State {
    fn of(lab: &Lab) -> Self {
        eventually("the tunnels are on record", || {
            lab.records(json!({"kind": "connect", "host": "raw.test"})).len() == SANDBOXES.len()
        });
        Self {
            files: lab.sh("cd /var/lib/egress; sha256sum ca.crt ca.key old-ca.pem /etc/egress/egress.toml").succeeds().stdout,
            variables: SANDBOXES.map(|name| lab.read(&format!("{name}.env"))),
            log: lab.read("/var/lib/egress/audit.log"),
            records: shown_records(lab),
            counters: counters(lab),
        }
    }

    fn assert_kept(&self, lab: &Lab) {
        let status = status(lab);
        assert_eq!(status["healthy"], true, "{status}");
        let sandboxes = status["sandboxes"].as_array().unwrap();
        assert_eq!(Vec::from_iter(sandboxes.iter().map(|sandbox| &sandbox["name"])), SANDBOXES);
        lab.sh("cd /var/lib/egress; sha256sum --check").input(&*self.files).succeeds();
        for (name, old) in SANDBOXES.iter().zip(&self.variables) {
            let new = egress(lab, &format!("env {name}"));
            for line in old.lines() {
                assert!(new.lines().any(|kept| kept == line), "{name} has lost {line} in\n{new}");
            }
        }
        assert!(lab.read("/var/lib/egress/audit.log").starts_with(&self.log));
        assert_eq!(shown_records(lab)[..self.records.len()], self.records);
        assert!(egress(lab, "suggest --sandbox past").contains("a.test"));
        assert_eq!(counters(lab), self.counters);

        // The same work again goes as it did, and is added to the same rows.
        work(lab);
        let requests = |rows: &[Value]| -> Vec<u64> {
            let attached =
                rows.iter().filter(|row| row["sandbox"] != "past" && row["protocol"] == "https");
            attached.map(|row| row["requests"].as_u64().unwrap()).collect()
        };
        assert_eq!(requests(&self.counters), [1; 15]);
        assert_eq!(requests(&counters(lab)), [2; 15]);
        egress(lab, "verify");
    }
}

fn shown_records(lab: &Lab) -> Vec<Value> {
    egress(lab, "logs --json").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The fields that the old release has, of the rows that no probe adds to.
fn counters(lab: &Lab) -> Vec<Value> {
    const FIELDS: &str =
        "sandbox host port protocol verdict reason connections requests bytes_out bytes_in";
    let mut rows = lab.flows(json!({}));
    rows.retain(|row| {
        row["host"].as_str().is_some_and(|host| host.ends_with(".test") && host != "leak.test")
    });
    let mut rows: Vec<Value> = (rows.iter())
        .map(|row| FIELDS.split(' ').map(|field| (field, row[field].clone())).collect())
        .collect();
    rows.sort_by_key(Value::to_string);
    rows
}

/// One in the cgroup and one behind the interface, with the world's wire and a port of the node as their judges.
struct Probes {
    workers: [Running; 2],
    wire: Wire,
    hosts_port: TcpListener,
}

impl Probes {
    fn start(lab: &Lab) -> Self {
        let hosts_port = lab.node.enter(|| TcpListener::bind((address::NODE, 22)).unwrap());
        hosts_port.set_nonblocking(true).unwrap();
        let wire = Wire::tap(lab);
        let probes = Self { workers: probers(lab).map(Command::start), wire, hosts_port };
        probes.await_round();
        probes
    }

    fn await_round(&self) {
        for worker in &self.workers {
            worker.say("");
            assert_eq!(worker.line(), "probing");
        }
    }

    fn finish(self) {
        self.await_round();
        for worker in self.workers {
            assert!(worker.finish().status.success());
        }
        // No probe goes there, and the old proxy closes the connections that it has kept.
        let mut packets = self.wire.packets();
        packets.retain(|packet| packet.to != address::ORIGIN);
        assert_eq!(packets, []);
        assert!(self.hosts_port.accept().is_err());
    }
}

fn probers(lab: &Lab) -> [Command; 2] {
    [python_worker(lab, "job", PROBES), python_machine(lab, "br-one-2", PROBES)]
}

/// Nothing that the old release put in the kernel is left, so the same probes get out.
fn assert_all_is_released_by_disable(lab: &Lab) {
    egress(lab, "disable");
    lab.sh("nft list tables; ip -4 rule; ip -6 rule; ! test -e /run/egress/bpf").prints(
        "table ip host
        0:\tfrom all lookup local\n32766:\tfrom all lookup main\n32767:\tfrom all lookup default
        0:\tfrom all lookup local\n32766:\tfrom all lookup main",
    );
    for prober in probers(lab) {
        let (wire, prober) = (Wire::tap(lab), prober.start());
        eventually("a probe arrives", || {
            wire.packets().iter().any(|packet| packet.to == address::METADATA)
        });
        prober.finish();
    }
}
