//! Bounds on decompression.

use crate::Stop;
use std::{
    cell::Cell,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// Text seldom inflates beyond 20 times, and deflate cannot beyond 1,032.
pub const MAX_RATIO: usize = 250;
/// How far a stream may run ahead of that ratio. No more can be saved up, so this also bounds the
/// work for one piece.
const MAX_CREDIT: usize = 64 << 20;

/// Memory that many streams share. A few bytes can fill a decoder's window of 16 MiB.
#[derive(Clone)]
pub struct Room(Arc<AtomicUsize>);

/// A part of the room, which is given back when this is dropped.
pub struct Share {
    room: Room,
    bytes: usize,
}

/// What all the messages of one stream may take together.
#[derive(Clone)]
pub(crate) struct Budget {
    pub room: Room,
    credit: Rc<Cell<usize>>,
}

impl Room {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(bytes.into()))
    }

    pub fn share(&self) -> Share {
        Share { room: self.clone(), bytes: 0 }
    }
}

impl Share {
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Stop> {
        let more = bytes.saturating_sub(self.bytes);
        let taken = self.room.0.try_update(Relaxed, Relaxed, |free| free.checked_sub(more));
        taken.or(Err(Stop::NoRoom))?;
        self.bytes += more;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.room.0.fetch_add(self.bytes, Relaxed);
    }
}

impl Budget {
    pub fn new(room: &Room) -> Self {
        Self { room: room.clone(), credit: Rc::new(MAX_CREDIT.into()) }
    }

    pub fn earn(&self, packed_bytes: usize) {
        self.credit.update(|credit| MAX_CREDIT.min(credit + packed_bytes * MAX_RATIO));
    }

    pub fn spend(&self, text_bytes: usize) -> Result<(), Stop> {
        let left = self.credit.get().checked_sub(text_bytes);
        self.credit.set(left.unwrap_or(0));
        left.map(drop).ok_or(Stop::Inflation)
    }
}
