//! The host's own services, inner networks, and names that only the host knows.

use crate::{VERDICT, expect_verdicts, not_run, python, python_unconfined};
use egress_lab::{Lab, Running, address};
use serde_json::json;

/// Serves HTTP on the node's 127.0.0.1:8001 and :8002, and on [::1]:8003.
fn services(lab: &Lab) -> Running {
    let script = r#"
import http.server as h, threading
setdefaulttimeout(None)
class Service(h.BaseHTTPRequestHandler):
    def do_GET(self):
        print(self.command, self.server.server_port, self.headers["host"], flush=True)
        self.send_response(200); self.send_header("content-length", 0); self.end_headers()
    do_POST = do_GET
for host, port in ("127.0.0.1", 8001), ("127.0.0.1", 8002), ("::1", 8003):
    h.ThreadingHTTPServer.address_family = family(host)
    threading.Thread(target=h.ThreadingHTTPServer((host, port), Service).serve_forever).start()
print("up", flush=True)"#;
    let server = python_unconfined(lab, script).start();
    assert_eq!(server.line(), "up");
    server
}

/// Returns what the services have seen since the last call.
fn seen(lab: &Lab, services: &Running) -> Vec<String> {
    lab.sh("curl -s -H 'Host: end' http://127.0.0.1:8002/").succeeds();
    std::iter::repeat_with(|| services.line()).take_while(|line| line != "GET 8002 end").collect()
}

#[test]
fn a_rule_for_a_port_of_localhost_reaches_that_port_of_the_host_and_no_other() {
    let lab = Lab::new();
    let services = services(&lab);
    lab.resolver.point("rebound.test", [127, 0, 0, 1].into());
    expect_verdicts(
        &lab,
        "--read localhost:8001 --tcp 127.0.0.1:8003 --read '*:8001' --read '*:8002'",
        &[
            ("http://localhost:8001/", "200"),
            ("http://127.0.0.1:8001/", "200"),
            ("'http://[::1]:8001/'", "200"),
            ("-d x http://localhost:8001/", "403 write-not-allowed"),
            ("-d x http://localhost:8003/", "200"),
            ("http://localhost:8002/", "000"),
            ("-H 'Host: localhost:8002' http://a.test:8002/", "403 host-not-listed"),
            ("http://rebound.test:8001/", "403 denied-address"),
        ],
    );
    assert_eq!(
        seen(&lab, &services),
        [
            "GET 8001 localhost:8001",
            "GET 8001 127.0.0.1:8001",
            "GET 8001 [::1]:8001",
            "POST 8003 localhost:8003"
        ]
    );
    lab.record(json!({"host": "localhost", "port": 8003, "protocol": "tcp", "verdict": "allow"}));
    for flags in ["--learn", "--ask", "--write '*:8001'"] {
        let cases = [("http://localhost:8001/", "000")];
        expect_verdicts(&lab, flags, &cases);
        lab.run(
            flags,
            "curl -s -H 'Host: localhost:8001' http://a.test:8001/ | grep -c 'egress refused'",
        )
        .prints("1");
    }
    assert!(seen(&lab, &services).is_empty());
    // Its other ports are still its own.
    let own =
        "server = create_server(('127.0.0.1', 8002)); attempt(lambda: tcp('localhost', 8002))";
    python(&lab, "--read localhost:8001", own).prints("ok");
    lab.sh("egress explain GET http://localhost:8001/ --read 127.0.0.1:8001").succeeds();
    assert!(
        !lab.sh("egress explain GET http://localhost:8001/ --read '*:8001'")
            .output()
            .status
            .success()
    );
}

#[test]
fn an_attached_cgroup_gets_a_port_of_the_host_by_a_grant() {
    let lab = Lab::new();
    let (services, cgroup) = (services(&lab), lab.node.cgroup.join("job").display().to_string());
    lab.sh(&format!("egress start; egress attach job --cgroup {cgroup}")).succeeds();
    let fetch = format!(
        "echo $$ > {cgroup}/cgroup.procs; {VERDICT} http://localhost:8001/; {VERDICT} http://localhost:8002/; true"
    );
    for (command, expected) in
        [("status", "000"), ("allow job --read localhost:8001", "200"), ("revoke job --all", "000")]
    {
        lab.sh(&format!("egress {command}")).succeeds();
        lab.sh(&fetch).prints(&format!("{expected}\n000"));
    }
    assert_eq!(seen(&lab, &services), ["GET 8001 localhost:8001"]);
    let refused = lab.sh("egress attach vm --interface tap0 --tcp localhost:8001").output();
    assert!(refused.stderr.contains("can never apply"), "{refused:?}");
}

