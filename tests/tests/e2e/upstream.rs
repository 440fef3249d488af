//! A corporate proxy, here a real Squid on the inner network.

use crate::{VERDICT, expect_verdicts, not_run};
use egress_lab::{CANARY, Lab, Running, address};

const CONFIG: &str =
    "[upstream]\nproxy = 'http://squid.test:3128'\nproxy_login = { file = 'login' }\n";

/// It wants a login, and prints each request's method and target.
fn squid(lab: &Lab, rules: &str) -> Running {
    lab.resolver.point("squid.test", address::INNER);
    lab.write("/etc/egress/login", "node:pass word\n");
    lab.write(
        "/tmp/squid.conf",
        format!(
            "http_port 10.99.0.10:3128\npid_filename none\ncache deny all\ncache_log /dev/null\npinger_enable off
            auth_param basic program /usr/lib/squid/basic_ncsa_auth /tmp/users\nacl known proxy_auth REQUIRED
            acl web port 443\n{rules}\nhttp_access allow known
            logformat short %rm %ru\naccess_log stdio:/tmp/squid.log short"
        ),
    );
    let script = "echo node:$(openssl passwd -apr1 'pass word') > /tmp/users; chmod 644 /tmp/users
        mount -t tmpfs none /dev/shm; exec squid -N -d 1 -f /tmp/squid.conf 2>&1";
    let squid = lab.world.sh(script).start();
    while !squid.line().contains("Accepting HTTP") {}
    squid
}

fn heard(lab: &Lab, count: usize) -> Vec<String> {
    egress_lab::eventually("Squid has logged it", || {
        lab.read("/tmp/squid.log").lines().count() >= count
    });
    let mut lines: Vec<_> = lab.read("/tmp/squid.log").lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn the_proxy_is_sent_to_the_very_address_that_was_checked() {
    let lab = Lab::new();
    let _squid = squid(&lab, "");
    lab.resolver.point("meta.test", address::METADATA);
    lab.resolver.point("inner.test", address::INNER);
    lab.write("/etc/egress/token", CANARY);
    let more = "[network]\nprivate = { 'inner.test' = ['10.99.0.10'] }\ntcp = ['a.test:8443']
        [credentials.TOKEN]\nhosts = ['a.test']\nsource.file = 'token'";
    lab.configure(&format!("{CONFIG}{more}"));
    let cases = [
        (r#"-H "Authorization: $TOKEN" https://a.test/"#, "200"),
        ("http://a.test/", "200"),
        ("https://a.test:8443/", "200"),
        ("https://inner.test/", "200"),
        ("https://meta.test/", "403 denied-address"),
    ];
    expect_verdicts(&lab, "--read '*'", &cases);
    assert_eq!(heard(&lab, 3), [443, 80, 8443].map(|port| format!("CONNECT 203.0.113.10:{port}")));
    let seen = lab.origin.take();
    assert!(
        seen[0].header("authorization") == Some(CANARY)
            && seen.iter().all(|seen| seen.header("proxy-authorization").is_none())
    );

    lab.write("/etc/egress/login", "node:wrong");
    assert!(
        lab.run("", "curl -s https://a.test/")
            .succeeds()
            .stdout
            .contains("check `upstream.proxy_login`")
    );
    lab.write("/etc/egress/login", "no colon");
    not_run(lab.run("", "true"), &["USER:PASSWORD"]);
}

#[test]
fn a_proxy_that_goes_by_names_gets_names_and_plain_requests() {
    let lab = Lab::new();
    let _squid = squid(&lab, "http_access deny CONNECT !web");
    lab.resolver.point("meta.test", address::METADATA);
    lab.configure(&format!("{CONFIG}proxy_target = 'name'"));
    let script = format!(
        "curl -s https://a.test/ http://b.test/one http://b.test/two; {VERDICT} http://meta.test/"
    );
    lab.run("--read '*'", &script)
        .prints("hello from a.test\nhello from b.test\nhello from b.test\n403 denied-address");
    assert_eq!(
        heard(&lab, 3),
        ["CONNECT a.test:443", "GET http://b.test/one", "GET http://b.test/two"]
    );
    // Its error pages may quote a request, and so the login.
    lab.origin.publish("/quoted", "pass word");
    lab.run("--read '*'", "curl -s http://b.test/quoted").prints("*********");
}
