//! The responder, as dig and the C library meet it.

use crate::{VERDICT, python};
use egress_lab::{Lab, Zone, address};
use serde_json::json;
use std::net::Ipv4Addr;

/// Prints the status and the number of answers.
const STATUS: &str = r"status() { dig +tries=1 +time=30 $* | sed -n 's/.*status: \([A-Z]*\).*/\1/p; s/.*ANSWER: \([0-9]*\).*/\1/p' | xargs; }";

#[test]
fn a_listed_name_is_resolved_once_by_a_query_of_our_own() {
    let lab = Lab::new();
    let script =
        "dig +short +qid=4242 +cookie +ednsopt=65001:73656372657473 +subnet=192.0.2.0/24 A.TeSt
                  dig +short +tcp a.test; dig +short TXT a.test; curl -s https://a.test/";
    lab.run("--read a.test", script)
        .prints("203.0.113.10\n203.0.113.10\n\"from the world\"\nhello from a.test");
    assert_eq!(lab.resolver.questions(), ["a.test. A", "a.test. TXT"]);
    let query = &lab.resolver.queries()[0];
    assert!(query.edns.iter().all(|edns| edns.options().as_ref().is_empty()), "{query:?}");
    lab.record(json!({"kind": "dns", "verdict": "allow", "host": "a.test", "query": "A"}));
}

#[test]
fn only_the_configured_resolvers_are_asked_and_one_may_be_down() {
    let lab = Lab::new();
    lab.configure("[dns]\nresolvers = ['203.0.113.11', '203.0.113.54:53']");
    lab.other_resolver.point("a.test", address::STRANGER);
    lab.run("--read a.test", "dig +short @203.0.113.53 a.test").prints("203.0.113.11");
    assert!(lab.resolver.questions().is_empty());
}

#[test]
fn an_unlisted_name_gets_an_address_of_its_own_and_no_resolver_hears_of_it() {
    let lab = Lab::new();
    lab.configure("[http]\nread = ['*.ok.test']\ndeny = ['bad.ok.test']");
    let script = format!(
        "dig +short one.test two.test ONE.test bad.ok.test; dig +short TXT secret.one.test
         {VERDICT} https://one.test/; {VERDICT} http://bad.ok.test/; curl -s two.test:8443; true"
    );
    let output = lab.run("", &script).succeeds().stdout;
    let lines: Vec<_> = output.lines().collect();
    let addresses: Vec<Ipv4Addr> = lines[..4].iter().map(|line| line.parse().unwrap()).collect();
    assert!(addresses.iter().all(|ip| matches!(ip.octets(), [198, 18 | 19, ..])), "{addresses:?}");
    assert!(
        addresses[0] == addresses[2]
            && addresses[0] != addresses[1]
            && addresses[0] != addresses[3]
    );
    assert_eq!(lines[4..], ["403 host-not-listed", "403 denied-by-rule"]);
    assert!(lab.resolver.questions().is_empty());
    lab.record(json!({"kind": "dns", "host": "secret.one.test", "verdict": "deny", "reason": "host-not-listed"}));
    lab.record(
        json!({"kind": "connect", "host": "two.test", "port": 8443, "reason": "port-not-allowed"}),
    );
}

#[test]
fn a_refused_connection_to_a_listed_name_has_that_name_too() {
    let lab = Lab::new();
    lab.run("--read a.test", "! curl -s a.test:8443").succeeds();
    lab.record(
        json!({"kind": "connect", "host": "a.test", "address": "203.0.113.10", "port": 8443}),
    );
}

#[test]
fn the_pool_is_bounded_and_only_what_it_issued_leads_to_the_proxy() {
    let lab = Lab::new();
    let script = r#"
resolver = udp("")
def address(name):
    resolver.sendto(query(name), ("203.0.113.53", 53))
    return inet_ntoa(resolver.recv(512)[-4:])
first = address("first.test")
attempt(lambda: tcp(first, 443))
later = [address(f"n{n}.test") for n in range(4096)]
print(len(set(later)))
attempt(lambda: tcp(first, 443))
attempt(lambda: tcp(later[0], 443))
"#;
    python(&lab, "", script).prints("ok\n4096\nEPERM\nok");
}

