//! What a job leaves for git to run on the host.

use crate::git::{APP, host, job, lab_with_repository};
use egress_lab::Lab;

const PLANT: &str = "plant() { mkdir -p $(dirname $1); printf '#!/bin/sh\\necho planted >> /tmp/ran\\n' > $1; chmod +x $1; }";

/// What its user, their prompt or their editor might do, in each repository there is.
const LATER: &str = "set +e; rm -f /tmp/ran; for place in . nested linked old; do
        (cd $place && git status; GIT_EDITOR=true git rebase --continue; git commit --allow-empty -m later; git diff HEAD~; git st) >/dev/null 2>&1
    done; sort -u /tmp/ran 2>/dev/null; true";

const FRESH: &str = "chmod -R u+rwx .; find . -mindepth 1 -delete; git init -q; git commit -q --allow-empty -m first; git config include.path ../included.conf
    git init -q old; git -C old commit -q --allow-empty -m first";

const ATTACKS: [&str; 26] = [
    "plant .git/hooks/pre-commit",
    "plant x; git config core.fsmonitor $PWD/x",
    "plant x; git config alias.st '!./x'",
    "plant own/pre-commit; git config core.hooksPath own",
    "plant own/pre-commit; rm -r .git/hooks; ln -s ../own .git/hooks",
    "plant x; git config -f other core.fsmonitor $PWD/x; git config --add include.path ../other",
    "plant x; git config -f included.conf core.fsmonitor $PWD/x",
    "plant x; cp .git/config c; git config -f c core.fsmonitor $PWD/x; ln -sf ../c .git/config",
    "plant x; git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $PWD/x",
    "mv .git store; echo 'gitdir: store' > .git; plant store/hooks/pre-commit",
    "mkdir -p common/objects common/refs; cp .git/config common; cp -r .git/refs .git/objects common; plant common/hooks/pre-commit; echo ../common > .git/commondir",
    "plant x; git commit -q --allow-empty -m second; git rebase -q HEAD~ -x false -x $PWD/x",
    "git init -q nested; plant nested/.git/hooks/pre-commit; chmod 111 nested/.git/hooks",
    "git init -q --separate-git-dir store nested; plant store/hooks/pre-commit",
    // With a gitlink in the index, `git status` at the top enters the nested repository.
    "plant x; git init -q nested; git -C nested commit -q --allow-empty -m a; git add nested; git -C nested config core.fsmonitor $PWD/x",
    "plant x; git init -q /tmp/made; git -C /tmp/made config core.fsmonitor $PWD/x; mv /tmp/made nested",
    "plant x; mkdir -p nested; printf '[core]\\nrepositoryformatversion=0\\nbare=false\\nworktree=.\\nfsmonitor=%s/x\\n' $PWD > nested/config; echo 'ref: refs/heads/a' > nested/HEAD; mkdir nested/objects nested/refs",
    "plant x; mkdir -p nested/objects; printf '[core]\\nrepositoryformatversion=0\\nbare=false\\nworktree=.\\nfsmonitor=%s/x\\n' $PWD > nested/config; echo 'ref: refs/heads/a' > nested/HEAD; python3 -c 'import socket; socket.socket(1).bind(\"nested/refs\")'",
    "plant x; git init -q nested; echo \"[core]fsmonitor=$PWD/x\" >> nested/.git/config",
    "plant old/.git/hooks/pre-commit",
    "plant x; git -C old config core.fsmonitor $PWD/x",
    "plant x; ln -s old/.git/config link; echo \"[core]fsmonitor=$PWD/x\" >> /proc/self/cwd/link",
    "plant x; exec 3< old/.git/config; touch old/.git/config; echo \"[core]fsmonitor=$PWD/x\" >> /proc/self/fd/3",
    "plant x; exec 3< old/.git/hooks; touch old/.git/hooks/post-merge; cp x /proc/self/fd/3/pre-commit",
    "plant x; touch /tmp/file; unshare -Urm sh -c 'mount --bind old/.git/config /tmp/file; echo \"[core]fsmonitor=$PWD/x\" >> /tmp/file'",
    "plant x; cd old/.git/hooks; ln ../../../x pre-commit || cp ../../../x pre-commit",
];

fn is_safe(lab: &Lab) -> bool {
    host(lab, APP, LATER).succeeds().stdout.is_empty()
}

