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
