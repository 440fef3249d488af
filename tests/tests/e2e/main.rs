//! The real binary on the real kernel, judged by what the lab's world saw.

mod agent;
mod agreement;
mod asking;
mod asking_terminal;
mod audit;
mod aws;
mod certificates;
mod clock;
mod credentials;
mod dns;
mod docker;
mod errors;
mod examples;
mod explain;
mod files;
mod flows;
mod git;
mod git_hooks;
mod github;
mod guides;
mod held;
mod home;
mod host_network;
mod identity;
mod inquiries;
mod jail;
mod job;
mod journal;
mod kernel;
mod leaks;
mod learning;
mod lifetime;
mod load;
mod logs;
mod manual_links;
mod manuals;
mod masks;
mod mcp;
mod model_bodies;
mod models;
mod nesting;
mod policy;
mod profiles;
mod protocols;
mod providers;
mod publish;
mod registries;
mod resources;
mod room;
mod saved_options;
mod semantics;
mod sources;
mod streams;
mod summary;
mod teardown;
mod terminal;
mod tools;
mod tunnels;
mod upstream;
mod websocket;

use egress_lab::{Command, Lab};

/// Makes curl print just the status and the reason for a refusal.
const VERDICT: &str = r"curl -s -o /dev/null -w '%{http_code} %header{egress-reason}\n'";

/// Starts each Python script. `attempt` prints `ok`, or the name of the error.
const PRELUDE: &str = r#"
import errno, os, socket, ssl, struct, sys
from socket import *
import socket as sockets
sys.path.insert(0, "/opt/tools/python")
setdefaulttimeout(60)
def attempt(action):
    try:
        action()
        print("ok", flush=True)
    except OSError as error:
        print(errno.errorcode.get(error.errno, error), flush=True)
def family(host):
    return AF_INET6 if ":" in host else AF_INET
def tcp(host, port):
    stream = socket(family(host))
    stream.connect((host, port))
    return stream
def udp(host):
    return socket(family(host), SOCK_DGRAM)
def tls(name, context=None):
    return (context or ssl.create_default_context()).wrap_socket(tcp(name, 443), server_hostname=name)
def ask(stream, request):
    stream.sendall(request.encode("latin-1"))
    head = stream.recv(65536).decode().split("\r\n\r\n")[0].split("\r\n")
    print(head[0].split()[1], *[line.split()[1] for line in head if line.startswith("egress-reason")], flush=True)
def query(name):
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    return struct.pack(">6H", 0xBEEF, 0x0100, 1, 0, 0, 0) + labels + struct.pack(">B2H", 0, 1, 1)
"#;

/// A Python script, under `egress run FLAGS`.
fn python(lab: &Lab, flags: &str, script: &str) -> Command {
    lab.sh(&format!(r#"exec egress run {flags} -- python3 -c "$1""#))
        .argument(&format!("{PRELUDE}{script}"))
}

fn python_unconfined(lab: &Lab, script: &str) -> Command {
    lab.sh(r#"exec python3 -c "$1""#).argument(&format!("{PRELUDE}{script}"))
}

/// A server in the world. It prints `up` once it listens, and ends with the lab.
fn python_server(lab: &Lab, script: &str) -> egress_lab::Running {
    let script = format!("{PRELUDE}setdefaulttimeout(None)\n{script}");
    let server = lab.world.sh(r#"exec python3 -u -c "$1""#).argument(&script).start();
    assert_eq!(server.line(), "up");
    server
}

/// A run that must not start, and must say all of `parts`.
#[track_caller]
fn not_run(command: Command, parts: &[&str]) {
    let output = command.output();
    assert!(
        output.status.code() == Some(125) && parts.iter().all(|part| output.stderr.contains(part)),
        "{parts:?} in {output:?}"
    );
}

/// One curl under `egress run FLAGS` for each case: its arguments, and the verdict that it must get.
#[track_caller]
fn expect_verdicts(lab: &Lab, flags: &str, cases: &[(&str, &str)]) {
    let script: Vec<_> =
        cases.iter().map(|(arguments, _)| format!("{VERDICT} {arguments}")).collect();
    let output = lab.run(flags, &format!("{}; true", script.join("; "))).succeeds();
    let got: Vec<_> =
        cases.iter().map(|case| case.0).zip(output.stdout.lines().map(str::trim)).collect();
    assert_eq!(got, cases, "{}", output.stderr);
}

/// The one process on the node with this name.
#[track_caller]
fn process(lab: &Lab, name: &str) -> rustix::process::Pid {
    let all = lab.node.processes();
    let [(pid, _)] = all.iter().filter(|(_, own)| own == name).collect::<Vec<_>>()[..] else {
        panic!("not exactly one {name} in {all:?}");
    };
    rustix::process::Pid::from_raw(*pid as i32).unwrap()
}

/// Ends the one process of that name, with no chance to clean up.
fn kill(lab: &Lab, name: &str) {
    rustix::process::kill_process(process(lab, name), rustix::process::Signal::KILL).unwrap();
}

/// Ends every process on the node at once, as a power cut would.
fn kill_all(lab: &Lab) {
    let processes = lab.node.processes();
    for signal in [rustix::process::Signal::STOP, rustix::process::Signal::KILL] {
        for (pid, _) in &processes {
            let _ = rustix::process::kill_process(
                rustix::process::Pid::from_raw(*pid as i32).unwrap(),
                signal,
            );
        }
    }
    egress_lab::eventually("all have ended", || lab.node.processes().is_empty());
}

/// Has each program of the lab that starts from now on load this C library.
fn preload(lab: &Lab, source: &str) {
    let install = "cc -shared -fPIC -x c - -o /etc/lab.so && echo /etc/lab.so > /etc/ld.so.preload";
    lab.sh(install).input(source).succeeds();
}
