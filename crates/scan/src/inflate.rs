//! Compressed bytes turned into text, a piece at a time.

use crate::{
    Coding, MemoryBudget, Reservation, Stop,
    decoder::{Decoder, Progress},
    snappy::Snappy,
};
use bytes::{Buf, Bytes};

const OUTPUT_BYTES: usize = 32 << 10;

pub struct Inflater {
    coding: Coding,
    state: State,
    output: Vec<u8>,
    /// The decoder may have more without further input.
    output_was_full: bool,
    has_caught_up: bool,
    inflated: usize,
    /// How much of its input the current member has read, until that yields text or ends.
    unproven: Option<usize>,
    memory: Reservation,
}

enum State {
    Start,
    /// From the first byte of a member or frame to its last.
    Member(Decoder),
    AfterMember,
    Snappy(Snappy),
    Failed,
}

impl Inflater {
    pub fn new(coding: Coding, room: &MemoryBudget) -> Self {
        Self {
            coding,
            state: State::Start,
            output: Vec::new(),
            output_was_full: false,
            has_caught_up: false,
            inflated: 0,
            unproven: None,
            memory: room.reserve(),
        }
    }

    /// The next piece of text, or `None` once `input` is used up. After a failure, `input` starts
    /// with the first byte that was not read.
    pub fn next(&mut self, input: &mut Bytes, is_last: bool) -> Result<Option<Bytes>, Stop> {
        loop {
            let first = input.first().copied();
            let written = match (&self.state, first) {
                (State::Failed, _) => return Err(Stop::Corrupt),
                (State::Start | State::AfterMember, None) => return Ok(None),
                (State::Start | State::AfterMember, Some(first)) => {
                    self.start(first);
                    0
                }
                (State::Member(_), None) if !self.output_was_full => {
                    return if is_last { Err(Stop::Corrupt) } else { Ok(None) };
                }
                (State::Member(_), _) => self.step(input)?,
                (State::Snappy(_), _) => match self.step_snappy(input, is_last)? {
                    0 => return Ok(None),
                    written => written,
                },
            };
            if written > 0 {
                return Ok(Some(Bytes::copy_from_slice(&self.output[..written])));
            }
        }
    }

    /// Once [`Self::next`] has returned `None`: whether its text says all that its input did.
    pub fn has_caught_up(&self) -> bool {
        self.has_caught_up
    }

    /// How many of the last bytes that it has read may only have looked like the start of a member.
    pub fn unproven_bytes(&self) -> usize {
        self.unproven.unwrap_or(0)
    }

    /// Whether it gives no text until its input has ended.
    pub fn reads_whole(&self) -> bool {
        self.coding == Coding::Snappy
    }

    fn start(&mut self, first: u8) {
        self.output.resize(OUTPUT_BYTES, 0);
        self.unproven = Some(0);
        self.state = match self.state {
            State::AfterMember if !self.coding.continues_with(first) => State::Failed,
            _ if self.reads_whole() => State::Snappy(Snappy::Gathering(Vec::new())),
            _ => Decoder::new(self.coding, first).map_or(State::Failed, State::Member),
        };
    }

    fn step(&mut self, input: &mut Bytes) -> Result<usize, Stop> {
        let State::Member(decoder) = &mut self.state else { return Ok(0) };
        // Draining comes first, so that a step's text stems from what that step has read.
        let offered = if self.output_was_full { &[] } else { &input[..] };
        let step = decoder.run(offered, &mut self.output);
        let is_stuck = step.read + step.written == 0 && !offered.is_empty();
        input.advance(step.read);
        let is_proven = step.written > 0 || step.progress == Progress::Ended;
        self.unproven = self.unproven.filter(|_| !is_proven).map(|read| read + step.read);
        self.inflated = self.inflated.saturating_add(step.written);
        self.memory.grow_to(decoder.memory(self.inflated))?;
        self.output_was_full = step.written == OUTPUT_BYTES && step.progress == Progress::Open;
        if step.read > 0 {
            self.has_caught_up = decoder.has_caught_up(&step);
        }
        match step.progress {
            Progress::Open if !is_stuck => {}
            Progress::Ended => (self.state, self.has_caught_up) = (State::AfterMember, true),
            Progress::Open | Progress::Failed => self.state = State::Failed,
            Progress::WindowTooLarge => return Err(Stop::WindowTooLarge),
        }
        Ok(step.written)
    }

    fn step_snappy(&mut self, input: &mut Bytes, is_last: bool) -> Result<usize, Stop> {
        let State::Snappy(snappy) = &mut self.state else { return Ok(0) };
        snappy.run(&std::mem::take(input), is_last, &mut self.output, &mut self.memory)
    }
}
