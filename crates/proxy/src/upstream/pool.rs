//! One thread's connections to origins. The key is the whole [`Target`], so a connection serves
//! only the name that its certificate was verified for.

use super::{
    Outbound, RequestBody, Upstream, UpstreamBody,
    connection::{self, Http1, Http2, UpstreamConnection},
    for_http1, for_http2,
};
use crate::{
    context::RequestContext,
    gauge::{Counted, Gauge},
    sandbox::SandboxConfig,
};
use egress_net::{Alpn, Dialler, ForwardError, Stream, Target, UpstreamError, UpstreamErrorKind};
use egress_policy::Permit;
use foldhash::HashMap;
use http::{Request, Response, request::Parts};
use hyper::body::Body;
use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    rc::Rc,
    sync::Arc,
    task::Poll,
    time::Duration,
};
use tokio::{sync::Mutex, task::spawn_local};

/// To resolve, connect and shake hands.
const DIAL_TIME: Duration = Duration::from_secs(20);

const MAX_ATTEMPTS: u32 = 3;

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
    turn: Mutex<()>,
    may_multiplex: Cell<bool>,
    used_since_sweep: Cell<bool>,
    /// Counts the requests that are using it.
    requests: Gauge,
    all_idle: Gauge,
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
        self.pool_for(context).send(outbound, head, body, context).await
    }

    async fn dial_apart(
        &self,
        _: &Permit,
        target: &Target,
        context: &RequestContext,
    ) -> Result<Stream, ForwardError> {
        context.begin()?;
        let approve = |address| context.approach(address);
        let stream = in_time(context.config.dialler.dial_approved(target, &approve)).await?;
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
                swept
                    .origins
                    .borrow_mut()
                    .retain(|_, origin| origin.sweep() || origin.requests.count() > 0);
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
        let origin = self.origin(&outbound.target);
        let _request = origin.requests.add_one();
        let (mut pooled, mut attempts) = (origin.take(), 0);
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
            let spare =
                may_repeat.then(|| upload.spare()).flatten().map(|body| (head.clone(), body));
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
            let was_lost = is_safe_to_repeat && !failed.error().is_parse()
                || connection::was_turned_away(failed.error());
            // A write is sent again only if the origin cannot have acted on it.
            (head, *upload) = match (failed.take_message(), spare) {
                (Some(unsent), _) if attempts < MAX_ATTEMPTS => unsent.into_parts(),
                (None, Some(spare)) if attempts < MAX_ATTEMPTS && was_lost => spare,
                _ => return Err(failed.into_error().into()),
            };
            origin.forget(&upstream);
        }
    }

    fn origin(&self, target: &Target) -> Rc<Origin> {
        let mut origins = self.origins.borrow_mut();
        if let Some(origin) = origins.get(target) {
            origin.used_since_sweep.set(true);
            return origin.clone();
        }
        let origin = Rc::new(Origin {
            idle: RefCell::default(),
            multiplexed: RefCell::default(),
            turn: Mutex::default(),
            may_multiplex: Cell::new(target.tls == Some(Alpn::Either)),
            used_since_sweep: Cell::new(true),
            requests: Gauge::default(),
            all_idle: self.all_idle.clone(),
        });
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
            let turn = origin.turn.lock().await;
            if let Some(upstream) = origin.share() {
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
            let upstream = UpstreamConnection::new(stream, proxy).await?;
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

impl Origin {
    fn take(&self) -> Option<UpstreamConnection> {
        let idle = self.idle.borrow_mut().pop();
        idle.map(|idle| UpstreamConnection::Http1(idle.upstream)).or_else(|| self.share())
    }

    fn share(&self) -> Option<UpstreamConnection> {
        let mut multiplexed = self.multiplexed.borrow_mut();
        multiplexed.retain(|sender| sender.is_open());
        multiplexed.iter().find(|sender| sender.has_room()).cloned().map(Http2::open_stream)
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

    /// Closes what has gone unused, and tells whether this origin has been used.
    fn sweep(&self) -> bool {
        self.idle.borrow_mut().retain_mut(|idle| {
            !std::mem::replace(&mut idle.seen_by_sweep, true) && idle.upstream.is_ready()
        });
        self.used_since_sweep.replace(false)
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
