//! Moves the proxy's records, and the supervisor's own, into the audit log and the counters.

use super::Metrics;
use anyhow::{Result, anyhow};
use arc_swap::ArcSwap;
use egress_audit::{Drain, Format, RECORDS_LOST, Record, Store};
use egress_ipc::KnownSecret;
use egress_policy::SandboxName;
use egress_scan::Scanner;
use egress_sys as sys;
use std::{
    io,
    time::{Duration, Instant},
};

/// Records gather for this long, so that a busy proxy costs a hundred writes a second.
const BATCH_TIME: Duration = Duration::from_millis(10);
const RETRY_TIME: Duration = Duration::from_millis(200);

pub struct Writer {
    pub drain: Drain,
    pub store: Store,
    /// Only the agent keeps any.
    pub metrics: Option<Metrics>,
    format: Format,
    due: Option<Instant>,
    is_failing: bool,
}

impl Writer {
    pub fn new(store: Store) -> Result<Self> {
        Ok(Self {
            drain: store.drain()?,
            store,
            metrics: None,
            format: format_hiding(&[]),
            due: None,
            is_failing: false,
        })
    }

    pub fn redact(&self, text: &str) -> String {
        self.format.redact(text)
    }

    pub fn hide(&mut self, secrets: &[KnownSecret]) {
        self.format = format_hiding(secrets);
    }

    /// Writes a batch if one is due. Returns how long until the next, or `None` to await the doorbell.
    pub fn tick(&mut self, doorbell_rang: bool) -> Option<Duration> {
        let now = Instant::now();
        if doorbell_rang {
            self.drain.silence_doorbell();
        }
        if self.next_write().is_some_and(|due| due <= now) {
            let written = self.write(false);
            if let (Err(error), false) = (&written, self.is_failing) {
                sys::warn(format_args!(
                    "cannot write the audit log: {error}; requests are refused until it works again"
                ));
            }
            self.is_failing = written.is_err();
        }
        if self.due.is_none() && (!self.drain.sleep() || self.store.has_own_frames()) {
            self.due = Some(now + BATCH_TIME);
        }
        self.next_write().map(|due| due.saturating_duration_since(now))
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing
    }

    /// Writes all that there is, repeats included.
    pub fn flush(&mut self) -> Result<()> {
        self.write(true).map_err(|error| {
            anyhow!(
                "cannot write the audit log: {error}; {}; free some space in the state directory, \
                 and `egress logs` or the next run adds those that are waiting",
                self.store.describe_backlog()
            )
        })
    }

    /// Writes the last records of a sandbox that has ended, and forgets it.
    pub fn close(&mut self, sandbox: &SandboxName) {
        // A failure is reported and retried with the next tick.
        let _ = self.flush();
        self.store.ledgers.close(sandbox);
        if let Some(metrics) = &mut self.metrics {
            metrics.forget(sandbox);
        }
    }

    fn next_write(&self) -> Option<Instant> {
        self.due.or(self.store.due())
    }

    pub fn add(&mut self, sandbox: Option<&SandboxName>, record: &Record) {
        self.metrics
            .iter()
            .zip(record.event)
            .for_each(|(metrics, event)| metrics.count_event(event));
        let (named, mut frame) = (sandbox.map(|name| self.format.named(name.as_str())), Vec::new());
        named.as_ref().unwrap_or(&self.format).write(record, &mut frame);
        let is_kept = self.store.push(&frame)
            || !self.is_failing && self.write(false).is_ok() && self.store.push(&frame);
        if !is_kept {
            self.store.count_lost();
        }
    }

    /// A failure is tried again, and reported, by a later tick.
    pub fn write(&mut self, with_repeats: bool) -> io::Result<()> {
        let lost = self.store.logged_as_lost();
        let written = self.store.write(with_repeats, |sandbox, flow, counts| {
            if let Some(metrics) = &self.metrics {
                metrics.count(sandbox, flow, counts);
            }
        });
        if let Some(metrics) = self.metrics.as_ref().filter(|_| self.store.logged_as_lost() > lost)
        {
            metrics.count_event(RECORDS_LOST);
        }
        self.drain.set_stalled(written.is_err());
        self.is_failing &= written.is_err();
        self.due = written.is_err().then(|| Instant::now() + RETRY_TIME);
        written
    }
}

fn format_hiding(secrets: &[KnownSecret]) -> Format {
    Format::new(
        ArcSwap::from_pointee(Scanner::new(secrets.iter().map(|one| one.secret.expose()))).into(),
    )
}
