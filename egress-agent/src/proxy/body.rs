//! Bodies on their way through, a frame at a time.

use super::{
    entry::{Entry, Side},
    pool::Lease,
};
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
};

type Error = Box<dyn std::error::Error + Send + Sync>;
type Polled<E = Error> = Poll<Option<Result<Frame<Bytes>, E>>>;

/// A request's body, if it has one.
#[derive(Default)]
pub struct Upload(pub Option<Source>);

pub struct Source {
    pub body: Incoming,
    pub entry: Rc<Entry>,
    pub passes_trailers: bool,
}

/// An origin's body, and the connection that brings it.
pub struct Download {
    body: Incoming,
    /// Until the body has ended.
    lease: Option<Lease>,
}

pub enum Reply {
    Own(Full<Bytes>),
    Origin { download: Download, entry: Rc<Entry> },
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        let Some(source) = &mut self.0 else { return Poll::Ready(None) };
        let frame = ready!(while_allowed(&source.entry, Side::Request, cx, |cx| Pin::new(
            &mut source.body
        )
        .poll_frame(cx)));
        source.entry.bytes_out.update(|sent| sent + data_length(&frame));
        Poll::Ready(frame.filter(|frame| {
            source.passes_trailers || !frame.as_ref().is_ok_and(Frame::is_trailers)
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|source| source.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |source| source.body.size_hint())
    }
}

impl Download {
    pub fn new(body: Incoming, lease: Lease) -> Self {
        let mut download = Self { body, lease: Some(lease) };
        if download.body.is_end_stream() {
            download.finish();
        }
        download
    }

    /// For a response that has begun while its request is still being sent. The worker may send all
    /// before it reads anything, so the connection cannot wait to be driven by that reading.
    pub fn run_by_itself(&mut self) {
        if let Some(link) = self.lease.as_mut().and_then(Lease::driven_here) {
            link.detach();
            self.lease = None;
        }
    }

    pub fn length(&self) -> Option<u64> {
        self.body.size_hint().exact()
    }

    fn poll_frame(&mut self, cx: &mut Context) -> Polled<hyper::Error> {
        let mut body = Pin::new(&mut self.body);
        let frame = ready!(match self.lease.as_mut().and_then(Lease::driven_here) {
            // Only the connection can make the body ready, and it holds the waker.
            Some(link) => match body.as_mut().poll_frame(&mut Context::from_waker(Waker::noop())) {
                Poll::Pending => {
                    link.drive(cx);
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

impl Body for Reply {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        match self.get_mut() {
            Self::Own(text) => Pin::new(text).poll_frame(cx).map_err(|never| match never {}),
            Self::Origin { download, entry } => {
                let frame =
                    ready!(while_allowed(entry, Side::Response, cx, |cx| download.poll_frame(cx)));
                entry.bytes_in.update(|received| received + data_length(&frame));
                if let Some(Err(_)) = frame {
                    entry.error.set(Some("http_response_incomplete"));
                }
                Poll::Ready(frame)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Own(text) => text.is_end_stream(),
            Self::Origin { download, .. } => download.body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Own(text) => text.size_hint(),
            // The origin's own header says it. For a HEAD, an exact zero would pass for the length.
            Self::Origin { .. } => SizeHint::default(),
        }
    }
}

/// An error breaks off the stream, so that neither end takes what it has for the whole.
fn while_allowed(
    entry: &Entry,
    side: Side,
    cx: &mut Context,
    poll: impl FnOnce(&mut Context) -> Polled<hyper::Error>,
) -> Polled {
    if let Some(refusal) = entry.revocation() {
        return Poll::Ready(Some(Err(refusal.reason.code().into())));
    }
    let polled = poll(cx).map_err(Error::from);
    entry.wake_if_revoked(side, cx, polled)
}

fn data_length(frame: &Option<Result<Frame<Bytes>, Error>>) -> u64 {
    match frame {
        Some(Ok(frame)) => frame.data_ref().map_or(0, |data| data.len() as u64),
        _ => 0,
    }
}
