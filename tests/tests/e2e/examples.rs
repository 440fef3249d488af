//! The files in `examples`, as they are shipped. `cargo xtask vm` runs the one for cloud-init.

use egress_lab::{CANARY, Lab, address, eventually};

#[test]
fn the_ci_job_builds_with_a_placeholder_and_fails_on_a_denial() {
    let lab = Lab::new();
    lab.resolver.point("api.github.com", address::ORIGIN);
    lab.write("/srv/ci-job.yml", include_str!("../../../examples/ci-job.yml"));
    let step = "import yaml; print(yaml.safe_load(open('/srv/ci-job.yml'))['jobs']['build']['steps'][1]['run'])";
    let job = |build: &str| {
        lab.sh(r#"printf '#!/bin/sh\n%s\n' "$2" > build.sh; chmod +x build.sh; bash -ec "$(python3 -c "$1")""#)
            .argument(step)
            .argument(build)
            .as_alice()
            .env("GITHUB_TOKEN", CANARY)
            .env("GITHUB_REPOSITORY", "acme/app")
            .env("GITHUB_STEP_SUMMARY", "/home/alice/summary")
    };
    job(
        r#"curl -s -H "Authorization: Bearer $GITHUB_TOKEN" https://api.github.com/repos/acme/app"#,
    )
    .prints("hello from api.github.com");
    assert_eq!(lab.origin.take()[0].header("authorization"), Some(&*format!("Bearer {CANARY}")));
    assert_eq!(job("curl -s https://elsewhere.test/").output().status.code(), Some(123));
    assert!(lab.read("/home/alice/summary").contains("elsewhere.test"));
}

#[test]
fn the_coding_agent_reaches_its_model_and_may_not_change_ci() {
    let lab = Lab::new();
    lab.resolver.point("api.anthropic.com", address::ORIGIN);
    lab.write("/srv/coding-agent.sh", include_str!("../../../examples/coding-agent.sh"));
    let commit = "git add -A; git -c user.name=agent -c user.email=agent@example.com commit -q --allow-empty -m work";
    lab.sh(&format!("git init -q; {commit}")).as_alice().succeeds();
    let agent = |file: &str| {
        let work = format!(
            r#"curl -s --create-dirs -o {file} -d '{{}}' -H "x-api-key: $ANTHROPIC_API_KEY" https://api.anthropic.com/v1/messages; {commit}"#
        );
        let command = lab.sh(r#"sh /srv/coding-agent.sh sh -c "$1""#).argument(&work);
        command.as_alice().env("ANTHROPIC_API_KEY", CANARY)
    };
    assert!(agent("answer").succeeds().stdout.contains("To open a pull request"));
    assert_eq!(lab.origin.take()[0].header("x-api-key"), Some(CANARY));
    assert_eq!(agent(".github/workflows/new.yml").output().status.code(), Some(1));
}

#[test]
fn prometheus_scrapes_a_node_with_the_example_config() {
    let lab = Lab::new();
    lab.configure(&format!("[metrics]\nlisten = '{}:9464'", address::NODE));
    let config = include_str!("../../../examples/prometheus/prometheus.yml");
    lab.write("prometheus.yml", config.replace("15s", "1s"));
    lab.write("alerts.yml", include_str!("../../../examples/prometheus/alerts.yml"));
    lab.write("nodes.json", include_str!("../../../examples/prometheus/nodes.json"));
    lab.sh("egress start && promtool check config prometheus.yml").succeeds();
    let serve = "exec prometheus --config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:9090";
    let _prometheus = lab.world.sh(serve).start();
    eventually("the node has been scraped", || {
        let asked =
            lab.world.sh("promtool query instant http://127.0.0.1:9090 egress_healthy").output();
        asked.stdout.contains(r#"job="egress", pool="ci"} => 1"#)
    });
}

#[test]
fn the_orchestrator_makes_200_sandboxes_approves_a_request_and_tears_them_down() {
    let lab = Lab::new();
    lab.write("orchestrator.py", include_str!("../../../examples/orchestrator.py"));
    let parent = lab.node.cgroup.display();
    lab.sh(&format!("egress start; python3 orchestrator.py {parent} 200 https://a.test/"))
        .prints("approving read a.test for job-199\nhello from a.test\ntore down 200 of 200");
    assert_eq!(lab.origin.take_lines(), ["GET a.test/"]);
    assert!(lab.node.child_cgroups().is_empty());
}
