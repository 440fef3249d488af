//! Moves the proxy's records, and the supervisor's own, into the audit log.

use super::sources::Event;
use crate::{
    audit::{Actor, Drain, Format, Kind, Log, Record},
    config::SandboxName,
    credentials::Guarded,
    kernel::seccomp::RefusedSocket,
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

/// The kernel cuts a process's name to this, and a worker chooses no other text in these records.
const MAX_PROCESS_NAME_BYTES: usize = 15;

pub struct Recorder {
    pub drain: Drain,
    log: Log,
    format: Format,
    own_lines: Vec<u8>,
    due: Option<Instant>,
    is_failing: bool,
}

impl Recorder {
    pub fn new(log: Log) -> Result<Self> {
        Ok(Self {
            drain: Drain::new()?,
            log,
            format: format_hiding(&[]),
            own_lines: Vec::new(),
            due: None,
            is_failing: false,
        })
    }

    pub fn hide(&mut self, secrets: &[Guarded]) {
        self.format = format_hiding(secrets);
    }

    pub fn credential_event(&mut self, Event { name, credential, sandbox, trouble }: &Event) {
        if let Some(trouble) = trouble {
            eprintln!("egress: credential {credential}: {trouble}");
        }
        let (event, credential, error) =
            (Some(*name), Some(credential.as_str()), trouble.as_deref());
        self.add(
            sandbox.as_ref(),
            &Record { event, credential, error, ..Record::new(Kind::Agent) },
        );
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

fn format_hiding(secrets: &[Guarded]) -> Format {
    let short = secrets
        .iter()
        .map(|one| one.secret.expose())
        .filter(|text| text.len() <= MAX_PROCESS_NAME_BYTES);
    Format::new(ArcSwap::from_pointee(Scanner::new(short)).into())
}
