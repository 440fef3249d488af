//! Passes what the eBPF programs log on to egress's own diagnostics.

use log::{Log, Metadata, Record};

pub struct Diagnostics;

pub fn is_logging() -> bool {
    tracing::enabled!(target: "egress_ebpf", tracing::Level::DEBUG)
}

impl Log for Diagnostics {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        tracing::debug!(target: "egress_ebpf", "{}", record.args());
    }

    fn flush(&self) {}
}
