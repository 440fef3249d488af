//! The guides to `egress run`, as a user who is not root.

use super::*;
use egress_lab::{CANARY, eventually};

#[test]
fn getting_started() {
    let (lab, mut page) = (lab(), Page::open("docs/getting-started.md"));
    let as_alice = |script: &str| lab.sh(script).as_alice();
    // `cargo xtask dist --check` installs it.
    as_alice(page.block("cargo install").lines().last().unwrap()).succeeds();

    let (commands, shown) = page.session("$ egress run");
    as_alice(&commands[0]).prints(&shown);
    lab.write_for_alice("project/package.json", "{}");
    let said = as_alice(&page.script("--read example.com")).succeeds().stdout;
    assert!(said.contains("write-not-allowed"), "{said}");
    assert!(lab.origin.take_lines().contains(&"GET example.com/".into()));

    let build = "curl -fs https://github.com/ && curl -fs -d x https://ci.example.com/v1/builds/1";
    stand_in(&lab, "/home/alice/project/build.sh", build);
    as_alice(&page.script("./build.sh")).succeeds();
    assert_eq!(lab.origin.take_lines(), ["GET github.com/", "POST ci.example.com/v1/builds/1"]);

    let agent = r#"import os, urllib.request as web
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
web.urlopen(web.Request("https://api.openai.com/v1/responses", b"{}", key))"#;
    lab.write_for_alice("project/agent.py", agent);
    as_alice(&page.script("OPENAI_API_KEY").replace("sk-your-key", CANARY)).succeeds();
    assert_eq!(keys(&lab), [CANARY; 2].map(|key| format!("Bearer {key}")));

    let said = as_alice(&page.script("egress logs")).succeeds().stdout;
    assert!(said.contains("host-not-listed") && said.contains("api.openai.com"), "{said}");
    let first_steps = Page::open("docs/troubleshooting.md").block("egress explain");
    assert!(as_alice(&first_steps).succeeds().stdout.contains("deny"));
}

#[test]
fn confining_a_ci_job() {
    let (lab, mut page) = (lab(), Page::open("docs/ci.md"));
    let build = |script| stand_in(&lab, "/home/alice/project/build.sh", script);
    build("curl -fs https://mirror.example.com/");
    lab.sh(&page.script("egress suggest")).as_alice().succeeds();
    let enforced = page.script("--fail-on-denial");
    lab.sh(&enforced).as_alice().prints("hello from mirror.example.com");

    let step = "import sys, yaml; print(yaml.safe_load(sys.stdin)[0]['run'])";
    let variables = "export GITHUB_REPOSITORY=acme/app GITHUB_STEP_SUMMARY=~/summary";
    let workflow = lab.sh(&format!(r#"{variables}; eval "$(python3 -c "$1")""#)).argument(step);
    workflow.input(page.block("run: >-")).as_alice().env("GITHUB_TOKEN", CANARY).succeeds();
    assert!(lab.read("/home/alice/summary").contains("mirror.example.com"));

    lab.origin.take();
    build("curl -s https://example.com/");
    assert_eq!(lab.sh(&enforced).as_alice().output().status.code(), Some(123));
    assert!(lab.origin.take().is_empty());
}

/// Each agent is a script that calls its model. `cargo xtask agents` runs the real ones.
#[test]
fn coding_agents() {
    let (lab, mut page) = (lab(), Page::open("docs/coding-agents.md"));
    let agent = r#"curl -fs -d {} -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/v1/messages"#;
    for name in ["claude", "codex", "gemini", "opencode"] {
        stand_in(&lab, &format!("/usr/local/bin/{name}"), agent);
    }
    stand_in(&lab, "/home/alice/project/start-codex.sh", "exec codex");
    for start in ["--ask", "--profile codex", "--continue"] {
        let script = page.script(start).replace("your-project", "~/project");
        lab.sh(&script).as_alice().env("ANTHROPIC_API_KEY", CANARY).succeeds();
        let seen = lab.origin.take();
        assert_eq!(seen.len(), script.matches("egress run").count());
        assert!(seen.iter().all(|request| request.header("x-api-key") == Some(CANARY)));
    }

    lab.write_for_alice(".config/egress/profiles/helper.toml", page.block("how_to_log_in"));
    lab.write_for_alice(".helper/login.json", format!(r#"{{"account": {{"key": "{CANARY}"}}}}"#));
    stand_in(&lab, "/usr/local/bin/helper", "grep -c egress- ~/.helper/login.json");
    lab.sh("egress run -- helper").as_alice().prints("1");
}

#[test]
fn changing_a_running_jobs_rules() {
    let (lab, mut page) = (lab(), Page::open("docs/asking.md"));
    let as_alice = |script: &str| lab.sh(script).as_alice();
    let script = "echo up; read go; curl -s -d x https://api.example.com/v1/issues";
    let job = lab.run("--name job-42 --ask", script).as_alice().start();
    assert_eq!(job.line(), "up");
    as_alice(&page.script("egress allow")).succeeds();
    let rules = as_alice(&page.session("$ egress status").0[0]).succeeds().stdout;
    assert!(rules.contains("db.example.com") && !rules.contains("docs.example.com"), "{rules}");

    job.say("");
    let (commands, shown) = page.session("$ egress pending");
    let pending = || as_alice(&commands[0]).succeeds().stdout;
    eventually("the request waits", || pending().contains(shown.lines().nth(1).unwrap()));
    let id = |text: &str| text.lines().next().unwrap().to_owned();
    as_alice(&commands[1].replace(&id(&shown), &id(&pending()))).succeeds();
    assert_eq!(job.line(), "hello from api.example.com");
}
