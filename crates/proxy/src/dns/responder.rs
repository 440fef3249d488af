//! Turns a query into its reply.

use super::plan::{Plan, is_searched, plan};
use crate::{
    kernel_events::SyntheticMap,
    sandbox::{Sandbox, SandboxConfig, unrecorded},
};
use aya::maps::MapError;
use egress_audit::{Actor, Audit, Record, Ticket};
use egress_net::{Answer, ForwardError, Held};
use egress_policy::{Host, HostName, Limit, List, Mode, Reason};
use egress_sys as sys;
use hickory_proto::{
    op::{Edns, Message, MessageType, Metadata, OpCode, Query, ResponseCode},
    rr::{self, DNSClass, RecordType},
    serialize::binary::{BinEncodable, BinEncoder},
};
use std::{cell::Cell, collections::BTreeSet, net::Ipv4Addr, sync::Arc};
use tracing::debug;

/// For answers of our own: short, so that a client lets go of an address before the pool does.
const OWN_TTL: u32 = 30;
const MAX_UDP_BYTES: u16 = 1232;

pub struct Responder {
    sandbox: Arc<Sandbox>,
    kernel: SyntheticMap,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

impl Responder {
    pub fn new(sandbox: Arc<Sandbox>, kernel: SyntheticMap) -> Self {
        Self { sandbox, kernel }
    }

    /// Call it when the sandbox has gone, since its ID will be used again.
    pub fn withdraw_all(&self) {
        self.kernel
            .withdraw(self.sandbox.id, sys::lock(&self.sandbox.addresses).synthetic_addresses());
    }

    /// Has the kernel send connections to these addresses to the proxy, though they are in a denied range.
    pub fn pin(&self, addresses: BTreeSet<Ipv4Addr>) -> Result<(), MapError> {
        let before = sys::lock(&self.sandbox.addresses).replace_pinned(addresses.clone());
        self.kernel.withdraw(self.sandbox.id, before.difference(&addresses).copied());
        addresses
            .difference(&before)
            .try_for_each(|address| self.kernel.pin(self.sandbox.id, *address))
    }

    /// `None` for a packet that is no query.
    pub(super) async fn reply(
        &self,
        packet: &[u8],
        transport: Transport,
        actor: Option<&Actor>,
    ) -> Option<Vec<u8>> {
        let request =
            Message::from_vec(packet).ok().filter(|m| m.message_type == MessageType::Query);
        let Some(request) = request else {
            self.record_unreadable(actor);
            return None;
        };
        let mut reply = Message::response(request.id, request.op_code);
        reply.metadata = Metadata::response_from_request(&request.metadata);
        reply.metadata.recursion_available = true;
        reply.metadata.response_code = match &request.queries[..] {
            [query] if request.op_code == OpCode::Query && query.query_class == DNSClass::IN => {
                reply.add_query(query.clone());
                self.answer(query, actor, &mut reply.answers).await
            }
            _ => {
                self.record_unreadable(actor);
                ResponseCode::NotImp
            }
        };
        if request.edns.is_some() {
            reply.edns.insert(Edns::new()).set_max_payload(MAX_UDP_BYTES);
        }
        let room = match transport {
            Transport::Udp => request.max_payload().min(MAX_UDP_BYTES),
            Transport::Tcp => u16::MAX,
        };
        // As many records as fit, and the flag that there are more: older musl never asks again by TCP.
        let mut packet = Vec::with_capacity(512);
        let mut encoder = BinEncoder::new(&mut packet);
        encoder.set_max_size(room);
        reply.emit(&mut encoder).ok()?;
        Some(packet)
    }

    /// For a connection over TCP. A refusal is on record.
    pub(super) fn descriptor(&self) -> Result<Option<Held>, Limit> {
        let config = self.sandbox.config.load();
        config
            .dialler
            .descriptor()
            .inspect_err(|limit| config.audit.record(&Record::over(*limit, 1)))
    }

