//! One thread's connections to origins. The key is the whole [`Target`], so a connection serves
//! only the name that its certificate was verified for.

use super::{
    Outbound, RequestBody, Upstream, UpstreamBody,
    connection::{self, Http1, Http2, MAX_STREAMS, UpstreamConnection},
    for_http1, for_http2,
};
use crate::{
    context::{Downstream, RequestContext},
    gauge::{Counted, Gauge},
    sandbox::SandboxConfig,
};
use egress_net::{Alpn, Dialler, ForwardError, Stream, Target, UpstreamError, UpstreamErrorKind};
use egress_policy::Permit;
use egress_scan::MemoryBudget;
use foldhash::HashMap;
use http::{HeaderMap, Request, Response, header, request::Parts};
use hyper::body::Body;
use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    rc::{Rc, Weak},
    sync::Arc,
    task::Poll,
    time::Duration,
};
use tokio::{sync::Mutex, task::spawn_local};

/// To resolve, connect and shake hands.
const DIAL_TIME: Duration = Duration::from_secs(20);

const MAX_ATTEMPTS: u32 = 3;
/// A server that ends each connection after a few requests may turn one of a burst away many times.
const MAX_ATTEMPTS_TURNED_AWAY: u32 = 20;

/// A connection that goes unused between two sweeps is closed. Most servers wait 60 s or longer.
const SWEEP_INTERVAL: Duration = Duration::from_secs(20);

/// Past these, a connection is closed after its request and not kept.
const MAX_ORIGINS: usize = 512;
const MAX_IDLE: usize = 1024;

/// Keeps the pool for the config that is in force. No connection outlasts the config that it was dialled under.
pub struct Pools(RefCell<Rc<Pool>>);

struct Pool {
    dialler: Arc<Dialler>,
    origins: RefCell<HashMap<Target, Rc<Origin>>>,
    /// Counts the idle HTTP/1 connections to all origins.
    all_idle: Gauge,
}

struct Origin {
    idle: RefCell<Vec<Idle>>,
    multiplexed: RefCell<Vec<Rc<Http2>>>,
    /// While the next connection may be HTTP/2, requests dial in turn, so that they can share it.
    /// Each connection's worth of them has a turn of its own, so a burst dials side by side.
    turns: [Mutex<()>; 8],
    may_multiplex: Cell<bool>,
    used_since_sweep: Cell<bool>,
    /// Counts the requests that are using it.
    requests: Gauge,
    all_idle: Gauge,
    /// The connections that carry a login, by the worker's connection that they serve.
    private: RefCell<HashMap<*const Downstream, Private>>,
}

struct Private {
    /// It also keeps any other connection from getting the same address.
    owner: Weak<Downstream>,
    origin: Rc<Origin>,
}

struct Idle {
    upstream: Box<Http1>,
    seen_by_sweep: bool,
    _counted: Counted,
}

/// A connection in use by one request. Dropping it closes an HTTP/1 connection, which is how the
/// origin learns that the worker has hung up.
pub struct Lease {
    upstream: UpstreamConnection,
    origin: Rc<Origin>,
    _request: Counted,
}

impl Pools {
    pub fn new(config: &SandboxConfig) -> Self {
        Self(RefCell::new(Pool::new(config.dialler.clone())))
    }

    /// Closes the idle connections, unless they were dialled under `config`.
    pub fn follow(&self, config: &SandboxConfig) {
        if !self.is_for(config) {
            self.0.replace(Pool::new(config.dialler.clone()));
        }
    }

    fn is_for(&self, config: &SandboxConfig) -> bool {
        Arc::ptr_eq(&self.0.borrow().dialler, &config.dialler)
    }

    fn pool_for(&self, context: &RequestContext) -> Rc<Pool> {
        if !self.is_for(&context.config) {
            self.follow(&context.downstream.shard.config());
        }
        if self.is_for(&context.config) {
            self.0.borrow().clone()
        } else {
            // The request began before a reload, so its connection is not kept.
            Pool::new(context.config.dialler.clone())
        }
    }
}

impl Upstream for Pools {
    async fn send(
        &self,
        outbound: &Outbound,
        head: Parts,
        body: &mut RequestBody,
        context: &RequestContext,
    ) -> Result<Response<UpstreamBody>, ForwardError> {
        let sent = self.pool_for(context).send(outbound, head, body, context).await;
        sent.map_err(|failure| with_fix(failure, &outbound.target))
    }

    async fn dial_apart(
        &self,
        _: &Permit,
        target: &Target,
        context: &RequestContext,
    ) -> Result<Stream, ForwardError> {
        context.begin()?;
        let approve = |address| context.approach(address);
        let stream = in_time(context.config.dialler.dial_approved(target, &approve))
            .await
            .map_err(|failure| with_fix(failure, target))?;
        context.connected(stream.peer()?)?;
        Ok(stream)
    }
}

