//! A stream on its way past the scanner, in constant memory.

use crate::{
    Coding, Framing, MemoryBudget, OnMatch, Pieces, Scanner, Stop, framed::Framed,
    inflate::Inflater, memory_budget::InflationLimit, message_filter::MessageFilter,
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
    /// Plain, with any compressed files in it. Those are searched too, as far as they can be read.
    Unstated,
    Coded(Coding),
    /// Said to be coded. It may be cut short or mislabelled, and is searched as far as it can be read.
    Claimed(Coding),
}

/// Give it a chunk, and take pieces from it until it has no more. Clean bytes come out as they went in.
pub struct Filter {
    input: Bytes,
    state: State,
    unpacker: Option<Box<Inflater>>,
    stage: Stage,
    output: Pieces,
    budget: InflationLimit,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    HasLastChunk,
    /// The stage has had all of its input.
    Finishing,
    Ended,
    Stopped(Stop),
}

enum Stage {
    Whole(MessageFilter),
    Framed(Box<Framed>),
}

impl Filter {
    pub fn new(
        Format { framing, content }: Format,
        on_match: OnMatch,
        room: &MemoryBudget,
    ) -> Self {
        let budget = InflationLimit::new(room);
        let stage = match framing {
            Some(framing) => {
                Stage::Framed(Framed::new(framing, content, on_match, budget.clone()).into())
            }
            None => Stage::Whole(MessageFilter::new(content, on_match, budget.clone())),
        };
        Self {
            input: Bytes::new(),
            state: State::Open,
            unpacker: None,
            stage,
            output: Pieces::new(),
            budget,
        }
    }

    /// Takes this coding off the input first, and for good. Its reader's pace bounds the inflation.
    pub fn unpacking(self, coding: Coding, room: &MemoryBudget) -> Self {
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

    /// An empty piece means that it has worked for long: let other tasks run, and then call again.
    /// After an error, it gives only that error.
    pub fn next(&mut self, scanner: &Scanner) -> Result<Option<Bytes>, Stop> {
        loop {
            if let State::Stopped(stop) = self.state {
                return Err(stop);
            }
            match self.output.pop_front() {
                Some(piece) if piece.is_empty() => {}
                Some(piece) => return Ok(Some(piece)),
                None if self.budget.is_spent() && self.state != State::Ended => {
                    self.budget.start_turn();
                    return Ok(Some(Bytes::new()));
                }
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
            Stage::Whole(message_filter) => message_filter.has_masked(),
            Stage::Framed(framed) => framed.has_masked,
        }
    }

    /// Whether the pieces so far end with a whole frame, and another may follow.
    pub fn is_between_frames(&self) -> bool {
        matches!(&self.stage, Stage::Framed(framed) if framed.is_between_frames())
    }

    /// Whether it is within compressed bytes, where a secret would stop it.
    pub fn is_unpacking(&self) -> bool {
        matches!(&self.stage, Stage::Whole(message_filter) if message_filter.is_unpacking())
    }

    /// Whether [`Self::let_go`] could make a difference.
    pub fn is_holding(&self) -> bool {
        matches!(&self.stage, Stage::Whole(message_filter) if message_filter.is_holding())
    }

    /// For a stream that has paused, and that marks no ends of its events: passes on a line that
    /// has ended, or a word that is at most a third as long as any secret.
    pub fn let_go(&mut self, scanner: &Scanner) {
        if let Stage::Whole(message_filter) = &mut self.stage
            && let Err(stop) = message_filter.let_go(scanner, &mut self.output)
        {
            self.state = State::Stopped(stop);
        }
    }

    /// Returns false if it needs more input.
    fn advance(&mut self, scanner: &Scanner) -> Result<bool, Stop> {
        if self.stage.is_busy() {
            match &mut self.stage {
                Stage::Whole(message_filter) => message_filter.resume(scanner, &mut self.output),
                Stage::Framed(framed) => framed.resume(scanner, &mut self.output),
            }?;
        } else {
            let Some((chunk, is_last)) = self.next_chunk()? else { return Ok(false) };
            match &mut self.stage {
                Stage::Whole(message_filter) => {
                    message_filter.push(scanner, chunk, is_last, &mut self.output)
                }
                Stage::Framed(framed) => framed.push(scanner, chunk, is_last, &mut self.output),
            }?;
            if is_last {
                self.state = State::Finishing;
            }
        }
        if self.state == State::Finishing && !self.stage.is_busy() {
            self.state = State::Ended;
        }
        Ok(true)
    }

    /// For the stage, and whether it is the last.
    fn next_chunk(&mut self) -> Result<Option<(Bytes, bool)>, Stop> {
        if self.state == State::Ended {
            return Ok(None);
        }
        let is_last = self.state == State::HasLastChunk;
        let (chunk, is_last) = match &mut self.unpacker {
            None => (std::mem::take(&mut self.input), is_last),
            Some(unpacker) => match unpacker.next(&mut self.input, is_last)? {
                Some(text) => (text, false),
                None => (Bytes::new(), is_last),
            },
        };
        Ok((is_last || !chunk.is_empty()).then_some((chunk, is_last)))
    }
}

impl Stage {
    fn is_busy(&self) -> bool {
        match self {
            Self::Whole(message_filter) => message_filter.is_busy(),
            Self::Framed(framed) => framed.is_busy(),
        }
    }
}