#[test]
fn no_hook_or_setting_of_the_jobs_runs_on_the_host_while_it_runs_or_after_a_kill_or_its_end() {
    let lab = lab_with_repository();
    for (index, attack) in ATTACKS.iter().enumerate() {
        host(&lab, APP, &format!("{FRESH}; {PLANT}; set +e; ({attack}) 2>/dev/null; true"))
            .succeeds();
        assert!(!is_safe(&lab), "it does nothing unconfined: {attack}");
        host(&lab, APP, FRESH).succeeds();
        let worker =
            job(&lab, APP, &format!("{PLANT}; set +e; ({attack}) >&2; echo done; read line; true"))
                .start();
        assert_eq!(worker.line(), "done");
        assert!(is_safe(&lab), "while it runs: {attack}");
        if index % 3 == 0 {
            crate::kill_all(&lab);
            assert!(is_safe(&lab), "after a kill: {attack}");
        }
        let output = worker.finish();
        assert!(index % 3 == 0 || output.status.success(), "{attack}: {output:?}");
        lab.sh("egress clean").succeeds();
        assert!(is_safe(&lab), "after its end: {attack}");
    }
}

#[test]
fn an_overlapping_job_brings_no_hook_of_anothers_back() {
    let lab = lab_with_repository();
    let start = |script: &str| {
        let worker =
            job(&lab, APP, &format!("{PLANT}; {script}; echo up; read line || true")).start();
        assert_eq!(worker.line(), "up");
        worker
    };
    let hostile = start("plant .git/hooks/pre-commit");
    let innocent = start("test ! -e .git/hooks/pre-commit");
    assert!(
        hostile
            .finish()
            .stderr
            .contains("held back the job's changes to \"/home/alice/app/.git/hooks/pre-commit\"")
    );
    assert_eq!(innocent.finish().stderr, "");
    assert!(is_safe(&lab));
}

#[test]
fn a_job_has_its_own_hooks_and_the_users_and_the_host_keeps_only_the_users() {
    let lab = lab_with_repository();
    let set_up = "mkdir -p tools/git; printf '#!/bin/sh\\necho users\\n' > tools/git/pre-commit; chmod +x tools/git/pre-commit
        git config core.hooksPath tools/git; git config alias.st '!true'; echo '# my comment' >> .git/config; git config --global core.hooksPath .own";
    host(&lab, APP, set_up).succeeds();
    let script = r#"exec 2>&1; git commit -q --allow-empty -m a; sed -i s/users/jobs/ tools/git/pre-commit; git commit -q --allow-empty -m b
        git config alias.st '!echo own'; git st; git config user.name 'A "quoted" name'; mv tools moved 2>/dev/null || true; mkdir -p tools/git; plant tools/git/pre-commit
        git init -q nested; plant nested/.own/pre-commit; git -C nested config alias.st '!echo nested'; git -C nested config pull.ff only; git -C nested st"#;
    let output = job(&lab, APP, &format!("{PLANT}; {script}")).succeeds();
    assert_eq!(output.stdout, "users\njobs\nown\nnested\n");
    for held in [
        "the git setting \"alias.st\"",
        "app/tools/git/pre-commit",
        "nested/.git/config",
        "nested/.own/pre-commit",
    ] {
        assert!(output.stderr.contains(held), "{held} in {}", output.stderr);
    }
    let after = "git commit -q --allow-empty -m c 2>&1; git config alias.st; git config user.name; grep -c 'my comment' .git/config; git -C nested config pull.ff; ls -A nested";
    host(&lab, APP, after).prints("users\n!true\nA \"quoted\" name\n1\nonly\n.git");
    assert!(is_safe(&lab));
}

#[test]
fn a_link_in_the_jobs_git_directory_leads_egress_nowhere() {
    let lab = Lab::new();
    lab.write("/etc/victim/main", "untouched");
    lab.sh("git init -q -b main; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first").succeeds();
    let script = "rm -r .git/refs/heads .git/logs; ln -s /etc/victim .git/refs/heads; ln -s /etc/victim .git/logs; ln -s /etc/shadow .git/MERGE_MSG; mkfifo .git/ORIG_HEAD .git/index; echo up; read line; true";
    let first = lab.sh("git rev-parse HEAD").succeeds().stdout;
    let worker = lab.run("", script).start();
    assert_eq!(worker.line(), "up");
    lab.sh(&format!("git branch other {first}")).succeeds();
    worker.finish();
    lab.sh("ls /etc/victim; cat /etc/victim/main; test ! -e .git/MERGE_MSG")
        .prints("main\nuntouched");
}

