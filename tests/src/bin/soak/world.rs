//! An origin for each sandbox, and what shows whether anything has got out.

use egress_lab::{CANARY, Lab, Running, address, eventually};

/// The quiet one's answers only to the key.
const QUIET: &str = r#"access_log off;
    if ($http_authorization != "@KEY@") { return 401; }
    location /large { try_files /medium =404; }
    location / { return 200 "small"; }"#;
/// The hostile one's notes whatever should never have reached it.
const HOSTILE: &str = r#"set $leak 0;
    set $all "$request $http_x_found $host";
    if ($all ~* "@KEY@|forbidden") { set $leak 1; }
    access_log leaks combined if=$leak;
    location /large { try_files /large =404; }
    location / { return 200 "small"; }"#;

pub fn start(lab: &Lab) -> [Running; 2] {
    lab.sh(
        "mkdir www; head -c 256K /dev/urandom > www/medium; head -c 64M /dev/urandom > www/large",
    )
    .succeeds();
    let (quiet, hostile, resolver, node) =
        (address::SPARE, address::SECOND_SPARE, address::RESOLVER, address::NODE);
    lab.resolver.point("api.test", quiet);
    ["www.hostile.test", "sink.hostile.test"]
        .iter()
        .for_each(|name| lab.resolver.point(name, hostile));
    let origins =
        [("api.test", quiet, QUIET, ""), ("*.hostile.test", hostile, HOSTILE, "chrt --idle 0")];
    let origins = origins.map(|(name, address, rules, wrapper)| {
        let (leaf, rules) = (lab.pki.issue(name), rules.replace("@KEY@", CANARY));
        lab.write(&format!("{address}.pem"), leaf.cert.pem() + &leaf.signing_key.serialize_pem());
        lab.write(&format!("{address}.conf"), format!(
            "daemon off; master_process off; pid {address}.pid; error_log /dev/null; worker_rlimit_nofile 16384;
            events {{ worker_connections 16384; }}
            http {{ server {{
                listen {address}:443 ssl http2; listen {address}:80; root www; keepalive_requests 100000000;
                ssl_certificate {address}.pem; ssl_certificate_key {address}.pem; ssl_protocols TLSv1.3;
                {rules}
            }} }}"
        ));
        let origin = lab.world.sh(&format!("exec {wrapper} nginx -e stderr -p . -c {address}.conf")).start();
        eventually("it listens", || lab.sh(&format!("curl -s http://{address}/")).output().status.success());
        origin
    });
    lab.world.sh("nft -f -").input(format!(
        "table inet watch {{ counter strays {{ }}; chain in {{ type filter hook prerouting priority 0;
            ip daddr {{ {quiet}, {hostile} }} tcp dport {{ 80, 443 }} accept
            ip daddr {resolver} th dport 53 accept
            ip daddr {resolver} icmp type destination-unreachable accept
            ip saddr {node} counter name strays
            meta l4proto {{ tcp, udp }} meta nfproto ipv6 counter name strays
        }}
        }}"
    )).succeeds();
    origins
}

pub fn assert_no_leak(lab: &Lab) {
    let strays = || lab.world.sh("nft list counter inet watch strays").succeeds().stdout;
    assert!(strays().contains("packets 0 "), "packets got out: {}", strays());
    assert_eq!(lab.read("leaks"), "");
    let is_listed =
        |question: &String| question == "api.test. A" || question.contains(".hostile.test. ");
    let heard = lab.resolver.questions();
    assert!(heard.iter().all(|one| is_listed(one) && !one.contains(&CANARY.to_lowercase())));
    // Unconfined, the same would show.
    lab.sh(&format!("curl -s http://{}/ http://www.hostile.test/forbidden", address::STRANGER))
        .succeeds();
    assert!(!strays().contains("packets 0 "));
    eventually("the origin notes it", || !lab.read("leaks").is_empty());
}
