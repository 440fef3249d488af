//! What is known of an open request or tunnel, and whether it is still allowed.

use super::{Downstream, ModelNotes};
use crate::{
    gauge::Counted,
    sandbox::{Approved, SandboxConfig},
};
use egress_audit::{Counts, Ticket};
use egress_net::ForwardError;
use egress_policy::{
    Action, Class, CredentialId, Host, Limit, List, Permit, Reason, Refusal, Request, Tunnel,
    VettedAddr, Wanted,
};
use egress_scan::{MemoryBudget, Scanner};
use http::{Method, StatusCode, Uri};
use std::{
    cell::{Cell, OnceCell},
    future::poll_fn,
    net::SocketAddr,
    pin::Pin,
    ptr,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::Instant,
};
use tracing::{Level, debug};

/// Numbers the requests in diagnostics.
static LAST_ID: AtomicU64 = AtomicU64::new(0);

pub struct RequestContext {
    /// Zero unless diagnostics are on.
    pub id: u64,
    /// The config that was in force when the request began.
    pub config: Arc<SandboxConfig>,
    /// How many copies of the request's body are still being read or sent.
    pub open_bodies: Cell<usize>,
    pub host: OnceCell<Host>,
    pub port: Cell<u16>,
    pub credential: Cell<Option<CredentialId>>,
    pub status: Cell<Option<StatusCode>>,
    pub bytes_out: Cell<u64>,
    pub bytes_in: Cell<u64>,
    pub error: Cell<Option<&'static str>>,
    pub masked: Cell<bool>,
    /// Set for a request to a model.
    pub model: OnceCell<Box<ModelNotes>>,
    /// An `mcp` rule covers it, or would suit it.
    pub speaks_mcp: Cell<bool>,
    /// The MCP tools that it calls, with commas between them.
    pub(super) tools: OnceCell<String>,
    /// The origin's address, from when it is dialled.
    address: Cell<Option<SocketAddr>>,
    is_connected: Cell<bool>,
    /// What it was admitted as, so that a reload can judge it again.
    pub(super) admitted: Cell<Option<Admission>>,
    pub(super) class: Cell<Option<Class>>,
    /// Set if it was held, and a person has let it go on as what that list allows.
    approved: Cell<Option<(Approved, List)>>,
    /// What its row of counters has had from it. `None` once it is on record.
    pub(super) counted: Cell<Option<Counts>>,
    /// Names its provisional record.
    pub(super) ticket: Cell<Option<Ticket>>,
    /// The status that the provisional record has.
    pub(super) noted_status: Cell<Option<StatusCode>>,
    /// A connection counts for the first request on it.
    pub(super) is_first: bool,
    revoked: OnceCell<Refusal>,
    waiting: [Cell<Option<Waker>>; 2],
    pub(super) denied: Cell<Option<Reason>>,
    pub(super) limit: Cell<Option<Limit>>,
    pub downstream: Rc<Downstream>,
    slot: usize,
    pub(super) subject: Subject,
    pub(super) started: Instant,
    _counted: Counted,
}

pub enum Subject {
    Request(Method, Uri),
    Tunnel(Tunnel),
}

#[derive(Clone, Copy)]
pub(super) struct Admission {
    pub needed_credential: bool,
    pub would_deny: Option<Reason>,
    has_mcp_rule: bool,
}

#[derive(Clone, Copy)]
pub enum Side {
    Request,
    Response,
}

impl RequestContext {
    pub fn new(downstream: Rc<Downstream>, subject: Subject) -> Rc<Self> {
        let config = downstream.shard.config();
        let id =
            if tracing::enabled!(Level::DEBUG) { LAST_ID.fetch_add(1, Relaxed) + 1 } else { 0 };
        if let Subject::Request(method, uri) = &subject {
            let redact = |text| config.audit.redact(text);
            debug!(request = id, sandbox = config.audit.sandbox(), method = %redact(method.as_str()), path = %redact(uri.path()), "received");
        }
        downstream.request_began();
        Rc::new_cyclic(|own| {
            let slot = downstream.shard.requests.borrow_mut().insert(own.clone());
            Self {
                id,
                config,
                open_bodies: Cell::default(),
                host: OnceCell::new(),
                port: downstream.info.port.unwrap_or(80).into(),
                credential: Cell::default(),
                address: Cell::default(),
                is_connected: Cell::default(),
                status: Cell::default(),
                bytes_out: Cell::default(),
                bytes_in: Cell::default(),
                error: Cell::default(),
                masked: Cell::default(),
                model: OnceCell::new(),
                speaks_mcp: Cell::default(),
                tools: OnceCell::new(),
                admitted: Cell::default(),
                class: Cell::default(),
                approved: Cell::default(),
                counted: Some(Counts::default()).into(),
                ticket: Cell::default(),
                noted_status: Cell::default(),
                is_first: downstream.count_once(),
                revoked: OnceCell::new(),
                waiting: Default::default(),
                denied: Cell::default(),
                limit: Cell::default(),
                _counted: downstream.shard.sandbox.requests.add_one(),
                downstream,
                slot,
                subject,
                started: Instant::now(),
            }
        })
    }

