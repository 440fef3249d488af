//! Compressed bytes, which wait until all the text that they bear on has been found clean. They
//! pass unchanged.

use crate::{
    Coding, Content, OnMatch, Pieces, Scanner, Stop, inflate::Inflater,
    memory_budget::InflationLimit, message_filter::MessageFilter,
};
use bytes::{Bytes, BytesMut};
use std::collections::VecDeque;

/// bzip2 yields nothing until it has a whole block, of up to 900 kB.
const MAX_WAITING_BYTES: usize = 2 << 20;
const PIECE_BYTES: usize = 32 << 10;
/// More than any decoder reads ahead of the text that it has shown, within one block.
const READ_AHEAD_BYTES: usize = 64;

pub struct Packed {
    inflater: Inflater,
    /// If not, it may only have looked compressed, or be a part of a file.
    must_be_valid: bool,
    /// Whether it was found by its first bytes, and no header has named it.
    was_found: bool,
    /// What the inflater has yet to read of the last bytes that are waiting.
    piece: Bytes,
    pub text: MessageFilter,
    waiting: BytesMut,
    /// Each is a number of waiting bytes, which may go once this much text is clean.
    marks: VecDeque<(usize, u64)>,
    unmarked: usize,
    /// The length of the piece that is being read, and how much text there was before it.
    reading: (usize, u64),
    inflated: u64,
    clean: u64,
    budget: InflationLimit,
}

#[derive(PartialEq)]
pub enum Outcome {
    NeedsInput,
    OutOfTurn,
    /// What is left of the input is not a part of it.
    Ended,
}

impl Packed {
    /// `magic` is how it starts, if that has been passed on already.
    pub fn new(
        coding: Coding,
        magic: &'static [u8],
        must_be_valid: bool,
        outer: &InflationLimit,
    ) -> Self {
        let (budget, may_nest) = outer.for_text();
        let content = if may_nest { Content::Unstated } else { Content::Plain };
        Self {
            inflater: Inflater::new(coding, &budget.room),
            must_be_valid,
            was_found: !magic.is_empty(),
            piece: Bytes::from_static(magic),
            text: MessageFilter::new(content, OnMatch::Stop, budget.clone()),
            waiting: BytesMut::new(),
            marks: VecDeque::new(),
            unmarked: 0,
            reading: (0, 0),
            inflated: 0,
            clean: 0,
            budget,
        }
    }

    pub fn run(
        &mut self,
        scanner: &Scanner,
        input: &mut Pieces,
        is_last: bool,
        out: &mut Pieces,
    ) -> Result<Outcome, Stop> {
        loop {
            while let Some((length, _)) = self.marks.pop_front_if(|(_, needs)| *needs <= self.clean)
            {
                out.push_back(self.waiting.split_to(length).freeze());
            }
            if self.budget.is_spent() {
                return Ok(Outcome::OutOfTurn);
            }
            if self.text.is_busy() {
                self.search(|text, clean| text.resume(scanner, clean))?;
                continue;
            }
            if self.text.has_ended() {
                out.push_back(self.waiting.split().freeze());
                return Ok(Outcome::Ended);
            }
            let is_last = is_last && input.is_empty();
            let text = match self.inflater.next(&mut self.piece, is_last) {
                Ok(Some(text)) => text,
                Ok(None) if is_last => Bytes::new(),
                Ok(None) if self.reading.0 > 0 => {
                    self.mark(out)?;
                    continue;
                }
                Ok(None) if self.take_piece(input) => continue,
                Ok(None) => return Ok(Outcome::NeedsInput),
                Err(Stop::Corrupt) if !self.must_be_valid => {
                    // A real file may start within what was taken for the header of one.
                    let unread = self.piece.len() + self.inflater.unproven_bytes();
                    let read = self.waiting.len().saturating_sub(unread);
                    self.marks.clear();
                    input.push_front(self.waiting.split_off(read).freeze());
                    Bytes::new()
                }
                Err(stop) => return Err(stop),
            };
            self.budget.spend(text.len());
            self.inflated += text.len() as u64;
            let is_last = text.is_empty();
            self.search(|message_filter, clean| {
                message_filter.push(scanner, text, is_last, clean)
            })?;
        }
    }

    pub fn let_go(&mut self, scanner: &Scanner) -> Result<(), Stop> {
        self.search(|text, clean| text.let_go(scanner, clean))
    }

    /// Counts the text that `work` finds clean.
    fn search(
        &mut self,
        work: impl FnOnce(&mut MessageFilter, &mut Pieces) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let mut clean = Pieces::new();
        work(&mut self.text, &mut clean)?;
        self.clean += clean.iter().map(|text| text.len() as u64).sum::<u64>();
        Ok(())
    }

    /// Returns false if there is none.
    fn take_piece(&mut self, input: &mut Pieces) -> bool {
        let Some(chunk) = input.front_mut() else { return false };
        self.piece = chunk.split_to(chunk.len().min(PIECE_BYTES));
        input.pop_front_if(|chunk| chunk.is_empty());
        self.waiting.extend_from_slice(&self.piece);
        self.reading = (self.piece.len(), self.inflated);
        self.budget.spend(self.piece.len());
        true
    }

    /// After a piece has been read: notes which bytes the text so far accounts for.
    fn mark(&mut self, out: &mut Pieces) -> Result<(), Stop> {
        let (length, inflated_before) = std::mem::take(&mut self.reading);
        let may_be_read_again = self.was_found && self.inflater.unproven_bytes() > 0;
        let accounted = match self.inflater.has_caught_up() && !may_be_read_again {
            true => self.unmarked + length,
            // New text shows that the decoder is done with the earlier pieces, but not with this one.
            false if self.inflated > inflated_before => {
                self.unmarked.saturating_sub(READ_AHEAD_BYTES)
            }
            false => 0,
        };
        self.unmarked = self.unmarked + length - accounted;
        if accounted > 0 {
            self.marks.push_back((accounted, self.inflated));
        }
        if self.waiting.len() > MAX_WAITING_BYTES && !self.inflater.reads_whole() {
            if self.must_be_valid {
                return Err(Stop::Corrupt);
            }
            // It is padding, or text that is paused in a word. The search goes on past it.
            out.push_back(self.waiting.split().freeze());
            self.marks.clear();
            self.unmarked = 0;
        }
        Ok(())
    }
}