#[test]
fn addresses_in_denied_ranges_are_never_shown() {
    let lab = Lab::new();
    lab.resolver.point("metadata.test", address::METADATA);
    lab.resolver.set("mixed.test", Zone::Addresses(vec![address::INNER, address::ORIGIN]));
    let script = format!(
        "dig +short mixed.test; dig +short metadata.test | cut -c1-5; {VERDICT} http://metadata.test/; {VERDICT} http://mixed.test/"
    );
    lab.run("--read '*'", &script).prints("203.0.113.10\n198.1\n403 denied-address\n200");
    assert_eq!(
        lab.origin.take().iter().map(|seen| seen.address.ip()).collect::<Vec<_>>(),
        [address::ORIGIN]
    );
    lab.record(json!({"kind": "dns", "host": "metadata.test", "reason": "denied-address"}));
}

#[test]
fn a_search_goes_on_past_the_unlisted_names() {
    let lab = Lab::new();
    lab.write("/etc/resolv.conf", "nameserver 203.0.113.53\nsearch corp.test\noptions ndots:5\n");
    let script = format!(
        "{STATUS}; status a.test.corp.test; curl -s http://a.test/; getent hosts wiki | xargs"
    );
    lab.run("--read a.test --read wiki.corp.test", &script)
        .prints("NXDOMAIN 0\nhello from a.test\n203.0.113.10 wiki.corp.test");
    assert_eq!(lab.resolver.questions(), ["a.test. A", "wiki.corp.test. A"]);
}

#[test]
fn a_resolv_conf_that_links_into_run_still_works() {
    let lab = Lab::new();
    lab.write(
        "/run/systemd/resolve/stub.conf",
        "nameserver 2001:db8::10\nnameserver 203.0.113.53\nsearch test\n",
    );
    lab.sh("ln -sf /run/systemd/resolve/stub.conf /etc/resolv.conf").succeeds();
    lab.run("--read a.test", "getent hosts a | xargs").prints("203.0.113.10 a.test");
    assert!(lab.records(json!({"kind": "connect"})).is_empty());
}

#[test]
fn aaaa_and_https_queries_get_an_empty_answer() {
    let lab = Lab::new();
    let script =
        format!("{STATUS}; status AAAA a.test; status HTTPS a.test; status AAAA other.test");
    lab.run("--read a.test", &script).prints("NOERROR 0\nNOERROR 0\nNOERROR 0");
    assert!(lab.resolver.questions().is_empty());
    lab.sh("dig +short AAAA a.test").prints("2001:db8::10");
}

#[test]
fn trouble_upstream_is_servfail_and_a_missing_name_is_nxdomain() {
    let lab = Lab::new();
    lab.resolver.set("failing.test", Zone::Failing);
    lab.resolver.set("silent.test", Zone::Silent);
    let script = format!(
        "{STATUS}; status failing.test; status silent.test; status missing.example; status a.test"
    );
    lab.run("--read '*'", &script).prints("SERVFAIL 0\nSERVFAIL 0\nNXDOMAIN 0\nNOERROR 1");
    lab.record(json!({"kind": "dns", "host": "silent.test", "error": "dns_timeout"}));
}

#[test]
fn a_large_answer_arrives_whole_over_tcp() {
    let lab = Lab::new();
    lab.resolver.set(
        "many.test",
        Zone::Addresses((100..220).map(|n| Ipv4Addr::new(203, 0, 113, n)).collect()),
    );
    let script = "dig +ignore many.test | grep -c 'flags:.* tc'; dig +short many.test | wc -l";
    lab.run("--read many.test", script).prints("1\n120");
}

#[test]
fn a_name_that_is_not_a_host_name_goes_nowhere() {
    let lab = Lab::new();
    let script = format!(
        r"{STATUS}; status 'a\.b.test'; status 'a\032b.test'; status 'a\000.test'; status -x 10.99.0.10; status a.test"
    );
    lab.run("--read '*'", &script).prints(&format!("{}NOERROR 1", "NXDOMAIN 0\n".repeat(4)));
    assert_eq!(lab.resolver.questions(), ["a.test. A"]);
}

#[test]
fn a_later_resolver_hears_only_of_what_an_earlier_one_failed_at() {
    let lab = Lab::new();
    lab.configure("[dns]\nresolvers = ['203.0.113.53', '203.0.113.54']");
    lab.resolver.point("wiki.corp.example", address::STRANGER);
    lab.resolver.set("failing.test", Zone::Failing);
    lab.run("--read '*'", "dig +short wiki.corp.example missing.example failing.test")
        .prints("203.0.113.11\n203.0.113.10");
    assert_eq!(lab.other_resolver.questions(), ["failing.test. A"]);
}
