//! Under random policies, the kernel, DNS, the proxy and `explain` come to the same verdicts.
//!
//! The seeds are fixed, and a failure names its own. `EGRESS_SEEDS=FROM..TO` tries others.

use crate::python;
use egress_lab::{Lab, address};
use fastrand::Rng;
use serde_json::{Value, json};

const NAMES: [&str; 7] =
    ["a.test", "b.test", "x.a.test", "y.x.a.test", "xa.test", "inner.test", "odd.test"];
const ADDRESSES: [&str; 4] = ["203.0.113.10", "203.0.113.11", "169.254.77.1", "10.99.0.10"];
const PATTERNS: [&str; 4] = ["*", "*.test", "*.a.test", "*.x.a.test"];
const RULE_PATHS: [&str; 9] = ["", "", "", "", "/**", "/a", "/a/*", "/a/**", "/*/b"];
const PATHS: [&str; 9] =
    ["/", "/a", "/A", "/a/", "/a/b", "/a/b/c", "/c/../a", "/%61/b", "/a?_method=PUT"];
const PROBES: usize = 60;

/// For each probe, what the connection and the request met.
const PROBER: &str = r#"
import http.client, json
context = ssl.create_default_context()
for method, host, port, path in json.load(sys.stdin):
    if port == 80:
        client = http.client.HTTPConnection(host, port)
    else:
        client = http.client.HTTPSConnection(host, port, context=context)
    try:
        client.request(method, path)
        print(client.getresponse().getheader("egress-reason", "allow"))
    except PermissionError:
        print("kernel")
    except (ConnectionError, ssl.SSLEOFError):
        print("closed")
"#;

fn pick<T: Copy>(random: &mut Rng, from: &[T]) -> T {
    from[random.usize(..from.len())]
}

fn rules(random: &mut Rng, most: usize, methods: &[&str]) -> Vec<String> {
    let hosts = [&NAMES[..], &ADDRESSES, &PATTERNS].concat();
    let count = random.usize(1..=most);
    let mut rule = || {
        let ports = ["", "", "", ":80", ":443", ":8443"];
        [methods, &hosts, &ports, &RULE_PATHS].map(|part| pick(random, part)).concat()
    };
    (0..count).map(|_| rule()).collect()
}

fn policy(random: &mut Rng) -> String {
    let (mut read, mut write) =
        (rules(random, 8, &[""]), rules(random, 5, &["", "POST ", "DELETE "]));
    let deny = rules(random, 2, &["", "", "GET ", "POST "]);
    let ranges = pick(random, &["", "deny_cidrs = ['203.0.113.11/32']"]);
    // A rule that allows a denied address does not load.
    let denied = [address::METADATA, address::INNER]
        .into_iter()
        .chain((!ranges.is_empty()).then_some(address::STRANGER));
    for address in denied {
        read.retain(|rule| !rule.contains(&address.to_string()));
        write.retain(|rule| !rule.contains(&address.to_string()));
    }
    let private = pick(random, &["", "private = { 'inner.test' = ['10.99.0.0/16'] }"]);
    format!(
        "[http]\nread = {read:?}\nwrite = {write:?}\ndeny = {deny:?}\n[network]\n{ranges}\n{private}"
    )
}

fn check(seed: u64) -> Vec<String> {
    let (lab, mut random) = (Lab::new(), Rng::with_seed(seed));
    let config = policy(&mut random);
    lab.configure(&config);
    lab.resolver.point("inner.test", address::INNER);
    lab.resolver.point("odd.test", address::STRANGER);
    let hosts = [&NAMES[..], &ADDRESSES].concat();
    let mut probe = || {
        let method = pick(&mut random, &["GET", "GET", "HEAD", "POST", "DELETE"]);
        (
            method,
            pick(&mut random, &hosts),
            pick(&mut random, &[80, 443, 8443]),
            pick(&mut random, &PATHS),
        )
    };
    let probes: Vec<_> = (0..PROBES).map(|_| probe()).collect();
    let met = python(&lab, "", PROBER).input(json!(probes).to_string()).succeeds().stdout;
    let explain = probes.iter().map(|(method, host, port, path)| {
        let scheme = if *port == 80 { "http" } else { "https" };
        format!("egress explain --json {method} '{scheme}://{host}:{port}{path}'\n")
    });
    let explained = lab.sh(&(explain.collect::<String>() + "true")).succeeds().stdout;
    let explained: Vec<Value> =
        serde_json::Deserializer::from_str(&explained).into_iter().flatten().collect();
    assert_eq!((met.lines().count(), explained.len()), (PROBES, PROBES));

    let (asked, mut allowed) = (lab.resolver.questions(), Vec::new());
    for ((probe @ (method, host, _, path), met), explained) in
        probes.iter().zip(met.lines()).zip(explained)
    {
        let case = format!(
            "seed {seed}: {probe:?} met {met}, and explain says {explained}, under\n{config}"
        );
        // `explain` resolves nothing, and says that its verdict depends on this.
        let resolves_to_denied = match *host {
            "inner.test" => !config.contains("private"),
            "odd.test" => config.contains("deny_cidrs"),
            _ => false,
        };
        let expected = match explained["reason"].as_str() {
            None if resolves_to_denied => "denied-address",
            reason => reason.unwrap_or("allow"),
        };
        match met {
            "kernel" | "closed" => assert!(
                ["denied-address", "port-not-allowed"].contains(&expected)
                    && explained["verdict"] == "deny",
                "{case}"
            ),
            _ => assert_eq!(met, expected, "{case}"),
        }
        if met == "allow" {
            assert!(!NAMES.contains(host) || asked.contains(&format!("{host}. A")), "{case}");
            allowed.push(format!("{method} {path}"));
        }
    }
    let seen = lab.origin.take().into_iter().map(|seen| format!("{} {}", seen.method, seen.target));
    assert_eq!(seen.collect::<Vec<_>>(), allowed, "seed {seed}");
    for name in NAMES.iter().filter(|name| asked.contains(&format!("{name}. A"))) {
        let covers = |rule: &str| {
            let host = rule.rsplit(' ').next().unwrap().split([':', '/']).next().unwrap();
            host.strip_prefix('*').map_or(host == *name, |ending| name.ends_with(ending))
        };
        let mut allowing =
            config.lines().skip(1).take(2).flat_map(|list| list.split('"').skip(1).step_by(2));
        assert!(allowing.any(covers), "seed {seed}: a resolver heard of {name} under\n{config}");
        let refusal = json!({"kind": "dns", "host": name, "reason": "host-not-listed"});
        assert!(lab.records(refusal).is_empty(), "seed {seed}: {name}");
    }
    met.lines().map(String::from).collect()
}

#[test]
fn the_kernel_dns_the_proxy_and_explain_agree() {
    let range = std::env::var("EGRESS_SEEDS").unwrap_or("0..12".into());
    let (from, to) = range.split_once("..").expect("EGRESS_SEEDS is FROM..TO");
    let met: Vec<_> = (from.parse().unwrap()..to.parse().unwrap()).flat_map(check).collect();
    for verdict in [
        "allow",
        "kernel",
        "host-not-listed",
        "write-not-allowed",
        "denied-by-rule",
        "path-not-listed",
    ] {
        assert!(met.iter().any(|met| met == verdict), "no probe met {verdict}");
    }
}
