//! Private package registries, as the user's own settings name them.

use egress_lab::{CANARY, Files, Lab, RUST, TOOLS, answer};
use serde_json::json;

/// Serves `files` to requests that have a login.
fn serve(lab: &Lab, files: Files) {
    for (path, bytes) in files {
        let kind = if path.ends_with('/') { "text/html" } else { "application/octet-stream" };
        lab.origin.on(&path, move |seen| {
            let mut answer = answer(
                if seen.headers.contains_key("authorization") { 200 } else { 401 },
                bytes.clone(),
            );
            answer.headers_mut().insert("content-type", kind.parse().unwrap());
            answer
        });
    }
}

/// Runs `script` for Alice, who has these files, and returns the logins that the registry saw.
fn logins(lab: &Lab, files: &[(&str, &str)], script: &str) -> Vec<String> {
    files.iter().for_each(|(path, text)| {
        lab.write(&format!("/home/alice/{path}"), text.replace("SECRET", CANARY))
    });
    lab.sh("chown -R alice /home/alice").succeeds();
    let path = format!(
        "{RUST}/bin:{TOOLS}/node/node_modules/.bin:{TOOLS}/python/bin:/usr/local/bin:/usr/bin"
    );
    // The lab fails a test whose output has the secret.
    let script = format!("set -e; {script}; env; find ~/.[a-z]* -type f -size -9 -exec cat {{}} +");
    lab.run("--read registry.test", &script).as_alice().env("PATH", &path).succeeds();
    let mut logins: Vec<_> = lab
        .origin
        .take()
        .iter()
        .map(|seen| {
            seen.headers
                .get("authorization")
                .map_or("none", |value| value.to_str().unwrap())
                .to_owned()
        })
        .collect();
    logins.dedup();
    files.iter().for_each(|(path, _)| {
        std::fs::remove_file(lab.path(&format!("/home/alice/{path}"))).unwrap()
    });
    logins
}

fn basic() -> String {
    use base64::Engine;
    format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(format!("ann:{CANARY}")))
}

const NPMRC: (&str, &str) = (
    ".npmrc",
    "registry=https://registry.test/\n//registry.test/:_authToken=SECRET\naudit=false\nupdate-notifier=false\n",
);

#[test]
fn npm_pnpm_and_yarn_use_the_users_registry_and_never_have_its_token() {
    let lab = Lab::new();
    serve(&lab, lab.npm_package("greet", 10));
    let fresh =
        r#"rm -rf ./*; echo '{"license": "MIT", "dependencies": {"greet": "1"}}' > package.json"#;
    let yarnrc =
        (".yarnrc", "registry \"https://registry.test/\"\ndisable-self-update-check true\n");
    for (install, lock) in [
        ("npm install", "package-lock.json"),
        ("yarn install", "yarn.lock"),
        ("pnpm install", "pnpm-lock.yaml"),
    ] {
        let script = format!(
            "{fresh}; {install}; grep -q registry.test {lock}; test -e node_modules/greet/noise"
        );
        assert_eq!(
            logins(&lab, &[NPMRC, yarnrc], &script),
            [format!("Bearer {CANARY}")],
            "{install}"
        );
    }
    // The host's pnpm refuses a project that was installed from another store than its own.
    lab.write("/home/alice/.npmrc", NPMRC.1);
    lab.sh(&format!("{TOOLS}/node/node_modules/.bin/pnpm remove greet >&2; ls -A . node_modules | grep -c -e store -e greet; true")).as_alice().prints("0");
    lab.sh("grep -c greet package.json; true").as_alice().prints("0");
}

#[test]
fn bun_and_yarn_4_do_too_and_mise_has_the_users_versions() {
    let lab = Lab::new();
    serve(&lab, lab.npm_package("greet", 10));
    let modules = format!("{TOOLS}/other-node/node_modules");
    let fresh = r#"rm -rf ./*; echo '{"dependencies": {"greet": "1"}}' > package.json"#;
    let bunfig = (
        ".bunfig.toml",
        "[install]\nregistry = { url = 'https://registry.test/', token = 'SECRET' }",
    );
    let yarnrc = (
        ".yarnrc.yml",
        "npmRegistryServer: https://registry.test\nnpmAuthToken: SECRET\nnpmAlwaysAuth: true\nnodeLinker: node-modules\nenableTelemetry: false\nnpmMinimalAgeGate: 0",
    );
    for (settings, program) in [(bunfig, "@oven/bun-linux-x64/bin/bun"), (yarnrc, ".bin/yarn")] {
        let script =
            format!("{fresh}; {modules}/{program} install; test -e node_modules/greet/noise");
        assert_eq!(logins(&lab, &[settings], &script), [format!("Bearer {CANARY}")], "{program}");
    }
    let mise = (".config/mise/config.toml", "[tools]\nnode = '20.1.0'\n[env]\nKEY = 'SECRET'");
    let script =
        format!("MISE_OFFLINE=1 {modules}/.bin/mise ls --current | grep -q 'node.*20.1.0'");
    assert!(logins(&lab, &[mise], &script).is_empty());
}

