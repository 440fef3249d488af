//! `egress publish`, with real git on both sides.

use crate::not_run;
use egress_lab::{CANARY, Command, Lab, Running};
use serde_json::{Value, json};

pub const PUBLISH: &str = "[publish]\nsource.file = 'publish.token'\napi_url = 'https://git.test/api'\ngit_url = 'https://git.test'\n";

/// `put PATH [TEXT]` writes a file, and `save` commits all there is.
pub const GIT: &str = r#"set -e; export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@example.com GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@example.com
    put() { mkdir -p "$(dirname "$1")"; printf '%s\n' "${2:-$1 changed}" > "$1"; }
    save() { git add -Af; git commit -q --allow-empty -m "${1:-Change}"; }"#;

const BASE: &str = r#"put src/main.c; put tools/other/run.sh; put tools/other/action.yaml 'runs: {using: node20}'
    put .github/CODEOWNERS; put .github/actions/own/main.js; put .github/workflows/lint.yml 'on: push'
    put .github/workflows/ci.yml '{"on": [pull_request], jobs: {test: {env: {KEY: "${{ secrets.DEPLOY }}"}, steps: [
        {"uses": ./tools/build/}, {uses: ./linked}, {uses: ./checkout/tools/moved}, {uses: ./vendored/act}, {uses: ./missing}, {uses: actions/checkout@v4}]}}}'
    put tools/build/action.yml 'runs: {steps: [{uses: ./tools/inner}]}'; put tools/build/run.sh; put tools/inner/Dockerfile
    put tools/moved/action.yml '{}'; put tools/moved/run.sh; put real/run.sh; ln -s real linked
    put scripts/shared.sh; ln -s ../../scripts/shared.sh tools/build/shared.sh; put .gitmodules; mkdir vendored
    git update-index --add --cacheinfo 160000,1111111111111111111111111111111111111111,vendored; save Base; git tag base"#;

fn sh(lab: &Lab, script: &str) -> Command {
    lab.sh(&format!("{GIT}\n{script}"))
}

/// `https://git.test/acme/app.git`, which `base` is committed to.
pub fn serve(lab: &Lab, base: &str) -> Running {
    lab.write("/etc/egress/publish.token", "the-token-for-publishing\n");
    sh(lab, &format!(
        "git init -q -b main --bare /srv/git/acme/app.git; git -C /srv/git/acme/app.git config receive.fsckObjects true
         cp /etc/egress/publish.token /srv/git/token; git init -q -b main /tmp/first; cd /tmp/first; {base}; git push -q --tags /srv/git/acme/app.git main"
    )).succeeds();
    lab.git_server()
}

/// The paths that it refused.
fn refused(command: Command) -> Vec<String> {
    let output = command.output();
    let outcome: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    assert_eq!(output.status.code(), Some(i32::from(outcome["clean"] == false)));
    outcome["refused"]
        .as_array()
        .unwrap()
        .iter()
        .map(|one| one["path"].as_str().unwrap().into())
        .collect()
}

