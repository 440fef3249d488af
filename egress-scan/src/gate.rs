//! One message, which may be compressed, on its way past the scanner. Its bytes pass unchanged.

use crate::{
    Coding, Content, OnMatch, Pieces, Scanner, Stop, inflate::Inflater, room::Budget,
    window::Window,
};
use bytes::{Bytes, BytesMut};
use std::collections::VecDeque;

/// zstd yields nothing until it has a whole block, of up to 128 KiB.
const MAX_WAITING_BYTES: usize = 1 << 20;
const PIECE_BYTES: usize = 32 << 10;

pub struct Gate {
    /// The bytes as they are. A compressed stream has room for plain text too.
    pub window: Window,
    content: Content,
    packed: Option<Box<Packed>>,
    budget: Budget,
}

/// Compressed bytes wait here until all the text that they bear on has been found clean.
struct Packed {
    inflater: Inflater,
    text: Window,
    waiting: BytesMut,
    /// Each is a number of waiting bytes, which may go once this much text is clean.
    marks: VecDeque<(usize, u64)>,
    unmarked: usize,
    inflated: u64,
    clean: u64,
    budget: Budget,
}

impl Gate {
    pub fn new(content: Content, on_match: OnMatch, budget: Budget) -> Self {
        let on_match = if let Content::Coded(_) = content { OnMatch::Stop } else { on_match };
        Self { window: Window::new(on_match), content, packed: None, budget }
    }

    pub fn holds_plain_text(&self) -> bool {
        self.packed.is_none() && self.window.is_holding()
    }

    pub fn push(
        &mut self,
        scanner: &Scanner,
        chunk: Bytes,
        is_last: bool,
        out: &mut Pieces,
    ) -> Result<(), Stop> {
        if let (None, Some(first)) = (&self.packed, chunk.first()) {
            match self.content.coding(*first) {
                Some(coding) => self.packed = Some(Packed::new(coding, self.budget.clone()).into()),
                None => self.content = Content::Plain,
            }
        }
        let Some(packed) = &mut self.packed else {
            return self.window.push(scanner, chunk, is_last, out);
        };
        let mut passed = Pieces::new();
        self.window.push(scanner, chunk, is_last, &mut passed)?;
        match packed.push(scanner, &mut passed, is_last, out) {
            Err(Stop::Corrupt | Stop::Inflation) if self.content == Content::Unstated => {
                // It only looked compressed, or is a part of a file. Nobody said that it was readable.
                packed.text.push(scanner, Bytes::new(), true, &mut Pieces::new())?;
                out.push_back(packed.waiting.split().freeze());
                out.append(&mut passed);
                (self.content, self.packed) = (Content::Plain, None);
                Ok(())
            }
            outcome => outcome,
        }
    }
}

impl Content {
    fn coding(self, first: u8) -> Option<Coding> {
        match self {
            Self::Coded(coding) => Some(coding),
            Self::Unstated => Coding::suggested_by(first),
            Self::Plain => None,
        }
    }
}

impl Packed {
    fn new(coding: Coding, budget: Budget) -> Self {
        Self {
            inflater: Inflater::new(coding, &budget.room),
            text: Window::new(OnMatch::Stop),
            waiting: BytesMut::new(),
            marks: VecDeque::new(),
            unmarked: 0,
            inflated: 0,
            clean: 0,
            budget,
        }
    }

    /// After a failure, each byte is either waiting or still in `input`.
    fn push(
        &mut self,
        scanner: &Scanner,
        input: &mut Pieces,
        is_last: bool,
        out: &mut Pieces,
    ) -> Result<(), Stop> {
        while let Some(chunk) = input.front_mut() {
            let piece = chunk.split_to(chunk.len().min(PIECE_BYTES));
            input.pop_front_if(|chunk| chunk.is_empty());
            self.inflate(scanner, piece)?;
            while let Some((length, _)) = self.marks.pop_front_if(|(_, needs)| *needs <= self.clean)
            {
                out.push_back(self.waiting.split_to(length).freeze());
            }
            if self.waiting.len() > MAX_WAITING_BYTES {
                return Err(Stop::Corrupt);
            }
        }
        if is_last {
            self.text.push(scanner, Bytes::new(), true, &mut Pieces::new())?;
            self.inflater.end()?;
            out.push_back(self.waiting.split().freeze());
        }
        Ok(())
    }

    fn inflate(&mut self, scanner: &Scanner, mut piece: Bytes) -> Result<(), Stop> {
        let (length, before, mut clean) = (piece.len(), self.inflated, Pieces::new());
        self.waiting.extend_from_slice(&piece);
        self.budget.earn(length);
        while let Some(text) = self.inflater.next(&mut piece)? {
            self.budget.spend(text.len())?;
            self.inflated += text.len() as u64;
            self.text.push(scanner, text, false, &mut clean)?;
            self.clean += clean.drain(..).map(|text| text.len() as u64).sum::<u64>();
        }
        // New text shows that the decoder is done with the earlier pieces, but not with this one.
        if self.inflated > before && self.unmarked > 0 {
            self.marks.push_back((std::mem::take(&mut self.unmarked), self.inflated));
        }
        self.unmarked += length;
        Ok(())
    }
}
