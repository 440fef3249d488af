//! The agent's Prometheus metrics. No label holds text that a worker chose, or the name of a run.

use anyhow::Result;
use egress_audit::{Counts, Flow, Protocol, RECORDS_LOST, Verdict};
use egress_policy::{Reason, SandboxName};
use prometheus::{IntCounterVec, IntGauge, Opts, Registry, TextEncoder, core::Collector};
use std::collections::BTreeSet;
use strum::VariantArray;

/// In the order of [`Counts::values`].
const TRAFFIC: [(&str, &str); 4] = [
    (
        "egress_connections_total",
        "Connections that workers opened, and datagrams and sockets that were refused.",
    ),
    ("egress_requests_total", "HTTP requests and DNS queries."),
    ("egress_sent_bytes_total", "Bytes of bodies and tunnels, towards origins."),
    ("egress_received_bytes_total", "Bytes of bodies and tunnels, from origins."),
];

const TOKENS: [(&str, &str); 2] = [
    ("egress_tokens_in_total", "Tokens that models have read."),
    ("egress_tokens_out_total", "Tokens that models have written."),
];

/// Those that an alert may wait for. A series that starts at 1 shows no increase, so they start at 0.
const TROUBLES: [&str; 7] = [
    "capture-restored",
    "cgroup-restored",
    "credential-failed",
    "credential-not-revoked",
    "firewall-restored",
    "proxy-restart",
    RECORDS_LOST,
];

/// The `sandbox` of all runs together. No sandbox can have this name.
const RUNS: &str = "(runs)";

pub struct Metrics {
    traffic: Vec<IntCounterVec>,
    tokens: Vec<IntCounterVec>,
    denials: IntCounterVec,
    events: IntCounterVec,
    attached: BTreeSet<SandboxName>,
}

/// How things stand at the moment of a scrape.
pub struct Vitals {
    pub is_healthy: bool,
    pub is_log_writable: bool,
    pub failing_credentials: usize,
    pub sandboxes: usize,
    pub learning_sandboxes: usize,
    pub ca_expiry: jiff::Timestamp,
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let counter =
            |name, help, labels: &[&str]| IntCounterVec::new(Opts::new(name, help), labels);
        let traffic =
            TRAFFIC.map(|(name, help)| counter(name, help, &["sandbox", "protocol", "verdict"]));
        let denials = counter("egress_denials_total", "Denials in all sandboxes.", &["reason"])?;
        let events = counter("egress_events_total", "Events of egress itself.", &["event"])?;
        for reason in Reason::VARIANTS {
            denials.with_label_values(&[reason.code()]).reset();
        }
        for event in &TROUBLES {
            events.with_label_values(&[event]).reset();
        }
        let traffic = traffic.into_iter().collect::<Result<_, _>>()?;
        let tokens = TOKENS
            .iter()
            .map(|(name, help)| counter(name, help, &["sandbox"]))
            .collect::<Result<_, _>>()?;
        Ok(Self { traffic, tokens, denials, events, attached: BTreeSet::new() })
    }

    /// Gives an attached sandbox series of its own.
    pub fn name(&mut self, sandbox: &SandboxName) {
        self.attached.insert(sandbox.clone());
    }

    pub fn forget(&mut self, sandbox: &SandboxName) {
        if !self.attached.remove(sandbox) {
            return;
        }
        for counter in &self.tokens {
            // It may have used no model.
            let _ = counter.remove_label_values(&[sandbox.as_str()]);
        }
        for (protocol, verdict) in
            Protocol::VARIANTS.iter().flat_map(|p| Verdict::VARIANTS.iter().map(move |v| (p, v)))
        {
            let labels = [sandbox.as_str(), protocol.into(), verdict.into()];
            // Most of these never came to exist.
            for counter in &self.traffic {
                drop(counter.remove_label_values(&labels));
            }
        }
    }

    pub fn count(&self, sandbox: Option<&SandboxName>, flow: &Flow, counts: Counts) {
        if let Some(sandbox) = sandbox {
            let sandbox = if self.attached.contains(sandbox) { sandbox.as_str() } else { RUNS };
            let labels = [sandbox, flow.protocol.into(), flow.verdict.into()];
            for (counter, value) in self.traffic.iter().zip(counts.values()) {
                counter.with_label_values(&labels).inc_by(value);
            }
            let tokens = self.tokens.iter().zip([counts.tokens_in, counts.tokens_out]);
            for (counter, value) in tokens.filter(|_| flow.inference.is_some()) {
                counter.with_label_values(&[sandbox]).inc_by(value);
            }
        }
        if let (Verdict::Deny, Some(reason)) = (flow.verdict, flow.reason)
            && !flow.is_proof()
        {
            self.denials.with_label_values(&[reason.code()]).inc_by(counts.attempts());
        }
    }

    pub fn count_event(&self, event: &str) {
        self.events.with_label_values(&[event]).inc();
    }

    pub fn render(&self, vitals: &Vitals) -> Result<String> {
        let registry = Registry::new();
        let version = Opts::new("egress_build_info", "The version of the agent.")
            .const_label("version", env!("CARGO_PKG_VERSION"));
        for (options, value) in [
            (version, 1),
            (Opts::new("egress_healthy", "Whether /health answers 200."), vitals.is_healthy.into()),
            (
                Opts::new("egress_audit_log_writable", "While this is 0, requests are refused."),
                vitals.is_log_writable.into(),
            ),
            (
                Opts::new("egress_failing_credentials", "Credentials whose source is failing."),
                vitals.failing_credentials as i64,
            ),
            (
                Opts::new("egress_sandboxes", "Attached sandboxes, and runs that have joined."),
                vitals.sandboxes as i64,
            ),
            (
                Opts::new("egress_learning_sandboxes", "Sandboxes that allow what no rule names."),
                vitals.learning_sandboxes as i64,
            ),
            (
                Opts::new(
                    "egress_ca_expiry_timestamp_seconds",
                    "When the first of the CAs in use expires.",
                ),
                vitals.ca_expiry.as_second(),
            ),
        ] {
            let gauge = IntGauge::with_opts(options)?;
            gauge.set(value);
            registry.register(Box::new(gauge))?;
        }
        for counter in self.traffic.iter().chain(&self.tokens).chain([&self.denials, &self.events])
        {
            registry.register(Box::new(counter.clone()) as Box<dyn Collector>)?;
        }
        Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
    }
}