#[test]
fn a_rule_that_can_never_apply_does_not_load() {
    let lab = Lab::new();
    lab.configure("[metrics]\nlisten = '127.0.0.1:9464'");
    lab.write("job.toml", "[http]\nread = ['a.test', '10.99.0.10']");
    lab.write("open.toml", "[network]\nprivate = { 'a.test' = ['10.99.0.10'] }");
    for (flags, parts) in [
        ("--read localhost", ["--read: ", "name the port"]),
        ("--tcp 127.0.0.2:80", ["--tcp: ", "localhost:8080"]),
        ("--write '*.localhost:80'", ["never apply", "localhost:8080"]),
        ("--tcp localhost:9464", ["never apply", "egress's own"]),
        ("--tcp localhost:2", ["never apply", "egress's own"]),
        ("--read '[2001:db8::10]'", ["never apply", "IPv6"]),
        ("--policy job.toml", ["job.toml:2:19: ", "--private 10.99.0.10"]),
        ("--policy open.toml", ["open.toml:2:1: ", "in the config, or in `--private`"]),
        ("--private '*=10.0.0.0/8'", ["--private", "name a domain"]),
    ] {
        not_run(lab.run(flags, "true"), &parts);
    }
}

#[test]
fn private_opens_an_inner_network_for_a_domain_or_one_address() {
    let lab = Lab::new();
    for name in ["a.corp.test", "outsider.test"] {
        lab.resolver.point(name, address::INNER);
    }
    lab.resolver.point("meta.corp.test", address::METADATA);
    expect_verdicts(
        &lab,
        "--read '*' --private '*.corp.test=10.99.0.10'",
        &[
            ("https://a.corp.test/", "200"),
            ("https://outsider.test/", "403 denied-address"),
            ("https://meta.corp.test/", "403 denied-address"),
            ("http://10.99.0.10/", "000"),
        ],
    );
    expect_verdicts(
        &lab,
        "--read 10.99.0.10 --tcp 10.99.0.10:8443 --read outsider.test --private 10.99.0.10",
        &[
            ("http://10.99.0.10/", "200"),
            ("-k https://10.99.0.10:8443/", "200"),
            ("http://outsider.test/", "403 denied-address"),
        ],
    );
    assert_eq!(lab.origin.take().len(), 3);
}

#[test]
fn a_resolver_that_answers_from_the_benchmark_range_works_and_opens_nothing_else() {
    let lab = Lab::new();
    let route = "ip route add 198.18.0.5 dev wire; ip address add 198.18.0.1 dev wire";
    lab.sh(route).succeeds();
    lab.world.sh("ip address add 198.18.0.5 dev wire").succeeds();
    let serve = |host: &egress_lab::Host| host.sh("exec python3 -u -m http.server 8000").start();
    let servers = [serve(&lab.world), serve(&lab.node)];
    assert!(servers.iter().all(|server| server.line().contains("Serving")));
    for (name, address) in [
        ("vpn.test", [198, 18, 0, 5]),
        ("host.test", [198, 18, 0, 1]),
        ("inner.test", address::INNER.octets()),
    ] {
        lab.resolver.point(name, address.into());
    }
    lab.sh(&format!("{VERDICT} http://vpn.test:8000/; {VERDICT} http://host.test:8000/"))
        .prints("200\n200");
    lab.run("--read '*:8000'", "curl -s http://vpn.test:8000/ | grep -c \"'\\*=198.18.0.0/15'\"")
        .prints("1");
    expect_verdicts(
        &lab,
        "--read '*:8000' --private '*=198.18.0.0/15'",
        &[
            ("http://vpn.test:8000/", "200"),
            ("http://host.test:8000/", "403 denied-address"),
            ("http://inner.test:8000/", "403 denied-address"),
            ("-H 'Host: 198.18.0.5:8000' http://vpn.test:8000/", "403 denied-address"),
        ],
    );
}

