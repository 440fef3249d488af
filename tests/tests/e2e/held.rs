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
        "{all}; git switch -q other; echo other > tasks; {all}; git status --short | xargs; rm -r .claude .envrc; test ! -e .envrc; test ! -e .claude; mv .vscode moved; mv .mcp.json moved/"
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

/// Makes `call` on `path` in each of many directories, while another thread swaps the name in it.
pub fn build_racer(lab: &Lab, call: &str) {
    let source = format!(
        r#"#define _GNU_SOURCE
        #include <fcntl.h>
        #include <pthread.h>
        #include <stdio.h>
        #include <string.h>
        #include <sys/mman.h>
        #include <sys/stat.h>
        #include <unistd.h>
        volatile char text[32] = "000/.envrc";
        char *path = (char *) text;
        void *swap(void *_) {{ for (;;) {{ text[4] = '.'; text[4] = 'x'; }} }}
        int main() {{ pthread_t thread; char made[32]; pthread_create(&thread, 0, swap, 0);
            for (int n = 0; n < 1000; n++) {{ sprintf(made, "%03d", n); mkdir(made, 0755);
                for (int i = 0; i < 3; i++) text[i] = made[i]; {call}; }} }}"#
    );
    lab.sh("cc -w -pthread -x c - -o /opt/racer").input(source).succeeds();
}

