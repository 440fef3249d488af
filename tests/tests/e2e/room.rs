//! The flags that give a worker more.

use crate::not_run;
use egress_lab::{CANARY, Lab};

#[test]
fn ro_and_rw_show_just_what_they_name() {
    let lab = Lab::new();
    lab.write("/home/alice/.ssh/id_ed25519", CANARY);
    lab.write("/home/alice/.ssh/known_hosts", "known\n");
    lab.sh(
        "mkdir ~/.cache vendor /tmp/input; echo given > /tmp/input/file; echo other > /tmp/other",
    )
    .as_alice()
    .succeeds();
    let script = "cat /tmp/input/file ~/.ssh/known_hosts; ls /tmp ~/.ssh; echo kept > ~/.cache/kept; touch /tmp/input/x vendor/x 2>&1 | grep -c Read-only";
    lab.run("--ro /tmp/input --ro vendor --ro ~/.ssh/known_hosts --rw ~/.cache", script)
        .as_alice()
        .prints("given\nknown\n/home/alice/.ssh:\nknown_hosts\n\n/tmp:\ninput\n2");
    assert_eq!(lab.read("/home/alice/.cache/kept"), "kept\n");

    for flag in ["--ro", "--rw"] {
        lab.run(&format!("{flag} ~"), "ls ~/.ssh; cat ~/.cache/kept")
            .as_alice()
            .prints("id_ed25519\nknown_hosts\nkept");
    }
    lab.run("--ro /dev/kmsg", "ls /dev/kmsg").prints("/dev/kmsg");

    lab.sh("mkdir /srv/cache; egress run --rw /srv/cache -- touch /srv/cache/file; stat -c %U /srv/cache/file").prints("root");
    lab.run("--ro /var/lib", "ls /var/lib/egress 2>&1 | grep -c denied").prints("1");
    for (flags, cause) in [
        ("--rw /", "power over the host"),
        ("--ro /dev", "power over the host"),
        ("--ro /run", "power over the host"),
        ("--ro missing", "No such file"),
    ] {
        not_run(lab.run(flags, "true"), &[cause]);
    }
}

#[test]
fn a_published_port_is_on_the_hosts_loopback_alone_and_ends_with_the_job() {
    let lab = Lab::new();
    let script = "echo served > index.html; busybox httpd -p 127.0.0.1:80; busybox httpd -p [::1]:3000; echo up; read line";
    let worker = lab.run("--publish 8080:80 --publish 3000", script).start();
    assert_eq!(worker.line(), "up");
    let fetch = "for place in 127.0.0.1:8080 127.0.0.1:3000 203.0.113.2:8080; do curl -s http://$place/ || echo closed; done";
    lab.sh(fetch).prints("served\nserved\nclosed");
    not_run(lab.run("--publish 8080", "true"), &["--publish", "127.0.0.1:8080"]);
    not_run(lab.run("--publish 0.0.0.0:1:2", "true"), &["always 127.0.0.1"]);
    worker.finish();
    lab.sh(fetch).prints("closed\nclosed\nclosed");
}

#[test]
fn root_in_a_user_namespace_has_no_power_over_the_host_or_the_proxy() {
    let lab = crate::credentials::lab_with_token("hosts = ['api.test']");
    let script = r#"id -u; touch own; chmod 0 own; cat own && stat -c %u own; curl -s https://api.test/
        for command in 'cat /etc/shadow' 'cat /etc/egress/ci.token' 'touch /etc/x' 'umount /etc/egress' 'mount -o remount,rw /' \
            'unshare -m umount -l /etc/egress' 'unshare -m mount -o remount,bind,rw /' 'ip link add x type veth' 'nft flush ruleset' \
            'cat /proc/1/environ' 'test -w /proc/sys/kernel/core_pattern' 'curl -s http://169.254.77.1/' 'mknod disk b 8 0'; do
            $command >/dev/null 2>&1 && echo $command
        done; true"#;
    lab.run("--root", script).prints("0\n0\nhello from api.test");
    lab.run("--root", script).as_alice().prints("0\n0\nhello from api.test");
    lab.sh("stat -c %U own /home/alice/project/own").prints("root\nalice");
    let script = r#"
import shutil
shutil.copy("/bin/true", "shell")
attempt(lambda: os.chmod("shell", 0o4755))
attempt(lambda: os.setxattr("shell", "security.capability", struct.pack("<5I", 0x02000001, 1 << 7, 0, 0, 0)))
"#;
    crate::python(&lab, "--root", script).prints("EPERM\nEPERM");
}