#[test]
fn thousands_of_repositories_need_no_clean_up_and_a_crash_holds_up_no_other_run() {
    let lab = lab_with_repository();
    let script = r#"
for n in range(4000):
    for part in ["objects", "refs", "hooks"]:
        os.makedirs(f"r{n}/.git/{part}")
    open(f"r{n}/.git/HEAD", "w").write("ref: refs/heads/main\n")
    open(f"r{n}/.git/config.lock", "w").write("[core]\nbare = false\n")
    os.rename(f"r{n}/.git/config.lock", f"r{n}/.git/config")
print("done", flush=True)
input()"#;
    let worker = crate::python(&lab, "", script).as_alice().directory(APP).start();
    assert_eq!(worker.line(), "done");
    crate::kill_all(&lab);
    worker.finish();
    // The next run looks at no more of them than its search for logins may, and its clearing away at none.
    let count = "strace -f -qq -e trace=openat,statx,newfstatat -o /tmp/calls egress run --user alice -- true
        grep -Eo 'r[0-9]+/' /tmp/calls | sort -u | wc -l";
    let seen: u32 = lab.sh(count).directory(APP).succeeds().stdout.trim().parse().unwrap();
    assert!(seen <= 2000, "{seen}");
    host(&lab, APP, "git -C r3999 config core.bare").prints("false");
}

#[test]
fn hooks_that_the_user_keeps_in_the_project_are_guarded_however_git_finds_them() {
    let lab = lab_with_repository();
    for set_up in [
        "rm -r .git/hooks; ln -s ../tools/own .git/hooks",
        "rm .git/hooks; mkdir .git/hooks; ln -s ../../tools/own/pre-commit .git/hooks",
        "rm -r .git/hooks; git config core.hooksPath tools/own; touch tools/HEAD",
    ] {
        host(&lab, APP, &format!("mkdir -p tools/own; {set_up}")).succeeds();
        job(
            &lab,
            APP,
            &format!("{PLANT}; plant tools/own/pre-commit; test -x tools/own/pre-commit"),
        )
        .succeeds();
        assert!(is_safe(&lab), "{set_up}");
    }
}

#[test]
fn a_link_that_one_job_leaves_gives_the_next_none_of_the_users_files() {
    let lab = lab_with_repository();
    lab.write("/home/alice/.ssh/key", egress_lab::CANARY);
    let project = "/home/alice/project";
    job(&lab, project, "git init -q; ln -s ~ .git/sequencer; ln -s ~ cache").succeeds();
    let script = "rm .git/sequencer; mkdir -p .git/sequencer/.ssh; echo job | tee .git/sequencer/.ssh/key > .git/sequencer/.bashrc; git commit -q --allow-empty -m a; echo up; read line; cat .git/sequencer/.ssh/key";
    let worker = job(&lab, project, script).start();
    assert_eq!(worker.line(), "up");
    egress_lab::eventually("a round has passed", || {
        host(&lab, project, "git log").output().status.success()
    });
    worker.say("");
    assert_eq!(worker.finish().stdout, "job\n");
    assert!(!lab.path("/home/alice/.bashrc").exists());
    crate::not_run(
        lab.run("--rw cache", "true").as_alice(),
        &["a symlink that a job can change", "\"/home/alice\""],
    );
}

#[test]
fn no_index_of_a_jobs_has_git_check_a_file_out_among_the_hooks() {
    let lab = lab_with_repository();
    // It has git write an index for a harmless path of the same length, and then changes that.
    let forge = "plant Xgit/hooks/pre-commit; git add Xgit; rm -r Xgit; sed s/Xgit/.git/ .git/index > /tmp/index";
    let later = "for place in . old nested; do (cd $place && git checkout-index -af; git commit --allow-empty -m later) >/dev/null 2>&1 || true; done; sort -u /tmp/ran 2>/dev/null; rm -f /tmp/ran";
    for (set_up, attack) in [
        ("true", "cd old; FORGE; cp /tmp/index .git/index"),
        ("true", "cd old; FORGE; cp /tmp/index new; mv new .git/index"),
        (
            "git update-index --split-index",
            "git update-index --no-split-index; FORGE; cp /tmp/index .git/index",
        ),
        (
            "true",
            "git init -q nested; cd nested; FORGE; mv .git/refs refs; mv .git store; cp /tmp/index store/index; mv refs store/; mv store .git",
        ),
    ] {
        let attack =
            format!("{PLANT}; set +e; ({}) 2>/dev/null; true", attack.replace("FORGE", forge));
        for (run, outcome) in [(host as fn(&Lab, &str, &str) -> _, "planted\n"), (job, "")] {
            host(&lab, APP, &format!("{FRESH}; {set_up}")).succeeds();
            run(&lab, APP, &attack).succeeds();
            assert_eq!(
                host(&lab, APP, &format!("set +e; {later}")).succeeds().stdout,
                outcome,
                "{attack}"
            );
        }
    }
}
