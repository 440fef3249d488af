//! The body of a response as the origin sends it, a frame at a time.

use super::{pool::Lease, replay};
use crate::context::{RequestContext, Side};
use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Polled<E = Error> = Poll<Option<Result<Frame<Bytes>, E>>>;

/// An origin's body, and the connection that brings it.
pub struct UpstreamBody {
    body: Incoming,
    /// Until the body has ended.
    lease: Option<Lease>,
    /// What was read once, and is to be read again.
    unread: VecDeque<Frame<Bytes>>,
}

/// A download that is being read, and can go back to its start.
pub struct Rewindable<'d> {
    download: &'d mut UpstreamBody,
    read: VecDeque<Frame<Bytes>>,
}

impl UpstreamBody {
    pub fn new(body: Incoming, lease: Option<Lease>) -> Self {
        let mut download = Self { body, lease, unread: VecDeque::new() };
        if download.body.is_end_stream() {
            download.finish();
        }
        download
    }

    /// For a response that has begun while its request is still being sent. The worker may send all
    /// before it reads anything, so the connection cannot wait to be driven by that reading.
    pub fn run_by_itself(&mut self) {
        if let Some(upstream) = self.lease.as_mut().and_then(Lease::driven_here) {
            upstream.detach();
            self.lease = None;
        }
    }

    pub fn length(&self) -> Option<u64> {
        self.body.size_hint().exact()
    }

    pub fn rewindable(&mut self) -> Rewindable<'_> {
        Rewindable { download: self, read: VecDeque::new() }
    }

    fn poll_origin(&mut self, cx: &mut Context) -> Polled<hyper::Error> {
        let mut body = Pin::new(&mut self.body);
        let frame = ready!(match self.lease.as_mut().and_then(Lease::driven_here) {
            // Only the connection can make the body ready, and it holds the waker.
            Some(upstream) =>
                match body.as_mut().poll_frame(&mut Context::from_waker(Waker::noop())) {
                    Poll::Pending => {
                        upstream.drive(cx);
                        body.poll_frame(&mut Context::from_waker(Waker::noop()))
                    }
                    frame => frame,
                },
            None => body.poll_frame(cx),
        });
        // hyper stops asking as soon as it has the stated length, or the trailers.
        match &frame {
            Some(Err(_)) => self.lease = None,
            Some(Ok(frame)) if frame.is_data() && !self.body.is_end_stream() => {}
            _ => self.finish(),
        }
        Poll::Ready(frame)
    }

    fn finish(&mut self) {
        if let Some(lease) = self.lease.take() {
            lease.give_back();
        }
    }
}

impl Body for UpstreamBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled<hyper::Error> {
        match self.unread.pop_front() {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None => self.poll_origin(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.unread.is_empty() && self.body.is_end_stream()
    }
}

impl Rewindable<'_> {
    pub fn rewind(self) {
        self.download.unread = self.read;
    }
}

impl Body for Rewindable<'_> {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled<hyper::Error> {
        let frame = ready!(self.download.poll_origin(cx));
        if let Some(Ok(frame)) = &frame {
            self.read.extend(replay::copy(frame));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.download.is_end_stream()
    }
}

/// An error breaks off the stream, so that neither end takes what it has for the whole.
pub fn while_allowed(
    context: &RequestContext,
    side: Side,
    cx: &mut Context,
    poll: impl FnOnce(&mut Context) -> Polled,
) -> Polled {
    if let Some(refusal) = context.revocation() {
        return Poll::Ready(Some(Err(refusal.reason.code().into())));
    }
    let polled = poll(cx);
    context.wake_if_revoked(side, cx, polled)
}

pub fn data_length(frame: &Option<Result<Frame<Bytes>, Error>>) -> u64 {
    match frame {
        Some(Ok(frame)) => frame.data_ref().map_or(0, |data| data.len() as u64),
        _ => 0,
    }
}
