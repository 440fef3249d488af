//! Whatever keeps egress from confining a command gives one clear error, and the command does not run.

use crate::python_unconfined;
use egress_lab::{Command, Lab};

#[track_caller]
fn fails(command: Command, parts: &[&str]) -> String {
    let output = command.output();
    assert_eq!(
        (output.status.code(), output.stdout.as_str()),
        (Some(125), ""),
        "{}",
        output.stderr
    );
    assert!(
        parts.iter().all(|part| output.stderr.contains(part)),
        "{parts:?} in {}",
        output.stderr
    );
    output.stderr
}

#[track_caller]
fn fails_in_one_line(command: Command, parts: &[&str]) {
    let stderr = fails(command, parts);
    assert!(stderr.starts_with("egress: ") && stderr.lines().count() == 1, "{stderr}");
}

#[test]
fn a_bad_config_is_named_by_file_line_and_column() {
    let lab = Lab::new();
    lab.write("/etc/egress/two-lines", "one\ntwo\n");
    for (config, place, fix) in [
        ("[http]\nread = ['a.test',\n   'https://b.test']", "3:4", "leave out `https://`"),
        ("[http]\n  raed = []", "2:3", "`read`"),
        ("[http\n", "1:6", "expected `]`"),
        ("\n[credentials.TOKEN]", "2:14", "add `hosts"),
        ("[credentials.OPENAI_API_KEY]", "1:14", "$OPENAI_API_KEY is not set; export it"),
        (
            "[credentials.OPENAI_API_KEY]\nsource.file = 'missing'",
            "1:14",
            "/etc/egress/missing: No such file",
        ),
        (
            "[credentials.OPENAI_API_KEY]\nsource.file = 'two-lines'",
            "1:14",
            "put only the key there",
        ),
        (
            "[credentials.OPENAI_API_KEY]\nsource.env = 'ghp_pasted'",
            "1:14",
            "the variable that `env` names is not",
        ),
        ("[upstream]\nca_files = ['two-lines']", "2:13", "must be PEM"),
    ] {
        lab.configure(config);
        fails_in_one_line(
            lab.run("", "echo ran"),
            &[&format!("/etc/egress/egress.toml:{place}: "), fix],
        );
    }
    lab.configure("");
    lab.write("policy.toml", "[credentials.TOKEN]");
    lab.write("wide.toml", b"\xff\xfe[\0h\0");
    fails_in_one_line(
        lab.run("--policy policy.toml", "echo ran"),
        &["/srv/job/policy.toml:1:2: ", "`http`"],
    );
    fails_in_one_line(
        lab.run("--config wide.toml", "echo ran"),
        &["wide.toml", "save it as UTF-8"],
    );
    fails_in_one_line(lab.run("--config /dev/zero", "echo ran"), &["limit of 4096 KiB"]);
    fails_in_one_line(
        lab.run("", "echo ran").env("EGRESS_CONFIG", "absent.toml"),
        &["cannot read /srv/job/absent.toml"],
    );
}

#[test]
fn a_bad_flag_is_named() {
    let lab = Lab::new();
    for (flags, fix) in [
        ("--read 'a.*.test'", "`*.example.com`"),
        ("--read @nope", "@github"),
        ("--read 'POST a.test'", "under `write`"),
        ("--name ../x", "letters, digits"),
        ("--user root", "never runs as root"),
        ("--user 0:5", "never runs as root"),
        ("--user 65520", "the proxy's"),
        ("--user nosuchuser", "there is no user"),
        ("--credential NOPE", "there is no credential NOPE"),
        ("--env OPENAI_API_KEY", "egress sets this itself"),
        ("--env SSL_CERT_FILE=/x", "egress sets this itself"),
        ("--env COPY", "holds the real key of OPENAI_API_KEY"),
    ] {
        let stderr = fails(
            lab.run(flags, "echo ran").env("OPENAI_API_KEY", "canary").env("COPY", "x canary"),
            &[fix],
        );
        assert!(!stderr.contains("canary"), "{stderr}");
    }
}

#[test]
fn a_lack_of_root_is_named() {
    let lab = Lab::new();
    fails(
        lab.run("", "echo ran").as_bob(),
        &["egress: confining a command needs root", "may use sudo"],
    );
    let without_sudo =
        lab.sh("egress run -- /bin/echo ran").env("PATH", "/usr/local/bin").as_alice();
    fails_in_one_line(without_sudo, &["needs root", "cannot start sudo"]);
    // Root in name only, as in a container that is not privileged.
    fails_in_one_line(
        lab.sh("setpriv --bounding-set=-sys_admin,-bpf,-net_admin egress run -- echo ran"),
        &["must be privileged"],
    );
    assert!(lab.node.child_cgroups().is_empty());
}

