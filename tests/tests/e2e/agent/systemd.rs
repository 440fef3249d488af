//! `install` and `attach --unit`. systemd checks the files; a stand-in for `systemctl` notes the calls.

use super::*;
use crate::{VERDICT, process};

fn with_systemctl(lab: &Lab) {
    let script = r#"#!/bin/sh
        echo "$*" >> /run/calls
        case "$*" in *able*egress-seal*) SYSTEMD_OFFLINE=1 exec /bin/systemctl "$@"; esac"#;
    lab.write("/usr/local/bin/systemctl", script);
    lab.sh("chmod +x /usr/local/bin/systemctl; mkdir -p /run/systemd/system").succeeds();
}

#[test]
fn install_writes_valid_units_that_seal_before_docker_and_gives_the_proxy_a_user() {
    let lab = Lab::new();
    egress(&lab, "install && egress install");
    let verified = lab
        .sh("cd /etc/systemd/system; systemd-analyze verify ./egress.service ./egress-seal.service")
        .succeeds();
    assert!(!verified.stderr.contains("egress"), "{}", verified.stderr);
    lab.sh("cd /etc/systemd/system; ls multi-user.target.wants/egress* docker.service.requires/*").prints(
        "docker.service.requires/egress-seal.service\nmulti-user.target.wants/egress-seal.service\nmulti-user.target.wants/egress.service",
    );
    let agent =
        lab.sh("exec $(sed -n 's/^ExecStart=//p' /etc/systemd/system/egress.service)").start();
    egress_lab::eventually("it runs", || status(&lab)["healthy"] == true);
    lab.sh(&format!("ps -o user:20= -p {}", process(&lab, "egress-proxy").as_raw_pid()))
        .prints("egress-proxy");
    egress(&lab, "stop");
    assert!(agent.finish().status.success());

    with_systemctl(&lab);
    lab.sh("egress start; cat /run/calls").prints("start egress.service");
}

#[test]
fn no_unit_runs_a_binary_that_a_group_can_replace() {
    let lab = Lab::new();
    let install = "/srv/opt/egress install 2>&1 | grep -c copied; grep -o '^ExecStart=[^ ]*' /etc/systemd/system/egress.service";
    lab.sh("mkdir /srv/opt; cp /usr/local/bin/egress /srv/opt; umount /usr/local/bin/egress; chgrp -R team /srv/opt")
        .succeeds();
    for part in ["/srv/opt", "/srv/opt/egress"] {
        lab.sh(&format!("chmod g+w {part}; {install}; chmod g-w {part}"))
            .prints("1\nExecStart=/usr/local/bin/egress");
    }
    lab.sh(install).prints("0\nExecStart=/srv/opt/egress");
    refused(lab.sh("chmod g+w /usr/local/bin; egress install"), &["chmod go-w /usr/local/bin"]);
}

#[test]
fn no_unit_runs_a_binary_by_way_of_a_link_that_another_user_can_change() {
    let lab = node("");
    with_systemctl(&lab);
    let script = format!(
        "set -e; mkdir /srv/safe /srv/open; chown bob /srv/open
        cp /usr/local/bin/egress /srv/safe; cp /srv/safe/egress /srv/open; umount -l /usr/local/bin/egress
        ln -s /srv/safe/egress /srv/open/link; ln -sf /srv/open/link /usr/local/bin/egress
        /srv/open/egress attach job --cgroup {} >/dev/null
        grep -o '^ExecStart=[^ ]*' /etc/systemd/system/egress-seal.service",
        cgroup(&lab, "job")
    );
    lab.sh(&script).prints("ExecStart=/srv/safe/egress");
}

