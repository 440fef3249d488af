//! A body that is searched for secrets as it passes.

use super::head;
use crate::context::RequestContext;
use bytes::Bytes;
use egress_scan::{Filter, OnMatch, Scanner, Stop};
use egress_sys::Account;
use http::HeaderMap;
use hyper::body::{Body, Frame};
use std::{
    collections::VecDeque,
    future::poll_fn,
    ops::Range,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::time::Sleep;

/// Long beside a gap between packets, so that a secret in two of them is masked whole.
const PAUSE_TIME: Duration = Duration::from_millis(250);

pub struct BodyScanner {
    filter: Filter,
    on_match: OnMatch,
    trailers: Option<HeaderMap>,
    /// For a stream that marks no ends of its events.
    pause: Option<Pause>,
    trim: Option<Trim>,
    /// What has been searched ahead of its reader.
    ahead: VecDeque<Frame<Bytes>>,
}

/// Cuts a searched body down to a part of it.
struct Trim {
    part: Range<u64>,
    position: u64,
    /// The part's last piece waits for the body's end, since nobody reads on after it, and the
    /// connection to the origin would be lost.
    last: Option<Bytes>,
}

enum Pause {
    Awaited,
    Timing(Pin<Box<Sleep>>),
    Over,
}

pub enum Broken {
    Source(hyper::Error),
    Stopped(Stop),
}

pub type Screened = Poll<Option<Result<Frame<Bytes>, Broken>>>;

impl BodyScanner {
    pub fn new(filter: Filter, on_match: OnMatch, lets_go_at_pauses: bool) -> Box<Self> {
        Box::new(Self {
            filter,
            on_match,
            trailers: None,
            pause: lets_go_at_pauses.then_some(Pause::Awaited),
            trim: None,
            ahead: VecDeque::new(),
        })
    }

    /// Has only this part of the body passed on, and no trailers.
    pub fn trim(&mut self, part: Range<u64>) {
        self.trim = Some(Trim { part, position: 0, last: None });
    }

    pub fn has_ended(&self) -> bool {
        self.filter.has_ended()
            && self.trailers.is_none()
            && self.ahead.is_empty()
            && self.trim.as_ref().is_none_or(|trim| trim.last.is_none())
    }

    /// Searches the body for as long as it is compressed, up to `limit` bytes, and keeps what is clean.
    pub async fn search_ahead(
        &mut self,
        body: &mut (impl Body<Data = Bytes, Error = hyper::Error> + Unpin),
        limit: usize,
        context: &RequestContext,
    ) -> Result<(), Broken> {
        let (mut memory, mut bytes) = (context.memory_budget().reserve(), 0);
        while let Some(frame) =
            poll_fn(|cx| self.poll_search(cx, body, context)).await.transpose()?
        {
            bytes += frame.data_ref().map_or(0, Bytes::len);
            self.ahead.push_back(frame);
            // The caller keeps a copy of what was read.
            if !self.filter.is_unpacking() || bytes > limit || memory.grow_to(2 * bytes).is_err() {
                break;
            }
        }
        Ok(())
    }

    fn poll_frame(
        &mut self,
        cx: &mut Context,
        body: &mut (impl Body<Data = Bytes, Error = hyper::Error> + Unpin),
        context: &RequestContext,
    ) -> Screened {
        loop {
            let frame = match self.ahead.pop_front() {
                Some(frame) => Some(frame),
                None => ready!(self.poll_search(cx, body, context)).transpose()?,
            };
            let Some(trim) = &mut self.trim else { return Poll::Ready(frame.map(Ok)) };
            let Some(frame) = frame else {
                return Poll::Ready(trim.last.take().map(Frame::data).map(Ok));
            };
            if let Some(piece) = frame.into_data().ok().and_then(|piece| trim.cut(&piece)) {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
        }
    }

    fn poll_search(
        &mut self,
        cx: &mut Context,
        body: &mut (impl Body<Data = Bytes, Error = hyper::Error> + Unpin),
        context: &RequestContext,
    ) -> Screened {
        let secrets = context.scanner();
        loop {
            if let Some(piece) =
                ready!(poll_piece(&mut self.filter, &secrets, cx)).map_err(Broken::Stopped)?
            {
                context.masked.update(|masked| masked || self.filter.has_masked());
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            if self.filter.has_ended() {
                return Poll::Ready(self.trailers.take().map(Frame::trailers).map(Ok));
            }
            let Poll::Ready(frame) = Pin::new(&mut *body).poll_frame(cx) else {
                ready!(self.poll_pause(cx));
                self.filter.let_go(&secrets);
                continue;
            };
            if let Some(pause) = &mut self.pause {
                *pause = Pause::Awaited;
            }
            match frame.transpose().map_err(Broken::Source)?.map(Frame::into_data) {
                Some(Ok(data)) => self.filter.feed(data, body.is_end_stream()),
                last => {
                    self.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    let found = self
                        .trailers
                        .as_mut()
                        .is_some_and(|fields| head::mask_fields(&secrets, fields));
                    if found && self.on_match == OnMatch::Stop {
                        return Poll::Ready(Some(Err(Broken::Stopped(Stop::Secret))));
                    }
                    context.masked.update(|masked| masked || found);
                    self.filter.feed(Bytes::new(), true);
                }
            }
        }
    }

    /// Ready once for each pause in which something is held back.
    fn poll_pause(&mut self, cx: &mut Context) -> Poll<()> {
        let Some(pause) = self.pause.as_mut().filter(|_| self.filter.is_holding()) else {
            return Poll::Pending;
        };
        if let Pause::Awaited = pause {
            *pause = Pause::Timing(Box::pin(tokio::time::sleep(PAUSE_TIME)));
        }
        let Pause::Timing(timer) = pause else { return Poll::Pending };
        timer.as_mut().poll(cx).map(|()| *pause = Pause::Over)
    }
}

impl Trim {
    /// What may be passed on now of the body's next piece.
    fn cut(&mut self, piece: &Bytes) -> Option<Bytes> {
        let start = self.position;
        self.position += piece.len() as u64;
        let within = |at: u64| (at.clamp(start, self.position) - start) as usize;
        let own = piece.slice(within(self.part.start)..within(self.part.end));
        if !own.is_empty() && self.position >= self.part.end {
            self.last = Some(own);
            return None;
        }
        Some(own).filter(|own| !own.is_empty())
    }
}

/// The filter's next piece. Between the turns of a long job, the thread serves its other requests.
pub fn poll_piece(
    filter: &mut Filter,
    secrets: &Scanner,
    cx: &mut Context,
) -> Poll<Result<Option<Bytes>, Stop>> {
    match filter.next(secrets)? {
        Some(piece) if piece.is_empty() => {
            // A decoder may keep a note of each block, and a few bytes can inflate to any number.
            if !Account::of_this_thread().admits_input() {
                return Poll::Ready(Err(Stop::NoRoom));
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        }
        piece => Poll::Ready(Ok(piece)),
    }
}

/// Polls `body` through its scanner, if it has one.
pub fn poll_through(
    screen: &mut Option<Box<BodyScanner>>,
    cx: &mut Context,
    body: &mut (impl Body<Data = Bytes, Error = hyper::Error> + Unpin),
    context: &RequestContext,
) -> Screened {
    match screen {
        Some(screen) => screen.poll_frame(cx, body, context),
        None => Pin::new(body).poll_frame(cx).map_err(Broken::Source),
    }
}
