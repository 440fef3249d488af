//! GitHub tokens: kept to the job's repository, and minted for it by an app.

use crate::{VERDICT, expect_verdicts, not_run};
use base64::prelude::*;
use egress_lab::{CANARY, Lab, Seen, address, answer};
use serde_json::{Value, json};

const BEARER: &str = r#"-H "Authorization: Bearer $GITHUB_TOKEN""#;

fn lab_with_github(source: &str) -> Lab {
    let lab = Lab::new();
    ["github.com", "api.github.com"]
        .iter()
        .for_each(|host| lab.resolver.point(host, address::ORIGIN));
    lab.write("/etc/egress/token", CANARY);
    lab.configure(&format!("[credentials.GITHUB_TOKEN]\nsource = {source}"));
    lab
}

fn keys(seen: &[Seen]) -> Vec<Option<String>> {
    seen.iter().map(|seen| seen.header("authorization").map(String::from)).collect()
}

/// The claims of a JWT whose signature OpenSSL accepts for the key in `key_file`.
pub fn verified_claims(lab: &Lab, token: &str, key_file: &str) -> Value {
    let (text, signature) = token.rsplit_once('.').unwrap();
    lab.write("/tmp/signature", BASE64_URL_SAFE_NO_PAD.decode(signature).unwrap());
    (lab.sh(&format!("openssl dgst -sha256 -prverify {key_file} -signature /tmp/signature"))
        .input(text))
    .prints("Verified OK");
    let [header, claims] = <[_; 2]>::from(text.split_once('.').unwrap()).map(|part| {
        serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(part).unwrap()).unwrap()
    });
    assert_eq!(header["alg"], "RS256");
    claims
}

