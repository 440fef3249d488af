//! A body that is searched for secrets as it passes.

use super::{entry::Entry, guard};
use bytes::Bytes;
use egress_scan::{Filter, OnMatch, Stop};
use http::HeaderMap;
use hyper::body::{Body, Frame};
use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::time::Sleep;

/// Long beside a gap between packets, so that a secret in two of them is masked whole.
const PAUSE_TIME: Duration = Duration::from_millis(250);

pub struct Screen {
    filter: Filter,
    on_match: OnMatch,
    trailers: Option<HeaderMap>,
    /// For a stream that marks no ends of its events.
    pause: Option<Pause>,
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

impl Screen {
    pub fn new(filter: Filter, on_match: OnMatch, lets_go_at_pauses: bool) -> Box<Self> {
        Box::new(Self {
            filter,
            on_match,
            trailers: None,
            pause: lets_go_at_pauses.then_some(Pause::Awaited),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.filter.has_ended() && self.trailers.is_none()
    }

    pub fn poll_frame(
        &mut self,
        cx: &mut Context,
        body: &mut (impl Body<Data = Bytes, Error = hyper::Error> + Unpin),
        entry: &Entry,
    ) -> Screened {
        let secrets = entry.scanner();
        loop {
            if let Some(piece) = self.filter.next(&secrets).map_err(Broken::Stopped)? {
                entry.masked.update(|masked| masked || self.filter.has_masked());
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
            self.pause.iter_mut().for_each(|pause| *pause = Pause::Awaited);
            match frame.transpose().map_err(Broken::Source)?.map(Frame::into_data) {
                Some(Ok(data)) => self.filter.feed(data, body.is_end_stream()),
                last => {
                    self.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    let found = self
                        .trailers
                        .as_mut()
                        .is_some_and(|fields| guard::mask_fields(&secrets, fields));
                    if found && self.on_match == OnMatch::Stop {
                        return Poll::Ready(Some(Err(Broken::Stopped(Stop::Secret))));
                    }
                    entry.masked.update(|masked| masked || found);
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

/// Polls `body` through its screen, if it has one.
pub fn poll_through(
    screen: &mut Option<Box<Screen>>,
    cx: &mut Context,
    body: &mut (impl Body<Data = Bytes, Error = hyper::Error> + Unpin),
    entry: &Entry,
) -> Screened {
    match screen {
        Some(screen) => screen.poll_frame(cx, body, entry),
        None => Pin::new(body).poll_frame(cx).map_err(Broken::Source),
    }
}
