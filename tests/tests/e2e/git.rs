//! A job's git work, in every layout of repository, and beside the user's own.

use egress_lab::{Command, Lab, eventually};

pub const APP: &str = "/home/alice/app";

/// Alice has a name, and the repository `~/app` with one commit on `main`.
pub fn lab_with_repository() -> Lab {
    let lab = Lab::new();
    let script = "git config --global user.name Alice; git config --global user.email alice@example.com
        git config --global init.defaultBranch main; git config --global protocol.file.allow always
        git init -q ~/app; cd ~/app; mkdir pkg; echo 1 | tee README > pkg/lib; git add .; git commit -qm first";
    lab.sh(&format!("set -e; {script}")).as_alice().succeeds();
    lab
}

pub fn host(lab: &Lab, directory: &str, script: &str) -> Command {
    lab.sh(&format!("set -e; {script}")).as_alice().directory(directory)
}

pub fn job(lab: &Lab, directory: &str, script: &str) -> Command {
    lab.run("", &format!("set -e; {script}")).as_alice().directory(directory)
}

/// All that a user could ask git about a checkout, but for IDs and times, and for the entry by which
/// egress keeps a deleted branch, which it writes only if the branch had reached the host.
const STATE: &str = "git fsck --no-dangling --no-progress; git status --short --branch; git log --all --format='%s %D' | sed -E 's,[0-9a-f]{7},,' | sort
    git stash list --format=%s | cut -d: -f1; git config --local --list | grep -v core.worktree | sort; git worktree list --porcelain | grep -vc HEAD
    git reflog --format=%gs | cut -d: -f1 | grep -vx egress | xargs";

#[test]
fn the_same_work_leaves_the_same_repository_confined_and_unconfined_in_every_layout() {
    let lab = lab_with_repository();
    host(&lab, APP, "git commit -q --allow-empty -m second; git gc -q; git init -q ../super; cd ../super; git submodule -q add ~/app sub; git commit -qm super").succeeds();
    let work = "git log -1 --format=%s; git status --short; git switch -qc work; echo 2 >> $(git ls-files | head -1); git commit -qam one; git tag -a v1 -m v1
        git branch gone; git branch -q -m gone moved/on; git remote add up https://git.test/a.git; git config branch.work.remote up; git config branch.work.merge refs/heads/work
        echo a > a; git add a; git stash -q; echo b > b; git add b; git stash -q; git gc -q; echo c > c; git add c; git commit -q --amend -m two
        echo staged > staged; git add staged; echo later > later; git add -N later; git status --short";
    for (layout, place) in [
        ("git clone -q ~/app x", "x"),
        ("git clone -q ~/app x", "x/pkg"),
        ("git clone -q ~/app x; git -C x worktree add -q ../y", "y"),
        ("git clone -q ~/app x; git -C x worktree add -q ../y", "y/pkg"),
        ("git clone -q --bare ~/app x.git; git -C x.git worktree add -q ../y", "y"),
        ("git clone -q --separate-git-dir store ~/app x", "x"),
        ("git clone -q --shared ~/app x", "x"),
        ("git clone -q --depth 1 file://$HOME/app x", "x"),
        (
            "git clone -q ~/app x; git -C x sparse-checkout set --sparse-index none; git -C x update-index --index-version 4",
            "x",
        ),
        ("git clone -q ~/app x; git -C x update-index --split-index", "x"),
        (
            "git init -q --object-format=sha256 x; cd x; echo 1 > README; git add .; git commit -qm first",
            "x",
        ),
        ("git clone -q --recursive ~/super x", "x/sub"),
    ] {
        let (root, place) = ("/home/alice/layout", format!("/home/alice/layout/{place}"));
        let outcomes = [host, job].map(|run| {
            host(&lab, APP, &format!("rm -rf {root}; mkdir {root}; cd {root}; {layout}"))
                .succeeds();
            let output = run(&lab, &place, work).succeeds();
            (output.stdout, output.stderr, host(&lab, &place, STATE).succeeds().stdout)
        });
        assert_eq!(outcomes[1], outcomes[0], "{layout} in {place}");
    }
}

