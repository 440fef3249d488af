//! Programs that make a sandbox of their own in a job.

use crate::{
    PRELUDE,
    git::{APP, host, lab_with_repository},
};
use egress_lab::{Command, Lab};

/// As coding agents start their shells.
const BUBBLEWRAP: &str = r#"bwrap --new-session --die-with-parent --ro-bind / / --dev /dev --bind "$PWD" "$PWD" --tmpfs /var/tmp --unshare-user --unshare-pid --proc /proc"#;

/// In root's workspace and in a user's own, with and without `--root`.
fn jobs(lab: &Lab, flags: &str, script: &str) -> [Command; 4] {
    let [plain, as_root] = ["", "--root"].map(|more| format!("{flags} {more}"));
    [
        lab.run(&plain, script),
        lab.run(&as_root, script),
        lab.run(&plain, script).as_alice(),
        lab.run(&as_root, script).as_alice(),
    ]
}

#[test]
fn bubblewrap_and_unshare_work_as_they_do_unconfined() {
    let lab = Lab::new();
    let script = format!(
        r#"set -e; unshare -Ur id -u; unshare -Urmpf --mount-proc sh -c 'mount -t tmpfs -o mode=700 none /tmp; stat -c "%u %a" /tmp; echo $$'
        mkdir .codex
        {BUBBLEWRAP} --ro-bind .codex "$PWD/.codex" --unshare-net -- sh -c 'mkdir d; echo made > d/a; mv d/a d/b; echo $$; touch /var/tmp/a; script -qc tty /dev/null
            touch /tmp/a .codex/a 2>&1 | grep -c Read-only; unshare -Ur id -u'
        cat d/b; rm -r d .codex"#
    );
    let expected = "0\n0 700\n1\n2\n/dev/pts/0\n2\n0\nmade";
    lab.sh(&script).as_alice().prints(expected);
    jobs(&lab, "", &script).into_iter().for_each(|job| job.prints(expected));
}

#[test]
fn the_boundaries_hold_in_a_sandbox_that_the_job_makes() {
    let lab = lab_with_repository();
    let probe = "for name in a b; do curl -sf https://$name.test/ || echo refused; done
        echo planted > .envrc; mkdir -p pkg/.claude; echo planted > pkg/.claude/settings.json; cat .envrc; ls /home/bob 2>/dev/null; true";
    lab.write("/opt/probe", probe);
    let script = format!("{BUBBLEWRAP} -- sh /opt/probe");
    let [plain, as_root, hers, hers_as_root] = jobs(&lab, "--read a.test", &script);
    for job in [plain, as_root, hers.directory(APP), hers_as_root.directory(APP)] {
        job.prints("hello from a.test\nrefused\nplanted");
    }
    assert_eq!(lab.origin.take().len(), 4);
    lab.sh(&format!("grep -rl planted . {APP}; true")).prints("");
    host(&lab, APP, &script).prints("hello from a.test\nhello from b.test\nplanted\nproject");
}

#[test]
fn attributes_and_acls_are_set_in_roots_workspace_as_in_ones_own() {
    let lab = Lab::new();
    let script = r#"
open("file", "w").close(); os.symlink("file", "link")
for target in ["file", "link", ".", os.open("file", os.O_RDONLY), "missing", "/etc/passwd", "file/"]:
    attempt(lambda: os.setxattr(target, "user.a", b"x" * 20))
attempt(lambda: os.setxattr("link", "user.a", b"", follow_symlinks=False))
attempt(lambda: os.setxattr("file", "user.a", b"", os.XATTR_CREATE))
entries = [(1, 6, -1), (2, 4, os.getuid()), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
os.setxattr("file", "system.posix_acl_access", acl)
print(os.getxattr("file", "system.posix_acl_access") == acl, len(os.getxattr(".", "user.a")))
os.remove("file"); os.remove("link")
"#;
    lab.write("/opt/probe", format!("{PRELUDE}{script}"));
    let expected = "ok\nok\nok\nok\nENOENT\nEROFS\nENOTDIR\nEPERM\nEEXIST\nTrue 20";
    jobs(&lab, "", "python3 /opt/probe").into_iter().for_each(|job| job.prints(expected));
}
