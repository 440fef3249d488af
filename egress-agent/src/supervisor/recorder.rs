//! Moves the proxy's records, and the supervisor's own, into the audit log and the counters.

use super::metrics::Metrics;
use crate::{
    audit::{Actor, Counts, Drain, Format, Protocol, Record, Store},
    config::SandboxName,
    credentials::Guarded,
    kernel::RefusedSocket,
    policy::Reason,
};
use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use egress_scan::Scanner;
use std::{
    io,
    time::{Duration, Instant},
};

/// Records gather for this long, so that a busy proxy costs a hundred writes a second.
const BATCH_TIME: Duration = Duration::from_millis(10);
const RETRY_TIME: Duration = Duration::from_millis(200);
/// Of the supervisor's own records, while the log cannot be written.
const MAX_WAITING_BYTES: usize = 1 << 20;

pub struct Recorder {
    pub drain: Drain,
    pub store: Store,
    /// Only the agent keeps any.
    pub metrics: Option<Metrics>,
    format: Format,
    own_frames: Vec<u8>,
    due: Option<Instant>,
    is_failing: bool,
}

impl Recorder {
    pub fn new(store: Store) -> Result<Self> {
        Ok(Self {
            drain: Drain::new()?,
            store,
            metrics: None,
            format: format_hiding(&[]),
            own_frames: Vec::new(),
            due: None,
            is_failing: false,
        })
    }

    pub fn hide(&mut self, secrets: &[Guarded]) {
        self.format = format_hiding(secrets);
    }

    pub fn event(&mut self, sandbox: Option<&SandboxName>, event: &str) {
        self.add(sandbox, &Record::event(event));
    }

    pub fn refused_socket(
        &mut self,
        sandbox: &SandboxName,
        RefusedSocket { pid, protocol }: RefusedSocket,
    ) {
        let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        let name = String::from_utf8_lossy(name.trim_ascii_end()).into();
        let actor = Actor::Process { pid, name, container: None };
        let refused = Record::refused(protocol, Reason::ProtocolNotAllowed, 1);
        self.add(Some(sandbox), &Record { actor: Some(&actor), ..refused });
    }

    pub fn docker_request(
        &mut self,
        sandbox: &SandboxName,
        method: &str,
        path: &str,
        field: Option<&str>,
    ) {
        let record = Record {
            protocol: Some(Protocol::Docker),
            denied: field.map(|_| Reason::DockerNotAllowed),
            method: Some(method),
            path: Some(path),
            field,
            counts: Counts { requests: 1, ..Counts::default() },
            ..Record::default()
        };
        self.add(Some(sandbox), &record);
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
                crate::sys::warn(format_args!(
                    "cannot write the audit log: {error}; requests are refused until it works again"
                ));
            }
            self.is_failing = written.is_err();
        }
        if self.due.is_none() && (!self.drain.sleep() || !self.own_frames.is_empty()) {
            self.due = Some(now + BATCH_TIME);
        }
        self.next_write().map(|due| due.saturating_duration_since(now))
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing
    }

    /// Writes all that there is, repeats included.
    pub fn flush(&mut self) -> Result<()> {
        self.write(true)
            .context("cannot write the audit log; free some space in the state directory")
    }

    /// For a sandbox that has ended.
    pub fn close(&mut self, sandbox: &SandboxName) {
        // A failure is reported and retried with the next tick.
        let _ = self.flush();
        self.store.ledgers.close(sandbox);
        self.metrics.iter_mut().for_each(|metrics| metrics.forget(sandbox));
    }

    fn next_write(&self) -> Option<Instant> {
        self.due.or(self.store.due())
    }

    pub fn add(&mut self, sandbox: Option<&SandboxName>, record: &Record) {
        self.metrics
            .iter()
            .zip(record.event)
            .for_each(|(metrics, event)| metrics.count_event(event));
        if self.own_frames.len() < MAX_WAITING_BYTES {
            let named = sandbox.map(|name| self.format.named(name.as_str()));
            named.as_ref().unwrap_or(&self.format).write(record, &mut self.own_frames);
        }
    }

    /// A failure is tried again, and reported, by a later tick.
    pub fn write(&mut self, with_repeats: bool) -> io::Result<()> {
        // Nothing more is taken in until what failed before is saved, so that what waits stays bounded.
        let written = self.save().and_then(|()| {
            if let lost @ 1.. = self.drain.take_lost() {
                self.add(None, &Record { count: Some(lost), ..Record::event("records-lost") });
            }
            let now = Instant::now();
            self.store.take_in(self.drain.take(), now);
            with_repeats.then(|| self.store.hold_nothing_back(now));
            self.store.take_in(&std::mem::take(&mut self.own_frames), now);
            with_repeats.then(|| self.store.hold_nothing_back(now));
            self.save()
        });
        self.drain.set_stalled(written.is_err());
        self.is_failing &= written.is_err();
        self.due = written.is_err().then(|| Instant::now() + RETRY_TIME);
        written
    }

    fn save(&mut self) -> io::Result<()> {
        self.store.save(|sandbox, flow, counts| {
            self.metrics.iter().for_each(|metrics| metrics.count(sandbox, flow, counts))
        })
    }
}

fn format_hiding(secrets: &[Guarded]) -> Format {
    Format::new(
        ArcSwap::from_pointee(Scanner::new(secrets.iter().map(|one| one.secret.expose()))).into(),
    )
}
