//! Real clients send generated requests and fetch generated answers, with egress and without it.
//!
//! `EGRESS_SEED=7 cargo xtask test differential` tries others.

use egress_lab::{Lab, address};
use serde_json::{Value, json};

const FILES: [(&str, &str); 6] = [
    ("cases.py", include_str!("cases.py")),
    ("client.js", include_str!("client.js")),
    ("client.py", include_str!("client.py")),
    ("compare.py", include_str!("compare.py")),
    ("origin.js", include_str!("origin.js")),
    ("origin.py", include_str!("origin.py")),
];

/// Returns the counts of what was compared.
fn compare(lab: &Lab, what: &str) -> Value {
    for (name, text) in FILES {
        lab.write(name, text);
    }
    lab.write("world.pem", lab.pki.root_pem());
    lab.certify("raw.test");
    lab.certify("raw2.test");
    lab.resolver.point("raw2.test", address::SECOND_SPARE);
    let seed = std::env::var("EGRESS_SEED").unwrap_or("1".into());
    let origins = ["exec python3 origin.py", "exec node origin.js"]
        .map(|script| lab.world.sh(script).env("SEED", &seed).start());
    assert_eq!(origins.each_ref().map(|origin| origin.line()), ["up"; 2]);
    let script = format!(
        "set -e; NODE_EXTRA_CA_CERTS=world.pem python3 client.py {what} > direct.json
         egress run --env SEED --write '*.test' -- python3 client.py {what} > confined.json 2> summary || cat summary >&2
         python3 compare.py {what}"
    );
    let output = lab.sh(&script).env("SEED", &seed).succeeds();
    assert!(output.stderr.is_empty(), "{}", output.stderr);
    serde_json::from_str(&output.stdout).unwrap()
}

#[test]
fn an_origin_sees_the_request_that_it_would_without_egress() {
    let lab = Lab::new();
    let counts = compare(&lab, "requests");
    assert!(counts["compared"].as_u64() > Some(850), "{counts}");
    assert!(counts["explained"].as_u64() > Some(10), "{counts}");
    assert_eq!(counts["explained"], lab.decisions(json!({"reason": "bad-request"})));
    assert!(lab.records(json!({"path": "/refused", "verdict": "allow"})).is_empty());
}

#[test]
fn a_client_gets_the_answer_that_curl_would_without_egress() {
    let counts = compare(&Lab::new(), "answers");
    assert!(counts["compared"].as_u64() > Some(400), "{counts}");
}