#[test]
fn pip_uv_cargo_and_maven_do_too() {
    let lab = Lab::new();
    serve(&lab, lab.wheel("greet", 10));
    let pip = (
        ".config/pip/pip.conf",
        "[global]\nindex-url = https://ann:SECRET@registry.test/simple\ndisable-pip-version-check = true",
    );
    assert_eq!(logins(&lab, &[pip], "python3 -m pip install -q -t one greet"), [basic()]);
    let uv = [
        (".config/uv/uv.toml", "[[index]]\nurl = 'https://registry.test/simple'\ndefault = true"),
        (".netrc", "machine registry.test login ann password SECRET"),
    ];
    assert_eq!(logins(&lab, &uv, "uv pip install -q --target two greet"), [basic()]);

    let archive = lab.pack(r#"mkdir -p greet-1.0.0/src; touch greet-1.0.0/src/lib.rs; printf '[package]\nname = "greet"\nversion = "1.0.0"\n' > greet-1.0.0/Cargo.toml; tar czf ../packed greet-1.0.0"#);
    let checksum = lab.sh("sha256sum /tmp/packed").succeeds().stdout[..64].to_owned();
    let entry =
        json!({"name": "greet", "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum});
    let config = json!({"dl": "https://registry.test/{crate}", "auth-required": true});
    serve(
        &lab,
        vec![
            ("/config.json".into(), config.to_string().into()),
            ("/gr/ee/greet".into(), entry.to_string().into()),
            ("/greet".into(), archive),
        ],
    );
    let cargo = [
        (
            ".cargo/config.toml",
            "[source.crates-io]\nreplace-with = 'lab'\n[registries.lab]\nindex = 'sparse+https://registry.test/'\ncredential-provider = 'cargo:token'",
        ),
        (".cargo/credentials.toml", "[registries.lab]\ntoken = 'SECRET'"),
    ];
    assert_eq!(
        logins(
            &lab,
            &cargo,
            "cargo new -q app; cd app; echo 'greet = \"1\"' >> Cargo.toml; cargo check -q"
        ),
        [CANARY]
    );

    let settings = "<settings><servers><server><id>lab</id><username>ann</username><password>SECRET</password></server></servers>
        <mirrors><mirror><id>lab</id><mirrorOf>*</mirrorOf><url>https://registry.test/maven</url></mirror></mirrors></settings>";
    assert_eq!(
        logins(
            &lab,
            &[(".m2/settings.xml", settings)],
            "mvn -B com.example:plugin:1:goal >/dev/null 2>&1 || true"
        ),
        [basic()]
    );
}

#[test]
fn a_registrys_token_allows_nothing_and_goes_with_no_write() {
    let lab = Lab::new();
    lab.write("/home/alice/.npmrc", NPMRC.1.replace("SECRET", CANARY));
    let verdicts = |flags: &str, requests: &[&str]| {
        let script: Vec<_> =
            requests.iter().map(|request| format!("{} {request}", crate::VERDICT)).collect();
        lab.run(flags, &script.join("; ")).as_alice()
    };
    verdicts("", &["https://registry.test/a"]).prints("403 host-not-listed");
    verdicts("--read registry.test/a", &["https://registry.test/b"]).prints("403 path-not-listed");
    lab.sh("egress start").succeeds();
    let requests = [
        "https://registry.test/a",
        "-X PUT -d x https://registry.test/a",
        "http://registry.test/a",
        "https://other.test/a",
    ];
    verdicts("--read '*' --write registry.test", &requests).prints("200\n200\n200\n200");
    let has_login: Vec<_> =
        lab.origin.take().iter().map(|seen| seen.headers.contains_key("authorization")).collect();
    assert_eq!(has_login, [true, false, false, false]);
    lab.record(json!({"method": "GET", "credential": "REGISTRY_1_REGISTRY_TEST"}));
}
