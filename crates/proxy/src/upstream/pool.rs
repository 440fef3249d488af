//! One thread's connections to origins. The key is the whole [`Target`], so a connection serves
//! only the name that its certificate was verified for.

use super::{
    RequestBody, UpstreamBody,
    connection::{self, Http1, Http2, MAX_STREAMS, UpstreamConnection},
    for_http1, for_http2,
};
use crate::{context::RequestContext, request::exchange::Admitted};
use egress_net::{Alpn, Dialler, ForwardError, Stream, Target, UpstreamError, UpstreamErrorKind};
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

pub struct Pool {
    dialler: Arc<Dialler>,
    origins: RefCell<HashMap<Target, Rc<Origin>>>,
    /// Each idle HTTP/1 connection holds a clone, so the number of references counts them.
    idle_count: Rc<()>,
}

struct Origin {
    idle: RefCell<Vec<Idle>>,
    multiplexed: RefCell<Vec<Rc<Http2>>>,
    /// While the next connection may be HTTP/2, requests dial in turn, so that they can share it.
    turn: Mutex<()>,
    may_multiplex: Cell<bool>,
    used_since_sweep: Cell<bool>,
    idle_count: Rc<()>,
}

struct Idle {
    upstream: Box<Http1>,
    seen_by_sweep: bool,
    _counted: Rc<()>,
}

/// A connection in use by one request. Dropping it closes an HTTP/1 connection, which is how the
/// origin learns that the worker has hung up.
pub struct Lease {
    upstream: UpstreamConnection,
    origin: Rc<Origin>,
}

impl Pool {
    pub fn new(dialler: Arc<Dialler>) -> Rc<Self> {
        let pool =
            Rc::new(Self { dialler, origins: RefCell::default(), idle_count: Rc::default() });
        let swept = Rc::downgrade(&pool);
        spawn_local(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                let Some(swept) = swept.upgrade() else { return };
                swept
                    .origins
                    .borrow_mut()
                    .retain(|_, origin| origin.sweep() || Rc::strong_count(origin) > 1);
            }
        });
        pool
    }

    /// If no connection comes about, `upload` is left as it was.
    pub async fn send(
        &self,
        admitted: &Admitted,
        mut head: Parts,
        upload: &mut RequestBody,
        context: &RequestContext,
    ) -> Result<Response<UpstreamBody>, ForwardError> {
        context.begin()?;
        let origin = self.origin(&admitted.target);
        let (mut pooled, mut attempts) = (origin.take(), 0);
        loop {
            // An origin may close an idle connection just as a request sets out on it.
            let is_safe_to_repeat = pooled.is_some() && admitted.is_read;
            let mut upstream = match pooled.take() {
                Some(upstream) => upstream,
                None => Box::pin(self.dial(&origin, &admitted.target, context)).await?,
            };
            context.connected(upstream.address())?;
            match upstream {
                UpstreamConnection::Http1(_) => for_http1(
                    &mut head,
                    &admitted.host_header,
                    upload.size_hint().exact().is_some(),
                ),
                UpstreamConnection::Http2(_) => for_http2(&mut head, &admitted.host_header)
                    .map_err(|error| UpstreamErrorKind::Http.because(error))?,
            }
            let may_repeat = is_safe_to_repeat || matches!(upstream, UpstreamConnection::Http2(_));
            let spare =
                may_repeat.then(|| upload.spare()).flatten().map(|body| (head.clone(), body));
            let mut failed =
                match upstream.send(Request::from_parts(head, std::mem::take(upload))).await {
                    Ok(response) => {
                        return Ok(response.map(|body| {
                            UpstreamBody::new(body, Some(Lease { upstream, origin }))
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

    /// A connection that is not shared or kept.
    pub async fn dial_apart(
        &self,
        target: &Target,
        context: &RequestContext,
    ) -> Result<Stream, ForwardError> {
        context.begin()?;
        let approve = |address| context.approach(address);
        let stream = in_time(self.dialler.dial_approved(target, &approve)).await?;
        context.connected(stream.peer()?)?;
        Ok(stream)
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
            idle_count: self.idle_count.clone(),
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
            origin.may_multiplex.set(matches!(upstream, UpstreamConnection::Http2(_)));
            if let UpstreamConnection::Http2(sender) = &upstream {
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
        multiplexed
            .iter()
            .find(|sender| Rc::strong_count(sender) <= MAX_STREAMS)
            .cloned()
            .map(UpstreamConnection::Http2)
    }

    fn forget(&self, upstream: &UpstreamConnection) {
        if let UpstreamConnection::Http2(failed) = upstream {
            self.multiplexed.borrow_mut().retain(|sender| !Rc::ptr_eq(sender, failed));
        }
    }

    fn keep(&self, upstream: Box<Http1>) {
        if Rc::strong_count(&self.idle_count) < MAX_IDLE + MAX_ORIGINS {
            self.idle.borrow_mut().push(Idle {
                upstream,
                seen_by_sweep: false,
                _counted: self.idle_count.clone(),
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
            UpstreamConnection::Http2(_) => None,
        }
    }

    /// Call this once the response has ended.
    pub fn give_back(self) {
        let Self { upstream: UpstreamConnection::Http1(mut upstream), origin } = self else {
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
