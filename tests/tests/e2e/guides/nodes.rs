//! The guides to the agent, as root.

use super::*;
use egress_lab::{CANARY, Command, Running, eventually, start_daemon};
use serde_json::json;
use std::collections::BTreeMap;

/// Prepares a runner's unit and a stand-in for systemd. `cargo xtask vm` has the real one.
fn add_runner(lab: &Lab) {
    let systemctl = r#"case "$*" in
        *enable*) SYSTEMD_OFFLINE=1 exec /bin/systemctl "$@" ;;
        'start egress.service')
            egress start --foreground >/dev/null 2>&1 </dev/null &
            for try in $(seq 600); do egress status >/dev/null 2>&1 && break; sleep 0.1; done ;;
        esac"#;
    stand_in(lab, "/usr/local/bin/systemctl", systemctl);
    lab.write("/etc/systemd/system/runner.service", "[Service]\nExecStart=/bin/true\nUser=bob\n");
    // A unit's slice is at the top of the hierarchy, so that has to be a cgroup of the lab's.
    let mount = "mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup";
    let top = lab.node.cgroup.join("top").display().to_string();
    lab.sh(&format!(
        "set -e; mkdir -p /run/systemd/system {top}; echo $$ > {top}/cgroup.procs; unshare --cgroup sh -ec '{mount}'"
    ))
    .succeeds();
}

/// A script of root's on a node that has had [`add_runner`].
fn as_root(lab: &Lab, script: &str) -> Command {
    lab.sh(r#"echo $$ > /sys/fs/cgroup/cgroup.procs && exec unshare --cgroup sh -c "$1""#)
        .argument(script)
}

/// A script in the runner's cgroup, with the variables that the guide has written for it.
fn as_runner(lab: &Lab, script: &str) -> Command {
    let cgroup = "/sys/fs/cgroup/egress.slice/egress-ci.slice/runner.service";
    let enter = format!("set -ea; mkdir -p {cgroup}; echo $$ > {cgroup}/cgroup.procs");
    lab.sh(&format!("{enter}; . /etc/runner.env; {script}"))
}

fn start_docker(lab: &Lab) -> Running {
    lab.write_image();
    let daemon = start_daemon(lab, "daemon");
    lab.sh("docker import image.tar tools").succeeds();
    daemon
}

#[test]
fn the_readme() {
    let (lab, mut page) = (lab(), Page::open("README.md"));
    // CI runs the first itself. `cargo xtask dist --check` and `cargo xtask k8s` cover the others.
    page.skip(&["cargo xtask demo", "cargo install", "helm install"]);
    stand_in(&lab, "/usr/local/bin/claude", "curl -s https://api.anthropic.com/v1/models");
    let script = page.script("claude").replace("your-project", "~/project");
    lab.sh(&script)
        .as_alice()
        .env("ANTHROPIC_API_KEY", CANARY)
        .prints("hello from api.anthropic.com");

    add_runner(&lab);
    as_root(&lab, &page.script("egress attach")).succeeds();
    lab.origin.take();
    as_runner(&lab, "for host in example.com ci.example.com; do curl -s https://$host/; curl -s -d x https://$host/; done").succeeds();
    assert_eq!(
        lab.origin.take_lines(),
        ["GET example.com/", "GET ci.example.com/", "POST ci.example.com/"]
    );
}

#[test]
fn setting_up_a_node() {
    let (lab, mut page) = (lab(), Page::open("docs/node.md"));
    add_runner(&lab);
    as_root(&lab, &page.script("egress doctor").replace("sk-your-key", CANARY)).succeeds();
    let (config, rules) = (lab.read("/etc/egress/egress.toml"), page.block("[http]"));
    let table = config.split("\n\n").find(|part| part.starts_with("[http]")).unwrap();
    lab.configure(&config.replace(table, &rules));
    for step in ["config check", "egress attach", "egress env", "egress verify"] {
        // The live view would not end, and the test of its picture runs it.
        as_root(&lab, &page.script(step).replace("--watch", "")).succeeds();
    }
    let job = r#"curl -s -H "Authorization: Bearer $OPENAI_API_KEY" https://api.openai.com/v1/models
        curl -s -d x https://ci.example.com/; curl -s https://example.com/ | grep -o host-not-listed"#;
    as_runner(&lab, job)
        .prints("hello from api.openai.com\nhello from ci.example.com\nhost-not-listed");
    assert_eq!(keys(&lab), [format!("Bearer {CANARY}")]);
}

#[test]
fn confining_workers() {
    let mut page = Page::open("docs/attach.md");
    // `agent::docker` runs these daemons, in cgroups that it fences off.
    page.skip(&["--cgroup /hosted", "dockerd-rootless.sh", "podman run"]);
    let with_unit = lab();
    add_runner(&with_unit);
    as_root(&with_unit, &format!("egress start; {}", page.script("--unit"))).succeeds();
    as_runner(&with_unit, "curl -s https://example.com/").prints("hello from example.com");

    let lab = lab();
    let _daemon = start_docker(&lab);
    lab.configure(&page.block("[proxy]"));
    lab.sh("egress start").succeeds();
    let run = |script: String| lab.sh(&script.replace("IMAGE", "tools")).succeeds();
    let alone = run(page.script("--netns") + "egress detach web");
    assert!(alone.stdout.ends_with("hello from github.com\n"), "{alone:?}");
    assert_eq!(run(page.script("--docker-network")).stdout, "hello from github.com\n");

    stand_in(&lab, "/usr/local/bin/scp", "");
    let remote = run(page.script("--explicit") + ". ./remote.env; curl -s https://github.com/");
    assert_eq!(remote.stdout, "hello from github.com\n");
    lab.sh("nft 'table inet filter { chain input { type filter hook input priority 0; }; }'")
        .succeeds();
    run(page.script("nft insert"));
    for sandbox in ["web", "builds", "remote"] {
        eventually(sandbox, || !lab.records(json!({"sandbox": sandbox, "status": 200})).is_empty());
    }
}

#[test]
fn coming_from_iron_proxy_or_hermes() {
    let (lab, mut page) = (lab(), Page::open("docs/migrating.md"));
    lab.write("translated.toml", page.block("[credentials.CI_TOKEN]"));
    let job =
        r#"curl -s -d x -H "Authorization: Bearer $CI_TOKEN" https://ci.example.com/v1/builds/1"#;
    lab.run("--config translated.toml", job).env("CI_TOKEN", CANARY).succeeds();
    assert_eq!(keys(&lab), [format!("Bearer {CANARY}")]);

    let _daemon = start_docker(&lab);
    let attached = lab.sh(&page.script("attach hermes")).env("OPENAI_API_KEY", CANARY).succeeds();
    let variables: BTreeMap<String, String> = serde_json::from_str(&attached.stdout).unwrap();
    lab.write(
        "env",
        String::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}\n"))),
    );
    lab.sh(
        r#"docker run --env-file env -v /run/egress/trust:/run/egress/trust:ro tools sh -c "$1""#,
    )
    .argument(
        r#"curl -s -H "Authorization: Bearer $OPENAI_API_KEY" https://api.openai.com/v1/models"#,
    )
    .succeeds();
    assert_eq!(keys(&lab), [format!("Bearer {CANARY}")]);
}
