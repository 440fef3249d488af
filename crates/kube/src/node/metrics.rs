//! Counts the records of each container, for Prometheus.

use crate::assignment::Pod;
use anyhow::Result;
use egress_audit::LogLine;
use prometheus::{IntCounterVec, Opts, Registry, TextEncoder};
use std::collections::BTreeMap;

const COUNTERS: [(&str, &str); 5] = [
    ("egress_pod_decisions_total", "Requests, DNS queries and connections that were decided on."),
    ("egress_pod_sent_bytes_total", "Bytes of bodies and tunnels, towards origins."),
    ("egress_pod_received_bytes_total", "Bytes of bodies and tunnels, from origins."),
    ("egress_pod_tokens_in_total", "Tokens that models have read."),
    ("egress_pod_tokens_out_total", "Tokens that models have written."),
];
const LABELS: [&str; 4] = ["namespace", "pod", "container", "verdict"];

/// No label holds text that a worker chose.
#[derive(Default)]
pub struct Metrics(BTreeMap<[String; LABELS.len()], [u64; COUNTERS.len()]>);

impl Metrics {
    pub fn count(&mut self, pod: &Pod, container: &str, record: &LogLine) {
        let labels =
            [&pod.namespace, &pod.name, container, record.verdict.into()].map(String::from);
        let counts = [
            record.count.or(Some(1)),
            record.bytes_out,
            record.bytes_in,
            record.tokens_in,
            record.tokens_out,
        ];
        for (total, count) in self.0.entry(labels).or_default().iter_mut().zip(counts) {
            *total = total.saturating_add(count.unwrap_or(0));
        }
    }

    pub fn keep_only<'p>(&mut self, pods: impl Iterator<Item = &'p Pod>) {
        let kept =
            std::collections::HashSet::<_>::from_iter(pods.map(|pod| (&pod.namespace, &pod.name)));
        self.0.retain(|[namespace, pod, ..], _| kept.contains(&(namespace, pod)));
    }

    pub fn render(&self) -> Result<String> {
        let registry = Registry::new();
        for (index, (name, help)) in COUNTERS.into_iter().enumerate() {
            let counter = IntCounterVec::new(Opts::new(name, help), &LABELS)?;
            for (labels, totals) in &self.0 {
                counter.with_label_values(labels).inc_by(totals[index]);
            }
            registry.register(Box::new(counter))?;
        }
        Ok(TextEncoder::new().encode_to_string(&registry.gather())?)
    }
}
