//! The part of a journal that the proxy and the supervisor both map: a header and two queues.
//!
//! The supervisor trusts nothing in it. A wrong position can garble the log, but not reach outside
//! the mapping.

#![expect(unsafe_code, reason = "another process writes to this memory")]

use super::checkpoint::Checkpoints;
use memmap2::{MmapOptions, MmapRaw};
use std::{
    fs::File,
    io,
    sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst},
};

const HEADER_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub enum Queue {
    Proxy,
    /// The supervisor's own records.
    Own,
}

/// It may hold only atomics, for which any bits are valid.
#[repr(C)]
pub struct Header {
    /// The version of the journal's layout, or zero while the file is being made.
    pub format: AtomicU64,
    /// The bytes that have ever been committed to each queue.
    written: [AtomicU64; 2],
    /// The bytes of the proxy's queue that it may overwrite.
    pub drained: AtomicU64,
    /// How many tickets have been issued, by this proxy and by those before it.
    pub tickets: AtomicU64,
    /// How many records have ever found no room while the log was stalled.
    pub lost: AtomicU64,
    /// The supervisor is waiting for the doorbell.
    pub asleep: AtomicU8,
    /// The log cannot be written, or nobody is left to write it.
    pub stalled: AtomicU8,
    /// Someone is asking the proxy for metrics, which only the supervisor has.
    pub wants_report: AtomicU8,
    pub checkpoints: Checkpoints,
}

pub struct Memory(MmapRaw);

impl Queue {
    pub const fn capacity(self) -> usize {
        match self {
            // Some 3,000 requests, which is several times what one core serves between two batches.
            Self::Proxy => 2 << 20,
            Self::Own => 256 << 10,
        }
    }

    const fn offset(self) -> usize {
        match self {
            Self::Proxy => HEADER_BYTES,
            Self::Own => HEADER_BYTES + Self::Proxy.capacity(),
        }
    }
}

impl Memory {
    pub const BYTES: usize = Queue::Own.offset() + Queue::Own.capacity();

    /// `file` must have at least [`Self::BYTES`].
    pub fn map(file: &File) -> io::Result<Self> {
        MmapOptions::new().len(Self::BYTES).map_raw(file).map(Self)
    }

    pub fn header(&self) -> &Header {
        const { assert!(size_of::<Header>() <= HEADER_BYTES) };
        // SAFETY: the mapping is page-aligned and long enough, and any bits are valid atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    pub fn written(&self, queue: Queue) -> u64 {
        self.header().written[queue as usize].load(SeqCst)
    }

    /// Commits all of `frames` or, if this process is killed meanwhile, none. The caller must be
    /// the queue's only writer, and have seen that there is room.
    pub fn append(&self, queue: Queue, frames: &[u8]) {
        let written = self.written(queue);
        for (shared, offset, length) in self.spans(queue, written, frames.len()) {
            // SAFETY: the span is inside the mapping, and not read until `written` moves past it.
            unsafe { shared.copy_from_nonoverlapping(frames[offset..].as_ptr(), length) };
        }
        let written = written.wrapping_add(frames.len() as u64);
        self.header().written[queue as usize].store(written, SeqCst);
    }

    /// Fills `frames` with what has been committed from `position` on.
    pub fn read(&self, queue: Queue, position: u64, frames: &mut Vec<u8>) {
        let length = self.written(queue).wrapping_sub(position).min(queue.capacity() as u64);
        frames.resize(length as usize, 0);
        for (shared, offset, length) in self.spans(queue, position, frames.len()) {
            // SAFETY: the span is inside the mapping, and `frames` has room for both pieces.
            unsafe { shared.copy_to_nonoverlapping(frames[offset..].as_mut_ptr(), length) };
        }
    }

    /// Where `length` bytes at `position` lie: the address, offset and length of two pieces.
    fn spans(&self, queue: Queue, position: u64, length: usize) -> [(*mut u8, usize, usize); 2] {
        assert!(length <= queue.capacity());
        let start = position as usize % queue.capacity();
        let first = length.min(queue.capacity() - start);
        let data = self.0.as_mut_ptr().wrapping_add(queue.offset());
        [(data.wrapping_add(start), 0, first), (data, first, length - first)]
    }
}