    pub fn authorize(&self, host: &Host, class: Class) -> Result<Permit, Refusal> {
        self.class.set(Some(class));
        let permit = self.decide(&self.config, host, class)?;
        debug!(request = self.id, host = %self.config.audit.redact(&host.to_string()), ?class, "policy allows it");
        self.note_permit(&permit);
        Ok(permit)
    }

    /// Like [`Self::authorize`], but what only lacks a rule may be held for a person.
    pub async fn authorize_or_ask(&self, host: &Host, class: Class) -> Result<Permit, Refusal> {
        match self.authorize(host, class) {
            Err(refusal) => self.appeal(refusal).await.and_then(|()| self.authorize(host, class)),
            permit => permit,
        }
    }

    /// Holds the request for a person, if the sandbox asks and [`Self::authorize`] has refused it
    /// only for lack of a rule. If this succeeds, authorize it again.
    pub async fn appeal(&self, refusal: Refusal) -> Result<(), Refusal> {
        let host = self
            .host
            .get()
            .filter(|host| refusal.reason.wants_a_rule() && self.config.policy.asks_about(host));
        let Some(host) = host.cloned() else { return Err(refusal) };
        let (port, tls) = (self.port.get(), self.downstream.info.tls_name.is_some());
        let wanted = match &self.subject {
            Subject::Request(method, uri) => Wanted::Request {
                host,
                port,
                tls,
                method: method.clone(),
                class: self.class(),
                path: uri.path().into(),
            },
            Subject::Tunnel(_) => Wanted::Flow { host, port },
        };
        // That is its record, should its client leave meanwhile.
        self.note(&refusal);
        self.admitted.set(None);
        let answer =
            self.downstream.shard.sandbox.ask(&wanted, self.downstream.actor.as_ref()).await;
        let approved = answer
            .map_err(|why| refusal.reason.because(format!("{why}{}", refusal.explanation)))?;
        self.approved.set(Some((approved, self.class().list())));
        self.denied.set(None);
        Ok(())
    }

