//! Who the worker and the proxy are, and what they inherit.

use crate::{process, python};
use egress_lab::Lab;
use std::{fs, os::unix::fs::MetadataExt};

const POWERS: &str = "grep -E '^(Uid|Gid|Groups|Cap...|NoNewPrivs):' /proc/self/status | xargs";

fn powerless(uid: u32, gid: u32) -> String {
    let capabilities =
        ["Inh", "Prm", "Eff", "Bnd", "Amb"].map(|set| format!("Cap{set}: {:016}", 0)).join(" ");
    format!(
        "Uid: {uid} {uid} {uid} {uid} Gid: {gid} {gid} {gid} {gid} Groups: {capabilities} NoNewPrivs: 1"
    )
}

#[test]
fn the_worker_is_the_caller_or_the_named_user_or_nobody_and_has_no_powers() {
    let lab = Lab::new();
    lab.run("", POWERS).prints(&powerless(65534, 65534));
    lab.run("--user bob", POWERS).prints(&powerless(4243, 4243));
    lab.run("--user 5000:5001", POWERS).prints(&powerless(5000, 5001));
    lab.run("", POWERS).as_alice().prints(&powerless(4242, 4242));
    lab.sh(r#"sudo /usr/local/bin/egress run -- sh -c "$1""#)
        .argument(POWERS)
        .as_alice()
        .prints(&powerless(4242, 4242));
    lab.run("", "! sudo -n true && ! kill -0 1").as_alice().succeeds();
    lab.sh("sudo -n id -u; id -G").as_alice().prints("0\n4242 4300");
}

#[test]
fn through_sudo_the_path_and_the_keys_arrive_but_never_as_arguments() {
    let lab = Lab::new();
    lab.write("/home/alice/bin/tool", "#!/bin/sh\necho $PATH $HOME $(umask) ${OPENAI_API_KEY%-*}");
    // This sudo notes its arguments, and hands over to the real one.
    lab.write(
        "/home/alice/bin/sudo",
        "#!/bin/sh\necho \"$@\" > ~/arguments; exec /usr/bin/sudo \"$@\"",
    );
    lab.sh("chmod +x /home/alice/bin/*").succeeds();
    let path = "/home/alice/bin:/usr/local/bin:/usr/bin";
    let run = lab
        .sh("umask 027; egress run -- tool")
        .as_alice()
        .env("PATH", path)
        .env("OPENAI_API_KEY", "canary");
    run.prints(&format!("{path} /home/alice 0027 sk-egress"));
    let arguments = lab.read("/home/alice/arguments");
    assert!(
        arguments.contains("egress")
            && !arguments.contains("canary")
            && !arguments.contains("alice"),
        "{arguments}"
    );
}

#[test]
fn the_environment_is_an_allowlist_with_the_flags_and_trust() {
    let lab = Lab::new();
    let mut run = lab.sh("egress run --env PASSED --env SET=a=b --env ABSENT -- env");
    for name in [
        "LANG",
        "LC_TIME",
        "PASSED",
        "AWS_SECRET_ACCESS_KEY",
        "SSH_AUTH_SOCK",
        "HTTPS_PROXY",
        "LD_LIBRARY_PATH",
    ] {
        run = run.env(name, "C");
    }
    let shown = run.succeeds().stdout;
    let (trust, others): (Vec<_>, Vec<_>) =
        shown.lines().partition(|line| line.contains("=/run/egress/trust/"));
    assert!(trust.contains(&"SSL_CERT_FILE=/run/egress/trust/bundle.crt"), "{trust:?}");
    let expected = "GIT_DISCOVERY_ACROSS_FILESYSTEM=1 HOME=/root LANG=C LC_TIME=C LOGNAME=nobody PASSED=C \
                    PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin PWD=/srv/job SET=a=b USER=nobody";
    assert_eq!(others.join(" "), expected);
}

#[test]
fn the_worker_has_its_own_processes_and_ipc() {
    let lab = Lab::new();
    let script =
        "ps -eo comm= | xargs; for kind in pid ipc net mnt; do readlink /proc/self/ns/$kind; done";
    let (inside, outside) =
        (lab.run("", script).succeeds().stdout, lab.sh(script).succeeds().stdout);
    assert!(inside.starts_with("egress-init sh ps"), "{inside}");
    assert_eq!(
        inside
            .lines()
            .zip(outside.lines())
            .skip(1)
            .filter(|(inside, outside)| inside != outside)
            .count(),
        4
    );
}

#[test]
fn no_socket_or_other_descriptor_is_inherited() {
    let lab = Lab::new();
    let script = r#"exec 3<>/dev/tcp/203.0.113.10/80 4</ 0<&3; egress run -- sh -c 'ls /proc/$$/fd; readlink /proc/$$/fd/0' | cut -d: -f1"#;
    lab.sh(r#"bash -c "$1""#).argument(script).prints("0\n1\n2\npipe");
    // A directory would lead out of the worker's mounts.
    lab.sh("egress run -- readlink /proc/self/fd/0 < /etc | cut -d: -f1").prints("pipe");
}

#[test]
fn the_users_keyring_is_out_of_reach() {
    let lab = Lab::new();
    let script = r#"
import ctypes, platform
keyctl = {"x86_64": 250, "aarch64": 219}[platform.machine()]
libc = ctypes.CDLL(None, use_errno=True)
print(libc.syscall(keyctl, 0, -4, 1), errno.errorcode[ctypes.get_errno()])
"#;
    python(&lab, "", script).as_alice().prints("-1 EPERM");
}

#[test]
fn the_proxy_is_a_separate_process_with_no_powers_and_a_user_of_its_own() {
    let lab = Lab::new();
    let worker = lab.run("", "echo up; cat").env("OPENAI_API_KEY", "canary").start();
    assert_eq!(worker.line(), "up");
    let proxy = format!("/proc/{}", process(&lab, "egress-proxy").as_raw_nonzero());
    lab.sh(&POWERS.replace("/proc/self", &proxy)).prints(&powerless(65520, 65520));
    assert_eq!(fs::read(format!("{proxy}/environ")).unwrap(), b"");
    // The kernel gives the files of a process that cannot be dumped to root.
    assert_eq!(fs::metadata(format!("{proxy}/mem")).unwrap().uid(), 0);
    let supervisor = process(&lab, "egress-super").as_raw_nonzero();
    lab.sh(&format!("ps -o ppid= -p {}; ps -o uid= -p {supervisor}", &proxy[6..]))
        .prints(&format!("{supervisor}\n0"));
}