impl Pool {
    fn new(dialler: Arc<Dialler>) -> Rc<Self> {
        let pool =
            Rc::new(Self { dialler, origins: RefCell::default(), all_idle: Gauge::default() });
        let swept = Rc::downgrade(&pool);
        spawn_local(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                let Some(swept) = swept.upgrade() else { return };
                swept.origins.borrow_mut().retain(|_, origin| origin.sweep());
            }
        });
        pool
    }

    async fn send(
        &self,
        outbound: &Outbound,
        mut head: Parts,
        upload: &mut RequestBody,
        context: &RequestContext,
    ) -> Result<Response<UpstreamBody>, ForwardError> {
        context.begin()?;
        let origin = self.origin(&outbound.target).serving(&context.downstream, &head.headers);
        let _request = origin.requests.add_one();
        let (mut pooled, mut attempts) = (origin.take(context.memory_budget()), 0);
        loop {
            // An origin may close an idle connection just as a request sets out on it.
            let is_safe_to_repeat = pooled.is_some() && outbound.is_read;
            let mut upstream = match pooled.take() {
                Some(upstream) => upstream,
                None => Box::pin(self.dial(&origin, &outbound.target, context)).await?,
            };
            context.connected(upstream.address())?;
            match upstream {
                UpstreamConnection::Http1(_) => for_http1(
                    &mut head,
                    &outbound.host_header,
                    upload.size_hint().exact().is_some(),
                ),
                UpstreamConnection::Http2 { .. } => for_http2(&mut head, &outbound.host_header)
                    .map_err(|error| UpstreamErrorKind::Http.because(error))?,
            }
            let may_repeat =
                is_safe_to_repeat || matches!(upstream, UpstreamConnection::Http2 { .. });
            let loan = may_repeat.then(|| (head.clone(), upload.lend()));
            let mut failed =
                match upstream.send(Request::from_parts(head, std::mem::take(upload))).await {
                    Ok(response) => {
                        return Ok(response.map(|body| {
                            UpstreamBody::new(body, Some(Lease { upstream, origin, _request }))
                        }));
                    }
                    Err(failed) => failed,
                };
            attempts += 1;
            let was_turned_away = connection::was_turned_away(failed.error());
            let was_lost = was_turned_away || is_safe_to_repeat && !failed.error().is_parse();
            let most = if was_turned_away { MAX_ATTEMPTS_TURNED_AWAY } else { MAX_ATTEMPTS };
            let handshake = upstream.handshake();
            // A write is sent again only if the origin cannot have acted on it.
            let again = match (failed.take_message(), loan) {
                (Some(unsent), _) if attempts < most => {
                    origin.forget(&upstream);
                    Some(unsent.into_parts())
                }
                (None, Some((head, loan))) if attempts < most && was_lost => {
                    origin.forget(&upstream);
                    drop(upstream);
                    loan.take_back().await.map(|body| (head, body))
                }
                _ => None,
            };
            let failure = || handshake.explain(failed.into_error().into());
            (head, *upload) = again.ok_or_else(failure)?;
        }
    }

    fn origin(&self, target: &Target) -> Rc<Origin> {
        let mut origins = self.origins.borrow_mut();
        if let Some(origin) = origins.get(target) {
            origin.used_since_sweep.set(true);
            return origin.clone();
        }
        let origin = Origin::new(target.tls == Some(Alpn::Either), self.all_idle.clone());
        if origins.len() < MAX_ORIGINS {
            origins.insert(target.clone(), origin.clone());
        }
        origin
    }

    async fn dial(
        &self,
        origin: &Origin,
        target: &Target,
        context: &RequestContext,
    ) -> Result<UpstreamConnection, ForwardError> {
        let approve = |address| context.approach(address);
        let dial = async {
            let lane = origin.requests.count().saturating_sub(1) / MAX_STREAMS;
            let turn = origin.turns[lane % origin.turns.len()].lock().await;
            if let Some(upstream) = origin.share(context.memory_budget()) {
                return Ok(upstream);
            }
            let _turn = origin.may_multiplex.get().then_some(turn);
            let dialled = match self.dialler.dial_for_http(target, &approve).await {
                Err(ForwardError::Upstream(UpstreamError {
                    kind: UpstreamErrorKind::Alpn,
                    ..
                })) if target.tls == Some(Alpn::Http1) => {
                    let target = Target { tls: Some(Alpn::Either), ..target.clone() };
                    self.dialler.dial_for_http(&target, &approve).await
                }
                dialled => dialled,
            };
            let (stream, proxy) = dialled?;
            let upstream = UpstreamConnection::new(stream, proxy, context.memory_budget()).await?;
            origin.may_multiplex.set(matches!(upstream, UpstreamConnection::Http2 { .. }));
            if let UpstreamConnection::Http2 { shared: sender, .. } = &upstream {
                origin.multiplexed.borrow_mut().push(sender.clone());
            }
            Ok(upstream)
        };
        in_time(dial).await
    }
}

async fn in_time<T>(
    dial: impl Future<Output = Result<T, ForwardError>>,
) -> Result<T, ForwardError> {
    let too_slow =
        |_| Err(UpstreamErrorKind::Timeout.because("no connection came about in time").into());
    tokio::time::timeout(DIAL_TIME, dial).await.unwrap_or_else(too_slow)
}

