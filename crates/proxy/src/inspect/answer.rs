//! An answer's JSON, read as it passes to the worker: whole, or an event at a time.

use super::{
    body::MAX_BYTES,
    events::{self, EventEnds},
    meter::LISTENING_TIME,
};
use crate::{
    leak,
    upstream::{Error, Polled},
};
use bytes::Bytes;
use egress_policy::media_type;
use egress_scan::{Content, Inflater, MemoryBudget, Reservation};
use http::{HeaderMap, header, response::Parts};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame};
use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    Whole,
    Events,
    AwsEvents,
    /// It is audio or an image.
    NotJson,
}

pub enum Outcome {
    Pass,
    Replace(Vec<u8>),
    Drop,
}

pub trait Listener {
    /// The outcome counts only in a tap that edits.
    fn hear(&mut self, json: &[u8], framing: Framing) -> Outcome;

    /// Whether the answer must be read on if the worker leaves.
    fn wants_the_rest(&self) -> bool {
        false
    }

    /// It is called once. `is_whole` is whether it has heard all of the answer.
    fn finish(&mut self, _is_whole: bool) {}
}

/// One that only listens passes each piece on at once. One that edits holds an event until it is whole.
pub struct Tap {
    /// Until it has finished.
    listener: Option<Box<dyn Listener>>,
    framing: Framing,
    edits: bool,
    inflater: Option<Inflater>,
    /// The bytes that are still to come, if the head states a length.
    remaining: Option<u64>,
    pending: Vec<u8>,
    ends: EventEnds,
    memory: Reservation,
}

pub struct Tapped<B: Body<Data = Bytes, Error = Error> + Unpin + 'static> {
    /// Until the body has ended.
    parts: Option<(B, Tap)>,
    trailers: Option<Frame<Bytes>>,
}

impl Framing {
    pub fn of(headers: &HeaderMap) -> Self {
        match media_type(headers).to_ascii_lowercase().as_str() {
            "text/event-stream" => Self::Events,
            "application/vnd.amazon.eventstream" => Self::AwsEvents,
            kind if kind.starts_with("audio/") || kind.starts_with("image/") => Self::NotJson,
            _ => Self::Whole,
        }
    }
}

impl Tap {
    pub fn new(
        listener: impl Listener + 'static,
        framing: Framing,
        edits: bool,
        head: &mut Parts,
        memory: &MemoryBudget,
    ) -> Self {
        let inflater =
            match leak::format(&head.headers, Content::Plain).map(|format| format.content) {
                Some(Content::Coded(coding)) => Some(Inflater::new(coding, memory)),
                _ => None,
            };
        let length = head.headers.get(header::CONTENT_LENGTH);
        let remaining = length.and_then(|length| length.to_str().ok()?.parse().ok());
        if edits {
            head.headers.remove(header::CONTENT_LENGTH);
            if inflater.is_some() {
                head.headers.remove(header::CONTENT_ENCODING);
            }
        }
        Self {
            listener: Some(Box::new(listener)),
            framing,
            edits,
            inflater,
            remaining,
            pending: Vec::new(),
            ends: EventEnds::default(),
            memory: memory.reserve(),
        }
    }

    /// Returns what the worker gets for this piece of the answer.
    fn push(&mut self, piece: Bytes, is_last: bool) -> Result<Bytes, Error> {
        self.remaining = self.remaining.map(|bytes| bytes.saturating_sub(piece.len() as u64));
        if self.listener.is_none() || self.framing == Framing::NotJson {
            return Ok(piece);
        }
        let mut out = Vec::new();
        match self.take_in(piece.clone(), is_last, &mut out) {
            Ok(()) if self.edits => Ok(out.into()),
            Err(error) if self.edits => Err(error),
            Ok(()) => Ok(piece),
            // The worker still gets all of it.
            Err(_) => {
                self.finish(false);
                Ok(piece)
            }
        }
    }

