//! A request's body on its way to the origin.

use super::{
    replay::Replay,
    response_body::{Error, Polled, data_length, while_allowed},
};
use crate::{
    context::{RequestContext, Side},
    leak::{self, BodyScanner, Broken},
};
use bytes::{Bytes, BytesMut};
use egress_policy::{Reason, Refusal};
use egress_scan::{Content, Filter, OnMatch, Reservation};
use http::{HeaderMap, Request, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::sync::{Notify, oneshot};

/// How long a refused request's body is read and thrown away. Closing on a client that is still
/// sending resets the connection, and it would never see why.
const LINGER_TIME: Duration = Duration::from_secs(10);

/// An origin need not answer `Expect` at all. Clients wait about as long.
const CONTINUE_TIME: Duration = Duration::from_secs(1);

/// A body up to this size is read before its head goes out, so the origin hears nothing of a leak,
/// and both share a packet.
const SMALL_BODY_BYTES: usize = 64 << 10;

/// A request's body, if it has one. What is left of a refused one is drained when it is dropped.
#[derive(Default)]
pub struct RequestBody(Option<Box<Source>>);

/// Gets a body back from hyper, to be sent again.
pub struct Loan(Option<oneshot::Receiver<RequestBody>>);

struct Source {
    /// Until it has ended.
    body: Option<Incoming>,
    context: Rc<RequestContext>,
    screen: Option<Box<BodyScanner>>,
    /// Nothing is read until this has ended.
    hold: Option<Pin<Box<dyn Future<Output = ()>>>>,
    length: Option<u64>,
    sent: u64,
    /// While it is lent, and can be sent again.
    replay: Option<Replay<RequestBody>>,
    /// What was sent on a connection that turned it away.
    again: VecDeque<Frame<Bytes>>,
    /// What was read ahead.
    data: Bytes,
    trailers: Option<HeaderMap>,
    memory: Reservation,
    passes_trailers: bool,
    /// A client that waits for `100 Continue` sends nothing, unless reading makes hyper ask for it.
    is_sending: bool,
}

impl RequestBody {
    pub fn new(body: Incoming, headers: &HeaderMap, context: &Rc<RequestContext>) -> Self {
        let length = body.size_hint().exact();
        let has_body = !body.is_end_stream() && length != Some(0);
        let mut source = has_body.then(|| Source::new(Some(body), length, context));
        if let Some(source) = &mut source {
            source.is_sending = !headers.contains_key(header::EXPECT);
        }
        Self(source)
    }

    /// Whether the client still waits for `100 Continue`.
    pub fn is_awaited(&self) -> bool {
        self.0.as_ref().is_some_and(|source| !source.is_sending)
    }

    pub fn drop_trailers(&mut self) {
        if let Some(source) = &mut self.0 {
            source.passes_trailers = false;
        }
    }

    /// Has the body searched for secrets from here on.
    pub fn search_for_secrets(&mut self, headers: &HeaderMap) -> Result<(), Refusal> {
        let Some(source) = &mut self.0 else { return Ok(()) };
        let format = leak::format(headers, Content::Unstated).ok_or_else(|| {
            Reason::UnreadableBody.because(
                "The body cannot be searched for secrets in its Content-Encoding. Use one of \
                 gzip, deflate, br, zstd and snappy, or none.",
            )
        })?;
        source.screen = Some(BodyScanner::new(
            Filter::new(format, OnMatch::Stop, source.context.memory_budget()),
            OnMatch::Stop,
            false,
        ));
        Ok(())
    }

    pub async fn read_if_small(&mut self) -> Result<(), Refusal> {
        let is_small = |length| length <= SMALL_BODY_BYTES as u64;
        if self
            .0
            .as_ref()
            .is_some_and(|source| source.is_sending && source.length.is_some_and(is_small))
        {
            self.read_whole(SMALL_BODY_BYTES).await?;
        }
        Ok(())
    }

    /// Sends `text`, uncompressed, in place of a body that has been read whole.
    pub fn replace(&mut self, text: Bytes, headers: &mut HeaderMap) -> Result<(), Refusal> {
        let Some(source) = &mut self.0 else { return Ok(()) };
        headers.remove(header::CONTENT_ENCODING);
        headers.insert(header::CONTENT_LENGTH, text.len().into());
        source.memory.grow_to(text.len()).map_err(leak::refusal)?;
        (source.length, source.data) = (Some(text.len() as u64), text);
        Ok(())
    }

    /// Keeps what is sent of it from here on, for as long as the loan lasts and there is room.
    pub fn lend(&mut self) -> Loan {
        Loan(self.0.as_mut().map(|source| {
            let (replay, returned) = Replay::new(source.context.memory_budget().reserve());
            source.replay = Some(replay);
            returned
        }))
    }

    /// A copy, if all of it is at hand.
    pub fn spare(&self) -> Option<Self> {
        let Some(source) = &self.0 else { return Some(Self(None)) };
        let Source { body: None, context, length, data, trailers, passes_trailers, .. } = &**source
        else {
            return None;
        };
        let (data, trailers, passes_trailers) = (data.clone(), trailers.clone(), *passes_trailers);
        let mut spare = Source::new(None, *length, context);
        (spare.data, spare.trailers, spare.passes_trailers) = (data, trailers, passes_trailers);
        Some(Self(Some(spare)))
    }

    /// Has a client that waits for `100 Continue` get it from the origin, not from the proxy.
    pub fn await_continue(request: &mut Request<Self>) {
        let Some(source) = request.body_mut().0.as_mut().filter(|source| !source.is_sending) else {
            return;
        };
        let go_on = Arc::new(Notify::new());
        let heard = go_on.clone();
        source.hold = Some(Box::pin(async move {
            drop(tokio::time::timeout(CONTINUE_TIME, heard.notified()).await)
        }));
        hyper::ext::on_informational(request, move |response| {
            if response.status() == StatusCode::CONTINUE {
                go_on.notify_one();
            }
        });
    }

    /// All of the body, which stays to be sent. `None` if it is longer than `limit`.
    pub async fn read_whole(&mut self, limit: usize) -> Result<Option<Bytes>, Refusal> {
        let Some(source) = &mut self.0 else { return Ok(Some(Bytes::new())) };
        if source.length.is_some_and(|length| length > limit as u64) {
            return Ok(None);
        }
        let mut whole = BytesMut::from(if source.body.is_some() { &source.data[..] } else { &[] });
        while source.body.is_some() && whole.len() <= limit {
            let frame = poll_fn(|cx| source.poll_source(cx)).await.transpose().map_err(|_| {
                let own = source.context.revocation().cloned();
                own.unwrap_or_else(|| {
                    Reason::BadRequest.because("The body broke off, or its framing is not valid.")
                })
            })?;
            match frame.map(Frame::into_data) {
                // Most small bodies come in one piece.
                Some(Ok(data)) if whole.is_empty() && source.body.is_none() => source.data = data,
                Some(Ok(data)) => {
                    let length = source.length.unwrap_or(0) as usize;
                    let length = length.max(whole.len() + data.len());
                    source.memory.grow_to(length).map_err(leak::refusal)?;
                    whole.reserve(length - whole.len());
                    whole.extend_from_slice(&data);
                }
                last => source.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok()),
            }
        }
        if !whole.is_empty() {
            source.data = whole.freeze();
        }
        Ok(Some(source.data.clone()).filter(|data| data.len() <= limit))
    }
}

