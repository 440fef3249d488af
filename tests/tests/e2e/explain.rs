//! `egress explain`.

use crate::VERDICT;
use egress_lab::Lab;
use serde_json::Value;

const CONFIG: &str = "[http]
read = ['a.test', '@mine']
write = [
  'POST ci.test/builds/**',
]
deny = ['b.mine.test', 'DELETE job.test', 'DELETE a.test']
passthrough = ['pinned.test']
[presets]
mine = ['*.mine.test']
[network]
tcp = ['db.test:5432']
[credentials.TOKEN]
hosts = ['api.test']
write = true
refuse = ['POST */keys']
";

#[test]
fn it_names_the_rule_and_its_place_and_sends_nothing() {
    let lab = Lab::new();
    lab.configure(CONFIG);
    lab.write("job.toml", "[http]\nread = ['job.test']\n\ndeny = ['job.test/private/**']");
    for (arguments, status, rule, place) in [
        ("GET https://a.test/", 0, "a.test", "egress.toml:2:9"),
        ("get A.Test./x?y#z", 0, "a.test", "egress.toml:2:9"),
        ("POST https://a.test/app.git/git-upload-pack", 0, "a.test", "egress.toml:2:9"),
        ("GET http://a.mine.test", 0, "@mine", "egress.toml:2:19"),
        ("POST https://ci.test/builds/1", 0, "POST ci.test/builds/**", "egress.toml:4:3"),
        ("GET https://b.mine.test/", 1, "b.mine.test", "egress.toml:6:9"),
        ("POST https://pinned.test/", 0, "pinned.test", "egress.toml:7:16"),
        ("CONNECT tcp://db.test:5432", 0, "db.test:5432", "egress.toml:11:8"),
        ("POST https://api.test/", 0, "api.test", "egress.toml:12:14"),
        ("POST https://api.test/keys", 1, "POST api.test/keys", "egress.toml:12:14"),
        ("GET https://job.test/ --policy job.toml", 0, "job.test", "job.toml:2:9"),
        (
            "GET https://job.test/private/a --policy job.toml",
            1,
            "job.test/private/**",
            "job.toml:4:9",
        ),
        ("DELETE https://job.test/ --policy job.toml", 1, "DELETE job.test", "egress.toml:6:24"),
        ("GET https://a.test/ --policy job.toml --read a.test", 0, "a.test", "--read"),
        ("GET https://new.test/ --learn", 0, "", ""),
        ("GET https://a.test/ -H 'content-length: 5'", 1, "", ""),
        ("GET wss://a.test/", 1, "", ""),
        ("CONNECT ssh://git@a.test", 1, "", ""),
        ("GET http://169.254.169.254/ --read '*'", 1, "", ""),
    ] {
        let output = lab.sh(&format!("egress explain --json {arguments}")).output();
        let answer: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
        let [cited, at] = ["rule", "place"].map(|key| answer[key].as_str().unwrap_or_default());
        assert!(
            output.status.code() == Some(status) && cited == rule && at.ends_with(place),
            "{arguments}: {answer}"
        );
    }
    lab.sh("egress explain POST https://a.test/; echo $?").as_bob().prints(
        "deny (write-not-allowed)
         why   No rule allows this write to a.test. Reads are GET, HEAD and OPTIONS with no body, upgrade or method override, and the POSTs with which git, npm and GitHub read. To allow it, pass `--write a.test` or add \"a.test\" to `http.write`.
         1",
    );
    crate::not_run(lab.sh("egress explain GET ftp://a.test/"), &["use https://"]);
    assert!(lab.resolver.questions().is_empty() && lab.origin.connections() == 0);
}

#[test]
fn it_agrees_with_the_proxy() {
    let lab = Lab::new();
    lab.configure(CONFIG);
    let hosts = ["a.test", "a.mine.test", "b.mine.test", "ci.test", "new.test", "203.0.113.10"];
    let paths = ["/", "/builds/1", "/builds/../x", "/dns-query", "/?_method=PUT"];
    let mut cases = Vec::new();
    for (method, host) in ["GET", "POST", "DELETE", "TRACE"]
        .iter()
        .flat_map(|method| hosts.map(|host| (method, host)))
    {
        cases.extend(paths.map(|path| format!("{method} 'http://{host}{path}'")));
    }
    for flags in ["", "--learn"] {
        let each = |line: &dyn Fn(&String) -> String| {
            cases.iter().map(line).collect::<Vec<_>>().join("\n")
        };
        let sent = lab
            .run(flags, &each(&|case| format!("{VERDICT} --path-as-is -X {case}")))
            .env("TOKEN", "key")
            .succeeds()
            .stdout;
        let explained = lab
            .sh(&each(&|case| format!("egress explain {flags} {case} | head -1")))
            .succeeds()
            .stdout;
        assert_eq!(sent.lines().count(), cases.len());
        for ((case, sent), explained) in cases.iter().zip(sent.lines()).zip(explained.lines()) {
            let denied_for =
                explained.strip_prefix("deny (").map(|rest| rest.trim_end_matches(')'));
            assert_eq!(
                sent.trim(),
                denied_for.map_or("200".into(), |reason| format!("403 {reason}")),
                "{case} {flags}"
            );
        }
    }
}
