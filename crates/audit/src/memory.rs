//! The part of a journal that the proxy and the supervisor both map: a header and two queues.
//!
//! The supervisor trusts nothing in it. A wrong position can garble the log, but not reach outside
//! the mapping.

use crate::checkpoint::Checkpoints;
use egress_sys::SharedMemory;
use std::{
    fs::File,
    io,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

#[derive(Clone, Copy)]
pub enum Queue {
    Proxy,
    /// The supervisor's own records.
    Own,
}

pub struct Header<'m> {
    /// The version of the journal's layout, or zero while the file is being made.
    pub format: &'m AtomicU64,
    /// The bytes that have ever been committed to each queue.
    written: [&'m AtomicU64; 2],
    /// The bytes of the proxy's queue that it may overwrite.
    pub drained: &'m AtomicU64,
    /// How many tickets have been issued, by this proxy and by those before it.
    pub tickets: &'m AtomicU64,
    /// How many records have ever found no room while the log was stalled.
    pub lost: &'m AtomicU64,
    /// The supervisor is waiting for the doorbell.
    pub asleep: &'m AtomicU64,
    /// The log cannot be written, or nobody is left to write it.
    pub stalled: &'m AtomicU64,
    /// Someone is asking the proxy for metrics, which only the supervisor has.
    pub wants_report: &'m AtomicU64,
    pub checkpoints: Checkpoints<'m>,
}

pub struct Memory(SharedMemory);

impl Queue {
    pub const fn capacity(self) -> usize {
        match self {
            // Some 3,000 requests, which is several times what one core serves between two batches.
            Self::Proxy => 2 << 20,
            Self::Own => 256 << 10,
        }
    }

    /// Returns where `position` lies in the data, and how many bytes follow before the queue wraps.
    fn locate(self, position: u64) -> (usize, usize) {
        let start = position as usize % self.capacity();
        (self.offset() + start, self.capacity() - start)
    }

    const fn offset(self) -> usize {
        match self {
            Self::Proxy => 0,
            Self::Own => Self::Proxy.capacity(),
        }
    }
}

impl Memory {
    const DATA_BYTES: usize = Queue::Own.offset() + Queue::Own.capacity();
    pub const BYTES: usize = SharedMemory::HEADER_BYTES + Self::DATA_BYTES;

    /// `file` must have at least [`Self::BYTES`].
    pub fn map(file: &File) -> io::Result<Self> {
        SharedMemory::map(file, Self::DATA_BYTES as u32).map(Self)
    }

    pub fn header(&self) -> Header<'_> {
        let [format, proxy, own, drained, tickets, lost, asleep, stalled, wants_report, rest @ ..] =
            self.0.words::<{ 9 + Checkpoints::WORDS }>();
        let (written, checkpoints) = ([proxy, own], Checkpoints(rest));
        Header {
            format,
            written,
            drained,
            tickets,
            lost,
            asleep,
            stalled,
            wants_report,
            checkpoints,
        }
    }

    pub fn written(&self, queue: Queue) -> u64 {
        self.header().written[queue as usize].load(SeqCst)
    }

    /// Commits all of `frames` or, if this process is killed meanwhile, none. The caller must be
    /// the queue's only writer, and have seen that there is room.
    pub fn append(&self, queue: Queue, frames: &[u8]) {
        let written = self.written(queue);
        let (start, room) = queue.locate(written);
        let (first, wrapped) = frames.split_at(frames.len().min(room));
        self.0.write(start, first);
        if !wrapped.is_empty() {
            self.0.write(queue.offset(), wrapped);
        }
        let written = written.wrapping_add(frames.len() as u64);
        self.header().written[queue as usize].store(written, SeqCst);
    }

    /// Fills `frames` with what has been committed from `position` on.
    pub fn read(&self, queue: Queue, position: u64, frames: &mut Vec<u8>) {
        let length = self.written(queue).wrapping_sub(position).min(queue.capacity() as u64);
        frames.resize(length as usize, 0);
        let (start, room) = queue.locate(position);
        let (first, wrapped) = frames.split_at_mut(room.min(length as usize));
        self.0.read(start, first);
        self.0.read(queue.offset(), wrapped);
    }
}
