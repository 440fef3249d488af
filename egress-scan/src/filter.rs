//! A stream on its way past the scanner, in constant memory.

use crate::{
    Coding, Framing, OnMatch, Pieces, Room, Scanner, Stop, framed::Framed, gate::Gate,
    inflate::Inflater, room::Budget,
};
use bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub framing: Option<Framing>,
    pub content: Content,
}

/// What a stream holds once its framing is taken off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Plain,
    /// Plain, or a gzip or zstd file. That is searched too, as far as it can be read.
    Unstated,
    Coded(Coding),
}

/// Give it a chunk, and take pieces from it until it has no more. Clean bytes come out as they went in.
pub struct Filter {
    input: Bytes,
    state: State,
    unpacker: Option<Box<Inflater>>,
    stage: Stage,
    output: Pieces,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    HasLastChunk,
    Ended,
    Stopped(Stop),
}

enum Stage {
    Whole(Gate),
    Framed(Box<Framed>),
}

impl Filter {
    pub fn new(Format { framing, content }: Format, on_match: OnMatch, room: &Room) -> Self {
        let budget = Budget::new(room);
        let stage = match framing {
            Some(framing) => Stage::Framed(Framed::new(framing, content, on_match, budget).into()),
            None => Stage::Whole(Gate::new(content, on_match, budget)),
        };
        Self {
            input: Bytes::new(),
            state: State::Open,
            unpacker: None,
            stage,
            output: Pieces::new(),
        }
    }

    /// Takes this coding off the input first, and for good. Its reader's pace bounds the inflation.
    pub fn unpacking(self, coding: Coding, room: &Room) -> Self {
        Self { unpacker: Some(Inflater::new(coding, room).into()), ..self }
    }

    /// Call it only once [`Self::next`] has returned `None`.
    pub fn feed(&mut self, chunk: Bytes, is_last: bool) {
        debug_assert!(self.input.is_empty());
        self.input = chunk;
        if is_last && self.state == State::Open {
            self.state = State::HasLastChunk;
        }
    }

    /// After an error, it gives only that error.
    pub fn next(&mut self, scanner: &Scanner) -> Result<Option<Bytes>, Stop> {
        loop {
            if let State::Stopped(stop) = self.state {
                return Err(stop);
            }
            match self.output.pop_front() {
                Some(piece) if piece.is_empty() => {}
                Some(piece) => return Ok(Some(piece)),
                None => match self.advance(scanner) {
                    Ok(true) => {}
                    Ok(false) => return Ok(None),
                    Err(stop) => self.state = State::Stopped(stop),
                },
            }
        }
    }

    /// Whether the last chunk has come, and all has been taken.
    pub fn has_ended(&self) -> bool {
        self.state == State::Ended && self.output.iter().all(Bytes::is_empty)
    }

    pub fn has_masked(&self) -> bool {
        match &self.stage {
            Stage::Whole(gate) => gate.window.has_masked,
            Stage::Framed(framed) => framed.has_masked,
        }
    }

    /// Whether the pieces so far end with a whole frame.
    pub fn is_between_frames(&self) -> bool {
        matches!(&self.stage, Stage::Framed(framed) if framed.is_between_frames())
    }

    /// Whether [`Self::let_go`] could make a difference.
    pub fn is_holding(&self) -> bool {
        matches!(&self.stage, Stage::Whole(gate) if gate.holds_plain_text())
    }

    /// For a stream that has paused, and that marks no ends of its events: passes on a line that
    /// has ended, or a word that is at most a third as long as any secret.
    pub fn let_go(&mut self, scanner: &Scanner) {
        if let Stage::Whole(gate) = &mut self.stage
            && gate.holds_plain_text()
            && let Err(stop) = gate.window.let_go(scanner, &mut self.output)
        {
            self.state = State::Stopped(stop);
        }
    }

    /// Returns false if it needs more input.
    fn advance(&mut self, scanner: &Scanner) -> Result<bool, Stop> {
        let is_last = self.state == State::HasLastChunk;
        let (chunk, is_last) = match &mut self.unpacker {
            None => (std::mem::take(&mut self.input), is_last),
            Some(unpacker) => match unpacker.next(&mut self.input)? {
                Some(text) => (text, false),
                None if is_last => (unpacker.end().map(|()| Bytes::new())?, true),
                None => return Ok(false),
            },
        };
        if chunk.is_empty() && !is_last {
            return Ok(false);
        }
        match &mut self.stage {
            Stage::Whole(gate) => gate.push(scanner, chunk, is_last, &mut self.output),
            Stage::Framed(framed) => framed.push(scanner, chunk, is_last, &mut self.output),
        }?;
        if is_last {
            self.state = State::Ended;
        }
        Ok(true)
    }
}
