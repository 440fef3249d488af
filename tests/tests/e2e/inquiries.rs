//! Reads that use POST, with the real clients under read-only rules.

use crate::expect_verdicts;
use egress_lab::{CANARY, Lab, address, answer};
use serde_json::json;

const GIT: &str =
    "set -e; git config --global user.name a; git config --global user.email a@example.com";

#[test]
fn git_clones_and_fetches_in_both_versions_and_cannot_push() {
    let lab = Lab::new();
    let server = lab.git_server();
    // With this many branches, git compresses its request.
    lab.sh(&format!(
        "{GIT}; git init -q -b main /srv/git/app; cd /srv/git/app; git config uploadpack.allowFilter true
        git config uploadpack.allowAnySHA1InWant true
        for n in $(seq 40); do echo $n > file; git add file; git commit -qm $n; git branch b$n; done"
    ))
    .succeeds();
    let script = format!(
        "{GIT}; for version in 0 2; do
            git config --global protocol.version $version; cd $(mktemp -d)
            git clone -q https://git.test/app whole; cat whole/file
            git clone -q --depth 1 --filter=blob:none https://git.test/app part; git -C part fetch -q --deepen 3
            test $version = 0 || git -C whole fetch -q --server-option trace=1
            git -C part show HEAD~2:file
            git -C whole push -q origin main:new$version 2>/dev/null && echo pushed || echo refused
        done"
    );
    lab.run("--read git.test", &script).prints(&"40\n38\nrefused\n".repeat(2));
    lab.sh("git -C /srv/git/app branch --list 'new*'").prints("");
    lab.run("--write git.test", &script).prints(&"40\n38\npushed\n".repeat(2));
    while server.line() != "POST git-upload-pack gzip" {}
    lab.record(json!({"path": "/app/git-receive-pack", "reason": "write-not-allowed"}));
}

#[test]
fn git_lfs_downloads_and_cannot_upload() {
    let lab = Lab::new();
    let _server = lab.git_server();
    let lfs = format!("{GIT}; git lfs install > /dev/null; cd $(mktemp -d)");
    lab.sh(&format!(
        "git init -q --bare -b main /srv/git/app; {lfs}; git init -q -b main; git lfs track large; seq 100000 > large
        git add .; git commit -qm first; git push -q https://git.test/app main"
    ))
    .succeeds();
    let script = format!(
        "{lfs}; git clone -q https://git.test/app .; tail -n 1 large; seq 5 > large; git commit -qam second
        git lfs push origin main > /dev/null 2>&1 || echo refused"
    );
    lab.run("--read git.test", &script).prints("100000\nrefused");
    lab.record(json!({"path": "/app.git/info/lfs/objects/batch", "reason": "write-not-allowed"}));
}

#[test]
fn git_lfs_gets_its_placeholder_back_where_the_server_repeats_the_login() {
    let lab = crate::credentials::lab_with_token("hosts = ['git.test']\nwrite = true");
    let _server = lab.git_server();
    lab.write("/srv/git/token", CANARY);
    let script = format!(
        r#"export HOME=$(mktemp -d); cd; {GIT}; git lfs install >&2; git init -q app; cd app; git lfs track large >&2
        git config lfs.url https://git.test/private/info/lfs; git config lfs.locksverify false
        git config credential.helper '!echo username=x-access-token; echo password=$TOKEN; :'
        seq 100000 > large; git add .; git commit -qm first; git remote add origin https://git.test/private
        git lfs push --all origin >&2; rm -r large .git/lfs; git checkout -q large; tail -n 1 large"#
    );
    lab.sh(&script).env("TOKEN", CANARY).prints("100000");
    lab.run("", &script).prints("100000");
}

#[test]
fn npm_audits_and_cannot_publish() {
    let lab = Lab::new();
    lab.npm_package("left", 10)
        .into_iter()
        .for_each(|(path, bytes)| lab.origin.publish(&path, bytes));
    let advisory = json!({"left": [{"id": 1, "url": "https://a.test", "title": "Tilts", "severity": "high", "vulnerable_versions": "<2"}]});
    lab.origin.on("/-/npm/v1/security/advisories/bulk", move |_| answer(200, advisory.to_string()));
    lab.write(
        "package.json",
        json!({"name": "mine", "version": "1.0.0", "dependencies": {"left": "1"}}).to_string(),
    );
    lab.write(".npmrc", "registry=https://registry.test/\nupdate-notifier=false\n//registry.test/:_authToken=theirs\n");
    let script =
        "npm install > /dev/null; npm audit | grep -o Tilts; npm publish 2>&1 | grep -o -m1 E403";
    lab.run("--read registry.test", script).prints("Tilts\nE403");
    assert!(lab.origin.take().iter().all(|seen| seen.method != "PUT"));
}

