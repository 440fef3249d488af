//! Installs the .deb and the tarball that it is given, each in a lab, and uses them there.

use egress_lab::{CANARY, Lab};

/// Takes the lab's own binary away, and keeps what is installed from reaching the machine.
const BARE: &str =
    "set -e; umount /usr/local/bin/egress /usr/local/bin; mkdir /srv/upper /srv/work /srv/log
    mount -t overlay -o lowerdir=/usr,upperdir=/srv/upper,workdir=/srv/work overlay /usr
    mount --bind /srv/log /var/log; test -L /lib";

fn main() {
    let [_, deb, tarball] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("run this through `cargo xtask dist --check`");
    };
    let lab = installed(deb, "dpkg --no-triggers -i package", "/usr");
    let attach = format!("egress attach job --cgroup {}/job", lab.node.cgroup.display());
    lab.sh(&format!("egress start && {attach} && dpkg --no-triggers -i package && egress verify"))
        .succeeds();
    let refused = lab.sh("dpkg --no-triggers -r egress").output();
    assert!(!refused.status.success() && refused.stderr.contains("egress disable"), "{refused:?}");
    lab.sh("egress status && egress disable && dpkg --no-triggers -P egress").succeeds();
    lab.sh("ls /usr/bin /etc/systemd/system/* | grep -c egress; ls /var/lib/egress/ca.crt")
        .prints("0\n/var/lib/egress/ca.crt");
    println!("The .deb installs, works, upgrades and goes.");

    installed(
        tarball,
        "tar -xf package -C /usr/local --strip-components=1 && egress install",
        "/usr/local",
    );
    println!("The tarball installs and works.");
}

fn installed(package: &str, install: &str, prefix: &str) -> Lab {
    let lab = Lab::new();
    lab.write("package", std::fs::read(package).unwrap());
    lab.sh(BARE).succeeds();
    lab.sh(install).succeeds();
    lab.sh(&format!(
        "set -e; command -v egress; realpath $(man -w egress-run); id -nu egress-proxy; systemctl is-enabled egress egress-seal
        test ! -e /etc/systemd/system/egress.service; systemd-analyze verify egress.service; bash -n {prefix}/share/bash-completion/completions/egress"
    ))
    .prints(&format!("{prefix}/bin/egress\n{prefix}/share/man/man1/egress-run.1.gz\negress-proxy\nenabled\nenabled"));

    lab.configure("[credentials.TOKEN]\nhosts = ['api.test']");
    let script = r#"curl -s -H "Authorization: $TOKEN" https://api.test/; curl -s https://a.test/ | head -1"#;
    lab.sh("egress setup").env("TOKEN", CANARY).succeeds();
    lab.run("", script)
        .prints("hello from api.test\negress refused a request to a.test (host-not-listed).");
    assert_eq!(lab.origin.take()[0].header("authorization"), Some(CANARY));
    lab
}
