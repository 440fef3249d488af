//! Standard streams, signals and exit status, without a terminal.

use crate::python_unconfined;
use egress_lab::Lab;
use rustix::process::Signal;
use std::os::unix::process::ExitStatusExt;

#[test]
fn the_streams_stay_apart_and_carry_any_bytes() {
    let lab = Lab::new();
    let script = r#"head -c 3000000 /dev/urandom > data
        cat data | egress run -- sh -c 'cat; echo aside > /dev/stderr' | cmp - data
        egress run -- cat < data > copy; cmp copy data
        egress run -- sh -c 'echo 1; echo 2 >&2; echo 3 > /dev/stdout' > log 2>&1; cat log
        egress run -- yes | head -1
        egress run -- printf '%s|' '' 'a b' "$(printf '\377')" -- --read | od -An -c | tr -d ' \n'"#;
    for command in [lab.sh(script), lab.sh(&script.replace("> /dev/stdout", "")).as_alice()] {
        let output = command.succeeds();
        assert_eq!(
            (output.stdout.as_str(), output.stderr.as_str()),
            ("1\n2\n3\ny\n|ab|377|--|--read|", "aside\n")
        );
    }
}

#[test]
fn streams_that_are_sockets_work_through_pipes() {
    let lab = Lab::new();
    let script = r#"
import subprocess
ours, theirs = socketpair()
child = subprocess.Popen(["egress", "run", "--", "sh", "-c", "tr a-z A-Z; readlink /proc/self/fd/1 | cut -d: -f1"], stdin=theirs, stdout=theirs)
theirs.close()
ours.sendall(b"text\n")
ours.shutdown(SHUT_WR)
print(ours.makefile().read(), child.wait())
"#;
    python_unconfined(&lab, script).prints("TEXT\npipe\n0");
}

#[test]
fn the_exit_status_is_the_commands_own() {
    let lab = Lab::new();
    lab.write("plain", "");
    assert_eq!(lab.run("", "exit 42").output().status.code(), Some(42));
    assert_eq!(lab.run("", "exit 42").as_alice().output().status.code(), Some(42));
    for signal in [Signal::KILL, Signal::SEGV, Signal::PIPE].map(Signal::as_raw) {
        assert_eq!(
            lab.run("", &format!("ulimit -c 0; kill -{signal} $$")).output().status.signal(),
            Some(signal)
        );
    }
    for (program, code, message) in
        [("missing", 127, "missing: command not found"), ("./plain", 126, "cannot run ./plain")]
    {
        let output = lab.sh(&format!("PATH=/root/bin:$PATH egress run -- {program}")).output();
        assert_eq!(output.status.code(), Some(code));
        assert!(output.stderr.contains(message), "{}", output.stderr);
    }
}

#[test]
fn signals_reach_the_command_which_keeps_its_network_meanwhile() {
    let lab = Lab::new();
    let script = "trap 'echo usr1' USR1; trap 'curl -s https://a.test/; exit 7' TERM; echo up; while :; do sleep 0.05; done";
    for command in [lab.run("--read a.test", script), lab.run("--read a.test", script).as_alice()] {
        let worker = command.start();
        assert_eq!(worker.line(), "up");
        worker.signal(Signal::USR1);
        assert_eq!(worker.line(), "usr1");
        worker.signal(Signal::TERM);
        let output = worker.finish();
        assert_eq!(
            (output.stdout.as_str(), output.status.code()),
            ("hello from a.test\n", Some(7))
        );
    }
    let worker = lab.run("", "echo up; exec sleep 600").start();
    assert_eq!(worker.line(), "up");
    worker.signal(Signal::INT);
    assert_eq!(worker.finish().status.signal(), Some(Signal::INT.as_raw()));
}

#[test]
fn input_that_the_command_does_not_read_is_left_for_the_next() {
    let lab = Lab::new();
    let script = r#"seq 3 > lines; both() { egress run -- sh -c 'read line; echo inside $line'; egress run -- true; xargs; }
                    both < lines; cat lines | both"#;
    lab.sh(script).prints("inside 1\n2 3\ninside 1\n2 3");
}

#[test]
fn the_worker_cannot_add_to_the_script_that_started_it() {
    let lab = Lab::new();
    let script = r#"echo "egress run -- sh -c 'echo echo escaped >> /proc/self/fd/0' 2>/dev/null; echo end" > script
                    bash < script; (cat script; sleep 1) | bash"#;
    lab.sh(script).prints("end\nend");
    lab.sh(script).as_alice().prints("end\nend");
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let lab = Lab::new();
    let output = lab.sh("mkdir full; mount -t tmpfs -o size=4k tmpfs full; egress run -- head -c 9000 /dev/zero > full/out").output();
    assert_eq!(output.status.code(), Some(125));
    assert!(output.stderr.contains("No space left"), "{}", output.stderr);
}

#[test]
fn an_event_that_follows_a_long_burst_is_not_held_back() {
    let lab = Lab::new();
    let burst = format!("{}\n", "word ".repeat(2_000_001));
    lab.origin.stream("/burst", "text/plain", [burst, "last\n".into()]);
    let script = "import urllib.request\nfor line in urllib.request.urlopen('https://a.test/burst'): print(len(line), flush=True)";
    let worker = crate::python(&lab, "--read a.test", script).start();
    assert_eq!(worker.line(), "10000006");
    lab.origin.release();
    assert_eq!(worker.line(), "5");
}
