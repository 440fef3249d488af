//! The node's agent, and the workers that are attached to it.

mod api;
mod budgets;
mod cgroups;
mod commands;
mod containers;
mod counters;
mod credentials;
mod diagnostics;
mod docker;
mod doctor;
mod explicit;
mod fail_closed;
mod faults;
mod grants;
mod interfaces;
mod journal;
mod limits;
mod metrics;
mod reload;
mod rotation;
mod sandboxes;
mod shortcuts;
mod stalls;
mod systemd;
mod teardown;
mod upgrade;
mod verify;

use crate::PRELUDE;
use egress_lab::{CANARY as KEY, Command, Lab, address};
use serde_json::Value;

const WITH_TOKEN: &str = "[credentials.TOKEN]\nhosts = ['api.test']\nwrite = true\n";

/// A lab whose agent is running with this config.
fn node(config: &str) -> Lab {
    let lab = Lab::new();
    lab.configure(config);
    lab.sh("egress setup && env -u TOKEN egress start").env("TOKEN", KEY).succeeds();
    lab
}

#[track_caller]
fn egress(lab: &Lab, arguments: &str) -> String {
    lab.sh(&format!("egress {arguments}")).succeeds().stdout
}

/// The command must fail, and say all of `parts`.
#[track_caller]
fn refused(command: Command, parts: &[&str]) {
    let output = command.output();
    let said = output.stdout + &output.stderr;
    assert!(
        output.status.code() == Some(1) && parts.iter().all(|part| said.contains(part)),
        "{parts:?} in {said}"
    );
}

fn status(lab: &Lab) -> Value {
    let output = lab.sh("egress status --json").output();
    let status: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    assert_eq!(status["healthy"], output.status.success());
    status
}

/// By its own word, since a child that is about to become `nft` has its name too.
fn agent(lab: &Lab) -> rustix::process::Pid {
    rustix::process::Pid::from_raw(status(lab)["pid"].as_i64().unwrap() as i32).unwrap()
}

fn cgroup(lab: &Lab, name: &str) -> String {
    lab.node.cgroup.join(name).display().to_string()
}

/// Attaches the cgroup `name` as the sandbox `name`, and keeps its variables for [`worker`].
fn attach_cgroup(lab: &Lab, name: &str, flags: &str) {
    egress(
        lab,
        &format!(
            "attach {name} --cgroup {} {flags} && egress env {name} > {name}.env",
            cgroup(lab, name)
        ),
    );
}

/// Takes away all that guards interfaces.
const UNGUARD: &str =
    "nft delete table inet egress; nft delete table arp egress; rm /run/egress/bpf/0/*/*
    for family in -4 -6; do for action in blackhole 'priority 2' 'priority 1' nop; do
        while ip $family rule del $action; do :; done
    done; done";

/// Stops the agent, and takes from the node all that a reboot would. The cgroup `job` must be empty.
fn reboot(lab: &Lab) {
    let job = cgroup(lab, "job");
    egress(
        lab,
        &format!("stop; {UNGUARD}; umount /run/egress/bpf; rm -r /run/egress; rmdir {job}"),
    );
}

/// A script of Bob's in the cgroup `name`.
fn worker(lab: &Lab, name: &str, script: &str) -> Command {
    launch(lab, name, "setpriv --reuid bob --regid bob --clear-groups", script)
}

fn launch(lab: &Lab, name: &str, wrapper: &str, script: &str) -> Command {
    let (path, sandbox) = (cgroup(lab, name), name.split('/').next().unwrap());
    let enter = format!(
        "mkdir -p {path}; echo $$ > {path}/cgroup.procs; test -e {sandbox}.env && . ./{sandbox}.env"
    );
    lab.sh(&format!(r#"{enter}; exec {wrapper} sh -c "$1" sh "$2""#)).argument(script)
}

fn python_worker(lab: &Lab, name: &str, script: &str) -> Command {
    worker(lab, name, r#"exec python3 -c "$1""#).argument(&format!("{PRELUDE}{script}"))
}

/// Makes the bridge `name` on 172.30.N.0/24, which the node routes and masquerades, with two
/// machines on it: `NAME-2` and `NAME-3`.
fn add_bridge(lab: &Lab, name: &str, n: u8) {
    let node = address::NODE;
    lab.sh(&format!(
        "set -e; sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv4.conf.all.rp_filter=1
        ip link add {name} type bridge; ip link set {name} up
        ip address add 172.30.{n}.1/24 dev {name}; ip address add 2001:db8:b{n}::1/64 dev {name} nodad
        nft add table ip host; nft add chain ip host out '{{ type nat hook postrouting priority 100; }}'
        nft add rule ip host out oifname wire snat to {node}
        for host in 2 3; do
            ip netns add {name}-$host
            ip link add port{n}$host master {name} up type veth peer eth0 netns {name}-$host
            ip -n {name}-$host -batch - <<END
link set lo up
link set eth0 up
address add 172.30.{n}.$host/24 dev eth0
address add 2001:db8:b{n}::$host/64 dev eth0 nodad
route add default via 172.30.{n}.1
route add default via 2001:db8:b{n}::1
END
        done"
    ))
    .succeeds();
}

/// A script of root's on one of those machines.
fn machine(lab: &Lab, name: &str, script: &str) -> Command {
    let trust = "export SSL_CERT_FILE=/run/egress/trust/bundle.crt CURL_CA_BUNDLE=/run/egress/trust/bundle.crt";
    lab.sh(&format!(r#"{trust}; exec nsenter --net=/run/netns/{name} sh -c "$1" sh "$2""#))
        .argument(script)
}

fn python_machine(lab: &Lab, name: &str, script: &str) -> Command {
    machine(lab, name, r#"exec python3 -c "$1""#).argument(&format!("{PRELUDE}{script}"))
}

/// Makes the node's resolver a stub on 127.0.0.53, as systemd-resolved is.
fn start_stub(lab: &Lab) -> egress_lab::Running {
    let script = r#"
setdefaulttimeout(None)
stub, upstream = udp(""), udp("")
stub.bind(("127.0.0.53", 53))
print("up", flush=True)
while True:
    question, client = stub.recvfrom(4096)
    upstream.sendto(question, ("203.0.113.53", 53))
    stub.sendto(upstream.recv(4096), client)
"#;
    let stub = crate::python_unconfined(lab, script).start();
    assert_eq!(stub.line(), "up");
    for file in ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"] {
        lab.write(file, "nameserver 127.0.0.53\n");
    }
    stub
}
