//! The CA and its leaves.

use crate::{clock, python};
use egress_lab::Lab;
use serde_json::json;

#[test]
fn runs_that_start_together_make_one_ca_and_later_runs_keep_it() {
    let lab = Lab::new();
    let show = "sha256sum < $NODE_EXTRA_CA_CERTS";
    let runs: Vec<_> =
        (0..4).map(|_| lab.sh(&format!("umask 0; egress run -- sh -c '{show}'")).start()).collect();
    let sums: Vec<_> = runs.into_iter().map(|run| run.finish().stdout).collect();
    let stored = lab.sh("sha256sum < /var/lib/egress/ca.crt").succeeds().stdout;
    assert_eq!(sums, [stored.as_str(); 4]);
    lab.run("", show).prints(&stored);
    lab.sh("cd /var/lib/egress; stat -c '%n %a %U' . *").prints(
        ". 700 root\naudit.log 600 root\nca.crt 644 root\nca.key 600 root\nformat 600 root\njobs 700 root",
    );
}

#[test]
fn the_key_is_private_from_its_first_byte() {
    let lab = Lab::new();
    lab.sh("umask 0; strace -f -y -o trace -e trace=openat,write,fchmod,chmod,fchmodat egress run -- true").succeeds();
    let trace = lab.read("trace");
    let written = trace.lines().find(|line| line.contains("BEGIN PRIVATE KEY")).unwrap();
    let file = written.split(['<', '>']).nth(1).unwrap().rsplit('/').next().unwrap();
    let opened: Vec<_> =
        trace.lines().filter(|line| line.contains(file) && !line.contains("write(")).collect();
    assert!(
        matches!(opened[..], [line] if line.contains("O_EXCL") && line.contains(", 0600")),
        "{opened:?}"
    );
}

#[test]
fn a_leaf_names_one_host_is_backdated_and_passes_strict_checks() {
    let lab = Lab::new();
    let long = format!("{0}.{0}.test", "a".repeat(60));
    let script = r#"
import time
context = ssl.create_default_context(cafile=os.environ["NODE_EXTRA_CA_CERTS"])
context.verify_flags |= ssl.VERIFY_X509_STRICT
for name in ["a.test", "203.0.113.10", "LONG"]:
    leaf = tls(name, context).getpeercert()
    print(*leaf["subjectAltName"], time.time() - ssl.cert_time_to_seconds(leaf["notBefore"]) > 3600)
"#;
    python(&lab, "--read '*'", &script.replace("LONG", &long)).prints(&format!(
        "('DNS', 'a.test') True\n('IP Address', '203.0.113.10') True\n('DNS', '{long}') True"
    ));
    let verify = "openssl s_client -connect a.test:443 </dev/null 2>&1 | openssl verify -x509_strict -purpose sslserver -auth_level 2 -CAfile $NODE_EXTRA_CA_CERTS";
    lab.run("--read '*'", verify).prints("stdin: OK");
}

#[test]
fn a_leaf_is_minted_once_however_many_clients_ask_at_once() {
    let lab = Lab::new();
    let script = r#"
from concurrent.futures import ThreadPoolExecutor
context = ssl.create_default_context(cafile=os.environ["NODE_EXTRA_CA_CERTS"])
streams = list(ThreadPoolExecutor(32).map(lambda name: tls(name, context), ["a.test", "b.test"] * 32))
print(len({stream.getpeercert()["serialNumber"] for stream in streams}))
"#;
    python(&lab, "--read '*'", script).prints("2");
}

#[test]
fn a_client_that_reads_no_variable_trusts_the_ca_and_one_that_rejects_it_is_recorded() {
    let lab = Lab::new();
    lab.write("world.pem", lab.pki.root_pem());
    let script = "env -i curl -s https://a.test/; ! curl -s --cacert world.pem --capath /dev https://pinned.test/";
    lab.run("--read '*'", script).prints("hello from a.test");
    lab.record(json!({"kind": "connect", "host": "pinned.test", "reason": "ca-rejected", "process": "curl"}));
    assert!(
        !lab.read("/etc/ssl/certs/ca-certificates.crt")
            .contains(&lab.read("/var/lib/egress/ca.crt"))
    );
}

#[test]
fn a_leaf_is_renewed_before_it_expires() {
    let lab = Lab::new();
    clock::install(&lab);
    let script = "while input():\n print(tls('a.test').getpeercert()['serialNumber'], flush=True)";
    let worker = python(&lab, "--read a.test", script).start();
    let serial_after = |days| {
        clock::set_ahead(&lab, days);
        worker.say("again");
        worker.line()
    };
    let [first, same_day, next_month] = [0, 0, 30].map(serial_after);
    assert!(first == same_day && first != next_month);
}

#[test]
fn no_process_keeps_a_copy_of_a_retired_key() {
    let lab = Lab::new();
    lab.configure("");
    let attach = format!("egress attach job --cgroup {}/job", lab.node.cgroup.display());
    lab.sh(&format!("egress setup && egress start && {attach} && egress verify job")).succeeds();
    lab.sh("cp /var/lib/egress/ca.key first.key").succeeds();
    // The second line of the PEM holds the end of the private number, and so does this part of the DER.
    let script = r#"
import base64
lines = open("first.key").read().split("\n")[1:-2]
forms = [lines[1].encode(), base64.b64decode("".join(lines))[36:76]]
for process in sys.argv[1:]:
    memory, copies = open(f"/proc/{process}/mem", "rb", 0), 0
    for region in open(f"/proc/{process}/smaps").read().split("VmFlags")[:-1]:
        place, mode = region.strip().split("\n")[region.startswith(":")].split()[:2]
        if mode == "rw-p" and int(region.split("Rss:")[1].split()[0]) > 0:
            start, end = (int(number, 16) for number in place.split("-"))
            # The allocator reserves far more than it uses.
            data = os.pread(memory.fileno(), min(end - start, 128 << 20), start)
            copies += sum(map(data.count, forms))
    print(copies > 0)
"#;
    let search = || {
        let ours = lab.node.processes().into_iter().filter(|(_, name)| name.starts_with("egress"));
        let command =
            lab.sh(r#"exec python3 -c "$@""#).argument(&format!("import os, sys{script}"));
        ours.fold(command, |command, (pid, _)| command.argument(&pid.to_string()))
    };
    search().prints("True\nTrue");
    lab.sh("egress setup --rotate-ca && egress setup --retire-ca && egress verify job").succeeds();
    search().prints("False\nFalse");
}

#[test]
fn the_roots_are_found_where_fedora_keeps_them() {
    let lab = Lab::new();
    let bundle = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";
    lab.write(bundle, lab.read("/etc/ssl/certs/ca-certificates.crt"));
    lab.sh("rm -rf /etc/ssl/certs/ca-certificates.crt /etc/pki/tls").succeeds();
    let fetch = format!("curl -sS --cacert {bundle} https://a.test/");
    lab.sh(&fetch).prints("hello from a.test");
    lab.run("--read a.test", &fetch).prints("hello from a.test");
}
