//! One line of the audit log.

use crate::policy::{Host, Reason};
use jiff::{Timestamp, fmt::temporal::DateTimePrinter};
use serde::Serialize;
use std::{borrow::Cow, io, net::IpAddr, time::Duration};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Agent,
    Connect,
    Dns,
    Http,
}

/// The process behind a flow.
#[derive(Clone, Debug)]
pub struct Actor {
    pub pid: u32,
    pub name: String,
}

pub struct Record<'a> {
    pub kind: Kind,
    /// Makes the verdict `deny`.
    pub denied: Option<Reason>,
    pub host: Option<&'a Host>,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub protocol: Option<&'a str>,
    /// The type of record that a DNS query asked for.
    pub query: Option<&'a str>,
    pub method: Option<&'a str>,
    /// Without the query.
    pub path: Option<&'a str>,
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
    pub count: Option<u64>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
struct Line<'a> {
    time: &'a str,
    sandbox: Option<&'a str>,
    kind: Kind,
    verdict: &'a str,
    reason: Option<&'a str>,
    host: Option<&'a str>,
    address: Option<IpAddr>,
    port: Option<u16>,
    protocol: Option<&'a str>,
    query: Option<&'a str>,
    method: Option<&'a str>,
    path: Option<&'a str>,
    status: Option<u16>,
    bytes_out: Option<u64>,
    bytes_in: Option<u64>,
    duration_ms: Option<f64>,
    credential: Option<&'a str>,
    masked: Option<bool>,
    pid: Option<u32>,
    process: Option<&'a str>,
    error: Option<&'a str>,
    event: Option<&'a str>,
    count: Option<u64>,
}

impl Actor {
    pub fn from_kernel(process: egress_common::Process) -> Option<Self> {
        let name = process.name.split(|byte| *byte == 0).next().unwrap_or_default();
        (process.pid != 0)
            .then(|| Self { pid: process.pid, name: String::from_utf8_lossy(name).into() })
    }
}

impl Record<'_> {
    pub const fn new(kind: Kind) -> Self {
        Self {
            kind,
            denied: None,
            host: None,
            address: None,
            port: None,
            protocol: None,
            query: None,
            method: None,
            path: None,
            status: None,
            bytes_out: None,
            bytes_in: None,
            duration: None,
            credential: None,
            masked: false,
            actor: None,
            error: None,
            event: None,
            count: None,
        }
    }

    /// `clean` sees every piece of text that the worker chose.
    pub(super) fn write_line(
        &self,
        now: Timestamp,
        sandbox: Option<&str>,
        clean: impl Fn(&str) -> Cow<str>,
        out: &mut Vec<u8>,
    ) {
        let host = self.host.map(|host| match host {
            Host::Name(name) => clean(name.as_str()),
            Host::Ip(ip) => ip.to_string().into(),
        });
        let [method, path, process] =
            [self.method, self.path, self.actor.map(|actor| actor.name.as_str())]
                .map(|text| text.map(&clean));
        let line = Line {
            time: &DateTimePrinter::new().precision(Some(3)).timestamp_to_string(&now),
            sandbox,
            kind: self.kind,
            verdict: if self.denied.is_some() { "deny" } else { "allow" },
            reason: self.denied.map(Reason::code),
            host: host.as_deref(),
            address: self.address,
            port: self.port,
            protocol: self.protocol,
            query: self.query,
            method: method.as_deref(),
            path: path.as_deref(),
            status: self.status,
            bytes_out: self.bytes_out,
            bytes_in: self.bytes_in,
            duration_ms: self.duration.map(|duration| duration.as_micros() as f64 / 1000.0),
            credential: self.credential,
            masked: self.masked.then_some(true),
            pid: self.actor.map(|actor| actor.pid),
            process: process.as_deref(),
            error: self.error,
            event: self.event,
            count: self.count,
        };
        (line.serialize(&mut serde_json::Serializer::with_formatter(&mut *out, PrintableAscii)))
            .expect("strings and numbers serialise into memory");
        out.push(b'\n');
    }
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