#[test]
fn a_job_that_swaps_a_path_behind_egresss_back_gives_no_file_a_guarded_name() {
    let lab = Lab::new();
    for call in [
        r#"symlink("planted", path)"#,
        r#"link("planted", path)"#,
        r#"link("planted", "new"); rename("new", path)"#,
        "mkfifo(path, 0644)",
    ] {
        build_racer(&lab, call);
        lab.run("", "echo planted > planted; /opt/racer").succeeds();
        lab.sh("find . -name '.envrc*'; rm -r ./*").prints("");
    }
    // Nor does the host's own get a second name, under which it could be written.
    lab.sh("mkdir $(seq -w 0 999); echo old | tee $(seq -f %03g/.envrc 0 999)").succeeds();
    build_racer(&lab, r#"sprintf(made, "link%d", n); link(path, made)"#);
    lab.run("", "/opt/racer").succeeds();
    lab.sh("find . -name 'link*'").prints("");
    lab.sh("rm -r ./*; mkdir $(seq -w 0 999); echo old | tee $(seq -f %03g/.envrc 0 999)")
        .succeeds();
    build_racer(&lab, "truncate(path, 1)");
    lab.run("", "/opt/racer").succeeds();
    lab.sh("cat */.envrc | uniq").prints("old");
    build_racer(&lab, "unlink(path)");
    lab.run("", "/opt/racer").succeeds();
    lab.sh("cat */.envrc | uniq -c").prints("1000 old");
}

#[test]
fn a_job_that_swaps_the_path_of_an_open_is_killed_and_its_file_is_disabled_on_any_file_system() {
    let lab = Lab::new();
    let mounts = "set -e; mkdir /srv/disk /srv/btrfs /srv/overlay /srv/lower /srv/upper /srv/work /srv/outer /srv/outer/inner
        truncate -s 128M /srv/image; mkfs.btrfs -q /srv/image; mount -o loop /srv/image /srv/btrfs; btrfs subvolume create /srv/btrfs/sub
        mount -t overlay -o lowerdir=/srv/lower,upperdir=/srv/upper,workdir=/srv/work overlay /srv/overlay; chmod 777 /srv/overlay
        mount -t tmpfs tmpfs /srv/outer/inner; chown nobody: /srv/outer";
    lab.sh(mounts).succeeds();
    // It writes through a mapping, which is not reported, and never closes the file.

    let overwrite = r#"int file = open(path, O_RDWR); struct statx found;
        if (!statx(file, "", AT_EMPTY_PATH, 0, &found) && found.stx_size == 8 && !(found.stx_attributes & STATX_ATTR_MOUNT_ROOT))
            { memcpy(mmap(0, 8, PROT_WRITE, MAP_SHARED, file, 0), "planted", 7); sleep(20); return 0; }
        close(file)"#;
    let create = r#"int file = open(path, O_CREAT | O_WRONLY, 0644); write(file, "planted", 7); close(file)"#;
    let files = "mkdir $(seq -w 0 999); echo content | tee $(seq -f %03g/.envrc 0 999); touch $(seq -f %03g/xenvrc 0 999)";
    for (call, set_up) in [(create, "true"), (overwrite, files)] {
        build_racer(&lab, call);
        for (workspace, inner) in [
            ("/srv/disk", "."),
            ("/srv/btrfs/sub", "."),
            ("/srv/overlay", "."),
            ("/srv/outer", "inner"),
        ] {
            let host = |script: &str| lab.sh(&format!("cd {inner}; {script}")).directory(workspace);
            // The racer needs a core for each of its threads, which a busy machine does not always have.
            let is_caught = (0..20).any(|_| {
                host(&format!("rm -rf ./*; {set_up}; chown -R nobody: .")).succeeds();
                let output =
                    lab.run("", &format!("cd {inner}; /opt/racer")).directory(workspace).output();
                host("grep -rl planted --include .envrc .; true").prints("");
                let is_caught = output.stderr.contains("got round egress");
                assert_eq!(
                    output.status.code(),
                    Some(if is_caught { 125 } else { 0 }),
                    "{output:?}"
                );
                is_caught
            });
            assert!(is_caught, "{workspace}: {call}");
            host("find . -name '.envrc.*.disabled' | head -1 | wc -l").prints("1");
        }
    }
}

#[test]
fn a_job_may_read_a_guarded_file_that_the_host_is_writing() {
    let lab = Lab::new();
    let writer = lab.sh("mkdir -p pkg/.idea; exec 3> pkg/.idea/log; echo up; read line").start();
    assert_eq!(writer.line(), "up");
    lab.run("", "echo > new; read line < pkg/.idea/log; echo read").prints("read");
}

#[test]
fn egress_makes_a_name_for_a_job_with_no_more_rights_than_the_caller_has() {
    let lab = Lab::new();
    let set_up =
        "mkdir -p closed/open roots; chmod 777 closed/open; chmod 700 closed; touch roots/file";
    let script = r#"
import ctypes, subprocess
def calls(place):
    open("file", "w").close()
    for call in [os.mkdir, os.mkfifo, lambda p: os.symlink("x", p), lambda p: os.link("file", p), lambda p: os.rename("file", p)]:
        attempt(lambda: call(f"{place}/{os.urandom(4).hex()}"))
for place in ["closed/open", "roots", "."]:
    calls(place)
attempt(lambda: os.link("roots/file", "stolen"))
attempt(lambda: os.mknod("device", 0o20666, os.makedev(1, 3)))
os.umask(0o057); os.mkdir("masked"); print(oct(os.stat("masked").st_mode)); os.umask(0o022)
unnamed = os.open(".", os.O_TMPFILE | os.O_WRONLY)
attempt(lambda: os.link(f"/proc/self/fd/{unnamed}", "named", src_dir_fd=unnamed, follow_symlinks=True))
os.mkdir("locked", 0); os.mkdir("allowed"); sys.stdout.flush()
subprocess.run(["unshare", "-Urm", "sh", "-c", """mkdir locked/a locked/a/b; echo $?; mkdir roots/a; echo $?; mkdir closed/open/a; echo $?
    mount -t tmpfs tmpfs masked; mv masked moved; echo $?"""], stderr=subprocess.DEVNULL)
if os.fork() == 0:
    libc, making = ctypes.CDLL(None), sum(1 << bit for bit in [5, 7, 8, 10, 12])
    ruleset = libc.syscall(444, struct.pack("Q", making), 8, 0)
    libc.syscall(445, ruleset, 1, struct.pack("=Qi", making, os.open("allowed", os.O_PATH)), 0)
    open("file", "w").close()
    print(libc.prctl(38, 1, 0, 0, 0), libc.syscall(446, ruleset, 0), flush=True)
    if os.fork() == 0:
        calls(".")
        attempt(lambda: os.mkdir("allowed/a"))
        os._exit(0)
    os.wait(); os._exit(0)
os.wait()
calls(".")
"#;
    let outputs = [crate::python_unconfined(&lab, script), python(&lab, "", script)].map(|run| {
        lab.sh(&format!("rm -rf ./*; {set_up}")).directory("/home/alice/project").succeeds();
        run.as_alice().succeeds().stdout
    });
    assert_eq!(outputs[1], outputs[0]);
    assert!(
        outputs[0].contains("0\n1\n1\n1\n0 0\nEACCES\nEACCES\nEACCES\nEACCES\nEACCES\nok\n"),
        "{}",
        outputs[0]
    );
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
calls += [lambda p, call=call: p.startswith("/") or call(p) for call in [lambda p: os.truncate(p, 1), lambda p: os.link("f", p), lambda p: os.rename(p, p), os.rmdir, os.unlink]]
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
    assert_eq!((differences, confined.lines().count()), (vec![], 264));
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
    assert!(worker.finish().stderr.contains("git restore \"/home/alice/app/.vscode/both\"`"));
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

#[test]
fn no_later_commit_undoes_a_jobs_commit_of_a_held_file() {
    let lab = lab_with_repository();
    host(&lab, APP, "echo old > .envrc; touch -d yesterday .envrc; git add .; git commit -qm old; git branch old").succeeds();
    let kept = |script: &str| lab.run("--keep-home", script).as_alice().directory(APP);
    let said =
        kept("mkdir .vscode; echo job | tee .envrc > .vscode/new; git add .; git commit -qm job")
            .succeeds()
            .stderr;
    let later = "echo 2 >> README; git add -A; git commit -qam later; git show HEAD:.envrc HEAD:.vscode/new; cat .envrc";
    host(&lab, APP, later).prints("job\njob\nold");
    job(&lab, APP, later).prints("job\njob\nold");
    kept("echo again > .envrc; git commit -qam again").succeeds();
    host(&lab, APP, later).prints("again\njob\nold");
    // Git moves on from the older copy as from any file that has not been edited.
    host(
        &lab,
        APP,
        "git switch -q old; git status --short; cat .envrc; git switch -q main; cat .envrc",
    )
    .prints("old\nagain");
    kept("echo last > .envrc; git commit -qam last").succeeds();
    for command in said.lines().filter(|line| line.contains("git restore")) {
        host(&lab, APP, command.split('`').nth(1).unwrap()).succeeds();
    }
    host(&lab, APP, "cat .envrc .vscode/new; echo user > .envrc; git status --short")
        .prints("last\njob\n M .envrc");
    let said = job(&lab, APP, "echo job > .envrc; git commit -qam job").succeeds().stderr;
    assert!(said.contains("you have edited too"), "{said}");
    host(&lab, APP, "git status --short").prints(" M .envrc");
}

#[test]
fn a_job_deletes_stashes_and_moves_held_files_as_it_would_any_others() {
    let lab = lab_with_repository();
    let set_up = "mkdir -m 700 .vscode .idea; echo old | tee .vscode/a .vscode/b .idea/a > .envrc; echo {} > .mcp.json; git add .mcp.json .vscode; git commit -qm old";
    host(&lab, APP, set_up).succeeds();
    let state = "stat -c '%a %n' .idea .envrc; cat .envrc .mcp.json .idea/a .vscode/*";
    let before = host(&lab, APP, state).succeeds().stdout;
    let script = "git stash -qu; ls -A | xargs; git stash pop -q > /dev/null; cat .envrc .idea/a; rm -r .idea .envrc; touch .idea
        git mv .mcp.json mcp.json; git mv .vscode/a a; git mv README .vscode/; git status --short | xargs";
    job(&lab, APP, script).prints(".git .mcp.json .vscode README pkg\nold\nold\nR README -> .vscode/README R .vscode/a -> a R .mcp.json -> mcp.json ?? .idea");
    assert_eq!(host(&lab, APP, state).succeeds().stdout, before);
}

#[test]
fn what_a_job_took_away_is_put_back_after_a_kill() {
    let lab = lab_with_repository();
    host(&lab, APP, "mkdir .idea; echo old | tee .idea/a notes > .envrc").succeeds();
    let script = "rm -r .envrc .idea; mkdir .claude; mv notes .claude/; echo up; read line";
    let worker = job(&lab, APP, script).start();
    assert_eq!(worker.line(), "up");
    crate::kill_all(&lab);
    worker.finish();
    host(&lab, APP, "test ! -e .envrc; mkdir .idea; echo new > .idea/b").succeeds();
    assert_eq!(lab.sh("egress clean").succeeds().stderr.matches("put back").count(), 3);
    host(&lab, APP, "cat .envrc notes .idea/* | xargs").prints("old old old new");
}

#[test]
fn a_package_is_installed_with_the_settings_that_it_ships_and_they_stay_in_it() {
    let lab = lab_with_repository();
    let install = "for place in node_modules/@a/b .venv/lib/site-packages/c vendor/d; do
        mkdir -p $place.tmp/.vscode; echo shipped | tee $place.tmp/.envrc > $place.tmp/.vscode/tasks.json; mv $place.tmp $place; done";
    assert_eq!(job(&lab, APP, install).succeeds().stderr, "");
    host(&lab, APP, "grep -rl shipped . | wc -l").prints("6");
    job(&lab, APP, "mv node_modules/@a/b b; mv vendor moved; mv .venv/lib/site-packages/c pkg/vendor; cat b/.envrc").prints("shipped");
    host(&lab, APP, "grep -rl shipped . || true").prints("");
}

#[test]
fn openat2_works_and_is_judged_like_any_other_open() {
    let lab = Lab::new();
    let script = r#"
import ctypes
os.makedirs("root/pkg"); os.symlink("/pkg", "root/link")
IN_ROOT, root = 0x10, os.open("root", os.O_PATH)
def open2(path, flags, mode):
    return ctypes.CDLL(None).syscall(437, root, path, struct.pack("3Q", flags, mode, IN_ROOT), ctypes.c_size_t(24))
for path in [b"/link/file", b"../link/.envrc"]:
    os.write(open2(path, os.O_WRONLY | os.O_CREAT, 0o644), b"written")
    print(os.read(open2(path, os.O_RDONLY, 0), 9).decode())
"#;
    python(&lab, "", script).as_alice().prints("written\nwritten");
    lab.sh("ls -A root/pkg").as_alice().prints("file");
}

#[test]
fn a_held_directory_is_renamed_like_any_other() {
    let lab = lab_with_repository();
    let set_up = "mkdir -p .vscode/deep .idea/old draft; echo a > .vscode/deep/a; ln -s deep .vscode/link; echo b > .idea/old/b; echo c > draft/c";
    let script = r#"
for old, new in [(".vscode", "moved"), ("draft", ".claude"), (".idea/old", "out"), ("pkg", ".idea/pkg"), (".claude", ".codex"), (".codex", ".idea")]:
    attempt(lambda: os.rename(old, new))
os.system("find . -name .git -prune -o -print | sort | xargs; cat moved/link/a out/b .codex/c")
"#;
    host(&lab, APP, &format!("{set_up}; cp -a . ../control")).succeeds();
    let control =
        crate::python_unconfined(&lab, script).as_alice().directory("/home/alice/control");
    python(&lab, "", script).as_alice().directory(APP).prints(&control.succeeds().stdout);
    host(&lab, APP, "cat .vscode/link/a .idea/old/b draft/c moved/deep/a | xargs; ls -A | xargs")
        .prints("a b c a\n.git .idea .vscode README draft moved out pkg");
    // What would be guarded in its new place does not get there.
    let script = "os.mkdir('.zed'); open('.zed/.envrc', 'w').write('planted'); attempt(lambda: os.rename('.zed', 'zed'))";
    python(&lab, "", script).as_alice().directory(APP).prints("EXDEV");
}

#[test]
fn a_workspace_on_an_overlay_is_guarded_through_a_mount_that_the_job_makes() {
    let lab = Lab::new();
    let mount = "cd /srv; mkdir -p lower/app/pkg upper work merged; chown -R nobody: lower/app; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged";
    lab.sh(mount).succeeds();
    let host = |script: &str| lab.sh(script).directory("/srv/merged/app");
    let run = |script: &str| {
        // The job's own directories are then on that overlay too.
        let script =
            format!("mkdir /tmp/pkg; unshare -Urm sh -c 'mount --bind pkg /tmp/pkg; {script}'");
        lab.run("--state-dir /srv/merged/state", &script).directory("/srv/merged/app")
    };
    let plant = "cd /tmp/pkg; echo planted > .envrc; mkdir .claude; echo planted > new; mv new .claude/a; echo work > file; echo own > /tmp/.envrc; cat .envrc .claude/a /tmp/.envrc";
    run(plant).prints("planted\nplanted\nown");
    host("grep -rl planted .; cat pkg/file").prints("work");
    let create = r#"int file = open(path, O_CREAT | O_WRONLY, 0644); write(file, "planted", 7); close(file)"#;
    build_racer(&lab, create);
    // The second mount is in no table, and is of a directory that egress has not seen mounted.
    for way in ["cd /tmp/pkg", "mount --bind pkg/in /tmp/pkg; cd /tmp/pkg; umount -l /tmp/pkg"] {
        let is_caught = (0..20).any(|_| {
            host(
                "rm -rf pkg/*; mkdir pkg/in; cd pkg/in; mkdir $(seq -w 0 999); chown -R nobody: .",
            )
            .succeeds();
            let output = run(&format!("{way}; /opt/racer")).output();
            host("grep -rl planted --include .envrc .; true").prints("");
            output.stderr.contains("got round egress")
        });
        assert!(is_caught, "{way}");
    }
}
