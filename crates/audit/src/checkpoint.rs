//! How much of a journal has reached the log.

use crate::log::Place;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const SLOT_WORDS: usize = 7;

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
pub struct Checkpoints<'m>(pub &'m [AtomicU64; Checkpoints::WORDS]);

impl Checkpoints<'_> {
    /// One word says which slot is current, and the two slots follow it.
    pub const WORDS: usize = 1 + 2 * SLOT_WORDS;

    fn slot(&self, index: u64) -> &[AtomicU64; SLOT_WORDS] {
        &self.0[1..].as_chunks().0[index as usize & 1]
    }

    pub fn load(&self) -> Checkpoint {
        let slot = self.slot(self.0[0].load(SeqCst));
        let [proxy, own, lost, start, end, inode, offset] =
            slot.each_ref().map(|word| word.load(SeqCst));
        Checkpoint { drained: [proxy, own], lost, held: [start, end], log: Place { inode, offset } }
    }

    pub fn store(&self, checkpoint: Checkpoint) {
        let Checkpoint { drained: [proxy, own], lost, held: [start, end], log } = checkpoint;
        let spare = !self.0[0].load(SeqCst) & 1;
        let values = [proxy, own, lost, start, end, log.inode, log.offset];
        for (word, value) in self.slot(spare).iter().zip(values) {
            word.store(value, SeqCst);
        }
        self.0[0].store(spare, SeqCst);
    }
}