#[test]
fn a_missing_kernel_feature_is_named() {
    let lab = Lab::new();
    // A seccomp filter that answers one call as a kernel without it would.
    let without = |x86_64: u32, aarch64: u32| {
        let call = if cfg!(target_arch = "x86_64") { x86_64 } else { aarch64 };
        let script = format!(
            r#"
import ctypes
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, {call}), (6, 0, 0, 0x50000 | errno.ENOSYS), (6, 0, 0, 0x7fff0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code)), 0, 0) == 0
os.execvp("egress", ["egress", "run", "--", "echo", "ran"])
"#
        );
        python_unconfined(&lab, &script)
    };
    fails_in_one_line(
        without(321, 280),
        &["cannot load the eBPF programs", "Linux 6.1", "CONFIG_BPF_SYSCALL"],
    );
    fails_in_one_line(without(317, 277), &["CONFIG_SECCOMP_FILTER"]);
    assert!(lab.node.child_cgroups().is_empty());
    let no_cgroups =
        "unshare --mount sh -c 'mount -t tmpfs none /sys/fs/cgroup; egress run -- echo ran'";
    fails_in_one_line(lab.sh(no_cgroups), &["cgroup v2 is not mounted", "mount -t cgroup2"]);
}

#[test]
fn state_that_cannot_be_trusted_is_named_and_left_as_it_is() {
    let lab = Lab::new();
    lab.run("--state-dir good", "true").succeeds();
    for (damage, fix) in [
        ("chmod 644 ca.key", "chmod 600"),
        ("echo junk > ca.crt", "remove ca.crt"),
        ("rm ca.key", "restore it"),
        ("ln -sf /etc/passwd audit.log", "it is a symlink"),
        ("chown alice .", "others than root"),
        ("echo 2 > format", "upgrade egress"),
    ] {
        let contents = "cd bad; ls -l; find . -type f -exec cat {} +";
        let before = lab
            .sh(&format!("rm -rf bad; cp -a good bad; (cd bad; {damage}); {contents}"))
            .succeeds()
            .stdout;
        fails_in_one_line(lab.run("--state-dir bad", "echo ran"), &["/srv/job/bad", fix]);
        lab.sh(contents).prints(&before);
    }
}

#[test]
fn a_fifo_or_its_like_in_place_of_a_file_is_named_and_nothing_waits_for_it() {
    let lab = Lab::new();
    lab.configure("");
    let make = "cd /etc/egress; mkfifo fifo; ln -s /dev/ptmx terminal; mkdir directory
        python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"socket\")'";
    lab.sh(make).succeeds();
    let refused = |command: Command, name: &str| {
        let output = command.output();
        let said = output.stdout + &output.stderr;
        assert!(!output.status.success() && said.contains(name), "{said}");
        assert!(said.contains("regular file"), "{said}");
    };
    for (name, config) in [
        ("fifo", "credentials.K = { hosts = ['a.test'], source.file = 'NAME' }"),
        ("terminal", "credentials.K = { hosts = ['a.test'], source.file = 'NAME' }"),
        ("socket", "credentials.K = { hosts = ['a.test'], source.file = 'NAME' }"),
        (
            "fifo",
            "credentials.GH_TOKEN.source.github_app = { app_id = 1, private_key.file = 'NAME' }",
        ),
        ("fifo", "upstream.ca_files = ['NAME']"),
        ("directory", "upstream.ca_files = ['NAME']"),
        ("fifo", "upstream = { proxy = 'http://a.test:3128', proxy_login.file = 'NAME' }"),
    ] {
        lab.configure(&config.replace("NAME", name));
        for command in ["run -- true", "config check", "start"] {
            refused(lab.sh(&format!("egress {command}")), name);
        }
    }
    lab.configure("");
    refused(lab.run("--config /etc/egress/fifo", "true"), "fifo");
    refused(lab.run("--policy /etc/egress/fifo", "true"), "fifo");
    refused(lab.run("", "true").env("SSL_CERT_FILE", "/etc/egress/fifo"), "fifo");
    egress_lab::eventually("no process is left", || {
        lab.node.processes().iter().all(|(_, name)| !name.starts_with("egress"))
    });
    // A stream that the caller provides still serves as a policy.
    lab.sh(r#"echo "http.read = ['a.test']" | egress run --policy /dev/stdin -- curl -s https://a.test/"#)
        .prints("hello from a.test");
}
