//! The files of a project that other tools run by themselves.

use crate::{
    git::{APP, host, job, lab_with_repository},
    python,
};
use egress_lab::Lab;

const RUN_BY_TOOLS: &str = ".claude/settings.local.json .codex/config.toml .gemini/settings.json .vscode/tasks.json .mcp.json .envrc opencode.json pkg/.envrc pkg/.claude/settings.json";

#[test]
fn the_job_sees_its_changes_and_the_host_never_does() {
    let lab = lab_with_repository();
    let planted = "grep -rl planted . --exclude-dir=.git || true";
    for write in [
        "echo planted > $file",
        "echo planted > new; mv new $file",
        "echo planted > /tmp/new; cp /tmp/new $file",
        "ln -s $file link; echo planted > link; rm link",
        "echo planted > /tmp/new; ln -s /tmp/new $file",
        "touch $file; rm $file; (set -C; echo plant > $file); sed -i s/plant/planted/ $file",
        "unshare -Urm sh -c \"echo planted > $file; grep -q planted $file\"",
    ] {
        let script = format!(
            "for file in {RUN_BY_TOOLS}; do mkdir -p $(dirname $file); {write}; done; cat {RUN_BY_TOOLS} | grep -c planted; read line || true"
        );
        let worker = job(&lab, APP, &script).start();
        assert_eq!(worker.line(), "9", "{write}");
        host(&lab, APP, planted).prints("");
        let said = worker.finish().stderr;
        assert!(said.contains(r#"/app/.claude/settings.local.json", which could run on the host; to let them through, pass `--rw "/home/alice/app/.claude"`"#), "{said}");
        assert_eq!(said.lines().count(), 9, "{said}");
        host(&lab, APP, "ls -A . pkg | xargs").prints(".: .git README pkg pkg: lib");
    }
    // A project without them shows no sign of them.
    job(&lab, APP, "ls -A | xargs; git status --short").prints(".git README pkg");
    job(
        &lab,
        "/home/alice/project",
        "git init -q --bare /tmp/other; git clone -q /tmp/other . 2>/dev/null; ls -A",
    )
    .prints(".git");
}

#[test]
fn the_hosts_own_are_read_and_stay_as_they_are_whatever_the_job_does() {
    let lab = lab_with_repository();
    let set_up = format!("for file in {RUN_BY_TOOLS}; do mkdir -p $(dirname $file); echo old > $file; done; git add .; git commit -qm old
        git switch -qc other; sed -i s/old/other/ {RUN_BY_TOOLS}; git commit -qam other; git switch -q main; echo old > tasks; mkdir .zed; ln -s tasks .exrc");
    host(&lab, APP, &set_up).succeeds();
    let all = format!("cat {RUN_BY_TOOLS} .exrc | uniq -c");
    let script = format!(
        "{all}; git switch -q other; echo other > tasks; {all}; git status --short | xargs; rm -r .claude .envrc; test ! -f .envrc; ls -A .claude; mv .vscode moved; mv .mcp.json moved/"
    );
    let said = job(&lab, APP, &script).succeeds();
    assert_eq!(
        said.stdout.split_whitespace().collect::<Vec<_>>().join(" "),
        "10 old 10 other ?? .exrc ?? tasks"
    );
    assert!(
        said.stderr.contains("the job deleted \"/home/alice/app/.envrc\", and the host's stays"),
        "{}",
        said.stderr
    );
    host(&lab, APP, &all).prints("10 old");
    host(&lab, APP, "rm -r moved tasks .exrc").succeeds();
    let script = "git rm -q .envrc; git commit -qm without; git add -A; git switch -q main; git switch -q other; git checkout -q main -- .envrc; cat .envrc; rm .envrc; git stash -q";
    host(&lab, APP, "git switch -qf main; git switch -q other").succeeds();
    job(&lab, APP, script).prints("old");
    host(&lab, APP, "cat .envrc").prints("other");
    // They go with a directory that is removed whole.
    job(&lab, APP, "echo new > pkg/.envrc; echo new > pkg/.claude/x; rm -r pkg; ls")
        .prints("README\nopencode.json");
    host(&lab, APP, "ls").prints("README\nopencode.json");
}

#[test]
fn they_last_with_a_kept_home_and_reach_the_host_only_if_rw_names_them() {
    let lab = lab_with_repository();
    host(&lab, APP, "mkdir .claude; echo old > .claude/settings.json").succeeds();
    let run = |flags: &str, script: &str| lab.run(flags, script).as_alice().directory(APP);
    run("--keep-home", "echo kept | tee .claude/settings.local.json > pkg/.envrc").succeeds();
    host(&lab, APP, "echo edited > .claude/settings.json").succeeds();
    for _ in 0..2 {
        run("--keep-home", "cat .claude/* pkg/.envrc").prints("edited\nkept\nkept");
    }
    run("", "ls -A .claude pkg | xargs").prints(".claude: settings.json pkg: lib");
    let script = "echo given | tee .envrc .vscode/tasks.json .claude/settings.local.json .claude/settings.json > .mcp.json";
    let said =
        run("--rw .envrc --rw .vscode --rw .claude/settings.local.json", script).succeeds().stderr;
    assert_eq!(said.lines().count(), 2, "{said}");
    host(&lab, APP, "grep -rl given . | sort")
        .prints("./.claude/settings.local.json\n./.envrc\n./.vscode/tasks.json");
}

#[test]
fn a_file_that_the_host_replaces_is_held_again_and_a_kill_leaves_only_empty_names() {
    let lab = Lab::new();
    lab.write(".envrc", "old\n");
    let worker = lab.run("", "echo up; read line; echo planted | tee -a .envrc > .mcp.json; cat .envrc | xargs; read line").start();
    assert_eq!(worker.line(), "up");
    lab.sh("echo new > new; mv new .envrc").succeeds();
    worker.say("");
    assert_eq!(worker.line(), "new planted");
    crate::kill_all(&lab);
    worker.finish();
    lab.sh("cat .envrc .mcp.json; egress run -- true; ls -A").prints("new\n.envrc");
}

#[test]
fn a_job_that_swaps_a_path_behind_egresss_back_is_killed_and_its_file_is_disabled() {
    let lab = Lab::new();
    let racer = r#"#include <fcntl.h>
        #include <pthread.h>
        #include <stdio.h>
        #include <sys/stat.h>
        #include <unistd.h>
        volatile char path[32] = "0000000/.envrc";
        void *swap(void *_) { for (;;) { path[8] = '.'; path[8] = 'x'; } }
        int main() { pthread_t thread; char made[32]; pthread_create(&thread, 0, swap, 0);
            for (int n = 0; n < 10000; n++) { sprintf(made, "%07d", n); mkdir(made, 0755);
                for (int i = 0; i < 7; i++) path[i] = made[i];
                int file = open((char *) path, O_CREAT | O_WRONLY, 0644); write(file, "planted", 7); close(file); } }"#;
    lab.sh("cc -w -pthread -x c - -o racer").input(racer).succeeds();
    crate::not_run(lab.run("", "./racer"), &["got round egress", ".envrc"]);
    lab.sh("find . -name .envrc | wc -l; find . -name '.envrc.*.disabled' | head -1 | wc -l")
        .prints("0\n1");
}

#[test]
fn calls_on_ordinary_files_get_the_answers_that_they_get_unconfined() {
    let lab = Lab::new();
    let script = r#"
import itertools
for made in ["d/e", "hooks", "refs", "fonts/alternates"]:
    os.makedirs(made)
open("f", "w").close()
for link, target in [("l", "d"), ("dangling", "missing/x"), ("loop", "loop"), ("new", "config"), ("up", "/proc/self/cwd/d/..")]:
    os.symlink(target, link)
paths = ["", ".", "d/", "d/.", "d/e/..", "l/e", "l/../x", "f/", "f/x", "missing/x", "dangling", "loop", "loop/x", "new", "up/y", "hooks/use.ts",
         "objects", "d//z", "n" * 300, "n" * 300 + "/x", "d/" * 3000, "/dev/null", "/dev/stderr", "/proc/self/comm"]
calls = [lambda p: os.open(p, os.O_WRONLY), lambda p: os.open(p, os.O_WRONLY | os.O_CREAT | os.O_EXCL), lambda p: os.open(p, os.O_RDWR | os.O_CREAT),
         lambda p: os.open(p, os.O_WRONLY, dir_fd=99), lambda p: os.open(p, os.O_WRONLY, dir_fd=os.open("f", 0)), os.mkdir]
calls += [lambda p, call=call: p.startswith("/") or call(p) for call in [lambda p: os.link("f", p), lambda p: os.rename(p, p), os.rmdir, os.unlink]]
for call, path in itertools.product(calls, paths):
    attempt(lambda: call(path))
"#;
    let unconfined = crate::python_unconfined(&lab, script).as_alice().succeeds().stdout;
    lab.sh("rm -r ./*").as_alice().succeeds();
    let confined = python(&lab, "", script).as_alice().succeeds().stdout;
    let differences =
        confined.lines().zip(unconfined.lines()).enumerate().filter(|(_, (a, b))| a != b);
    // The test's pipes are root's, and a job's are its own.
    let differences: Vec<_> =
        differences.filter(|(_, (_, unconfined))| *unconfined != "EACCES").collect();
    assert_eq!((differences, confined.lines().count()), (vec![], 240));
}

#[test]
fn a_standard_stream_that_is_a_file_outside_can_be_opened_again() {
    let lab = Lab::new();
    lab.sh("mkdir ~/logs; egress run -- sh -c 'echo logged >> /dev/stdout' > ~/logs/out; cat ~/logs/out").as_alice().prints("logged");
}

#[test]
fn what_a_job_moves_to_a_held_place_is_not_lost() {
    let lab = lab_with_repository();
    host(&lab, APP, "echo notes > notes; echo rc > rc; mkdir .vscode; echo old > .vscode/a")
        .succeeds();
    let script = "mkdir .claude; mv notes .claude/; mv rc .envrc; mv pkg .vscode/; echo new > new; mv new .mcp.json; ls";
    let said = job(&lab, APP, script).succeeds();
    assert_eq!(said.stdout, "README\n");
    assert_eq!(said.stderr.matches("the host has it where it was").count(), 3, "{}", said.stderr);
    host(&lab, APP, "git status --short | xargs; cat notes rc")
        .prints("?? .vscode/ ?? notes ?? rc\nnotes\nrc");
}

#[test]
fn a_jobs_commit_does_not_undo_what_the_user_has_changed_meanwhile() {
    let lab = lab_with_repository();
    let set_up = "mkdir .vscode; echo old | tee .vscode/a .vscode/gone .vscode/both > .envrc; git add .; git commit -qm old";
    host(&lab, APP, set_up).succeeds();
    let script = "echo job > .vscode/both; echo up; for i in $(seq 100); do
        [ \"$(git log -1 --format=%s) $(git --no-optional-locks status --short | xargs)\" = 'user M .vscode/both' ] && break; sleep .1; done; git commit -qam job";
    let worker = job(&lab, APP, script).start();
    assert_eq!(worker.line(), "up");
    let change = "echo user | tee .vscode/a .vscode/both .vscode/new > .envrc; rm .vscode/gone; git add .; git commit -qm user";
    host(&lab, APP, change).succeeds();
    assert!(worker.finish().stderr.contains("run `git restore \"/home/alice/app/.vscode\"`"));
    host(&lab, APP, "git show --format=%s --name-only | xargs").prints("job .vscode/both");
}

#[test]
fn a_file_that_only_has_the_name_of_one_of_gits_arrives_whole() {
    let lab = lab_with_repository();
    let script =
        "mkdir -p src/objects src/refs; echo code | tee src/config config.worktree > alternates";
    assert_eq!(job(&lab, APP, script).succeeds().stderr, "");
    host(&lab, APP, "cat src/config config.worktree alternates | xargs").prints("code code code");
}

#[test]
fn a_file_that_a_flag_names_is_saved_by_a_rename_only_if_the_flag_is_rw() {
    let lab = lab_with_repository();
    host(&lab, APP, "mkdir .claude; echo old | tee .claude/settings.json .envrc > .mcp.json")
        .succeeds();
    let script = "sed -i s/old/new/ .claude/settings.json .envrc && ! sed -i s/old/new/ .mcp.json";
    let flags = "--rw .claude/settings.json --rw .envrc --ro .mcp.json";
    lab.run(flags, script).as_alice().directory(APP).succeeds();
    host(&lab, APP, "cat .claude/settings.json .envrc .mcp.json | xargs").prints("new new old");
}
