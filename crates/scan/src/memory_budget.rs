//! Bounds on decompression.

use crate::Stop;
use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// The bytes that one stream may unpack before its thread gets to do other work. There is no limit
/// on the whole, since a disk image or a log may be thousands of times its compressed size.
pub(crate) const TURN_BYTES: usize = 1 << 20;
/// What starting a decoder counts as.
const START_BYTES: usize = 16 << 10;
/// As in a jar in a tar.gz with a `Content-Encoding`. Some zip files hold themselves.
const MAX_LAYERS: u8 = 3;

/// Memory that many streams share. A few bytes can fill a decoder's window of 16 MiB.
#[derive(Clone)]
pub struct MemoryBudget {
    free: Arc<AtomicUsize>,
    total: usize,
}

/// A part of the room, which is given back when this is dropped.
pub struct Reservation {
    room: MemoryBudget,
    bytes: usize,
}

/// What all the messages of one stream may take together.
#[derive(Clone)]
pub(crate) struct InflationLimit {
    pub room: MemoryBudget,
    /// It is atomic only so that a filter can move to another thread.
    turn: Arc<AtomicUsize>,
    /// Of compression, around the text that this is for.
    layers: u8,
}

impl MemoryBudget {
    pub fn new(bytes: usize) -> Self {
        Self { free: Arc::new(bytes.into()), total: bytes }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn reserve(&self) -> Reservation {
        Reservation { room: self.clone(), bytes: 0 }
    }
}

impl Reservation {
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Stop> {
        self.grow_leaving(bytes, 0).then_some(()).ok_or(Stop::NoRoom)
    }

    /// For what a request needs only if something goes wrong. It leaves a quarter of the budget.
    pub fn grow_unless_scarce(&mut self, bytes: usize) -> bool {
        self.grow_leaving(bytes, self.room.total / 4)
    }

    /// For what only brings speed. It leaves half of the budget to the rest.
    pub fn grow_if_ample(&mut self, bytes: usize) -> bool {
        self.grow_leaving(bytes, self.room.total / 2)
    }

    fn grow_leaving(&mut self, bytes: usize, left: usize) -> bool {
        let more = bytes.saturating_sub(self.bytes);
        let take = |free: usize| free.checked_sub(more).filter(|rest| *rest >= left);
        let has_grown = self.room.free.try_update(Relaxed, Relaxed, take).is_ok();
        self.bytes += if has_grown { more } else { 0 };
        has_grown
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.room.free.fetch_add(self.bytes, Relaxed);
    }
}

impl InflationLimit {
    pub fn new(room: &MemoryBudget) -> Self {
        Self { room: room.clone(), turn: Arc::new(TURN_BYTES.into()), layers: 0 }
    }

    /// For the text of a decoder that starts now, and whether files in that text are unpacked too.
    pub fn for_text(&self) -> (Self, bool) {
        self.spend(START_BYTES);
        let layers = self.layers + 1;
        (Self { layers, ..self.clone() }, layers < MAX_LAYERS)
    }

    pub fn spend(&self, bytes: usize) {
        self.turn.store(self.turn.load(Relaxed).saturating_sub(bytes), Relaxed);
    }

    pub fn is_spent(&self) -> bool {
        self.turn.load(Relaxed) == 0
    }

    pub fn start_turn(&self) {
        self.turn.store(TURN_BYTES, Relaxed);
    }
}
