//! The memory, processes and time that a job may take.

use crate::{not_run, python};
use egress_lab::Lab;

fn capped_lab() -> Lab {
    let lab = Lab::new();
    lab.node.cap(400, 400);
    lab
}

#[test]
fn a_job_that_takes_all_the_memory_is_killed_and_egress_is_not() {
    let lab = capped_lab();
    lab.sh("egress start").succeeds();
    let processes = lab.node.processes();
    let script = "head -c 450M /dev/zero > /tmp/big && wc -c < /tmp/big; head -c 450M /dev/zero 2>/dev/null > /dev/shm/big || echo full
        python3 -c 'b\"x\" * (450 << 20)' 2>/dev/null; echo $?; curl -s http://a.test/";
    let output = lab.run("--read a.test", script).succeeds();
    assert_eq!(output.stdout, "471859200\nfull\n137\nhello from a.test\n");
    assert!(
        output.stderr.contains(
            "ran out of memory, and the kernel killed a process of it; its limit was 200 MiB"
        ),
        "{}",
        output.stderr
    );
    assert_eq!(lab.node.processes(), processes);
    lab.run("", "cat /proc/self/oom_score_adj").prints("1000");
}

#[test]
fn the_flags_set_the_limits() {
    let lab = capped_lab();
    let take = |mib| format!("python3 -c 'b\"x\" * ({mib} << 20)' 2>/dev/null; echo $?");
    lab.run("--memory 64M", &format!("{}; {}", take(20), take(100))).prints("0\n137");
    let forks = "
for count in range(500):
    try:
        os.fork() or os._exit(0)
    except BlockingIOError:
        break
print(count)";
    // In cgroup v2, the sandbox's own process 1 counts too.
    for (flags, counts) in [("--pids 20", 18..20), ("", 298..300)] {
        let output = python(&lab, flags, forks).succeeds();
        assert!(
            counts.contains(&output.stdout.trim().parse().unwrap())
                && output.stderr.contains("--pids"),
            "{output:?}"
        );
    }
}

#[test]
fn a_limit_that_cannot_be_enforced_or_read_is_an_error() {
    let lab = Lab::new();
    // A lab that is not capped has these controllers only if the machine has them in cgroup v1.
    lab.sh("umount -l -a -t cgroup").succeeds();
    for flag in ["--memory 1G", "--pids 100"] {
        not_run(lab.run(flag, "true"), &["cannot be enforced"]);
    }
    lab.run("", "true").succeeds();
    for (flag, fix) in [
        ("--memory 512", "such as 512M"),
        ("--memory lots", "such as 512M"),
        ("--timeout 0", "such as 90s"),
        ("--pids 0", "--pids"),
    ] {
        not_run(lab.run(flag, "true"), &[fix]);
    }
}

#[test]
fn a_job_that_runs_out_of_time_is_told_and_then_killed_and_its_commits_are_kept() {
    let lab = crate::git::lab_with_repository();
    let run = |flags: &str, script: &str| {
        lab.run(flags, script).as_alice().directory(crate::git::APP).output()
    };
    let output = run(
        "--timeout 3s",
        "trap 'git commit -q --allow-empty -m told' TERM; while :; do sleep 600 & wait; done",
    );
    assert!(output.status.code() == Some(124) && output.stderr.contains("--timeout"), "{output:?}");
    crate::git::host(&lab, crate::git::APP, "git log -1 --format=%s").prints("told");
    assert_eq!(run("--timeout 1h30m", "exit 3").status.code(), Some(3));
}