#[test]
fn with_a_repository_the_token_goes_to_no_other() {
    let lab = lab_with_github("{ file = 'token' }");
    let cases = [
        format!("{BEARER} https://api.github.com/repos/Acme/App/pulls"),
        "https://github.com/acme/app.git/info/refs?service=git-upload-pack".into(),
        format!("{BEARER} https://api.github.com/repos/acme/other"),
        r#"-u "x:$GH_TOKEN" https://github.com/acme/other.git/info/refs"#.into(),
        format!("{BEARER} https://api.github.com/user"),
        format!("{BEARER} -d {{}} https://api.github.com/graphql"),
    ];
    let cases = cases.each_ref().map(|case| (case.as_str(), "200"));
    let bearer = Some(format!("Bearer {CANARY}"));
    let for_git =
        Some(format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{CANARY}"))));
    expect_verdicts(&lab, "--repo acme/app --write api.github.com/graphql", &cases);
    assert_eq!(keys(&lab.origin.take()), [bearer.clone(), for_git.clone(), None, None, None, None]);
    expect_verdicts(&lab, "--write api.github.com/graphql", &cases);
    assert_eq!(
        keys(&lab.origin.take()),
        [&bearer, &for_git, &bearer, &for_git, &bearer, &bearer].map(Clone::clone)
    );

    let refused = [
        (
            format!("{BEARER} -d x https://api.github.com/repos/acme/app/issues"),
            "403 write-not-allowed",
        ),
        (
            format!("{BEARER} --path-as-is https://api.github.com/repos/acme/app/../other"),
            "403 ambiguous-path",
        ),
        (
            format!(
                "{BEARER} -d x https://api.github.com/repos/acme/app/actions/runners/registration-token"
            ),
            "403 token-minting",
        ),
        (format!("{BEARER} https://api.github.com/copilot_internal/v2/token"), "403 token-minting"),
    ];
    expect_verdicts(
        &lab,
        "--repo acme/app",
        &refused.each_ref().map(|(case, verdict)| (case.as_str(), *verdict)),
    );
    not_run(lab.run("--repo https://github.com/acme/app", "true"), &["OWNER/NAME"]);
}

#[test]
fn an_app_mints_a_token_for_the_one_repository_and_revokes_it_at_the_end() {
    let lab =
        lab_with_github("{ github_app = { app_id = 42, private_key = { file = 'app.pem' } } }");
    not_run(lab.run("--repo acme/app", "true"), &["app.pem"]);
    // GitHub hands out its keys in PKCS #1.
    lab.sh("openssl genrsa -traditional -out /etc/egress/app.pem 2048").succeeds();
    lab.origin.on("/repos/acme/app/installation", |_| answer(200, r#"{"id": 7}"#));
    lab.origin.on("/repos/acme/else/installation", |_| answer(404, r#"{"message": "Not Found"}"#));
    let token = json!({"token": CANARY, "expires_at": "2099-01-01T00:00:00Z", "permissions": {"contents": "read"}});
    lab.origin.on("/app/installations/7/access_tokens", move |_| answer(201, token.to_string()));
    lab.origin.on("/installation/token", |_| answer(204, ""));

    lab.sh("cp /etc/egress/app.pem found.pem").succeeds();
    let script = format!(
        "{VERDICT} {BEARER} -d {{}} https://api.github.com/graphql; {VERDICT} -T found.pem https://api.github.com/graphql"
    );
    lab.run("--repo acme/app --write api.github.com", &script).prints("200\n403 credential-leak");
    let seen = lab.origin.take();
    let lines: Vec<_> =
        seen.iter().map(|seen| format!("{} {}", seen.method, seen.target)).collect();
    assert_eq!(
        lines,
        [
            "GET /repos/acme/app/installation",
            "POST /app/installations/7/access_tokens",
            "POST /graphql",
            "DELETE /installation/token"
        ]
    );
    let page = format!("{VERDICT} {BEARER} https://api.github.com/repositories/9/pulls?page=2");
    lab.run("--repo acme/app", &page).prints("200");
    assert_eq!(lab.origin.take()[2].header("authorization").unwrap(), format!("Bearer {CANARY}"));
    let proof = seen[1].header("authorization").unwrap().strip_prefix("Bearer ").unwrap();
    let claims = verified_claims(&lab, proof, "/etc/egress/app.pem");
    assert_eq!(
        (&claims["iss"], claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap()),
        (&json!(42), 600)
    );
    assert_eq!(
        serde_json::from_slice::<Value>(&seen[1].body).unwrap(),
        json!({"repositories": ["app"], "permissions": {"contents": "read"}})
    );
    assert!(keys(&seen[2..]).iter().all(|key| *key == Some(format!("Bearer {CANARY}"))));
    lab.record(json!({"event": "credential-revoked", "credential": "GITHUB_TOKEN"}));

    let config = lab.read("/etc/egress/egress.toml");
    lab.configure(&config.replace("app_id", "installation_id = 8, app_id"));
    not_run(lab.run("--repo acme/app", "true"), &["acme/app is in installation 7"]);
    lab.configure(&config);
    // A job that fails to start gives its token back too.
    not_run(lab.run("--repo acme/app --env GH_TOKEN=x", "true"), &["--env GH_TOKEN"]);
    assert_eq!(lab.origin.take_lines().last().unwrap(), "DELETE api.github.com/installation/token");
    not_run(lab.run("--repo acme/else", "true"), &["not installed on acme/else", "404"]);
    let without = lab.run("", "echo ${GITHUB_TOKEN-unset}").succeeds();
    assert!(without.stdout == "unset\n" && without.stderr.contains("pass --repo"), "{without:?}");
    not_run(lab.run("--credential GITHUB_TOKEN", "true"), &["pass --repo"]);
}

/// Answers a batch as GitHub does: with a signed link to its bucket, and another to verify with.
fn serve_lfs(lab: &Lab) {
    for host in ["github-cloud.s3.amazonaws.com", "lfs.github.com"] {
        lab.resolver.point(host, address::ORIGIN);
    }
    for owner in ["acme", "other"] {
        lab.origin.on(&format!("/{owner}/app.git/info/lfs/objects/batch"), move |seen| {
            let mut batch: Value = serde_json::from_slice(&seen.body).unwrap();
            for object in batch["objects"].as_array_mut().unwrap() {
                let path = format!("{owner}/app/objects/{}", object["oid"].as_str().unwrap());
                object["actions"] = json!({
                    "upload": {
                        "href": format!("https://github-cloud.s3.amazonaws.com/media/{path}?actor_id=1&key_id=0"),
                        "header": {"Authorization": format!("AWS4-HMAC-SHA256 Signature={owner}"), "x-amz-date": "20300101T000000Z"},
                    },
                    "verify": {
                        "href": format!("https://lfs.github.com/{path}/verify"),
                        "header": {"Authorization": format!("RemoteAuth {owner}"), "Accept": "application/vnd.git-lfs+json"},
                    },
                });
            }
            let mut response = answer(200, json!({"objects": batch["objects"]}).to_string());
            response.headers_mut().insert("content-type", "application/vnd.git-lfs+json".parse().unwrap());
            response
        });
    }
}

#[test]
fn lfs_objects_go_up_by_the_links_that_the_token_was_given_and_by_no_others() {
    let lab = lab_with_github("{ file = 'token' }\nwrite = true");
    serve_lfs(&lab);
    let push = "set -e; export HOME=$(mktemp -d); cd; git config --global user.name a; git config --global user.email a@example.com
        git config --global lfs.locksverify false; git lfs install >&2; git init -q -b main app; cd app; git lfs track large >&2
        seq 100000 > large; git add .; git commit -qm first; git remote add origin https://github.com/acme/app.git
        oid=$(sha256sum < large | cut -c-64); git lfs push --object-id origin $oid >&2";
    let uploads = || {
        let seen = lab.origin.take().into_iter().filter(|seen| seen.host != "github.com");
        Vec::from_iter(seen.map(|seen| {
            (seen.header("authorization").map(String::from), seen.host, seen.target, seen.body)
        }))
    };
    lab.sh(push).succeeds();
    let direct = uploads();
    assert_eq!(direct.len(), 2);
    let others = format!(
        r#"put() {{ {VERDICT} -T large "$@"; }}; link="https://github-cloud.s3.amazonaws.com/media/acme/app/objects/$oid?actor_id=1&key_id=0"
        put -H 'Authorization: AWS4-HMAC-SHA256 Signature=other' "$link"
        put -H 'Authorization: AWS4-HMAC-SHA256 Signature=acme' "$link&X-Amz-Signature=other"
        put -H 'Authorization: AWS4-HMAC-SHA256 Signature=acme' "$(echo $link | sed s/acme/other/)"
        put {BEARER} "$link"; put {BEARER} https://lfs.github.com/acme/app
        {VERDICT} -F file=@large https://github-cloud.s3.amazonaws.com/"#
    );
    for flags in ["--repo acme/app", ""] {
        lab.run(flags, &format!("{push}\n{others}")).prints(&"403 credential-required\n".repeat(6));
        assert_eq!(uploads(), direct);
    }
    lab.record(json!({"host": "lfs.github.com", "status": 200, "credential": "GITHUB_TOKEN"}));

    // The link of an earlier job is worth nothing, and a read takes no key there.
    let again = format!(
        "{VERDICT} -d x -H 'Authorization: RemoteAuth acme' https://lfs.github.com{}; {VERDICT} {BEARER} https://lfs.github.com/",
        direct[1].2
    );
    lab.run("", &again).prints("403 credential-required\n200");
    assert!(matches!(&uploads()[..], [(Some(key), ..)] if key.starts_with("Bearer ghp_egress")));
    let elsewhere = push.replace("acme/app", "other/app");
    assert!(!lab.run("--repo acme/app", &elsewhere).output().status.success());
    assert_eq!(uploads(), []);
}

#[test]
fn the_token_reaches_release_uploads_and_raw_files_and_a_diff_is_followed() {
    let lab = lab_with_github("{ file = 'token' }\nwrite = true");
    for host in
        ["uploads.github.com", "raw.githubusercontent.com", "patch-diff.githubusercontent.com"]
    {
        lab.resolver.point(host, address::ORIGIN);
    }
    let upload = |repository, key| {
        format!(
            "{key} --data-binary asset https://uploads.github.com/repos/{repository}/releases/1/assets?name=a.zip"
        )
    };
    let cases = [
        (upload("acme/app", BEARER), "200"),
        (upload("acme/app", "-H 'Authorization: Bearer theirs'"), "403 credential-required"),
        (upload("other/app", BEARER), "403 write-not-allowed"),
        (format!("{BEARER} https://raw.githubusercontent.com/acme/app/main/README.md"), "200"),
        (format!("{BEARER} https://raw.githubusercontent.com/other/app/main/README.md"), "200"),
        ("-L https://github.com/redirect?https://patch-diff.githubusercontent.com/raw/acme/app/pull/1.diff".into(), "200"),
    ];
    let cases = cases.each_ref().map(|(case, verdict)| (case.as_str(), *verdict));
    expect_verdicts(&lab, "--repo acme/app --read @github", &cases);
    let bearer = Some(format!("Bearer {CANARY}"));
    assert_eq!(keys(&lab.origin.take()), [bearer.clone(), bearer, None, None, None]);
}
