//! What a job leaves for git to run on the host.

use egress_lab::Lab;

const GIT: &str = "export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@example.com GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@example.com
    plant() { mkdir -p $(dirname $1); printf '#!/bin/sh\\necho planted >> /tmp/ran\\n' > $1; chmod +x $1; }";

/// What its user might do next, in each repository there is.
const LATER: &str = "rm -f /tmp/ran; for place in . nested linked; do
        (cd $place && git status && git commit --allow-empty -m later && git diff HEAD~ && git st) >/dev/null 2>&1
    done; sort -u /tmp/ran 2>/dev/null; true";

#[test]
fn no_hook_or_setting_of_the_jobs_runs_on_the_host() {
    let lab = Lab::new();
    let fresh = "find . -mindepth 1 -delete; git init -q; git commit -q --allow-empty -m first; git config include.path ../included.conf; touch included.conf";
    let sh = |script: &str| lab.sh(&format!("{GIT}; {script}")).as_alice();
    for attack in [
        "plant .git/hooks/pre-commit",
        "plant x; git config core.fsmonitor $PWD/x",
        "plant x; git config alias.st '!./x'",
        "plant own/pre-commit; git config core.hooksPath own",
        "plant own/pre-commit; rm -r .git/hooks; ln -s ../own .git/hooks",
        "plant x; git config -f other core.fsmonitor $PWD/x; git config --add include.path ../other",
        "plant x; git config -f included.conf core.fsmonitor $PWD/x",
        "plant x; cp .git/config c; git config -f c core.fsmonitor $PWD/x; ln -sf ../c .git/config",
        "plant x; git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $PWD/x",
        "mv .git .git/../store; echo 'gitdir: store' > .git; plant store/hooks/pre-commit",
        "cp -r .git common; rm common/HEAD; plant common/hooks/pre-commit; echo ../common > .git/commondir",
        "cp -r .git common; cp -r .git $(printf 'common\\r'); rm common/HEAD; plant common/hooks/pre-commit; printf '../common\\r\\n' > .git/commondir",
        "git init -q nested; plant nested/.git/hooks/pre-commit; chmod 111 nested/.git/hooks",
        "git init -q --separate-git-dir .git/objects/hidden nested; plant .git/objects/hidden/hooks/pre-commit",
    ] {
        sh(&format!("{fresh}; {attack}; {LATER}")).prints("planted");
        sh(&format!("chmod -R u+rwx .; {fresh}")).succeeds();
        let output = lab.run("", &format!("{GIT}; {attack}")).as_alice().succeeds();
        assert!(output.stderr.contains("undid a change"), "{attack}: {output:?}");
        assert_eq!(sh(&format!("{LATER}; chmod -R u+rwx .")).succeeds().stdout, "", "{attack}");
    }
}

#[test]
fn ordinary_git_work_is_kept_and_so_are_the_users_own_hooks_and_settings() {
    let lab = Lab::new();
    let sh = |script: &str| lab.sh(&format!("set -e; {GIT}; {script}")).as_alice();
    sh("git init -q -b main; plant .hooks/pre-commit; git config core.hooksPath .hooks; git config alias.st '!true'; git add .; git commit -qm first").succeeds();
    let work = r#"set -e; git config user.name 'A "quoted" name'; git remote add origin https://git.test/a.git; git checkout -qb topic --track main
        git clone -q . /tmp/library; git -c protocol.file.allow=always submodule -q add /tmp/library nested; git worktree add -q linked; git commit -qm second
        mkdir -p src/hooks src/refs src/objects; touch src/hooks/update src/config"#;
    assert_eq!(lab.run("", &format!("{GIT}; {work}")).as_alice().succeeds().stderr, "");
    let settings = || {
        sh("git config --local --list; git -C nested status -s; git -C linked status -s; cat .hooks/pre-commit; ls src/hooks").succeeds().stdout
    };
    let before = settings();
    lab.run("", "echo changed >> .hooks/pre-commit; git config alias.st '!false'; git config core.pager x; git config pull.ff only").as_alice().succeeds();
    sh("git config --unset pull.ff; grep -q changed .hooks/pre-commit.disabled; grep -q pager .git/config.disabled").succeeds();
    assert_eq!(settings(), before);
}

#[test]
fn a_link_that_the_job_leaves_cannot_turn_the_clean_up_on_the_host() {
    let lab = Lab::new();
    lab.write("/etc/victim/pre-commit", "untouched");
    lab.sh("git init -q; echo own > .git/hooks/pre-commit").succeeds();
    lab.run(
        "",
        "rm -r .git/hooks; ln -s /etc/victim .git/hooks; ln -sf /etc/victim/pre-commit .git/config",
    )
    .succeeds();
    lab.sh("ls /etc/victim; cat /etc/victim/pre-commit; echo; cat .git/hooks/pre-commit; git config core.bare").prints("pre-commit\nuntouched\nown\nfalse");
}

#[test]
fn hooks_are_found_wherever_the_users_config_puts_them_or_the_clean_up_moves_them() {
    let lab = Lab::new();
    let sh = |script: &str| lab.sh(&format!("{GIT}; {script}")).as_alice();
    let job = |script: &str| lab.run("", &format!("{GIT}; {script}")).as_alice().succeeds();
    sh("git init -q; git commit -q --allow-empty -m first; git config --global core.hooksPath .hooks").succeeds();
    job(
        "git worktree add -q linked; git init -q nested; for top in . linked nested; do plant $top/.hooks/pre-commit; done",
    );
    sh(&format!(
        "{LATER}; ls */.hooks | grep -c disabled; git config --global --unset core.hooksPath"
    ))
    .prints("2");
    job(
        "plant x; git config core.fsmonitor $PWD/x; cp -r .git inner; mv .git store; mv inner store/hooks/update; echo 'gitdir: store/hooks/update.disabled' > .git",
    );
    sh(&format!("{LATER}; git config core.bare")).prints("false");

    sh("find . -mindepth 1 -delete; git init -q; echo own > .git/hooks/pre-commit").succeeds();
    sh("git init -q --bare fixture; git -C fixture config core.hooksPath hooks; plant fixture/hooks/update; plant hooks/update").succeeds();
    job("cp -p hooks/update .git/hooks; git init -q nested; cp -p hooks/update nested/.git/hooks");
    sh("ls .git/hooks/update nested/.git/hooks/update 2>&1 | grep -c 'No such'").prints("2");
    job("rm -r .git/hooks");
    sh("cat .git/hooks/pre-commit").prints("own");
}

#[test]
fn the_clean_up_survives_a_kill_and_a_closed_pipe_and_is_tried_until_it_works() {
    let lab = Lab::new();
    let plant = "git init -q; echo planted > .git/hooks/update";
    let running = lab.run("", &format!("{plant}; echo up; read line")).start();
    assert_eq!(running.line(), "up");
    crate::kill(&lab, "egress-super");
    running.finish();
    lab.sh("test ! -e .git/hooks/update && cat .git/hooks/update.disabled").prints("planted");

    lab.sh(&format!("(egress run -- sh -c '{plant}; sleep 0.2' 2>&1; echo $? > /tmp/status) | true; cat /tmp/status; test ! -e .git/hooks/update")).prints("0");

    let deep = r#"python3 -c 'import os; [(os.mkdir("d" * 200), os.chdir("d" * 200)) for _ in range(30)]'"#;
    crate::not_run(lab.run("--name deep", deep), &["nested too deeply"]);
    assert!(!crate::teardown::teardown(&lab, "deep").1);
    lab.sh("rm -r ddd*").succeeds();
    assert!(crate::teardown::teardown(&lab, "deep").1);
}
