//! The explicit proxy, for a machine that the node does not host: here, the world.

use super::*;
use crate::VERDICT;
use serde_json::json;

const LISTEN: &str = "[proxy]\nlisten = '203.0.113.2:9090'\n";

fn remote(lab: &Lab, name: &str, script: &str) -> Command {
    lab.world.sh(&format!(". ./{name}.env; {script}"))
}

fn attach(lab: &Lab, name: &str, flags: &str) {
    egress(lab, &format!("attach {name} --explicit {flags} && egress env {name} > {name}.env"));
}

#[test]
fn each_token_brings_its_own_policy_and_placeholders() {
    let lab = node(&format!("{LISTEN}{WITH_TOKEN}"));
    lab.resolver.point("meta.test", address::METADATA);
    attach(&lab, "one", "--read a.test --read a.test:8443 --read meta.test --tcp raw.test:80");
    attach(&lab, "two", "--read b.test");
    let cases = [
        ("https://a.test/", "200"),
        ("http://a.test/", "200"),
        ("https://a.test:8443/", "200"),
        ("-p -d x http://raw.test/", "200"),
        (r#"-d x -H "Authorization: $TOKEN" https://api.test/"#, "200"),
        ("-d x http://a.test/", "403 write-not-allowed"),
        ("https://b.test/", "403 host-not-listed"),
        ("http://b.test/", "403 host-not-listed"),
        ("http://a.test:81/", "403 host-not-listed"),
        ("https://meta.test/", "403 denied-address"),
        ("-H 'Host: a.test' http://b.test/", "403 host-mismatch"),
        ("--connect-to a.test:443:b.test:443 https://a.test/", "403 host-mismatch"),
    ];
    for (arguments, verdict) in cases {
        remote(&lab, "one", &format!("{VERDICT} {arguments}")).prints(verdict);
    }
    let seen = lab.origin.take();
    assert!(seen.len() == 5 && seen[4].header("authorization") == Some(KEY));
    assert!(
        seen.iter().all(|seen| seen.header("proxy-authorization").is_none() && seen.target == "/")
    );
    remote(&lab, "two", &format!("{VERDICT} https://b.test/; {VERDICT} https://a.test/"))
        .prints("200\n403 host-not-listed");
    remote(&lab, "two", "wget -qO- https://b.test/ --ca-certificate $SSL_CERT_FILE")
        .prints("hello from b.test");
    remote(&lab, "two", "curl -s -w '%{http_connect}' https://b.test:22/; true").prints("403");
    egress(&lab, "status");
    lab.record(json!({"sandbox": "two", "host": "a.test", "verdict": "deny"}));
}

#[test]
fn git_sends_its_token_when_it_is_asked() {
    let lab = node(LISTEN);
    let _server = lab.git_server();
    lab.sh("git init -q /srv/git/app; git -C /srv/git/app -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first").succeeds();
    attach(&lab, "job", "--read git.test");
    remote(&lab, "job", "git clone -q https://git.test/app; git -C app log --format=%s")
        .prints("first");
    egress(&lab, "status");
    lab.record(json!({"sandbox": "job", "path": "/app/git-upload-pack", "verdict": "allow"}));
}

#[test]
fn without_a_valid_token_nothing_passes() {
    let lab = node(&format!("{LISTEN}[http]\nread = ['a.test']"));
    attach(&lab, "job", "");
    let fetch = format!("{VERDICT} http://a.test/; true");
    for proxy in ["203.0.113.2:9090", "job:guess@203.0.113.2:9090"] {
        lab.world.sh(&fetch).env("http_proxy", proxy).prints("407 proxy-token-required");
    }
    for (command, verdict) in [
        ("reload", "200"),
        ("stop", "000"),
        ("start", "200"),
        ("setup --rotate-tokens", "407 proxy-token-required"),
        ("env job > job.env", "200"),
        ("detach job", "407 proxy-token-required"),
    ] {
        egress(&lab, command);
        remote(&lab, "job", &fetch).prints(verdict);
    }
    assert_eq!(lab.origin.take().len(), 3);
    lab.record(json!({"reason": "proxy-token-required"}));
}

#[test]
fn status_says_that_it_is_not_forced_and_what_cannot_work_is_refused() {
    let lab = node("");
    refused(lab.sh("egress attach job --explicit"), &["set `listen` under [proxy]"]);
    lab.configure(LISTEN);
    egress(&lab, "reload");
    attach(&lab, "job", "--read a.test");
    assert!(
        status(&lab)["sandboxes"][0]["forced"] == false
            && egress(&lab, "status").contains("NOT FORCED")
    );
    refused(
        lab.sh(&format!("egress attach job --cgroup {}", cgroup(&lab, "job"))),
        &["a sandbox of its own"],
    );
    lab.configure(&LISTEN.replace("9090", "9091"));
    egress(&lab, "reload; egress env job > job.env");
    remote(&lab, "job", "echo $NO_PROXY; curl -s https://a.test/")
        .prints("localhost,127.0.0.1,::1\nhello from a.test");
    lab.sh("ss -Hltn 'sport = 9090'").prints("");
}
