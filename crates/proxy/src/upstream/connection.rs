//! An HTTP connection to an origin.

use super::{RequestBody, window::Window};
use crate::{
    ThisThread,
    gauge::{Counted, Gauge},
};
use egress_ipc::UpstreamProxy;
use egress_net::{
    Handshake, Stream, UpstreamError,
    mend::{MAX_HEADERS, MAX_RESPONSE_HEAD_BYTES, Mended, NextResponse, Responses},
};
use egress_scan::{MemoryBudget, Reservation};
use http::{Request, Response, header};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::TokioIo;
use std::{
    error::Error,
    future::poll_fn,
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, Waker},
};

/// Fewer than any server allows, and few enough that the connection's window covers them all, so
/// a stream that the worker does not read cannot stall its neighbours.
pub const MAX_STREAMS: usize = 32;

const DEAD_AFTER_MILLISECONDS: u32 = 30_000;

pub type Sent = Result<Response<Incoming>, TrySendError<Request<RequestBody>>>;

pub enum UpstreamConnection {
    Http1(Box<Http1>),
    /// One stream of a shared connection.
    Http2 {
        shared: Rc<Http2>,
        _stream: Counted,
        _window: Reservation,
    },
}

pub struct Http2 {
    address: SocketAddr,
    handshake: Handshake,
    sender: http2::SendRequest<RequestBody>,
    streams: Gauge,
    window: Window,
}

/// Has no task of its own: whoever waits for it drives it. A response's head and first bytes are
/// then ready in the same poll, and reach the worker in one write and one TLS record.
pub struct Http1 {
    address: SocketAddr,
    handshake: Handshake,
    proxy: Option<UpstreamProxy>,
    sender: http1::SendRequest<RequestBody>,
    next_response: NextResponse,
    /// Until it closes.
    connection: Option<Http1Connection>,
}

type Http1Connection = http1::Connection<TokioIo<Mended<Stream, Responses>>, RequestBody>;

impl UpstreamConnection {
    /// `proxy` is an upstream one that takes each request and passes it on.
    pub async fn new(
        stream: Stream,
        proxy: Option<&UpstreamProxy>,
        budget: &MemoryBudget,
    ) -> Result<Self, UpstreamError> {
        let (address, handshake) = (stream.peer()?, stream.handshake());
        if !stream.speaks_http2() {
            let next_response = NextResponse::default();
            let (sender, connection) = speak_http1(stream, next_response.clone()).await?;
            return Ok(Self::Http1(Box::new(Http1 {
                address,
                handshake,
                proxy: proxy.cloned(),
                sender,
                next_response,
                connection: Some(connection),
            })));
        }
        // Every request would otherwise join a connection that died without a word. An HTTP/2 peer
        // always reads, so data that goes unacknowledged for this long means that it is gone.
        rustix::net::sockopt::set_tcp_user_timeout(&stream, DEAD_AFTER_MILLISECONDS)
            .map_err(io::Error::from)?;
        let (window, room) = Window::for_link(handshake.time, budget);
        let (sender, connection) = http2::Builder::new(ThisThread)
            .initial_stream_window_size(window.bytes)
            .initial_connection_window_size(window.bytes * MAX_STREAMS as u32)
            .max_header_list_size(MAX_RESPONSE_HEAD_BYTES as u32)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(|error| handshake.explain(error.into()))?;
        tokio::task::spawn_local(connection);
        Ok(Rc::new(Http2 { address, handshake, sender, streams: Gauge::default(), window })
            .stream(room))
    }

    pub fn address(&self) -> SocketAddr {
        match self {
            Self::Http1(upstream) => upstream.address,
            Self::Http2 { shared, .. } => shared.address,
        }
    }

    pub fn handshake(&self) -> Handshake {
        match self {
            Self::Http1(upstream) => upstream.handshake,
            Self::Http2 { shared, .. } => shared.handshake,
        }
    }