#[test]
fn a_name_in_the_hosts_file_leads_where_it_does_on_the_host() {
    let lab = Lab::new();
    let services = services(&lab);
    lab.sh("printf '203.0.113.11 mirror.example\\n10.99.0.10 forge db\\n127.0.0.1 app.example\\n' >> /etc/hosts").succeeds();
    let cases = [
        ("https://mirror.example/", "200"),
        ("https://forge/", "200"),
        ("https://db:8443/", "200"),
        ("http://app.example:8001/", "200"),
    ];
    for (request, expected) in cases {
        lab.sh(&format!("{VERDICT} {request}")).prints(expected);
    }
    let rules = "--read mirror.example --read forge --tcp db:8443 --read app.example:8001";
    let opened =
        "--private forge=10.99.0.10 --private db=10.99.0.10 --private app.example=127.0.0.1";
    expect_verdicts(&lab, &format!("{rules} {opened}"), &cases);
    let addresses = Vec::from_iter(lab.origin.take().iter().map(|seen| seen.address.to_string()));
    assert_eq!((&addresses[..3], seen(&lab, &services).len()), (&addresses[3..], 2));
    expect_verdicts(&lab, rules, &[("https://forge/", "000"), ("http://app.example:8001/", "000")]);
    assert!(lab.resolver.questions().is_empty());
}

#[test]
fn a_worker_can_bind_to_and_dial_the_name_of_its_machine() {
    let script = "name = gethostname(); server = create_server((name, 8000)); attempt(lambda: tcp(name, 8000))";
    for is_in_file in [true, false] {
        let (lab, name) =
            (Lab::new(), rustix::system::uname().nodename().to_str().unwrap().to_lowercase());
        let entry = if is_in_file { format!("{} {name}\n", address::NODE) } else { String::new() };
        lab.write("/etc/hosts", format!("127.0.0.1 localhost\n{entry}"));
        lab.resolver.point(&name, address::NODE);
        python_unconfined(&lab, script).prints("ok");
        python(&lab, "--fail-on-denial", script).prints("ok");
    }
}

#[test]
fn a_short_name_is_found_in_a_search_domain_under_a_rule_for_either_name() {
    let lab = Lab::new();
    lab.write(
        "/etc/resolv.conf",
        format!("nameserver {}\nsearch other.example corp.example\n", address::RESOLVER),
    );
    for name in ["registry.corp.example", "db.prod.corp.example", "secret.corp.example"] {
        lab.resolver.point(name, address::STRANGER);
    }
    lab.resolver.point("inner.corp.example", address::INNER);
    let cases = [
        ("http://registry/", "200"),
        ("https://registry/", "200"),
        ("https://db.prod/", "200"),
        ("https://inner/", "200"),
    ];
    for (request, expected) in cases {
        lab.sh(&format!("{VERDICT} {request}")).prints(expected);
    }
    let unconfined = lab.origin.take_lines();
    for rules in [
        "--read registry --read db.prod --read inner --private inner.corp.example=10.99.0.10",
        "--read registry.corp.example --read db.prod.corp.example --read inner.corp.example --private inner=10.99.0.10",
        "--read '*.corp.example' --private '*.corp.example=10.99.0.0/16'",
        "--read '*' --private inner=10.99.0.10",
    ] {
        expect_verdicts(&lab, &format!("--fail-on-denial {rules}"), &cases);
        assert_eq!(lab.origin.take_lines(), unconfined, "{rules}");
    }
    expect_verdicts(&lab, "--tcp registry:8443", &[("https://registry:8443/", "200")]);
    lab.origin.take();

    lab.configure(
        "[http]\nread = ['*']\ndeny = ['secret.corp.example', 'registry.corp.example/admin']",
    );
    let refused = [
        ("http://secret/", "000"),
        ("-H 'Host: secret' http://a.test/", "502"),
        ("http://registry/admin", "403 denied-by-rule"),
    ];
    expect_verdicts(&lab, "", &refused);
    assert!(lab.origin.take().is_empty());
}
