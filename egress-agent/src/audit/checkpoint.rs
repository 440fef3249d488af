//! How much of a journal has reached the log.

use super::log::Place;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst};

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Checkpoint {
    /// How far each queue has been read.
    pub drained: [u64; 2],
    /// How many lost records the log has been told of.
    pub lost: u64,
    /// Where the held frames start and end, counted from the end of the mapped part.
    pub held: [u64; 2],
    /// A line that the journal still has can be in the log only after this place.
    pub log: Place,
}

/// A new one is written beside the current one, so that a kill leaves one of the two whole.
#[repr(C)]
pub struct Checkpoints {
    slots: [[AtomicU64; 7]; 2],
    current: AtomicU8,
}

impl Checkpoints {
    pub fn load(&self) -> Checkpoint {
        let slot = &self.slots[usize::from(self.current.load(SeqCst) & 1)];
        let [proxy, own, lost, start, end, inode, offset] =
            slot.each_ref().map(|word| word.load(SeqCst));
        Checkpoint { drained: [proxy, own], lost, held: [start, end], log: Place { inode, offset } }
    }

    pub fn store(&self, checkpoint: Checkpoint) {
        let Checkpoint { drained: [proxy, own], lost, held: [start, end], log } = checkpoint;
        let spare = !self.current.load(SeqCst) & 1;
        let values = [proxy, own, lost, start, end, log.inode, log.offset];
        for (word, value) in self.slots[usize::from(spare)].iter().zip(values) {
            word.store(value, SeqCst);
        }
        self.current.store(spare, SeqCst);
    }
}