    async fn answer(
        &self,
        query: &Query,
        actor: Option<&Actor>,
        answers: &mut Vec<rr::Record>,
    ) -> ResponseCode {
        let Some(name) = host_name(&query.name) else {
            self.record_unreadable(actor);
            return ResponseCode::NXDomain;
        };
        let config = self.sandbox.config.load_full();
        let (host, kind) = (Host::Name(name.clone()), query.query_type);
        let mut context = QueryContext {
            audit: &config.audit,
            host,
            kind,
            actor,
            denied: None,
            would_deny: None,
            limit: None,
            error: None,
            ticket: Cell::default(),
        };
        match self.carry_out(&config, &name, &mut context).await {
            Ok(Answer::Records { data, ttl }) => {
                answers.extend(
                    data.into_iter()
                        .map(|data| rr::Record::from_rdata(query.name.clone(), ttl, data)),
                );
                ResponseCode::NoError
            }
            Ok(Answer::NoSuchName) => ResponseCode::NXDomain,
            Err(ForwardError::Refused(refusal)) => {
                (context.denied, context.limit) = (Some(refusal.reason), refusal.limit);
                ResponseCode::Refused
            }
            Err(ForwardError::Upstream(error)) => {
                context.error = Some(error.kind.code());
                ResponseCode::ServFail
            }
        }
    }

    async fn carry_out(
        &self,
        config: &SandboxConfig,
        name: &HostName,
        context: &mut QueryContext<'_>,
    ) -> Result<Answer, ForwardError> {
        let listed = if config.keyring.secret_cache.scanner.load().finds_in_name(name.as_str()) {
            Err(Reason::CredentialLeak)
        } else {
            config.policy.lists(name)
        };
        if listed != Err(Reason::CredentialLeak)
            && let Some(addresses) = config.container.local_addresses(name)
        {
            return Ok(context.answer_locally(&addresses));
        }
        let is_learnt = config.policy.learns(&context.host) && listed == Err(Reason::HostNotListed);
        let kind = context.kind;
        let mut plan = plan(name, kind, if is_learnt { Ok(()) } else { listed }, config.search());
        if listed == Err(Reason::HostNotListed)
            && !is_learnt
            && is_found_by_search(config, name, context).await
        {
            plan = Plan::NoSuchName(Reason::SearchDomain);
        } else if config.policy.asks_about(&context.host) {
            plan = plan.while_asking(kind);
        }
        context.would_deny =
            listed.err().filter(|_| is_learnt && matches!(plan, Plan::Resolve | Plan::Empty(None)));
        debug!(sandbox = config.audit.sandbox(), name = %config.audit.redact(name.as_str()), %kind, ?plan, "DNS query");
        let answer;
        (answer, context.denied) = match plan {
            Plan::Resolve => {
                let answer = config.dialler.lookup(name, kind, || context.begin()).await?;
                match kind {
                    RecordType::A => self.screen_addresses(config, name, answer)?,
                    _ => (answer, None),
                }
            }
            Plan::Synthesise(reason) => (self.synthesise(name)?, Some(reason)),
            Plan::Own => (self.synthesise(name)?, None),
            Plan::Loopback(has_address) => (
                Answer::with_addresses(
                    has_address.then_some(Ipv4Addr::LOCALHOST).as_slice(),
                    OWN_TTL,
                ),
                None,
            ),
            Plan::Empty(reason) => (Answer::with_addresses(&[], 0), reason),
            Plan::NoSuchName(reason) => (Answer::NoSuchName, Some(reason)),
        };
        // It was a step of the client's search, and no rule should come to name it.
        let is_miss = matches!(answer, Answer::NoSuchName) || plan == Plan::Empty(None);
        if is_miss && context.denied.is_none() && is_searched(name, config.search()) {
            match context.would_deny.as_mut() {
                Some(reason) => *reason = Reason::SearchDomain,
                None => context.error = Some("search_domain"),
            }
        }
        Ok(answer)
    }

