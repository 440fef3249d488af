//! A sandbox's budget of tokens, against a worker that tries to get round it.

use super::{attach_cgroup, egress, node, worker};
use crate::{VERDICT, kill};
use egress_lab::{Lab, answer, eventually};
use serde_json::json;

const CONFIG: &str = "[credentials.TOKEN]\nhosts = ['api.test']\nwrite = true\napi = 'anthropic'
[metrics]\nlisten = '127.0.0.1:9464'";
const REQUEST: &str = r#"-H "authorization: $TOKEN" -d '{"model":"m","max_tokens":400}' https://api.test/v1/messages"#;

/// Each answer uses 10 tokens in and 390 out.
fn lab_with_answers() -> Lab {
    let lab = node(CONFIG);
    lab.origin.on("/v1/messages", |_| {
        answer(200, r#"{"usage":{"input_tokens":10,"output_tokens":390}}"#)
    });
    lab
}

/// The same, but the usage of the output comes only once the origin is released.
fn lab_with_streams() -> Lab {
    let lab = node(CONFIG);
    let events = [
        json!({"message": {"usage": {"input_tokens": 10, "output_tokens": 1}}}),
        json!({"usage": {"output_tokens": 390}}),
    ];
    lab.origin.stream(
        "/v1/messages",
        "text/event-stream",
        events.map(|event| format!("data: {event}\n\n")),
    );
    lab
}

#[test]
fn parallel_requests_pass_it_by_one_request_at_most_and_a_neighbour_has_its_own() {
    let lab = lab_with_answers();
    for name in ["job", "other"] {
        attach_cgroup(&lab, name, "--max-tokens 1000");
        let all = format!(
            "(for n in $(seq 40); do {VERDICT} {REQUEST} & done; wait) | sort | uniq -c | xargs"
        );
        worker(&lab, name, &all).prints("3 200 37 403 budget-exhausted");
        assert_eq!(lab.origin.take().len(), 3);
    }
    let metrics = lab.sh("curl -s 127.0.0.1:9464/metrics").succeeds().stdout;
    for line in [
        "egress_tokens_in_total{sandbox=\"job\"} 30\n",
        "egress_tokens_out_total{sandbox=\"job\"} 1170\n",
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
    attach_cgroup(&lab, "job", "--max-tokens 1300");
    worker(&lab, "job", &format!("for n in 1 2; do {VERDICT} {REQUEST}; done"))
        .prints("200\n403 budget-exhausted");
}

#[test]
fn an_answer_is_counted_though_the_worker_hangs_up_on_it() {
    let lab = lab_with_streams();
    attach_cgroup(&lab, "job", "--max-tokens 700");
    for _ in 0..2 {
        let job = worker(&lab, "job", &format!("exec curl -sN {REQUEST}")).start();
        assert!(job.line().starts_with("data:"));
        job.signal(rustix::process::Signal::KILL);
        job.finish();
        lab.origin.release();
    }
    worker(&lab, "job", &format!("{VERDICT} {REQUEST}")).prints("403 budget-exhausted");
    let counted = json!({"tokens_in": 10, "tokens_out": 390, "estimated": null});
    eventually("both are on record", || lab.records(counted.clone()).len() == 2);
}

#[test]
fn an_answer_with_no_usage_counts_as_its_worst_case_and_an_error_as_nothing() {
    let lab = node(CONFIG);
    attach_cgroup(&lab, "job", "--max-tokens 700");
    let thrice = format!("for n in 1 2 3; do {VERDICT} {REQUEST}; done");
    lab.origin.on("/v1/messages", |_| answer(429, "{}"));
    worker(&lab, "job", &thrice).prints("429\n429\n429");
    lab.origin.on("/v1/messages", |_| answer(200, "{}"));
    worker(&lab, "job", &thrice).prints("200\n200\n403 budget-exhausted");
    let worst_case = json!({"tokens_in": 30, "tokens_out": 400, "estimated": true});
    eventually("both are on record", || lab.records(worst_case.clone()).len() == 2);
}

#[test]
fn what_is_spent_stays_spent_through_a_reload_a_restart_and_kills_in_mid_answer() {
    let lab = lab_with_streams();
    attach_cgroup(&lab, "job", "--max-tokens 1200");
    lab.origin.release();
    worker(&lab, "job", &format!("{VERDICT} {REQUEST}")).prints("200");
    egress(&lab, "reload && egress stop && egress start");
    for victim in ["egress-proxy", "egress-agent"] {
        let job = worker(&lab, "job", &format!("exec curl -sN {REQUEST}")).start();
        assert!(job.line().starts_with("data:"));
        kill(&lab, victim);
        job.finish();
        egress(&lab, "start");
    }
    worker(&lab, "job", &format!("{VERDICT} {REQUEST}")).prints("403 budget-exhausted");
    assert_eq!(lab.records(json!({"error": "interrupted", "tokens_out": 400})).len(), 2);
    egress(&lab, "detach job");
    attach_cgroup(&lab, "job", "--max-tokens 1200");
    (0..3).for_each(|_| lab.origin.release());
    worker(&lab, "job", &format!("{VERDICT} {REQUEST}")).prints("200");
}
