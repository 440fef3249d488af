//! A worker's HTTP/1 connection, shared between hyper and whoever drives that.
//!
//! It knows when the connection is between requests, and whether the worker is still there.

use egress_net::{
    Stream, keep_alive,
    mend::{Mended, Requests},
};
use egress_sys as sys;
use http::{HeaderValue, Request, Version, header};
use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    time::{Sleep, sleep},
};

/// How long an answer may be silent before a worker that has stopped sending is looked for.
const PATIENCE: Duration = Duration::from_millis(500);
/// Every answer starts with this.
const FIRST_BYTE: &[u8] = b"H";
const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// hyper hands a connection over to an upgrade only if it is `Send`.
#[derive(Clone)]
pub struct TrackedStream(Arc<Mutex<Tracked>>);

struct Tracked {
    mended: Mended<Stream, Requests>,
    /// Something that was written, or that hyper tried to write, has not reached the socket.
    owes_output: bool,
    /// From here on it is never taken to be at rest.
    is_unusual: bool,
    answer: Answer,
    half_closed: Option<HalfClosed>,
}

#[derive(PartialEq)]
enum Answer {
    /// The next byte that hyper writes is the first of a head.
    Due,
    /// That byte has been sent ahead.
    Announced,
    Begun,
}

/// The worker has stopped sending. It may be waiting for its answer, or it may have left: TCP tells
/// which only once something is sent to it.
struct HalfClosed {
    next_look: Pin<Box<Sleep>>,
    has_written: bool,
}

impl TrackedStream {
    pub fn new(stream: Stream) -> Self {
        Self(Arc::new(Mutex::new(Tracked {
            mended: Mended::new(stream, Requests::default()),
            owes_output: false,
            is_unusual: false,
            answer: Answer::Begun,
            half_closed: None,
        })))
    }

    /// Ready when there is something to read, or the stream has ended.
    pub fn poll_input(&self, cx: &mut Context) -> Poll<io::Result<bool>> {
        self.lock().mended.stream.poll_input(cx)
    }

    /// Whether no part of a request is awaited or unread, and all output has been sent.
    pub fn is_at_rest(&self) -> bool {
        let own = self.lock();
        own.has_whole_requests()
            && !own.mended.mender.has_undelivered()
            && !own.owes_output
            && !own.is_unusual
    }

    /// Has a close show as an error, if it could otherwise pass for the end of a body.
    pub fn reset_if_unusual(&self) {
        let own = self.lock();
        if own.is_unusual {
            own.mended.stream.socket().reset_on_close(true);
        }
    }

    /// Call it for each request as hyper delivers it.
    pub fn deliver<B>(&self, request: &mut Request<B>) {
        let mut own = self.lock();
        own.mended.mender.deliver(request);
        if !own.owes_output {
            own.answer = Answer::Due;
        }
        let headers = request.headers();
        let closes = |value: &HeaderValue| !value.as_bytes().eq_ignore_ascii_case(b"keep-alive");
        // hyper then has more in mind than the bytes show.
        own.is_unusual |= request.version() != Version::HTTP_11
            || headers.contains_key(header::EXPECT)
            || headers.contains_key(header::UPGRADE)
            || headers.get_all(header::CONNECTION).iter().any(closes);
    }

    /// Ready once the worker has hung up. Call it while a request waits for its answer.
    pub fn poll_gone(&self, cx: &mut Context) -> Poll<()> {
        let own = &mut *self.lock();
        if own.half_closed.is_none() {
            let is_upgrading = own.mended.mender.is_upgrading();
            // In the middle of a request, it is hyper that finds the end of the stream.
            if !own.has_whole_requests() && !is_upgrading {
                return Poll::Pending;
            }
            match ready!(own.mended.stream.poll_input(cx)) {
                Ok(true) => return Poll::Pending,
                Ok(false) if !is_upgrading && keep_alive(&own.mended.stream).is_ok() => {}
                _ => return Poll::Ready(()),
            }
        }
        let HalfClosed { next_look, has_written } = own.half_closed.get_or_insert_with(|| {
            HalfClosed { next_look: Box::pin(sleep(PATIENCE)), has_written: false }
        });
        while next_look.as_mut().poll(cx).is_ready() {
            next_look.set(sleep(PATIENCE));
            let mut stream = Pin::new(&mut own.mended.stream);
            if !*has_written && !own.owes_output {
                if own.answer != Answer::Due {
                    return Poll::Ready(());
                }
                if let Poll::Ready(Ok(1)) = stream.as_mut().poll_write(cx, FIRST_BYTE) {
                    (own.answer, *has_written) = (Answer::Announced, true);
                }
            }
            if !matches!(rustix::net::sockopt::socket_error(&*stream), Ok(Ok(()))) {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    fn lock(&self) -> MutexGuard<'_, Tracked> {
        sys::lock(&self.0)
    }
}

impl Tracked {
    fn has_whole_requests(&self) -> bool {
        self.mended.has_caught_up() && self.mended.mender.is_between_requests()
    }
}

impl AsyncRead for TrackedStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.lock().mended).poll_read(cx, out)
    }
}

impl AsyncWrite for TrackedStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        data: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let mut own = self.lock();
        own.owes_output = true;
        if own.answer == Answer::Announced {
            own.answer = Answer::Begun;
            return Poll::Ready(Ok(FIRST_BYTE.len()));
        }
        let written = ready!(Pin::new(&mut own.mended.stream).poll_write_vectored(cx, data))?;
        if written != CONTINUE.len() || data.first().is_none_or(|first| **first != *CONTINUE) {
            own.answer = Answer::Begun;
        }
        if let Some(half_closed) = &mut own.half_closed {
            half_closed.has_written = true;
        }
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut own = self.lock();
        let flushed = Pin::new(&mut own.mended.stream).poll_flush(cx);
        own.owes_output = flushed.is_pending();
        flushed
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        let mut own = self.lock();
        own.owes_output = true;
        ready!(Pin::new(&mut own.mended.stream).poll_shutdown(cx))?;
        // Closing on a client that is still sending resets the connection, and it would never see why.
        if own.mended.mender.has_refused() {
            let mut waste = vec![0; 16 << 10];
            drop(ready!(Pin::new(&mut own.mended).poll_read(cx, &mut ReadBuf::new(&mut waste))));
        }
        Poll::Ready(Ok(()))
    }
}
