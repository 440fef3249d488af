//! Moves the proxy's records, and the supervisor's own, into the audit log.

use crate::{
    audit::{Actor, Drain, Format, Kind, Log, Record},
    config::SandboxName,
    credentials::Secret,
    kernel::seccomp::RefusedSocket,
    policy::Reason,
};
use anyhow::{Context, Result};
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
    log: Log,
    format: Format,
    own_lines: Vec<u8>,
    due: Option<Instant>,
    is_failing: bool,
}

impl Recorder {
    pub fn new(log: Log, secrets: &[Secret]) -> Result<Self> {
        Ok(Self {
            drain: Drain::new()?,
            log,
            format: Format::new(secrets.iter().map(Secret::expose))?,
            own_lines: Vec::new(),
            due: None,
            is_failing: false,
        })
    }

    pub fn event(&mut self, sandbox: Option<&SandboxName>, event: &str) {
        self.add(sandbox, &Record { event: Some(event), ..Record::new(Kind::Agent) });
    }

    pub fn refused_socket(
        &mut self,
        sandbox: &SandboxName,
        RefusedSocket { pid, protocol }: RefusedSocket,
    ) {
        let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        let actor = Actor { pid, name: String::from_utf8_lossy(name.trim_ascii_end()).into() };
        let (denied, protocol) = (Some(Reason::ProtocolNotAllowed), Some(protocol));
        self.add(
            Some(sandbox),
            &Record { denied, protocol, actor: Some(&actor), ..Record::new(Kind::Connect) },
        );
    }

    /// Writes a batch if one is due. Returns how long until the next, or `None` to await the doorbell.
    pub fn tick(&mut self, doorbell_rang: bool) -> Option<Duration> {
        let now = Instant::now();
        if doorbell_rang {
            self.drain.silence_doorbell();
        }
        if self.due.take_if(|due| *due <= now).is_some() {
            let written = self.write();
            if let (Err(error), false) = (&written, self.is_failing) {
                eprintln!(
                    "egress: cannot write the audit log: {error}; requests are refused until it works again"
                );
            }
            self.is_failing = written.is_err();
        }
        if self.due.is_none() && (!self.drain.sleep() || !self.own_lines.is_empty()) {
            self.due = Some(now + if self.is_failing { RETRY_TIME } else { BATCH_TIME });
        }
        self.due.map(|due| due - now)
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing
    }

    pub fn flush(&mut self) -> Result<()> {
        self.write().context("cannot write the audit log; free some space in the state directory")
    }

    fn add(&mut self, sandbox: Option<&SandboxName>, record: &Record) {
        if self.own_lines.len() < MAX_WAITING_BYTES {
            let named = sandbox.map(|name| self.format.named(name.as_str()));
            named.as_ref().unwrap_or(&self.format).write(record, &mut self.own_lines);
        }
    }

    fn write(&mut self) -> io::Result<()> {
        if let lost @ 1.. = self.drain.take_lost() {
            self.add(
                None,
                &Record {
                    event: Some("records-lost"),
                    count: Some(lost),
                    ..Record::new(Kind::Agent)
                },
            );
        }
        self.drain.drain(|lines| self.log.append(&[lines, &self.own_lines]))?;
        self.own_lines.clear();
        Ok(())
    }
}