/// Says how to reach an origin whose TLS egress does not accept.
fn with_fix(mut failure: ForwardError, Target { host, port, .. }: &Target) -> ForwardError {
    if let ForwardError::Upstream(UpstreamError { kind, cause }) = &mut failure {
        let first = match kind {
            UpstreamErrorKind::Certificate => {
                "To trust it, list it or its CA in `upstream.ca_files`. "
            }
            UpstreamErrorKind::Tls | UpstreamErrorKind::Alpn => "",
            _ => return failure,
        };
        let port = if *port == 443 { String::new() } else { format!(":{port}") };
        *cause += &format!(
            ". {first}To leave TLS to the client, with its traffic unread, add `{host}{port}` to `http.passthrough`."
        );
    }
    failure
}

/// With these schemes a server takes all later requests on the connection for the same user's.
fn logs_in_connection(headers: &HeaderMap) -> bool {
    headers.get_all(header::AUTHORIZATION).iter().any(|value| {
        let scheme = value.as_bytes().split(u8::is_ascii_whitespace).next().unwrap_or_default();
        ["kerberos", "negotiate", "nego2", "ntlm"]
            .iter()
            .any(|one| scheme.eq_ignore_ascii_case(one.as_bytes()))
    })
}

impl Origin {
    fn new(may_multiplex: bool, all_idle: Gauge) -> Rc<Self> {
        Rc::new(Self {
            idle: RefCell::default(),
            multiplexed: RefCell::default(),
            turns: Default::default(),
            may_multiplex: Cell::new(may_multiplex),
            used_since_sweep: Cell::new(true),
            requests: Gauge::default(),
            all_idle,
            private: RefCell::default(),
        })
    }

    /// From its first login on, a worker's connection has connections of its own to the origin.
    fn serving(self: Rc<Self>, downstream: &Rc<Downstream>, headers: &HeaderMap) -> Rc<Self> {
        let mut private = self.private.borrow_mut();
        if let Some(own) = private.get(&Rc::as_ptr(downstream)) {
            return own.origin.clone();
        }
        if !logs_in_connection(headers) {
            return self.clone();
        }
        private.retain(|_, one| one.owner.strong_count() > 0);
        let origin = Self::new(self.may_multiplex.get(), self.all_idle.clone());
        let own = Private { owner: Rc::downgrade(downstream), origin: origin.clone() };
        private.insert(Rc::as_ptr(downstream), own);
        origin
    }

    fn take(&self, budget: &MemoryBudget) -> Option<UpstreamConnection> {
        let idle = self.idle.borrow_mut().pop();
        idle.map(|idle| UpstreamConnection::Http1(idle.upstream)).or_else(|| self.share(budget))
    }

    fn share(&self, budget: &MemoryBudget) -> Option<UpstreamConnection> {
        let mut multiplexed = self.multiplexed.borrow_mut();
        multiplexed.retain(|sender| sender.is_open());
        multiplexed.iter().find_map(|sender| sender.open_stream(budget))
    }

    fn forget(&self, upstream: &UpstreamConnection) {
        if let UpstreamConnection::Http2 { shared: failed, .. } = upstream {
            self.multiplexed.borrow_mut().retain(|sender| !Rc::ptr_eq(sender, failed));
        }
    }

    fn keep(&self, upstream: Box<Http1>) {
        if self.all_idle.count() < MAX_IDLE {
            self.idle.borrow_mut().push(Idle {
                upstream,
                seen_by_sweep: false,
                _counted: self.all_idle.add_one(),
            });
        }
    }

    /// Closes what has gone unused, and tells whether this origin is still needed.
    fn sweep(&self) -> bool {
        self.idle.borrow_mut().retain_mut(|idle| {
            !std::mem::replace(&mut idle.seen_by_sweep, true) && idle.upstream.is_ready()
        });
        let mut private = self.private.borrow_mut();
        private.retain(|_, one| {
            one.origin.sweep();
            one.owner.strong_count() > 0
        });
        self.used_since_sweep.replace(false) || self.requests.count() > 0 || !private.is_empty()
    }
}

impl Lease {
    /// The connection, if the holder of this lease has to drive it.
    pub fn driven_here(&mut self) -> Option<&mut Http1> {
        match &mut self.upstream {
            UpstreamConnection::Http1(upstream) => Some(upstream),
            UpstreamConnection::Http2 { .. } => None,
        }
    }

    /// Call this once the response has ended.
    pub fn give_back(self) {
        let Self { upstream: UpstreamConnection::Http1(mut upstream), origin, .. } = self else {
            return;
        };
        match upstream.poll_ready(&mut std::task::Context::from_waker(std::task::Waker::noop())) {
            Poll::Ready(true) => origin.keep(upstream),
            Poll::Ready(false) => {}
            // The origin answered early, and the end of the request is still being written.
            Poll::Pending => drop(spawn_local(async move {
                if poll_fn(|cx| upstream.poll_ready(cx)).await {
                    origin.keep(upstream);
                }
            })),
        }
    }
}
