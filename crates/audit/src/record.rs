//! One decision, and its line in the audit log.

use crate::{Counts, Flow, Protocol, Verdict};
use egress_policy::{Host, Limit, List, Reason};
use jiff::{Timestamp, fmt::temporal::DateTimePrinter};
use serde::{Deserialize, Serialize};
use std::{borrow::Cow, io, net::IpAddr, sync::Arc, time::Duration};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Agent,
    Connect,
    Dns,
    Docker,
    Http,
}

/// Who is behind a flow.
#[derive(Clone, Debug)]
pub enum Actor {
    Process {
        pid: u32,
        name: String,
        container: Option<Arc<str>>,
    },
    /// Behind an interface or elsewhere, so that only its address is known.
    Machine(IpAddr),
}

#[derive(Clone, Copy, Default)]
pub struct Record<'a> {
    /// `None` for an event of egress's own.
    pub protocol: Option<Protocol>,
    pub denied: Option<Reason>,
    /// What it would have been denied for, if the sandbox were not learning.
    pub would_deny: Option<Reason>,
    pub limit: Option<Limit>,
    pub host: Option<&'a Host>,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    /// The type of record that a DNS query asked for.
    pub query: Option<&'a str>,
    pub method: Option<&'a str>,
    pub method_override: bool,
    /// Without the query.
    pub path: Option<&'a str>,
    /// What a request to Docker was refused for.
    pub field: Option<&'a str>,
    /// The list in which a rule has to name it.
    pub list: Option<List>,
    pub status: Option<u16>,
    pub bytes_out: Option<u64>,
    pub bytes_in: Option<u64>,
    pub duration: Option<Duration>,
    pub credential: Option<&'a str>,
    /// A secret in the response was hidden from the worker.
    pub masked: bool,
    pub actor: Option<&'a Actor>,
    /// Why something that was allowed did not work.
    pub error: Option<&'a str>,
    pub event: Option<&'a str>,
    /// Of an event.
    pub count: Option<u64>,
    /// What it adds to its row of counters. For a denial, this is also how many it stands for.
    pub counts: Counts,
}

/// [`Repeats`] relies on the time coming first, and the duration and process ID last.
#[serde_with::skip_serializing_none]
#[derive(Serialize)]
struct Line<'a> {
    time: &'a str,
    sandbox: Option<&'a str>,
    kind: Kind,
    verdict: Verdict,
    reason: Option<&'a str>,
    limit: Option<&'a str>,
    host: Option<&'a str>,
    address: Option<IpAddr>,
    port: Option<u16>,
    protocol: Option<&'a str>,
    query: Option<&'a str>,
    method: Option<&'a str>,
    method_override: Option<bool>,
    path: Option<&'a str>,
    field: Option<&'a str>,
    list: Option<List>,
    status: Option<u16>,
    bytes_out: Option<u64>,
    bytes_in: Option<u64>,
    credential: Option<&'a str>,
    masked: Option<bool>,
    error: Option<&'a str>,
    event: Option<&'a str>,
    count: Option<u64>,
    source: Option<IpAddr>,
    container: Option<&'a str>,
    process: Option<&'a str>,
    duration_ms: Option<f64>,
    pid: Option<u32>,
}

impl<'a> Record<'a> {
    pub fn event(name: &'a str) -> Self {
        Self { event: Some(name), ..Self::default() }
    }

    /// Connections, datagrams or sockets that were stopped before any request.
    pub fn refused(protocol: Protocol, reason: Reason, connections: u64) -> Self {
        Self {
            protocol: Some(protocol),
            denied: Some(reason),
            list: (reason == Reason::PortNotAllowed).then_some(List::Tcp),
            counts: Counts { connections, ..Counts::default() },
            ..Self::default()
        }
    }

    pub fn over(limit: Limit, connections: u64) -> Self {
        Self {
            limit: Some(limit),
            ..Self::refused(Protocol::Tcp, Reason::LimitReached, connections)
        }
    }

    pub fn query() -> Self {
        let counts = Counts { requests: 1, ..Counts::default() };
        Self { protocol: Some(Protocol::Dns), counts, ..Self::default() }
    }

    pub(super) fn verdict(&self) -> Verdict {
        match (self.denied, self.would_deny) {
            (Some(_), _) => Verdict::Deny,
            (None, Some(_)) => Verdict::WouldDeny,
            (None, None) => Verdict::Allow,
        }
    }

    /// `host` is this record's, with no secret in it.
    pub(super) fn flow<'h>(&self, host: Option<&'h str>) -> Option<Flow<&'h str>> {
        let protocol = self.protocol?;
        let port = if protocol == Protocol::Dns { Some(53) } else { self.port };
        let (verdict, reason) = (self.verdict(), self.denied.or(self.would_deny));
        Some(Flow { host, protocol, port, verdict, reason, list: self.list })
    }

    /// `clean` sees every other piece of text that the worker chose.
    pub(super) fn write_line(
        &self,
        now: Timestamp,
        sandbox: Option<&str>,
        host: Option<&str>,
        clean: impl Fn(&str) -> Cow<str>,
        out: &mut Vec<u8>,
    ) {
        let (pid, process, container, source) = match self.actor {
            Some(Actor::Process { pid, name, container }) => {
                (Some(*pid), Some(name.as_str()), container.as_deref(), None)
            }
            Some(Actor::Machine(address)) => (None, None, None, Some(*address)),
            None => Default::default(),
        };
        let [method, path, field, process, container] =
            [self.method, self.path, self.field, process, container].map(|text| text.map(&clean));
        let kind = match self.protocol {
            None => Kind::Agent,
            Some(Protocol::Dns) => Kind::Dns,
            Some(Protocol::Docker) => Kind::Docker,
            Some(Protocol::Http | Protocol::Https) => Kind::Http,
            Some(_) => Kind::Connect,
        };
        let line = Line {
            time: &DateTimePrinter::new().precision(Some(3)).timestamp_to_string(&now),
            sandbox,
            kind,
            verdict: self.verdict(),
            reason: self.denied.or(self.would_deny).map(Reason::code),
            limit: self.limit.map(Into::into),
            host,
            address: self.address,
            port: self.port,
            protocol: self.protocol.filter(|_| kind == Kind::Connect).map(Into::into),
            query: self.query,
            method: method.as_deref(),
            method_override: self.method_override.then_some(true),
            path: path.as_deref(),
            field: field.as_deref(),
            list: self.list,
            status: self.status,
            bytes_out: self.bytes_out,
            bytes_in: self.bytes_in,
            credential: self.credential,
            masked: self.masked.then_some(true),
            error: self.error,
            event: self.event,
            count: self.count,
            source,
            container: container.as_deref(),
            process: process.as_deref(),
            duration_ms: self.duration.map(|duration| duration.as_micros() as f64 / 1000.0),
            pid,
        };
        write_json(&line, out);
    }
}

/// As one line of the log.
pub(super) fn write_json(line: &impl Serialize, out: &mut Vec<u8>) {
    (line.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, PrintableAscii)))
        .expect("strings and numbers serialise into memory");
    out.push(b'\n');
}

/// JSON may hold DEL, C1 controls and direction overrides as they are, and terminals act on them.
struct PrintableAscii;

impl serde_json::ser::Formatter for PrintableAscii {
    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}
