//! A WebSocket to a model. Each of the worker's messages is checked as a request's body is.

use super::{ModelCall, body};
use crate::{leak, relay::Stage};
use bytes::{Buf, Bytes, BytesMut};
use egress_inspect::model::{Message, Progress, Tokens};
use egress_policy::{Reason, Refusal};
use egress_scan::{Reservation, Stop};
use std::{cell::Cell, io, time::Duration};
use tungstenite::protocol::frame::{
    Frame, FrameHeader,
    coding::{Data, OpCode},
};

/// A request for an answer waits this long for the earlier ones to end, if they could use up the budget.
const PATIENCE: Duration = Duration::from_secs(120);

const MAX_OPEN_ANSWERS: usize = 1_000;

pub struct Session {
    call: ModelCall,
    /// The answers that the model has begun, and has not reported the usage of.
    open_answers: Cell<usize>,
    /// The messages that asked for no answer. An error may be for any of them.
    other_messages: Cell<u64>,
}

/// The worker's direction. A message waits until it is whole.
pub struct Checked<'s> {
    session: &'s Session,
    messages: Messages,
}

/// The provider's direction. Its bytes pass at once.
pub struct Counted<'s> {
    session: &'s Session,
    messages: Messages,
    unsent: Option<Bytes>,
}

/// Puts frames together.
struct Messages {
    input: BytesMut,
    /// The first frame's header, and the payload so far.
    partial: Option<(FrameHeader, Vec<u8>)>,
    memory: Reservation,
}

impl Session {
    pub(super) fn new(call: ModelCall) -> Self {
        Self { call, open_answers: Cell::new(0), other_messages: Cell::new(0) }
    }

    pub fn stages(&self) -> (Checked<'_>, Counted<'_>) {
        let messages = || Messages {
            input: BytesMut::new(),
            partial: None,
            memory: self.call.meter.context.memory_budget().reserve(),
        };
        (
            Checked { session: self, messages: messages() },
            Counted { session: self, messages: messages(), unsent: None },
        )
    }

    /// Returns the message to send.
    async fn check(&self, message: Vec<u8>) -> Result<Vec<u8>, Refusal> {
        let (call, meter) = (&self.call, &self.call.meter);
        let inspected = call.inspect(|inspector| inspector.inspect_body(&message))?;
        call.require_model()?;
        meter.check()?;
        if inspected.asks_for_answer {
            if meter.reservations() == MAX_OPEN_ANSWERS {
                return Err(Reason::LimitReached.because("Too many answers are awaited."));
            }

            let reserved = tokio::time::timeout(PATIENCE, meter.reserve(inspected.worst_case));
            reserved.await.unwrap_or_else(|_| {
                Err(Reason::BudgetExhausted.because("The open answers could use up the budget."))
            })?;
            // A kill from here on must find the reservation on record.
            meter
                .context
                .begin()
                .or(Err(Reason::LimitReached.because("The log cannot be written.")))?;
        } else {
            self.other_messages.update(|count| count + 1);
        }
        call.record_allowed(&inspected.fetches)?;
        Ok(inspected.edited.unwrap_or(message))
    }

    fn count(&self, message: &[u8]) -> Result<(), Refusal> {
        let (Message { usage, progress, .. }, meter) = (Message::read(message), &self.call.meter);
        let open = self.open_answers.get();
        match progress {
            Some(Progress::Ended | Progress::Failed) => {
                self.open_answers.set(open.saturating_sub(1));
                meter.settle(usage, false);
            }
            Some(Progress::Continued) if open > 0 => return Ok(()),
            Some(Progress::Begun | Progress::Continued) => {
                self.open_answers.set(open + 1);
                // Speech makes the model answer with no request.
                if meter.reservations() <= open {
                    meter.reserve_now(Tokens::UNSTATED_OUTPUT);
                }
            }
            Some(Progress::Rejected) => match self.other_messages.get() {
                0 if meter.reservations() > open => meter.settle(None, false),
                others => self.other_messages.set(others.saturating_sub(1)),
            },
            // Such as that of a transcription.
            None if usage.is_some() => meter.charge(Tokens::default(), usage, false),
            None => return Ok(()),
        }
        // If this fails, the record that is there stands.
        let _ = meter.context.begin();
        if self.open_answers.get() > open { meter.check() } else { Ok(()) }
    }

    fn refuse(&self, refusal: Refusal) -> io::Error {
        let is_malformed = refusal == out_of_order();
        self.call.meter.context.revoke(refusal);
        if is_malformed {
            io::Error::other(Stop::Framing)
        } else {
            io::ErrorKind::PermissionDenied.into()
        }
    }
}

impl Stage for Checked<'_> {
    fn feed(&mut self, bytes: Bytes) {
        self.messages.input.extend_from_slice(&bytes);
    }

    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let refuse = |refusal| self.session.refuse(refusal);
        let Some((header, mut payload)) = self.messages.next().map_err(refuse)? else {
            return Ok(None);
        };
        if let OpCode::Data(_) = header.opcode {
            payload = self.session.check(payload).await.map_err(refuse)?;
        }
        let mut frame = Vec::new();
        Frame::from_payload(FrameHeader { is_final: true, ..header }, payload.into())
            .format(&mut frame)
            .map_err(io::Error::other)?;
        Ok(Some(frame.into()))
    }
}

impl Stage for Counted<'_> {
    fn feed(&mut self, bytes: Bytes) {
        self.messages.input.extend_from_slice(&bytes);
        self.unsent = Some(bytes);
    }

    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        let refuse = |refusal| self.session.refuse(refusal);
        while let Some((header, payload)) = self.messages.next().map_err(refuse)? {
            if let OpCode::Data(_) = header.opcode {
                self.session.count(&payload).map_err(refuse)?;
            }
        }
        Ok(self.unsent.take())
    }
}

impl Messages {
    /// Returns the next whole message or control frame, unmasked.
    fn next(&mut self) -> Result<Option<(FrameHeader, Vec<u8>)>, Refusal> {
        loop {
            let mut cursor = io::Cursor::new(&self.input[..]);
            let Some((header, length)) =
                FrameHeader::parse(&mut cursor).map_err(|_| out_of_order())?
            else {
                return Ok(None);
            };
            let start = cursor.position() as usize;
            let so_far = self.partial.as_ref().map_or(0, |(_, payload)| payload.len());
            let length =
                usize::try_from(length).ok().filter(|bytes| *bytes <= body::MAX_BYTES - so_far);
            let length = length.ok_or_else(body::too_large)?;
            // It is there once as it came, and once as it is sent.
            self.memory.grow_to(2 * (so_far + self.input.len())).map_err(leak::refusal)?;
            if self.input.len() < start + length {
                return Ok(None);
            }
            self.input.advance(start);
            let mut payload = Vec::from(self.input.split_to(length));
            if let Some(mask) = header.mask {
                for (byte, key) in payload.iter_mut().zip(mask.iter().cycle()) {
                    *byte ^= key;
                }
            }
            match (header.opcode, &mut self.partial) {
                (OpCode::Control(_), _) => return Ok(Some((header, payload))),
                (OpCode::Data(Data::Continue), Some((_, earlier))) => earlier.append(&mut payload),
                (OpCode::Data(Data::Text | Data::Binary), None) => {
                    self.partial = Some((header.clone(), payload));
                }
                _ => return Err(out_of_order()),
            }
            if header.is_final {
                return Ok(self.partial.take());
            }
        }
    }
}

fn out_of_order() -> Refusal {
    Reason::BadRequest.because("The frames of a message are out of order.")
}