    /// The real addresses that the kernel would let through, or else a synthetic one.
    fn screen_addresses(
        &self,
        config: &SandboxConfig,
        name: &HostName,
        answer: Answer,
    ) -> Result<(Answer, Option<Reason>), ForwardError> {
        let (Answer::Records { ttl, .. }, real @ [_, ..]) = (&answer, &answer.addresses()[..])
        else {
            return Ok((answer, None));
        };
        let (ranges, own) = (&config.dialler.ranges, config.dialler.own_addresses()?);
        let open: Vec<_> =
            real.iter().copied().filter(|ip| !ranges.denies((*ip).into(), &own)).collect();
        if open.is_empty() {
            let host = Host::Name(name.clone());
            let is_private = real.iter().any(|ip| ranges.vet(&host, (*ip, 0).into(), &own).is_ok());
            return Ok((self.synthesise(name)?, (!is_private).then_some(Reason::DeniedAddress)));
        }
        // Such a connection names no host, so its address must.
        if config.policy.has_tcp_rule(name) || config.policy.mode() == Mode::Ask {
            return Ok((self.synthesise(name)?, None));
        }
        let mut names = sys::lock(&self.sandbox.addresses);
        for address in &open {
            names.note_real(*address, name, is_searched(name, config.search()));
        }
        Ok((Answer::with_addresses(&open, *ttl), None))
    }

    fn synthesise(&self, name: &HostName) -> Result<Answer, ForwardError> {
        let store =
            |address, name: Option<&HostName>| self.kernel.store(self.sandbox.id, address, name);
        let address = sys::lock(&self.sandbox.addresses).synthesise(name, store);
        Ok(Answer::with_addresses(&[address.or(Err(Limit::Names))?], OWN_TTL))
    }

    fn record_unreadable(&self, actor: Option<&Actor>) {
        let denied = Some(Reason::BadRequest);
        self.sandbox.config.load().audit.record(&Record { denied, actor, ..Record::query() });
    }
}

/// Whether the client's search would go on from this unlisted name to one that is listed and exists.
async fn is_found_by_search(
    config: &SandboxConfig,
    name: &HostName,
    context: &QueryContext<'_>,
) -> bool {
    let policy = &config.policy;
    // No resolver may hear any part of a name that a person is yet to be asked about.
    let may_try = |full: &HostName| {
        config.container.local_addresses(full).is_none()
            && policy.lists(full).is_ok()
            && (policy.mode() != Mode::Ask || policy.names_exactly(full))
    };
    let is_short = !is_searched(name, config.search()) && !name.is_localhost();
    for full in config
        .search()
        .iter()
        .filter(|_| is_short)
        .filter_map(|domain| name.within(domain))
        .filter(may_try)
    {
        if let Ok(Answer::Records { .. }) =
            config.dialler.lookup(&full, RecordType::A, || context.begin()).await
        {
            return true;
        }
    }
    false
}

/// Recorded when dropped, so that a query is on record even if the job ends before its answer.
struct QueryContext<'a> {
    audit: &'a Audit,
    host: Host,
    kind: RecordType,
    actor: Option<&'a Actor>,
    denied: Option<Reason>,
    would_deny: Option<Reason>,
    limit: Option<Limit>,
    error: Option<&'static str>,
    ticket: Cell<Option<Ticket>>,
}

impl QueryContext<'_> {
    /// Call it before the name goes to a resolver.
    fn begin(&self) -> Result<(), ForwardError> {
        self.audit.begin(&self.ticket, self.record()).map_err(unrecorded)
    }

    /// With no `addresses`, the name does not exist, so that the client's search goes on.
    fn answer_locally(&mut self, addresses: &[Ipv4Addr]) -> Answer {
        if addresses.is_empty() {
            self.denied = Some(Reason::SearchDomain);
            return Answer::NoSuchName;
        }
        Answer::with_addresses(if self.kind == RecordType::A { addresses } else { &[] }, OWN_TTL)
    }

    fn record(&self) -> Record<'_> {
        Record {
            denied: self.denied,
            host: Some(&self.host),
            query: Some(self.kind.into()),
            would_deny: self.would_deny,
            limit: self.limit,
            list: self
                .denied
                .or(self.would_deny)
                .filter(|reason| reason.wants_a_rule())
                .map(|_| List::Read),
            actor: self.actor,
            error: self.error,
            ..Record::query()
        }
    }
}

impl Drop for QueryContext<'_> {
    fn drop(&mut self) {
        self.audit.end(self.ticket.get(), &self.record());
    }
}

/// A dot inside a label would pass for two labels.
fn host_name(name: &rr::Name) -> Option<HostName> {
    let mut text = String::with_capacity(name.len());
    for label in name {
        text +=
            str::from_utf8(label).ok().filter(|label| label.is_ascii() && !label.contains('.'))?;
        text.push('.');
    }
    text.parse().ok()
}