    pub async fn send(&mut self, mut request: Request<RequestBody>) -> Sent {
        match self {
            Self::Http2 { shared, .. } => shared.sender.clone().try_send_request(request).await,
            Self::Http1(upstream) => {
                if let Some(proxy) = &upstream.proxy {
                    address_to(proxy, &mut request);
                }
                upstream.next_response.expect();
                RequestBody::await_continue(&mut request);
                // If tokio's budget ran out here, it would wake only the waker that does nothing.
                let mut response =
                    pin!(tokio::task::unconstrained(upstream.sender.try_send_request(request)));
                poll_fn(|cx| {
                    upstream.drive(cx);
                    response.as_mut().poll(&mut Context::from_waker(Waker::noop()))
                })
                .await
            }
        }
    }
}

fn address_to(proxy: &UpstreamProxy, request: &mut Request<RequestBody>) {
    let host =
        request.headers().get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
    // Both parts have been checked, and without a whole URL the proxy would refuse the request.
    if let Ok(url) = format!("http://{host}{target}").parse() {
        *request.uri_mut() = url;
    }
    if let Some(login) = proxy.authorization().and_then(|value| value.parse().ok()) {
        request.headers_mut().insert(header::PROXY_AUTHORIZATION, login);
    }
}

pub async fn speak_http1(
    stream: Stream,
    next_response: NextResponse,
) -> hyper::Result<(http1::SendRequest<RequestBody>, Http1Connection)> {
    let stream = TokioIo::new(Mended::new(stream, Responses::new(next_response)));
    http1::Builder::new()
        .max_headers(MAX_HEADERS)
        .preserve_header_case(true)
        .handshake(stream)
        .await
}

/// Whether an HTTP/2 origin has said that it did not process the request (RFC 9113, section 8.7).
pub fn was_turned_away(error: &hyper::Error) -> bool {
    let error = error.source().and_then(|source| source.downcast_ref::<h2::Error>());
    error.filter(|error| error.is_remote()).is_some_and(|error| match error.reason() {
        Some(h2::Reason::NO_ERROR) => error.is_go_away(),
        reason => reason == Some(h2::Reason::REFUSED_STREAM),
    })
}

impl Http2 {
    /// Returns `None` if it has no room for another.
    pub fn open_stream(self: &Rc<Self>, budget: &MemoryBudget) -> Option<UpstreamConnection> {
        let room = (self.streams.count() < MAX_STREAMS).then(|| self.window.reserve(budget))??;
        Some(self.clone().stream(room))
    }

    fn stream(self: Rc<Self>, room: Reservation) -> UpstreamConnection {
        UpstreamConnection::Http2 { _stream: self.streams.add_one(), _window: room, shared: self }
    }

    pub fn is_open(&self) -> bool {
        !self.sender.is_closed()
    }
}

impl Http1 {
    /// Gives the connection a task of its own, which ends with the present request.
    pub fn detach(&mut self) {
        self.connection.take().map(tokio::task::spawn_local);
    }

    pub fn drive(&mut self, cx: &mut Context) {
        // Its error, if any, reaches whoever waits for the response or the body.
        if self
            .connection
            .as_mut()
            .is_some_and(|connection| Pin::new(connection).poll(cx).is_ready())
        {
            self.connection = None;
        }
    }

    /// Takes in what has happened on the connection, and tells whether it can take a request.
    pub fn is_ready(&mut self) -> bool {
        self.poll_ready(&mut Context::from_waker(Waker::noop())) == Poll::Ready(true)
    }

    /// Ready with false once it has closed.
    pub fn poll_ready(&mut self, cx: &mut Context) -> Poll<bool> {
        self.drive(cx);
        match (&self.connection, self.sender.is_ready()) {
            (None, _) => Poll::Ready(false),
            (Some(_), true) => Poll::Ready(true),
            (Some(_), false) => Poll::Pending,
        }
    }
}