#[test]
fn submodules_worktrees_and_clones_that_a_job_makes_are_whole_on_the_host() {
    let work = "git clone -q . inner; git -C inner commit -q --allow-empty -m inner; git -C inner remote set-url origin https://git.test/a.git
        git init -q --bare served; git push -q -u ./served main; git remote add served ./served; git push -q -u served main >/dev/null
        git submodule -q add ~/app/served sub; git commit -qm submodule; git -C sub commit -q --allow-empty -m sub; git commit -qam moved
        git worktree add -q linked; git -C linked commit -q --allow-empty -m linked; git worktree add -q .claude/worktrees/own; git -C .claude/worktrees/own commit -q --allow-empty -m own
        git worktree add -q short; git worktree remove short; git init -q brief; mv brief moved; rm -rf moved";
    let outcomes = [host, job].map(|run| {
        let lab = lab_with_repository();
        let stderr = run(&lab, APP, work).succeeds().stderr;
        let each = format!("for place in . inner sub linked .claude/worktrees/own; do (cd $place; {STATE}); done; git -C served log --format=%s; ls -A");
        (stderr, host(&lab, APP, &each).succeeds().stdout)
    });
    assert_eq!(outcomes[1], outcomes[0]);
}

#[test]
fn a_job_beneath_the_top_sees_the_history_and_not_its_neighbours_files() {
    let lab = lab_with_repository();
    host(&lab, APP, "echo secret > .env; echo edited >> README").succeeds();
    let script = "git show HEAD:README; ls -A ..; echo 2 >> lib; git add -A; git commit -qam second; ! touch ../beside 2>/dev/null";
    job(&lab, "/home/alice/app/pkg", script).prints("1\n.git\npkg");
    host(&lab, APP, "git show --name-status --format=%s; git status --short; git ls-files -t")
        .prints("second\n\nM\tpkg/lib\nM README\n?? .env\nH README\nH pkg/lib");
}

#[test]
fn a_rebase_that_one_job_leaves_is_finished_by_the_next() {
    let lab = lab_with_repository();
    host(&lab, APP, "git switch -qc work; echo work > README; git commit -qam work; git commit -q --allow-empty -m more; git switch -q main; echo main > README; git commit -qam main").succeeds();
    job(&lab, APP, "! git rebase -q main work >/dev/null 2>&1").succeeds();
    host(&lab, APP, "git status --short").prints("UU README");
    job(
        &lab,
        APP,
        "echo both > README; git add README; GIT_EDITOR=true git rebase --continue >/dev/null",
    )
    .succeeds();
    host(
        &lab,
        APP,
        "git status --short --branch; git log --format=%s; ls .git | grep -c rebase || true",
    )
    .prints("## work\nmore\nwork\nmain\nfirst\n0");
}

