//! `[metrics]`.

use super::*;
use crate::VERDICT;
use egress_lab::eventually;
use rustix::process::{Signal, kill_process};

const ALERTS: &str = include_str!("../../../../examples/prometheus/alerts.yml");

#[test]
fn they_count_what_happened_under_bounded_labels_and_pass_promtool() {
    let lab = node("[metrics]\nlisten = '127.0.0.1:9464'\n[http]\nwrite = ['a.test']");
    attach_cgroup(&lab, "ci", "");
    worker(
        &lab,
        "ci",
        "curl -s -d 12345 https://a.test/ https://a.test/ https://chosen-by-worker.test/",
    )
    .succeeds();
    lab.sh(
        "for n in 1 2 3; do egress run --name chosen-by-caller-$n -- curl -s https://a.test/; done",
    )
    .succeeds();
    let scrape =
        || lab.sh("curl -sf http://127.0.0.1:9464/metrics | tee scraped").succeeds().stdout;
    let scraped = scrape();
    for line in [
        r#"egress_requests_total{protocol="https",sandbox="ci",verdict="allow"} 2"#,
        r#"egress_sent_bytes_total{protocol="https",sandbox="ci",verdict="allow"} 10"#,
        r#"egress_requests_total{protocol="https",sandbox="(runs)",verdict="allow"} 3"#,
        r#"egress_denials_total{reason="host-not-listed"} 3"#,
        r#"egress_denials_total{reason="credential-leak"} 0"#,
        "egress_healthy 1",
    ] {
        assert!(scraped.lines().any(|own| own == line), "{line} in {scraped}");
    }
    assert!(!scraped.contains("chosen"), "{scraped}");
    lab.write("alerts.yml", ALERTS);
    lab.sh("promtool check metrics < scraped && promtool check rules alerts.yml").succeeds();
    let words = ALERTS.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-');
    for word in words.filter(|word| word.starts_with("egress_")) {
        assert!(scraped.contains(&format!("# TYPE {word} ")), "{word}");
    }

    egress(&lab, "detach ci");
    kill_process(crate::process(&lab, "egress-proxy"), Signal::KILL).unwrap();
    let scraped = scrape();
    assert!(
        !scraped.contains(r#""ci""#) && scraped.contains(r#"{event="proxy-restart"} 1"#),
        "{scraped}"
    );
}

#[test]
fn health_follows_a_failing_source_and_the_listener_follows_a_reload() {
    let lab = Lab::new();
    let credential = "[credentials.TOKEN]\nhosts = ['api.test']\nsource.file = 'key'\n";
    lab.configure(credential);
    let write_key = "umask 077; echo a-key-of-some-length > /etc/egress/key";
    lab.sh(&format!("{write_key}; egress start")).succeeds();
    let health = || {
        lab.sh(&format!("{VERDICT} http://127.0.0.1:9464/health")).output().stdout.trim().to_owned()
    };
    assert_eq!(health(), "000");
    lab.configure(&format!("{credential}[metrics]\nlisten = '127.0.0.1:9464'"));
    egress(&lab, "reload");
    assert_eq!(health(), "200");
    lab.sh("rm /etc/egress/key").succeeds();
    eventually("it is unhealthy", || health() == "503");
    lab.sh(write_key).succeeds();
    eventually("it is healthy again", || health() == "200");
}

#[test]
fn no_sandbox_reaches_them_even_with_every_range_open() {
    let lab = node(
        "mode = 'learn'\n[metrics]\nlisten = '0.0.0.0:9464'\n[network]\nbuiltin_deny_cidrs = false\ntcp = ['raw.test:9464']",
    );
    attach_cgroup(&lab, "ci", "");
    add_bridge(&lab, "br0", 0);
    egress(&lab, "attach vms --interface br0");
    lab.resolver.point("here.test", "172.30.0.1".parse().unwrap());
    lab.resolver.point("raw.test", address::NODE);
    let script = "for host in 127.0.0.1 203.0.113.2 172.30.0.1 here.test raw.test; do curl -s http://$host:9464/health; done | grep -cx ok
        curl -s -H 'Host: 127.0.0.1:9464' http://203.0.113.2:9464/health | grep -cx ok; true";
    lab.sh(script).prints("5\n1");
    for confined in
        [lab.run("", script), worker(&lab, "ci", script), machine(&lab, "br0-2", script)]
    {
        confined.prints("0\n0");
    }
}