impl Loan {
    /// Returns the body from its start, once hyper has let go of it.
    pub async fn take_back(self) -> Option<RequestBody> {
        match self.0 {
            Some(returned) => returned.await.ok(),
            None => Some(RequestBody::default()),
        }
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        let Some(mut source) = self.0.take() else { return };
        if let Some(replay) = source.replay.take() {
            replay.give_back(|mut sent| {
                sent.append(&mut source.again);
                (source.again, source.sent) = (sent, 0);
                Self(Some(source))
            });
        }
    }
}

impl Source {
    fn new(body: Option<Incoming>, length: Option<u64>, context: &Rc<RequestContext>) -> Box<Self> {
        context.open_bodies.update(|open| open + 1);
        Box::new(Self {
            body,
            context: context.clone(),
            screen: None,
            hold: None,
            length,
            sent: 0,
            replay: None,
            again: VecDeque::new(),
            data: Bytes::new(),
            trailers: None,
            memory: context.memory_budget().reserve(),
            passes_trailers: true,
            is_sending: true,
        })
    }

    fn poll_source(&mut self, cx: &mut Context) -> Polled {
        if let Some(hold) = &mut self.hold {
            ready!(hold.as_mut().poll(cx));
            self.hold = None;
        }
        let Self { body: Some(body), context, screen, .. } = self else { return Poll::Ready(None) };
        self.is_sending = true;
        let frame = ready!(while_allowed(context, Side::Request, cx, |cx| {
            leak::poll_through(screen, cx, body, context).map_err(|broken| match broken {
                Broken::Source(error) => Error::from(error),
                Broken::Stopped(stop) => {
                    context.revoke(leak::refusal(stop));
                    stop.into()
                }
            })
        }));
        let is_last = |frame: &Frame<_>| {
            frame.is_trailers()
                || screen.as_ref().map_or(body.is_end_stream(), |screen| screen.has_ended())
        };
        if frame.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(is_last)) {
            self.body = None;
        }
        Poll::Ready(frame)
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        self.context.open_bodies.update(|open| open - 1);
        if let Some(body) =
            self.body.take().filter(|_| self.is_sending && self.context.has_failed())
        {
            drain(body);
        }
    }
}

/// It does nothing while the shard is shutting down.
fn drain(mut body: Incoming) {
    let read_all = async move { while let Some(Ok(_)) = body.frame().await {} };
    if tokio::runtime::Handle::try_current().is_ok() {
        tokio::task::spawn_local(async { tokio::time::timeout(LINGER_TIME, read_all).await });
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        let Some(source) = &mut self.0 else { return Poll::Ready(None) };
        let is_held = !source.data.is_empty() || !source.again.is_empty() && source.body.is_none();
        let frame = match source.again.pop_front() {
            Some(frame) => Some(Ok(frame)),
            None if !source.data.is_empty() => {
                Some(Ok(Frame::data(std::mem::take(&mut source.data))))
            }
            None if source.body.is_none() => source.trailers.take().map(Frame::trailers).map(Ok),
            None => ready!(source.poll_source(cx)),
        };
        if let Some(frame) = &frame {
            source
                .replay
                .take_if(|replay| !frame.as_ref().is_ok_and(|frame| replay.keep(frame, is_held)));
        }
        source.sent += data_length(&frame);
        source.context.bytes_out.set(source.sent);
        Poll::Ready(frame.filter(|frame| {
            source.passes_trailers || !frame.as_ref().is_ok_and(Frame::is_trailers)
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|source| {
            source.body.is_none()
                && source.again.is_empty()
                && source.data.is_empty()
                && source.trailers.is_none()
        })
    }

    fn size_hint(&self) -> SizeHint {
        let Some(source) = &self.0 else { return SizeHint::with_exact(0) };
        let left = source.length.map(|length| length.saturating_sub(source.sent));
        left.map(SizeHint::with_exact).unwrap_or_default()
    }
}