#[test]
fn a_change_to_what_ci_runs_is_refused_however_it_is_made_and_its_neighbour_is_not() {
    let lab = Lab::new();
    sh(&lab, &format!("git init -q; {BASE}")).succeeds();
    for (change, offending) in [
        (
            "put src/main.c; put .github/CODEOWNERS x; put .github/workflows.md; put tools/other/run.sh x; put tools/builder; put my-action.yml",
            "",
        ),
        ("put src/main.c x; put .github/workflows/new.yml", ".github/workflows/new.yml"),
        ("rm .github/workflows/lint.yml", ".github/workflows/lint.yml"),
        ("mv .github/workflows/lint.yml lint.yml", ".github/workflows/lint.yml"),
        ("chmod +x .github/actions/own/main.js", ".github/actions/own/main.js"),
        (
            "put any/where/action.yaml; put tools/other/action.yaml",
            "any/where/action.yaml tools/other/action.yaml",
        ),
        (
            "put tools/build/run.sh x; put tools/inner/new; put tools/moved/run.sh x; put missing/x",
            "missing/x tools/build/run.sh tools/inner/new tools/moved/run.sh",
        ),
        (
            "put real/run.sh x; put scripts/shared.sh x; put scripts/other.sh",
            "real/run.sh scripts/shared.sh",
        ),
        ("ln -sfn src linked", "linked"),
        (
            "put .GitHub/Workflows/a.yml; put Tools/BUILD/a; put ACTION.YML",
            ".GitHub/Workflows/a.yml ACTION.YML Tools/BUILD/a",
        ),
        ("ln -s src .GITHUB; ln -s src TOOLS", ".GITHUB TOOLS"),
        ("put '.github./workflows /a.yml'", ".github./workflows /a.yml"),
        (r"put '.github/workflows/..\x.yml'", r".github/workflows/..\x.yml"),
        ("put .gitmodules x", ".gitmodules"),
        (
            "git update-index --cacheinfo 160000,2222222222222222222222222222222222222222,vendored",
            "vendored",
        ),
        (
            "mkdir missing; git update-index --add --cacheinfo 160000,2222222222222222222222222222222222222222,missing",
            "missing",
        ),
    ] {
        let check = sh(
            &lab,
            &format!(
                "git reset -q --hard base; {change}; save; exec egress publish check --json --repo . --base base --head HEAD"
            ),
        );
        assert_eq!(refused(check).join(" "), offending, "{change}");
    }
    sh(&lab, r"git reset -q --hard base; put $(printf '.github/workflows/\033c'); save; egress publish check --repo . --base base --head HEAD | tail -n +2")
        .prints(r".github/workflows/\u{1b}c: added, and it is a workflow
            note: on pull_request, .github/workflows/ci.yml would run the changed code with DEPLOY");
}

#[test]
fn a_hostile_repository_runs_nothing_and_cannot_hide_a_change() {
    let lab = Lab::new();
    let start = "find . -mindepth 1 -delete; git init -q; put a; save; git tag base; put a x; save; git tag clean; put .github/workflows/a.yml; save
        loose() { echo .git/objects/$(git rev-parse $1 | sed 's|..|&/|'); }";
    let check = "exec egress publish check --json --repo . --base base --head HEAD";
    for trick in [
        "git replace HEAD clean",
        "git replace HEAD^{tree} clean^{tree}",
        r"printf '#!/bin/sh\ntouch /tmp/ran' > x; chmod +x x; cp x .git/hooks/reference-transaction; echo '* diff=x filter=x' > .gitattributes
          for key in core.fsmonitor core.pager diff.external diff.x.textconv filter.x.clean core.alternateRefsCommand alias.cat-file; do git config $key $PWD/x; done",
    ] {
        for is_alices in [false, true] {
            let check = sh(&lab, &format!("{start}; {trick}; {check}"));
            assert_eq!(
                refused(if is_alices { check.as_alice() } else { check }),
                [".github/workflows/a.yml"],
                "{trick}"
            );
        }
    }
    let short = "short=$(git rev-parse --short base); git tag $short; exec egress publish check --repo . --base $short --head HEAD";
    not_run(sh(&lab, &format!("{start}; {short}")), &["full ID"]);
    assert!(!lab.path("/tmp/ran").exists());
    let bomb = r#"tree=$(git rev-parse base^{tree}); for n in $(seq 40); do tree=$(printf "40000 tree $tree\ta\n40000 tree $tree\tb\n" | git mktree); done
        git update-ref HEAD $(git commit-tree -m bomb $tree)"#;
    for (trick, cause) in [
        ("cp -f $(loose clean^{tree}) $(loose HEAD^{tree})", "forged"),
        ("echo /srv/git/private/objects > .git/objects/info/alternates", "borrows objects"),
        ("mv .git/refs /tmp/refs; ln -s /tmp/refs .git/refs", "is a link"),
        ("mkfifo .git/packed-refs", "special file"),
        ("mv .git store; echo 'gitdir: store' > .git", "leads elsewhere"),
        ("git tag -d base >/dev/null", "no commit \"base\""),
        (bomb, "over 1000000 paths"),
    ] {
        not_run(sh(&lab, &format!("{start}; {trick}; {check}")), &[cause]);
    }
}

#[test]
fn a_push_makes_one_new_branch_and_one_pull_request_and_sends_nothing_that_it_refuses() {
    let lab = Lab::new();
    lab.write("/etc/egress/key", CANARY);
    lab.configure(&format!(
        "{PUBLISH}repo = 'acme/app'\n[credentials.KEY]\nhosts = ['api.test']\nsource.file = 'key'"
    ));
    let _server = serve(&lab, "put a; save; put .github/workflows/ci.yml; save; git tag base");
    let push = |work: &str, flags: &str| {
        sh(
            &lab,
            &format!(
                "rm -rf work; git clone -q /srv/git/acme/app.git work; cd work; {work}; exec egress publish push --json --repo . --base base --head HEAD {flags}"
            ),
        )
    };
    let remote = || {
        lab.sh("cd /srv/git/acme/app.git; git for-each-ref; git count-objects").succeeds().stdout
    };
    let before = remote();
    for (work, offending) in [
        (
            "put .github/workflows/ci.yml x; save; git revert --no-edit HEAD >/dev/null",
            ".github/workflows/ci.yml",
        ),
        ("base64 /etc/egress/key > leak; save; rm leak; save", "leak"),
        ("(seq 999; cat /etc/egress/key) | gzip > leak.gz; save", "leak.gz"),
        ("cp /etc/egress/publish.token leak; save", "leak"),
        ("save \"Fix $(cat /etc/egress/key)\"; save", "the commit's message"),
        ("put $(cat /etc/egress/key) x; save", &"*".repeat(CANARY.len())),
    ] {
        assert_eq!(refused(push(work, "")).join(" "), offending, "{work}");
    }
    assert_eq!(refused(push("save", "--body $(cat /etc/egress/key)")), ["the pull request"]);
    for (work, flags, cause) in [
        (
            "put .github/workflows/ci.yml x; save; git tag -f base >/dev/null; save",
            "",
            "is not on the branch main",
        ),
        ("git tag -f base HEAD~ >/dev/null; git reset -q --hard base; save", "", "as a full ID"),
        ("save", "--branch main", "exists"),
        ("save", "--to acme/other", "one repository is acme/app"),
        ("git checkout -q --orphan new; save", "", "does not descend"),
        ("true", "", "nothing to publish"),
    ] {
        not_run(push(work, flags), &[cause]);
    }
    assert_eq!(remote(), before);

    let work = "git checkout -qb side; head -c 300000 /dev/urandom > noise; ln -s a link; save; git checkout -q main; put src/deep/b; rm a; save
        git merge -q --no-edit side; save 'Fix the build'; git rev-parse HEAD > /tmp/head";
    assert!(refused(push(work, "--branch fix/build --draft")).is_empty());
    lab.sh("cd /srv/git/acme/app.git; git fsck --strict && git rev-parse fix/build | cmp - /tmp/head && test $(git rev-parse main) = $(git rev-parse base)").succeeds();
    let expected = json!({"title": "Fix the build", "body": "", "head": "fix/build", "base": "main", "draft": true});
    assert_eq!(serde_json::from_str::<Value>(&lab.read("/srv/git/pulls")).unwrap(), expected);
}

#[test]
fn no_worker_gets_the_key_for_publishing() {
    let lab = Lab::new();
    lab.write("/srv/publish.token", CANARY);
    lab.configure("[publish]\nsource.file = '/srv/publish.token'");
    lab.run(
        "--ro /srv",
        "cat /srv/publish.token 2>&1 | grep -c denied; env | grep -c PUBLISH; true",
    )
    .prints("1\n0");
    not_run(lab.run("--credential EGRESS_PUBLISH", "true"), &["no credential"]);
    lab.configure(
        "[publish]\nsource.file = '/srv/publish.token'\napi_url = 'https://git.test/api'",
    );
    not_run(lab.run("", "true"), &["git_url"]);
    lab.configure("[publish]\nsource.env = 'PUSHER'");
    not_run(lab.run("--env PUSHER", "true").env("PUSHER", CANARY), &["stays outside"]);
}

#[test]
fn a_push_sends_the_lfs_objects_once_they_are_checked() {
    let lab = Lab::new();
    lab.write("/etc/egress/key", CANARY);
    lab.configure(&format!(
        "{PUBLISH}repo = 'acme/app'\n[credentials.KEY]\nhosts = ['api.test']\nsource.file = 'key'"
    ));
    let _server = serve(&lab, "put .gitattributes '*.bin filter=lfs -text'; save; git tag base");
    let push = |work: &str| {
        let clone = "rm -rf work; git clone -q /srv/git/acme/app.git work; cd work; git lfs install --local >/dev/null";
        let push =
            "exec egress publish push --json --repo . --base base --head HEAD --branch large";
        sh(&lab, &format!("{clone}; stored() {{ find .git/lfs/objects -type f; }}; {work}; {push}"))
    };
    assert_eq!(refused(push("gzip < /etc/egress/key > key.bin; save")), ["key.bin"]);
    not_run(push("put a.bin; save; echo other > $(stored)"), &["forged or damaged"]);
    not_run(push("put a.bin; save; ln -sf $PWD/a.bin $(stored)"), &["git lfs fetch"]);
    let work =
        "head -c 3M /dev/urandom > a.bin; cp a.bin ../first; save; put a.bin; cp a.bin b.bin; save";
    assert!(refused(push(work)).is_empty());
    let clone = "git lfs install >/dev/null; git clone -q -b large https://git.test/acme/app.git fresh; cd fresh
        cat a.bin b.bin; git checkout -q HEAD~; cmp a.bin ../first";
    sh(&lab, clone).prints("a.bin changed\na.bin changed");
}