    fn take_in(&mut self, mut piece: Bytes, is_last: bool, out: &mut Vec<u8>) -> Result<(), Error> {
        let mut inflated = 0;
        while let Some(text) = match &mut self.inflater {
            Some(inflater) => inflater.next(&mut piece, is_last)?,
            None => Some(std::mem::take(&mut piece)).filter(|text| !text.is_empty()),
        } {
            inflated += text.len();
            let held = self.pending.len() + text.len();
            if held.max(inflated) > MAX_BYTES {
                return Err("a message of the answer is too large to be read".into());
            }
            self.memory.grow_to(held + out.len())?;
            self.pending.extend_from_slice(&text);
            self.hear_events(out);
        }
        if is_last || self.remaining == Some(0) {
            let rest = std::mem::take(&mut self.pending);
            self.hear(&rest, &rest, out);
            self.finish(true);
        }
        Ok(())
    }

    fn hear_events(&mut self, out: &mut Vec<u8>) {
        let (mut pending, mut start) = (std::mem::take(&mut self.pending), 0);
        loop {
            let rest = &pending[start..];
            let next = match self.framing {
                Framing::Events => self.ends.find(rest).map(|length| (length, &rest[..length])),
                Framing::AwsEvents => events::aws_event(rest),
                Framing::Whole | Framing::NotJson => None,
            };
            let Some((length, content)) = next else { break };
            self.hear(&rest[..length], content, out);
            start += length;
        }
        pending.drain(..start);
        self.pending = pending;
    }

    fn hear(&mut self, raw: &[u8], content: &[u8], out: &mut Vec<u8>) {
        let data = (self.framing == Framing::Events).then(|| events::data(content));
        let json = Some(data.as_deref().unwrap_or(content)).filter(|json| !json.is_empty());
        let outcome =
            self.listener.as_mut().zip(json).map(|(own, json)| own.hear(json, self.framing));
        match outcome.unwrap_or(Outcome::Pass) {
            _ if !self.edits => {}
            Outcome::Pass => out.extend_from_slice(raw),
            Outcome::Replace(json) if data.is_some() => out.extend(events::with_data(raw, &json)),
            Outcome::Replace(json) => out.extend(json),
            Outcome::Drop => {}
        }
    }

    fn finish(&mut self, is_whole: bool) {
        self.pending = Vec::new();
        if let Some(mut listener) = self.listener.take() {
            listener.finish(is_whole);
        }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.finish(false);
    }
}

impl<B: Body<Data = Bytes, Error = Error> + Unpin> Tapped<B> {
    pub fn new(body: B, tap: Tap) -> Self {
        Self { parts: Some((body, tap)), trailers: None }
    }
}

impl<B: Body<Data = Bytes, Error = Error> + Unpin> Body for Tapped<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        let this = self.get_mut();
        while let Some((body, tap)) = &mut this.parts {
            let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose();
            let (piece, is_last) = match frame.map(|frame| frame.map(Frame::into_data)) {
                Ok(Some(Ok(piece))) => (Ok(piece), body.is_end_stream()),
                Ok(last) => {
                    this.trailers = last.and_then(Result::err);
                    (Ok(Bytes::new()), true)
                }
                Err(error) => (Err(error), true),
            };
            let out = piece.and_then(|piece| tap.push(piece, is_last));
            if is_last || out.is_err() {
                this.parts = None;
            }
            if !out.as_ref().is_ok_and(Bytes::is_empty) {
                return Poll::Ready(Some(out.map(Frame::data)));
            }
        }
        Poll::Ready(this.trailers.take().map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        let has_no_more = |(body, tap): &(B, Tap)| body.is_end_stream() && tap.pending.is_empty();
        self.trailers.is_none() && self.parts.as_ref().is_none_or(has_no_more)
    }
}

impl<B: Body<Data = Bytes, Error = Error> + Unpin> Drop for Tapped<B> {
    fn drop(&mut self) {
        let is_wanted =
            |(_, tap): &(B, Tap)| tap.listener.as_ref().is_some_and(|own| own.wants_the_rest());
        // There is no runtime while the shard is shutting down.
        if let Some((mut body, mut tap)) = self.parts.take().filter(is_wanted)
            && tokio::runtime::Handle::try_current().is_ok()
        {
            tokio::task::spawn_local(tokio::time::timeout(LISTENING_TIME, async move {
                while let Some(frame) = body.frame().await.transpose()? {
                    tap.push(frame.into_data().unwrap_or_default(), false)?;
                }
                tap.push(Bytes::new(), true)
            }));
        }
    }
}
