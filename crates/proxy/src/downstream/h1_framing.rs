//! Looks at HTTP/1 heads as they were sent, for the one thing that hyper leaves out of them: a
//! `Content-Length` beside `Transfer-Encoding`.
//!
//! This serves only to refuse such a request. Where it has lost its place, after a chunked body,
//! nothing can be smuggled either: hyper goes by the chunks and closes, and the body is framed anew.
//! It also knows when the connection is between requests.

use egress_net::Stream;
use egress_policy::head::AmbiguousFraming;
use egress_sys as sys;
use http::{Request, header};
use hyper::body::{Body, Incoming};
use memchr::memmem;
use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// More than hyper reads ahead.
const MAX_AHEAD_BYTES: usize = 512 << 10;

/// hyper hands a connection over to an upgrade only if it is `Send`.
#[derive(Clone, Default)]
pub struct FramingTracker(Arc<Mutex<Place>>);

#[derive(Default)]
struct Place {
    /// From the start of the next head.
    ahead: Vec<u8>,
    /// Of a body.
    to_skip: u64,
    /// Something that was written, or that hyper tried to write, has not reached the socket.
    owes_output: bool,
    /// From here on it is never taken to be at rest.
    is_unusual: bool,
}

pub struct TrackedStream {
    stream: Stream,
    framing: FramingTracker,
}

impl FramingTracker {
    /// Whether no part of a request is awaited or unread, and all output has been sent.
    pub fn is_at_rest(&self) -> bool {
        let place = sys::lock(&self.0);
        place.ahead.is_empty() && place.to_skip == 0 && !place.owes_output && !place.is_unusual
    }

    pub fn is_unusual(&self) -> bool {
        sys::lock(&self.0).is_unusual
    }

    /// Call it for each request as hyper delivers it.
    pub fn inspect(&self, request: &mut Request<Incoming>) {
        let mut place = sys::lock(&self.0);
        let blank = place.ahead.len() - place.ahead.trim_ascii_start().len();
        place.ahead.drain(..blank);
        let end = memmem::find(&place.ahead, b"\n\r\n").map(|at| at + 3);
        let head = &place.ahead[..end.unwrap_or(place.ahead.len())];
        let states_length = |line: &[u8]| {
            line.get(..15).is_some_and(|name| name.eq_ignore_ascii_case(b"content-length:"))
        };
        if request.headers().contains_key(header::TRANSFER_ENCODING)
            && head.starts_with(request.method().as_str().as_bytes())
            && head.split(|byte| *byte == b'\n').any(states_length)
        {
            request.extensions_mut().insert(AmbiguousFraming);
        }
        let headers = request.headers();
        let closes =
            |value: &http::HeaderValue| !value.as_bytes().eq_ignore_ascii_case(b"keep-alive");
        // hyper then has more in mind than the bytes show, or has ended the head elsewhere.
        let has_bare_end = head.windows(2).any(|pair| pair == b"\n\n");
        place.is_unusual |= has_bare_end
            || request.version() != http::Version::HTTP_11
            || headers.contains_key(header::EXPECT)
            || headers.get_all(header::CONNECTION).iter().any(closes);
        let length =
            request.body().size_hint().exact().filter(|_| !headers.contains_key(header::UPGRADE));
        let next =
            end.zip(length).map_or(u64::MAX, |(end, length)| length.saturating_add(end as u64));
        let here = next.min(place.ahead.len() as u64);
        place.to_skip = next - here;
        place.ahead.drain(..here as usize);
        if place.ahead.is_empty() {
            place.ahead.shrink_to(0);
        }
    }
}

impl Place {
    fn note(&mut self, read: &[u8]) {
        let skipped = self.to_skip.min(read.len() as u64);
        self.to_skip -= skipped;
        self.ahead.extend_from_slice(&read[skipped as usize..]);
        // Heads that end in bare line feeds have put it out of step.
        if self.ahead.len() > MAX_AHEAD_BYTES {
            (self.ahead, self.to_skip) = (Vec::new(), u64::MAX);
        }
    }
}

impl TrackedStream {
    pub fn new(stream: Stream, framing: FramingTracker) -> Self {
        Self { stream, framing }
    }

    pub fn into_stream(self) -> Stream {
        self.stream
    }

    fn for_output(&mut self) -> Pin<&mut Stream> {
        sys::lock(&self.framing.0).owes_output = true;
        Pin::new(&mut self.stream)
    }
}

impl AsyncRead for TrackedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = out.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, out))?;
        sys::lock(&self.framing.0).note(&out.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TrackedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.for_output().poll_write(cx, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.for_output().poll_write_vectored(cx, data)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.stream).poll_flush(cx);
        sys::lock(&self.framing.0).owes_output = flushed.is_pending();
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.for_output().poll_shutdown(cx)
    }
}
