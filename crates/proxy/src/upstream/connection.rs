//! An HTTP connection to an origin.

use super::RequestBody;
use crate::{
    ThisThread,
    gauge::{Counted, Gauge},
};
use egress_ipc::UpstreamProxy;
use egress_net::{Stream, UpstreamError};
use egress_policy::head;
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
const MAX_STREAMS: usize = 32;
/// Carries 40 MB/s over a round trip of 50 ms.
const STREAM_WINDOW: u32 = 2 << 20;

const MAX_HEADERS: usize = 200;
const DEAD_AFTER_MILLISECONDS: u32 = 30_000;

pub type Sent = Result<Response<Incoming>, TrySendError<Request<RequestBody>>>;

pub enum UpstreamConnection {
    Http1(Box<Http1>),
    /// One stream of a shared connection.
    Http2 {
        shared: Rc<Http2>,
        _stream: Counted,
    },
}

pub struct Http2 {
    address: SocketAddr,
    sender: http2::SendRequest<RequestBody>,
    streams: Gauge,
}

/// Has no task of its own: whoever waits for it drives it. A response's head and first bytes are
/// then ready in the same poll, and reach the worker in one write and one TLS record.
pub struct Http1 {
    address: SocketAddr,
    proxy: Option<UpstreamProxy>,
    sender: http1::SendRequest<RequestBody>,
    /// Until it closes.
    connection: Option<http1::Connection<TokioIo<Stream>, RequestBody>>,
}

impl UpstreamConnection {
    /// `proxy` is an upstream one that takes each request and passes it on.
    pub async fn new(stream: Stream, proxy: Option<&UpstreamProxy>) -> Result<Self, UpstreamError> {
        let address = stream.peer()?;
        if !stream.speaks_http2() {
            let (sender, connection) = http1_client().handshake(TokioIo::new(stream)).await?;
            return Ok(Self::Http1(Box::new(Http1 {
                address,
                proxy: proxy.cloned(),
                sender,
                connection: Some(connection),
            })));
        }
        // Every request would otherwise join a connection that died without a word. An HTTP/2 peer
        // always reads, so data that goes unacknowledged for this long means that it is gone.
        rustix::net::sockopt::set_tcp_user_timeout(&stream, DEAD_AFTER_MILLISECONDS)
            .map_err(io::Error::from)?;
        let (sender, connection) = http2::Builder::new(ThisThread)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS as u32)
            .max_header_list_size(head::MAX_BYTES as u32)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::task::spawn_local(connection);
        Ok(Rc::new(Http2 { address, sender, streams: Gauge::default() }).open_stream())
    }

    pub fn address(&self) -> SocketAddr {
        match self {
            Self::Http1(upstream) => upstream.address,
            Self::Http2 { shared, .. } => shared.address,
        }
    }

    pub async fn send(&mut self, mut request: Request<RequestBody>) -> Sent {
        match self {
            Self::Http2 { shared, .. } => shared.sender.clone().try_send_request(request).await,
            Self::Http1(upstream) => {
                if let Some(proxy) = &upstream.proxy {
                    address_to(proxy, &mut request);
                }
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

pub fn http1_client() -> http1::Builder {
    let mut builder = http1::Builder::new();
    // As lenient as curl. The response is framed anew, so nothing ambiguous is passed on.
    builder.max_headers(MAX_HEADERS).allow_spaces_after_header_name_in_responses(true);
    builder.allow_obsolete_multiline_headers_in_responses(true).preserve_header_case(true);
    builder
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
    pub fn has_room(&self) -> bool {
        self.streams.count() < MAX_STREAMS
    }

    pub fn open_stream(self: Rc<Self>) -> UpstreamConnection {
        UpstreamConnection::Http2 { _stream: self.streams.add_one(), shared: self }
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
