//! One decision, and its line in the audit log.

use crate::{Counts, Flow, Inference, LogLine, Protocol, Verdict};
use egress_policy::{Host, Limit, List, Reason};
use jiff::{Timestamp, fmt::temporal::DateTimePrinter};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{borrow::Cow, net::IpAddr, sync::Arc, time::Duration};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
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
    /// Its packets tell only which container sent them.
    Container(Arc<str>),
}

impl Actor {
    /// Returns its process ID, its process's name, its container and its address.
    pub fn fields(
        actor: Option<&Self>,
    ) -> (Option<u32>, Option<&str>, Option<&str>, Option<IpAddr>) {
        match actor {
            Some(Self::Process { pid, name, container }) => {
                (Some(*pid), Some(name), container.as_deref(), None)
            }
            Some(Self::Machine(address)) => (None, None, None, Some(*address)),
            Some(Self::Container(container)) => (None, None, Some(container), None),
            None => Default::default(),
        }
    }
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
    /// The provider that would call this URL for the worker.
    pub via: Option<&'a Host>,
    /// The MCP tools that it calls, with commas between them.
    pub tool: Option<&'a str>,
    /// What a request to Docker was refused for.
    pub field: Option<&'a str>,
    /// The list in which a rule has to name it.
    pub list: Option<List>,
    pub status: Option<u16>,
    pub bytes_out: Option<u64>,
    pub bytes_in: Option<u64>,
    pub duration: Option<Duration>,
    pub credential: Option<&'a str>,
    pub model_use: Option<ModelUse<'a>>,
    /// A secret in the response was hidden from the worker.
    pub masked: bool,
    pub actor: Option<&'a Actor>,
    /// Why something that was allowed did not work.
    pub error: Option<&'a str>,
    pub event: Option<&'a str>,
    /// The grant or the question that an event is about.
    pub subject: Option<EventSubject<'a>>,
    /// How many an event stands for.
    pub count: Option<u64>,
    /// What it adds to its row of counters. For a denial, this is also how many it stands for.
    pub counts: Counts,
}

/// A grant, or a question to a person.
#[derive(Clone, Copy, Default)]
pub struct EventSubject<'a> {
    pub id: &'a str,
    pub rule: &'a str,
    /// Who gave it, took it back or answered it.
    pub by: Option<&'a str>,
    pub until: Option<Timestamp>,
}

/// What a request has asked of a model.
#[derive(Clone, Copy, Default)]
pub struct ModelUse<'a> {
    pub credential: &'a str,
    pub model: Option<&'a str>,
    pub tokens_in: Option<u64>,
    pub tokens_out: Option<u64>,
    /// The provider has not reported these counts.
    pub is_estimate: bool,
    pub removed_tools: Option<&'a str>,
    pub narrowed_tools: Option<&'a str>,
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
    pub(super) fn flow(&self, host: Option<&'a str>) -> Option<Flow<&'a str>> {
        let protocol = self.protocol?;
        let port = if protocol == Protocol::Dns { Some(53) } else { self.port };
        let (verdict, reason) = (self.verdict(), self.denied.or(self.would_deny));
        let inference =
            self.model_use.map(|ModelUse { credential, removed_tools, narrowed_tools, .. }| {
                Inference { credential, removed_tools, narrowed_tools }
            });
        Some(Flow { host, protocol, port, verdict, reason, list: self.list, inference })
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
        let (pid, process, container, source) = Actor::fields(self.actor);
        let own = |text: Option<&'a str>| Cow::Borrowed(text.unwrap_or_default());
        let workers = |text: Option<&'a str>| text.map(&clean).unwrap_or_default();
        let kind = match self.protocol {
            None => Kind::Agent,
            Some(Protocol::Dns) => Kind::Dns,
            Some(Protocol::Docker) => Kind::Docker,
            Some(Protocol::Http | Protocol::Https) => Kind::Http,
            Some(_) => Kind::Connect,
        };
        let as_text = |time| DateTimePrinter::new().precision(Some(3)).timestamp_to_string(&time);
        let subject = self.subject.unwrap_or_default();
        let model_use = self.model_use.unwrap_or_default();
        let line = LogLine {
            time: as_text(now).into(),
            sandbox: sandbox.unwrap_or_default().into(),
            kind: Some(kind),
            verdict: self.verdict(),
            reason: own(self.denied.or(self.would_deny).map(Reason::code)),
            limit: own(self.limit.map(Into::into)),
            host: host.unwrap_or_default().into(),
            address: self.address,
            port: self.port,
            protocol: own(self.protocol.filter(|_| kind == Kind::Connect).map(Into::into)),
            query: own(self.query),
            method: workers(self.method),
            method_override: self.method_override,
            path: workers(self.path),
            via: self.via.map(Host::to_string).unwrap_or_default().into(),
            tool: workers(self.tool),
            field: workers(self.field),
            list: self.list,
            status: self.status,
            bytes_out: self.bytes_out,
            bytes_in: self.bytes_in,
            credential: own(self.credential),
            model: workers(model_use.model),
            tokens_in: model_use.tokens_in,
            tokens_out: model_use.tokens_out,
            estimated: model_use.is_estimate,
            tools_removed: own(model_use.removed_tools),
            tools_narrowed: own(model_use.narrowed_tools),
            masked: self.masked,
            error: own(self.error),
            event: own(self.event),
            id: subject.id.into(),
            rule: subject.rule.into(),
            by: own(subject.by),
            until: subject.until.map(as_text).unwrap_or_default().into(),
            count: self.count,
            source,
            container: workers(container),
            process: workers(process),
            duration_ms: self.duration.map(|duration| duration.as_micros() as f64 / 1000.0),
            pid,
        };
        line.write(out);
    }
}
