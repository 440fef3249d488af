//! A whole compressed body turned into its whole text.

use crate::{Coding, Inflater, MemoryBudget, Reservation, Stop, memory_budget::TURN_BYTES};
use bytes::Bytes;

pub struct Unpacker {
    inflater: Inflater,
    packed: Bytes,
    text: Vec<u8>,
    limit: usize,
    memory: Reservation,
}

pub enum Unpacked {
    /// The text, and the room that it takes.
    Whole(Vec<u8>, Reservation),
    /// It has had its turn, and the thread may do other work before it goes on.
    Partly(Box<Unpacker>),
    TooLong,
}

impl Unpacker {
    pub fn new(coding: Coding, packed: Bytes, limit: usize, room: &MemoryBudget) -> Box<Self> {
        let inflater = Inflater::new(coding, room);
        Box::new(Self { inflater, packed, text: Vec::new(), limit, memory: room.reserve() })
    }

    pub fn take_turn(mut self: Box<Self>) -> Result<Unpacked, Stop> {
        let end_of_turn = self.text.len() + TURN_BYTES;
        while let Some(piece) = self.inflater.next(&mut self.packed, true)? {
            let length = self.text.len() + piece.len();
            if length > self.limit {
                return Ok(Unpacked::TooLong);
            }
            self.memory.grow_to(length)?;
            self.text.extend_from_slice(&piece);
            if length >= end_of_turn {
                return Ok(Unpacked::Partly(self));
            }
        }
        Ok(Unpacked::Whole(self.text, self.memory))
    }
}

impl Coding {
    /// Unpacks a small body in one go. `None` if it is not valid, or its text is longer than `limit`.
    pub fn unpack(self, packed: Bytes, limit: usize) -> Option<Vec<u8>> {
        let room = MemoryBudget::new(limit.saturating_mul(4).max(1 << 20).saturating_add(limit));
        let mut unpacker = Unpacker::new(self, packed, limit, &room);
        loop {
            match unpacker.take_turn().ok()? {
                Unpacked::Whole(text, _) => return Some(text),
                Unpacked::Partly(rest) => unpacker = rest,
                Unpacked::TooLong => return None,
            }
        }
    }
}