    pub fn note_tools<'t>(&self, tools: impl Iterator<Item = &'t str>) {
        let tools = Vec::from_iter(tools);
        if !tools.is_empty() {
            self.tools.get_or_init(|| tools.join(","));
        }
    }

    /// Decides on the tools that have been noted.
    pub fn authorize_tools(&self, permit: &mut Permit) -> Result<(), Refusal> {
        self.decide_tools(&self.config, permit)?;
        self.note_permit(permit);
        Ok(())
    }

    /// What it was last judged as.
    pub fn class(&self) -> Class {
        self.class.get().unwrap_or(Class::Write)
    }

    pub fn has_been_sent(&self) -> bool {
        self.is_connected.get()
    }

    fn note_permit(&self, permit: &Permit) {
        self.speaks_mcp.set(permit.is_for_mcp());
        self.admitted.set(Some(Admission {
            needed_credential: !permit.needs_one_of().is_empty(),
            would_deny: permit.would_deny(),
            has_mcp_rule: permit.is_for_mcp(),
        }));
    }

    fn decide_tools(&self, config: &SandboxConfig, permit: &mut Permit) -> Result<(), Refusal> {
        let mut tools = self.tools.get().into_iter().flat_map(|tools| tools.split(','));
        tools.try_for_each(|tool| config.policy.decide_tool(permit, tool))
    }

    /// Call it before a packet is sent to `address`.
    pub fn approach(&self, address: VettedAddr) -> Result<(), Refusal> {
        debug!(request = self.id, address = %address.socket_addr(), "dialling");
        self.address.set(Some(address.socket_addr()));
        self.check_again()
    }

    /// Applies any reload that has come since the request began. A later one finds the request open.
    pub fn check_again(&self) -> Result<(), Refusal> {
        let current = self.downstream.shard.config();
        if !Arc::ptr_eq(&current, &self.config) {
            self.review(&current);
        }
        self.revocation().cloned().map_or(Ok(()), Err)
    }

    /// Call it before the request is sent on a connection, which an earlier one may have dialled.
    pub fn connected(&self, address: SocketAddr) -> Result<(), Refusal> {
        self.address.set(Some(address));
        self.check_again()?;
        self.is_connected.set(true);
        debug!(request = self.id, %address, credential = self.credential_name(), "sending");
        Ok(())
    }

    /// Ends the request if `config` would not have let it through.
    pub fn review(&self, config: &SandboxConfig) {
        if let Err(refusal) = self.still_allowed(config) {
            self.revoke(refusal);
        }
    }

    /// Breaks off both of its bodies. If it has no answer yet, it gets this one.
    pub fn revoke(&self, refusal: Refusal) {
        self.note(self.revoked.get_or_init(|| refusal));
        self.waiting.iter().filter_map(Cell::take).for_each(Waker::wake);
    }

    /// Returns the scanner as it is now, so that a long stream is searched for a key that is newer than itself.
    pub fn scanner(&self) -> arc_swap::Guard<Arc<Scanner>> {
        self.config.keyring.secret_cache.scanner.load()
    }

    pub fn memory_budget(&self) -> &MemoryBudget {
        &self.config.memory_budget
    }

    pub fn bytes(&self, side: Side) -> &Cell<u64> {
        match side {
            Side::Request => &self.bytes_out,
            Side::Response => &self.bytes_in,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.denied.get().is_some() || self.error.get().is_some()
    }

    pub fn revocation(&self) -> Option<&Refusal> {
        self.revoked.get()
    }

    /// Passes on `polled`, and if that has to wait, sees to it that a revocation ends the wait.
    pub fn wake_if_revoked<T>(&self, side: Side, cx: &Context, polled: Poll<T>) -> Poll<T> {
        if polled.is_pending() {
            let slot = &self.waiting[side as usize];
            slot.set(
                slot.take()
                    .filter(|waker| waker.will_wake(cx.waker()))
                    .or_else(|| Some(cx.waker().clone())),
            );
        }
        polled
    }

    /// Gives up `work` as soon as the request loses its permission.
    pub async fn unless_revoked<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = Result<T, ForwardError>>>,
    ) -> Result<T, ForwardError> {
        poll_fn(|cx| {
            // The work itself revokes the request when it finds a secret in the body.
            let polled =
                if self.revocation().is_none() { work.as_mut().poll(cx) } else { Poll::Pending };
            match self.revocation() {
                Some(refusal) => Poll::Ready(Err(refusal.clone().into())),
                None => self.wake_if_revoked(Side::Response, cx, polled),
            }
        })
        .await
    }

    pub fn failed(&self, failure: &ForwardError) {
        match failure {
            ForwardError::Refused(refusal) => {
                self.note(refusal);
                self.credential.update(|used| used.filter(|_| self.is_connected.get()));
            }
            ForwardError::Upstream(error) => {
                debug!(request = self.id, error = error.kind.code(), cause = %self.config.audit.redact(&error.cause), "failed");
                self.error.set(Some(error.kind.code()));
            }
        }
    }

    pub fn check_load(&self) -> Result<(), Refusal> {
        self.downstream.shard.sandbox.check_load(&self.config.limits).map_err(Limit::refusal)
    }

    pub(super) fn credential_name(&self) -> Option<&str> {
        self.credential.get().map(|id| self.config.keyring.name(id))
    }

    fn note(&self, refusal: &Refusal) {
        debug!(request = self.id, reason = refusal.reason.code(), "refused");
        self.denied.set(Some(refusal.reason));
        self.limit.set(refusal.limit);
    }

    fn decide(&self, config: &SandboxConfig, host: &Host, class: Class) -> Result<Permit, Refusal> {
        let (port, tls) = (self.port.get(), self.downstream.info.tls_name.is_some());
        // The config that it began with lacks the rule. A later one must have it.
        let is_approved = self.approved.get().is_some_and(|(how, list)| {
            (list == List::Write || class.is_read())
                && (how == Approved::Once || ptr::eq(config, &*self.config))
        });
        match &self.subject {
            Subject::Request(method, uri) => {
                let request =
                    Request { host, port, tls, action: Action { method, class }, path: uri.path() };
                if is_approved {
                    config.policy.decide_approved(&request)
                } else {
                    config.policy.decide(&request)
                }
            }
            Subject::Tunnel(_) if is_approved => config.policy.decide_approved_tunnel(host, port),
            Subject::Tunnel(kind) => config.policy.decide_tunnel(*kind, host, port),
        }
    }

    fn still_allowed(&self, config: &SandboxConfig) -> Result<(), Refusal> {
        let (Some(host), Some(class), Some(was)) =
            (self.host.get(), self.class.get(), self.admitted.get())
        else {
            return Ok(());
        };
        let mut permit = self.decide(config, host, class)?;
        if permit.is_for_mcp() && !was.has_mcp_rule && !class.is_read() {
            return Err(Reason::ToolNotAllowed
                .because("An `mcp` rule has come to cover this URL. Send the request again."));
        }
        self.decide_tools(config, &mut permit)?;
        let used = self.credential_name();
        let is_among =
            |ids: &[CredentialId]| ids.iter().any(|id| Some(config.keyring.name(*id)) == used);
        let keeps_key = used.is_none() || is_among(permit.credentials());
        let meets_terms = permit.needs_one_of().is_empty()
            || was.needed_credential && is_among(permit.needs_one_of());
        if !(keeps_key && meets_terms) {
            return Err(Reason::CredentialRequired
                .because("The credentials for this host changed while the request was open."));
        }
        let own = config.dialler.own_addresses().unwrap_or_default();
        self.address
            .get()
            .map_or(Ok(()), |address| config.dialler.ranges.vet(host, address, &own).map(drop))
    }
}

impl Drop for RequestContext {
    fn drop(&mut self) {
        self.downstream.shard.requests.borrow_mut().try_remove(self.slot);
        self.downstream.request_ended();
        self.put_on_record();
    }
}