#[test]
fn github_answers_a_query_and_hears_of_no_mutation() {
    let lab = Lab::new();
    lab.resolver.point("api.github.com", address::ORIGIN);
    let (query, mutation) =
        (r#"-d '{"query": "{ viewer { login } }"}'"#, r#"-d '{"query": "mutation { addStar }"}'"#);
    let url = "https://api.github.com/graphql";
    let cases = [
        (format!("{query} {url}"), "200"),
        (
            format!(
                "{query} -H 'Transfer-Encoding: chunked' -H 'Expect: 100-continue' --http1.1 {url}"
            ),
            "200",
        ),
        (format!("{mutation} {url}"), "403 write-not-allowed"),
        (format!("{query} -H 'X-HTTP-Method-Override: DELETE' {url}"), "403 write-not-allowed"),
        (format!("{query} https://a.test/graphql"), "403 write-not-allowed"),
    ];
    expect_verdicts(
        &lab,
        "--read @github --read a.test",
        &cases.each_ref().map(|(case, verdict)| (case.as_str(), *verdict)),
    );
    let seen = lab.origin.take();
    assert!(
        seen.len() == 2
            && seen.iter().all(|seen| seen.header("content-type") == Some("application/json"))
    );

    // What is no read may still be a write that a credential allows.
    lab.write("/etc/egress/token", CANARY);
    lab.configure("[credentials.GH_TOKEN]\nwrite = true\nsource.file = 'token'");
    let cases = [
        (format!("{mutation} {url}"), "403 credential-required"),
        (format!(r#"{mutation} -H "Authorization: token $GH_TOKEN" {url}"#), "200"),
    ];
    expect_verdicts(&lab, "", &cases.each_ref().map(|(case, verdict)| (case.as_str(), *verdict)));
    assert_eq!(lab.origin.take()[0].body, r#"{"query": "mutation { addStar }"}"#);
}

#[test]
fn a_body_that_only_claims_to_be_a_read_goes_nowhere() {
    let lab = Lab::new();
    lab.sh("yes 0000 | tr -d '\n' | head -c 11M > large; gzip < large > bomb").succeeds();
    let post = |body: &str, path: &str| {
        format!(
            "--data-binary {body} -H 'Content-Type: application/x-git-upload-pack-request' https://a.test/{path}/git-upload-pack"
        )
    };
    let cases = [
        (post("0000", "app"), "200"),
        (post("0000", "closed"), "403 denied-by-rule"),
        (post("0000stolen", "app"), "403 write-not-allowed"),
        (post("@large", "app"), "403 write-not-allowed"),
        (post("@large -H 'Transfer-Encoding: chunked' --http1.1", "app"), "403 write-not-allowed"),
        (post("@bomb -H 'Content-Encoding: gzip'", "app"), "403 write-not-allowed"),
        (post("0000 -X PUT", "app"), "403 write-not-allowed"),
    ];
    lab.configure("http.deny = ['POST a.test/closed/**']");
    expect_verdicts(
        &lab,
        "--read 'GET *'",
        &cases.each_ref().map(|(case, verdict)| (case.as_str(), *verdict)),
    );
    assert_eq!(lab.origin.take_lines(), ["POST a.test/app/git-upload-pack"]);

    // The origin gets the text that was checked, and not the name that gzip stored beside it.
    lab.sh("printf 0000 > stolen; gzip stolen").succeeds();
    let packed = post(
        "@stolen.gz -H 'Content-Encoding: gzip' --http1.1 -H 'Connection: content-type'",
        "app",
    );
    expect_verdicts(&lab, "--read a.test", &[(&packed, "200")]);
    let seen = &lab.origin.take()[0];
    assert!(
        seen.body == "0000"
            && seen.header("content-encoding").is_none()
            && seen.header("content-type").is_some()
    );
    lab.configure("http.deny = ['GET a.test/closed/**']");
    expect_verdicts(&lab, "--write a.test", &[(&post("0000", "closed"), "403 denied-by-rule")]);
}

#[test]
fn hugging_faces_client_asks_about_files_and_cannot_commit() {
    let lab = Lab::new();
    lab.resolver.point("huggingface.co", address::ORIGIN);
    let files = json!([{"type": "file", "path": "a b.txt", "size": 3, "oid": "0", "xetHash": "0"}]);
    for path in
        ["/api/datasets/acme/data/paths-info/refs%2Fpr%2F1", "/api/buckets/acme/data/paths-info"]
    {
        lab.origin.publish(path, files.to_string());
    }
    let script = r#"
from huggingface_hub import HfApi
hub = HfApi()
print(hub.get_paths_info("acme/data", ["a b.txt"], expand=True, revision="refs/pr/1", repo_type="dataset")[0].size)
print(next(iter(hub.get_bucket_paths_info("acme/data", ["a b.txt"]))).size)
try:
    hub.create_branch("acme/data", branch="new")
    print("written")
except Exception as error:
    print(error.response.headers["egress-reason"])
"#;
    crate::python_unconfined(&lab, script).prints("3\n3\nwritten");
    let bodies = |count| {
        Vec::from_iter(
            lab.origin
                .take()
                .into_iter()
                .filter(|seen| seen.method == "POST")
                .take(count)
                .map(|seen| seen.body),
        )
    };
    let direct = bodies(2);
    crate::python(&lab, "--read @huggingface", script).prints("3\n3\nwrite-not-allowed");
    assert_eq!(bodies(3), direct);
}
