use super::*;
use egress_sys::Environment;

/// What the job gets of `text` as the file `name`, and each login as `HOST TEMPLATE SECRET`.
fn read(files: &[(&str, &str)]) -> (String, Vec<String>) {
    let home = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::create_dir_all(home.path().join(name).parent().unwrap()).unwrap();
        std::fs::write(home.path().join(name), text).unwrap();
    }
    let environment = Environment(vec![("TOKEN".into(), "SECRET-from-env".into())]);
    let found = UserSettings::read(
        Places { home: home.path(), environment: &environment },
        &[],
        home.path(),
        None,
        &[],
    );
    assert!(found.problems.is_empty(), "{:?}", found.problems);
    assert!(
        !format!("{:?} {:?}", found.files, found.left_out).contains("SECRET"),
        "{:?}",
        found.files
    );
    let login =
        |one: &Login| format!("{} {} {}", one.registry.authority(), one.template, *one.secret);
    (found.files[&home.path().join(files[0].0)].clone(), found.logins.iter().map(login).collect())
}

#[test]
fn an_npmrc_keeps_its_registries_however_it_was_saved() {
    let clean = "registry=https://npm.example.com/\n@a:registry=https://a.example.com:8443/npm/\nsave-exact=true\n";
    let text = format!(
        "{clean}; //old.example.com/:_authToken=SECRET\n//npm.example.com/:_authToken=${{TOKEN}}\n\
         //a.example.com:8443/npm/:username=ann\n//a.example.com:8443/npm/:_password=\"U0VDUkVU\"\notp-seed=SECRET\n"
    );
    for text in
        [text.clone(), format!("\u{feff}{}", text.replace('\n', " \r\n").replacen('=', " = ", 3))]
    {
        let logins = [
            "a.example.com:8443 Basic ann:{key} SECRET",
            "npm.example.com Bearer {key} SECRET-from-env",
        ];
        assert_eq!(read(&[(".npmrc", &text)]), (clean.into(), logins.map(String::from).into()));
    }
}

#[test]
fn a_login_in_a_url_is_taken_out_even_if_it_is_not_escaped() {
    let text = "[global]\nindex-url = https://ann:SECRET%2F@one.example.com/simple\nextra_index_url =\n  https://SECRET@two.example.com/@x\n  \
                https://ann:SECRET/a@b@three.example.com/\n  https://four.example.com:8443/@x\nproxy = http://ann:SECRET@proxy.example.com\n";
    let (clean, logins) = read(&[
        (".config/pip/pip.conf", text),
        (
            ".netrc",
            "machine four.example.com login bo password SECRET\nmachine other.example.com login bo password SECRET",
        ),
    ]);
    assert_eq!(
        clean,
        "[global]\nindex-url = https://one.example.com/simple\nextra-index-url = \n    https://two.example.com/@x\n    https://three.example.com/\n    https://four.example.com:8443/@x\n"
    );
    let wanted = [
        "one.example.com Basic ann:{key} SECRET/",
        "two.example.com Basic {key}: SECRET",
        "three.example.com Basic ann:{key} SECRET/a@b",
        "four.example.com:8443 Basic bo:{key} SECRET",
    ];
    assert_eq!(logins, wanted);
}

#[test]
fn each_tool_keeps_its_registry_and_loses_its_token() {
    let maven = "<settings xmlns='http://maven.apache.org/SETTINGS/1.0.0'><servers><server><id>m</id><username>ann</username><password>SECRET</password></server></servers>\
        <mirrors><mirror><id>m</id><mirrorOf>*</mirrorOf><url>https://r.example.com/</url></mirror></mirrors>\
        <profiles><profile><id>p</id><properties><gpg.passphrase>SECRET</gpg.passphrase></properties></profile></profiles></settings>";
    let cases: [(&[_], _); 5] = [
        (
            &[(
                ".yarnrc.yml",
                "npmScopes:\n  a:\n    npmRegistryServer: https://r.example.com/\n    npmAuthIdent: ann:SECRET\n",
            )],
            "Basic ann:{key}",
        ),
        (
            &[(
                ".bunfig.toml",
                "[install.scopes]\na = { url = 'https://r.example.com/', token = 'SECRET' }",
            )],
            "Bearer {key}",
        ),
        (
            &[(
                ".config/uv/uv.toml",
                "[[index]]\nurl = 'https://ann:SECRET@r.example.com/'\ndefault = true",
            )],
            "Basic ann:{key}",
        ),
        (
            &[
                (
                    ".cargo/config.toml",
                    "[registries.a]\nindex = 'sparse+https://r.example.com/'\n[env]\nDB = 'SECRET'",
                ),
                (".cargo/credentials.toml", "[registries.a]\ntoken = 'SECRET'"),
            ],
            "{key}",
        ),
        (&[(".m2/settings.xml", maven)], "Basic ann:{key}"),
    ];
    for (files, template) in cases {
        let (clean, logins) = read(files);
        assert!(clean.contains("https://r.example.com/"), "{clean}");
        assert_eq!(logins, [format!("r.example.com {template} SECRET")]);
    }
}

#[test]
fn git_keeps_its_identity_from_an_included_file_and_no_token() {
    let text = "[include]\npath = ~/more\n[url \"https://x:SECRET@git.example.com/\"]\ninsteadOf = https://git.example.com/\n\
                [http]\nextraHeader = Authorization: SECRET\n[alias]\nst = status\nup = !curl -u SECRET\n[commit]\ngpgSign = true";
    let (clean, _) = read(&[(".gitconfig", text), ("more", "[user]\nemail = ann@example.com")]);
    assert_eq!(
        clean,
        "[alias]\n\tst = status\n[safe]\n\tdirectory = *\n[user]\n\temail = ann@example.com\n"
    );
}

#[test]
fn a_name_alone_in_an_npmrc_is_a_switch_and_a_stray_token_is_not() {
    let (clean, _) = read(&[(".npmrc", "legacy-peer-deps\nnpm_a1B2c3D4\n")]);
    assert_eq!(clean.trim(), "legacy-peer-deps=true");
}

#[test]
fn a_token_in_a_path_becomes_a_login_where_the_registry_takes_both() {
    let text = "[global]\nindex-url = https://dl.cloudsmith.io/SECRET/acme/app/python/simple/\nextra-index-url =\n  \
                https://repo.fury.io/SECRET-1234567890123/acme/\n  https://repo.fury.io/acme/simple/\n  https://dl.cloudsmith.io/public/acme/b/\n";
    let (clean, logins) = read(&[(".config/pip/pip.conf", text)]);
    let urls: Vec<_> =
        clean.split_whitespace().filter_map(|word| word.strip_prefix("https://")).collect();
    let wanted = "dl.cloudsmith.io/basic/acme/app/python/simple/ repo.fury.io/acme/ repo.fury.io/acme/simple/ dl.cloudsmith.io/public/acme/b/";
    assert_eq!(urls.join(" "), wanted);
    let wanted = [
        "dl.cloudsmith.io Basic token:{key} SECRET",
        "repo.fury.io Basic {key}: SECRET-1234567890123",
    ];
    assert_eq!(logins, wanted);
}