#[test]
fn an_attach_or_a_start_has_each_boot_seal_the_sandboxes_with_no_install() {
    let lab = node("");
    with_systemctl(&lab);
    attach_cgroup(&lab, "job", "");
    let link = "/etc/systemd/system/multi-user.target.wants/egress-seal.service";
    lab.sh(&format!("egress status && rm {link}")).succeeds();
    refused(lab.sh("egress status"), &["a reboot would open the sandboxes"]);
    egress(&lab, "stop && egress start && egress status");

    reboot(&lab);
    lab.sh(&format!("$(sed -n 's/^ExecStart=//p' {link})")).succeeds();
    worker(&lab, "job", &format!("{VERDICT} http://169.254.77.1/; true")).prints("000");
    lab.sh("egress disable; find /etc/systemd/system -name 'egress*'").prints("");
}

#[test]
fn a_unit_gets_a_drop_in_and_a_slice_that_is_sealed_before_each_start() {
    let lab = Lab::new();
    // The slice is at the top of the hierarchy, which for these commands is a cgroup of the lab's.
    let top = cgroup(&lab, "top");
    let enter = format!(
        "mkdir -p {top}/agent; echo $$ > {top}/cgroup.procs; exec unshare --cgroup sh -c \"$1\""
    );
    let inside = |script: &str| lab.sh(&enter).argument(script);
    inside("mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; mkdir /srv/top; mount --bind /sys/fs/cgroup /srv/top").succeeds();
    let inside = |script: &str| {
        lab.sh("echo $$ > /srv/top/cgroup.procs; exec unshare --cgroup sh -c \"$1\"")
            .argument(script)
    };
    lab.write("/etc/systemd/system/runner.service", "[Service]\nExecStart=/bin/true\nUser=bob\n");
    inside("egress start").succeeds();
    refused(inside("egress attach ci-1 --unit runner"), &["needs systemd"]);
    with_systemctl(&lab);
    inside("egress attach ci-1 --unit runner --read a.test && egress attach ci-1 --unit runner.service && cat /run/calls")
        .prints("daemon-reload\nenable --quiet egress-seal.service\ndaemon-reload\ndaemon-reload");

    let drop_in = lab.read("/etc/systemd/system/runner.service.d/zz-egress.conf");
    for line in [
        r"Slice=egress-ci\x2d1.slice",
        "ProtectControlGroups=yes",
        "AF_UNIX AF_INET AF_INET6 AF_NETLINK",
        "-/run/dbus ",
    ] {
        assert!(drop_in.contains(line), "{drop_in}");
    }
    let verified = lab.sh("systemd-analyze verify runner.service").succeeds().stderr;
    assert!(!verified.contains("egress") && !verified.contains("runner"), "{verified}");

    // What systemd does to start it, after the slice has been stopped and so removed.
    let condition = drop_in.lines().find_map(|line| line.strip_prefix("ExecCondition=+")).unwrap();
    let start = format!(
        r"slice='/sys/fs/cgroup/egress.slice/egress-ci\x2d1.slice'; rmdir $slice/runner.service $slice 2>/dev/null
          mkdir -p $slice/runner.service; echo $$ > $slice/runner.service/cgroup.procs
          {condition} && {VERDICT} http://a.test/; {VERDICT} http://169.254.77.1/; true"
    );
    inside(&start).prints("200\n000");
    inside(&format!("egress stop; {start}")).prints("000\n000");
    // Outside its slice, the unit must not start.
    assert_eq!(inside(condition).output().status.code(), Some(255));
    inside("egress start").succeeds();
    assert_eq!(inside(condition).output().status.code(), Some(255));
    refused(inside("egress attach other --cgroup /system.slice/other.service"), &["use --unit"]);
    inside(
        "egress detach ci-1; ls /etc/systemd/system | grep -c runner.service.d; tail -1 /run/calls",
    )
    .prints("0\ndaemon-reload");

    // A timer or a socket could start a unit that was only disabled.
    let attach = "egress attach ci-1 --unit runner@.service";
    let bar = "/etc/systemd/system/runner@.service.d/zz-egress-retired.conf";
    inside(&format!("{attach}; egress teardown ci-1 >/dev/null; grep -e ^disable -e ^stop /run/calls; grep ^Assert {bar}; {attach}; test ! -e {bar}"))
        .prints("disable -- runner@.service\nstop -- runner@*.service\nAssertPathExists=!/");
}