#[test]
fn the_job_and_the_user_see_each_others_commits_while_it_runs() {
    let lab = lab_with_repository();
    let worker = job(&lab, APP, r#"while read -r line; do eval "$line"; done"#).start();
    let ask = |line: &str| {
        worker.say(line);
        worker.line()
    };
    ask("echo 2 > README; git commit -qam job; echo");
    let state = "echo $(git log --format=%s; git --no-optional-locks status --short)";
    eventually("the host has the job's commit", || {
        host(&lab, APP, state).succeeds().stdout == "job first\n"
    });
    host(&lab, APP, "echo 2 > pkg/lib; git commit -qam user; git gc -q --prune=now; git remote add up https://git.test/a.git").succeeds();
    eventually("the job has the user's commit", || {
        ask(&format!("{state} $(git remote)")) == "user job first up"
    });
    ask("git commit -q --allow-empty -m last; echo");
    assert_eq!(worker.finish().stderr, "");
    host(&lab, APP, &format!("git fsck --no-progress; {state}")).prints("last user job first");
}

#[test]
fn a_branch_that_moved_on_both_sides_keeps_both_commits_after_a_kill_of_everything() {
    let lab = lab_with_repository();
    let script = "echo up; read line; echo job > a; git add a; git commit -qm job; git stash -q -u 2>/dev/null; echo done; read line";
    // The lock keeps the job's commit from the host until all is killed.
    host(&lab, APP, "touch .git/refs/heads/main.lock .git/index.lock").succeeds();
    let worker = job(&lab, APP, script).start();
    assert_eq!(worker.line(), "up");
    worker.say("");
    assert_eq!(worker.line(), "done");
    crate::kill_all(&lab);
    worker.finish();
    host(&lab, APP, "rm .git/refs/heads/main.lock .git/index.lock; echo user > b; git add b; git commit -qm user").succeeds();
    let said = lab.run("", "true").succeeds().stderr;
    assert!(
        said.contains(
            "\"main\" was changed on the host too, so the job's is kept as \"egress/run-"
        ),
        "{said}"
    );
    host(&lab, APP, "git log -1 --format=%s; git log -1 --format=%s --branches='egress/*'; git status --short; git fsck --no-progress").prints("user\njob\nA  a");
    lab.sh("ls /var/lib/egress/jobs").prints("");
}

#[test]
fn two_jobs_in_one_checkout_lose_none_of_their_commits() {
    let lab = lab_with_repository();
    let script = |name| {
        format!(
            "for n in $(seq 20); do until git commit -q --allow-empty -m {name}$n 2>/dev/null; do :; done; done"
        )
    };
    let workers = ["a", "b"].map(|name| job(&lab, APP, &script(name)).start());
    workers.into_iter().for_each(|worker| assert!(worker.finish().status.success()));
    host(
        &lab,
        APP,
        "git fsck --no-progress --no-dangling; git log --all --format=%s | sort -u | wc -l",
    )
    .prints("41");
}

#[test]
fn a_job_cannot_destroy_or_forge_the_hosts_history() {
    let lab = lab_with_repository();
    host(&lab, APP, "git switch -qc old; git commit -q --allow-empty -m old; git switch -q main; git remote add up https://git.test/a.git; rm -r .git/logs").succeeds();
    let whole = "git fsck --no-progress --no-dangling; git log --all --reflog --format=%s | sort -u; git remote; git show HEAD:README";
    let forge = "id=$(git rev-parse HEAD:README); other=$(echo forged | git hash-object -w --stdin); mkdir -p .git/objects/${id%${id#??}}
        cp .git/objects/${other%${other#??}}/${other#??} .git/objects/${id%${id#??}}/${id#??}; git replace -f $id $other";
    for harm in [
        forge,
        "git branch -qD old; git reflog expire --all --expire=now; git gc -q --prune=now",
        "rm -rf .git 2>/dev/null || true",
    ] {
        job(&lab, APP, harm).succeeds();
        host(&lab, APP, whole).prints("first\nold\nup\n1");
    }
    let said = job(
        &lab,
        APP,
        "rm -rf .git 2>/dev/null || git init -q; git commit -q --allow-empty -m anew",
    )
    .succeeds()
    .stderr;
    assert!(said.contains("the host's is as it was"), "{said}");
    host(&lab, APP, "git log --format=%s; git log --format=%s --branches='egress/*'")
        .prints("first\nanew");
    // A ref to nothing is not carried over, and the run says where its work is.
    crate::not_run(
        job(&lab, APP, &format!("echo {} > .git/refs/heads/main", "1".repeat(40))),
        &["is kept in /var/lib/egress/jobs"],
    );
    host(&lab, APP, "git fsck --no-progress --no-dangling; git log --format=%s").prints("first");
}

#[test]
fn large_files_and_pushes_work_and_reach_the_host() {
    let lab = lab_with_repository();
    let _server = lab.git_server();
    lab.sh("git init -q --bare -b main /srv/git/app.git; git -C /srv/git/app.git config http.receivepack true").succeeds();
    host(&lab, APP, "git lfs install >/dev/null; git lfs track '*.bin' >/dev/null; echo old > old.bin; git add .; git commit -qm old").succeeds();
    let script = "set -e; rm old.bin; git checkout -q old.bin; cat old.bin; echo new > new.bin; git add .; git commit -qm new
        git remote add origin https://git.test/app.git; git push -q -u --no-verify origin main";
    lab.run("--write git.test", script).as_alice().directory(APP).prints("old");
    host(&lab, APP, "rm new.bin; git checkout -q new.bin; cat new.bin; git lfs fsck; git status --short --branch").prints("new\nGit LFS fsck OK\n## main...origin/main");
}

#[test]
fn a_pointer_that_a_job_leaves_shows_the_next_job_no_other_project() {
    let lab = lab_with_repository();
    let read = "git log --format=%s 2>/dev/null; git cat-file --batch-all-objects --batch-check 2>/dev/null; ls ~/app/.git 2>/dev/null; false";
    for plant in [
        "echo 'gitdir: ../app/.git' > .git",
        "ln -s ../app/.git .git",
        "git init -q; echo ~/app/.git/objects > .git/objects/info/alternates",
        "git init -q; echo ~/app/.git > .git/commondir",
        "git init -q; mkdir -p s/pack; echo $PWD/s > .git/objects/info/alternates; rm -r s; ln -s ~/app/.git/objects s",
        "git init -q; mkdir made; echo ~/app/.git/objects > made/alternates; rmdir .git/objects/info; mv made .git/objects/info",
    ] {
        job(&lab, "/home/alice/project", plant).succeeds();
        assert_eq!(lab.run("", read).as_alice().output().stdout, "", "{plant}");
        host(&lab, "/home/alice/project", "rm -rf .git").succeeds();
    }
}

#[test]
fn work_that_cannot_be_brought_home_is_kept_and_holds_up_no_later_run() {
    let lab = lab_with_repository();
    host(&lab, APP, "touch .git/refs/heads/main.lock").succeeds();
    let worker = job(&lab, APP, "git commit -q --allow-empty -m job; echo done; read line").start();
    assert_eq!(worker.line(), "done");
    crate::kill_all(&lab);
    worker.finish();
    host(&lab, "/home/alice", "rm app/.git/refs/heads/main.lock; mv app away").succeeds();
    assert!(
        lab.run("", "true").succeeds().stderr.contains("mend the cause and run `egress clean`")
    );
    assert_eq!(lab.run("", "true").succeeds().stderr, "");
    host(&lab, "/home/alice", "mv away app; egress clean; git -C app log --format=%s")
        .prints("job\nfirst");
    for harm in [
        "mkdir .git/rebase-merge; cd .git/rebase-merge; truncate -s 60M $(seq 1000)",
        "mkdir .git/objects/ab; mkfifo .git/objects/ab/$(printf %038d 0); printf 'ab%038d\\n' 0 > .git/refs/heads/a",
    ] {
        crate::not_run(job(&lab, APP, harm), &["is kept in"]);
    }
}

#[test]
fn a_shallow_clone_that_both_sides_fetch_into_loses_nothing() {
    let lab = lab_with_repository();
    let set_up = "git commit -q --allow-empty -m second; git clone -q --depth 1 file://$PWD ../x; for name in a b; do git switch -qc $name main; git commit -q --allow-empty -m 1; git commit -q --allow-empty -m $name; done";
    host(&lab, APP, set_up).succeeds();
    // The lock holds the job's list back until the host has changed its own.
    host(&lab, "/home/alice/x", "touch .git/shallow.lock").succeeds();
    let worker = lab.run("--ro ~/app", "git fetch -q --depth 1 origin a:a; echo done; read line; git commit -q --allow-empty -m job").as_alice().directory("/home/alice/x").start();
    assert_eq!(worker.line(), "done");
    host(&lab, "/home/alice/x", "git -C ~/app rev-parse b >> .git/shallow; rm .git/shallow.lock")
        .succeeds();
    assert!(worker.finish().status.success());
    host(&lab, "/home/alice/x", "git log --format=%s main; git log --format=%s a")
        .prints("job\nsecond\na");
}

#[test]
fn a_bisect_that_a_job_starts_is_finished_on_the_host() {
    let lab = lab_with_repository();
    host(&lab, APP, "for n in 2 3 4 5 6 7; do echo $n > README; git commit -qam $n; done")
        .succeeds();
    for (flags, tried) in [("", "HEAD"), ("--no-checkout --first-parent", "BISECT_HEAD")] {
        job(&lab, APP, &format!("git bisect start {flags} HEAD HEAD~6 -- README")).succeeds();
        let finish = format!(
            "git bisect run sh -c 'test $(git show {tried}:README) -lt 5' > /dev/null
            git log -1 --format=%s refs/bisect/bad; git bisect reset >/dev/null 2>&1"
        );
        host(&lab, APP, &finish).prints("5");
    }
}

#[test]
fn a_checkouts_token_works_for_the_job_which_never_has_it() {
    let lab = lab_with_repository();
    let _server = lab.git_server();
    lab.sh("git init -q --bare -b main /srv/git/app.git").succeeds();
    lab.write("/srv/git/token", egress_lab::CANARY);
    let header = r#"git config http.https://git.test/.extraheader "AUTHORIZATION: Basic $(printf x-access-token:$KEY | base64 -w0)""#;
    let url = "git config remote.origin.url https://x-access-token:$KEY@git.test/app.git";
    let with_submodule = format!("{header}; git submodule -q add ~/app sub; cd sub; {header}");
    for set_up in [header, url, &with_submodule, &format!("{url}; git update-index --split-index")]
    {
        let fresh = "rm -rf ../ci; git clone -q . ../ci; cd ../ci; git remote set-url origin https://git.test/app.git";
        host(&lab, APP, &format!("{fresh}; {set_up}")).env("KEY", egress_lab::CANARY).succeeds();
        let checkout = "/home/alice/ci";
        let logins = "git config --get-regexp 'url|extraheader' | cksum";
        let before = host(&lab, checkout, logins).succeeds().stdout;
        let script = "set -e; git commit -q --allow-empty -m job; git push -qfu origin HEAD:work; git config pull.ff only
            cat .git/config .git/modules/*/config 2>/dev/null | grep -ci -e authorization -e access-token || true";
        let output = lab.run("--write git.test", script).as_alice().directory(checkout).succeeds();
        assert_eq!((&*output.stdout, &*output.stderr), ("0\n", ""), "{set_up}");
        host(&lab, checkout, &format!("{logins}; git config pull.ff"))
            .prints(&format!("{before}only"));
        let refused = lab
            .run("--read git.test", "git push -q origin HEAD:other")
            .as_alice()
            .directory(checkout)
            .output();
        assert!(
            !refused.status.success() && refused.stderr.contains("lacks its logins"),
            "{refused:?}"
        );
    }
}

#[test]
fn so_does_the_token_of_a_nested_checkout() {
    let lab = lab_with_repository();
    let _server = lab.git_server();
    lab.sh("git init -q --bare -b main /srv/git/app.git").succeeds();
    lab.write("/srv/git/token", egress_lab::CANARY);
    let set_up = "git clone -q . libs/tool; git -C libs/tool remote set-url origin https://x-access-token:$KEY@git.test/app.git";
    host(&lab, APP, set_up).env("KEY", egress_lab::CANARY).succeeds();
    let count = "grep -c access-token libs/tool/.git/config; true";
    let script = format!("git -C libs/tool push -qu origin HEAD:work && echo pushed; {count}");
    lab.run("--write git.test", &script).as_alice().directory(APP).prints("pushed\n0");
    host(&lab, APP, count).prints("1");
}

#[test]
fn a_commit_that_no_ref_reaches_comes_home_too() {
    let lab = lab_with_repository();
    let script = "echo dropped > README; git stash -q; git rev-parse stash; git stash drop -q";
    let id = job(&lab, APP, script).succeeds().stdout;
    host(&lab, APP, &format!("git show {}:README", id.trim())).prints("dropped");
}

#[test]
fn a_job_that_commits_is_told_which_of_the_users_settings_did_not_count() {
    let lab = lab_with_repository();
    host(
        &lab,
        APP,
        "git config --global commit.gpgsign true; git config --global core.hooksPath ~/hooks",
    )
    .succeeds();
    assert_eq!(job(&lab, APP, "git branch other; git status").succeeds().stderr, "");
    let said = job(&lab, APP, "git commit -q --allow-empty -m job").succeeds().stderr;
    assert!(said.contains("commit.gpgsign") && said.contains("core.hooksPath"), "{said}");
}

#[test]
fn a_repository_that_a_job_copies_or_gives_a_worktree_arrives_with_its_index() {
    let lab = lab_with_repository();
    let script = "git clone -q . one; cd one; echo 2 > README; git add README; git worktree add -q ../linked; git update-index --split-index; git add .; cd ..
        cp -r one two; mkdir three; tar cC one . | tar xC three";
    assert_eq!(job(&lab, APP, script).succeeds().stderr, "");
    host(&lab, APP, "for place in one two three linked; do git -C $place fsck --no-dangling; git -C $place status --short; done")
        .prints(&"M  README\n".repeat(3));
}
