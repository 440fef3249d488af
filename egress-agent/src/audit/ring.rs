//! A queue of frames in memory that the proxy and the supervisor share.
//!
//! A record costs the proxy no system call, and outlives it once committed. The supervisor trusts
//! nothing in this memory: a wrong position can garble the log, but not reach outside the mapping.

#![expect(unsafe_code, reason = "another process writes to this memory")]

use crate::sys::Bell;
use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, SealFlags};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Mutex,
        atomic::{
            AtomicU8, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

/// Some 4,000 records: many times what one core commits between two drains, and small enough to
/// stay in its cache.
const CAPACITY: usize = 1 << 20;
/// Of one sandbox between two drains, after which it leaves the last quarter to the others.
const FAIR_BYTES: u64 = 32 << 10;
const HEADER_BYTES: usize = 4096;

#[repr(C)]
struct Header {
    /// Bytes ever committed.
    written: AtomicU64,
    /// Bytes ever taken.
    drained: AtomicU64,
    /// Records that found no room while the log was stalled.
    lost: AtomicU64,
    /// The supervisor is waiting for the doorbell.
    asleep: AtomicU8,
    /// The log cannot be written.
    stalled: AtomicU8,
    /// Someone is asking the proxy for metrics, which only the supervisor has.
    wants_report: AtomicU8,
}

pub struct Ring {
    memory: MmapRaw,
    file: OwnedFd,
    doorbell: Bell,
    /// Holding it makes a thread the one writer.
    writing: Mutex<()>,
}

/// What one sandbox has written since the last drain. Only the one writer touches it.
#[derive(Default)]
pub(super) struct Turn {
    drained: AtomicU64,
    bytes: AtomicU64,
}

/// The supervisor's end. It reads as readable when records have come since [`Drain::sleep`].
pub struct Drain {
    ring: Ring,
    frames: Vec<u8>,
}

impl Ring {
    /// From [`Drain::descriptors`].
    pub fn open([file, doorbell]: [OwnedFd; 2]) -> io::Result<Self> {
        let memory = memmap2::MmapOptions::new().len(HEADER_BYTES + CAPACITY).map_raw(&file)?;
        Ok(Self { memory, file, doorbell: doorbell.into(), writing: Mutex::default() })
    }

    /// It waits for room, unless the log is stalled.
    ///
    /// Denials get only half of the ring, so that a flood of them during a stall cannot crowd out
    /// the records of requests that were forwarded before it.
    pub(super) fn push(&self, frame: &[u8], is_denial: bool, turn: &Turn) {
        let (header, length) = (self.header(), frame.len() as u64);
        let (writing, written) = loop {
            let writing = crate::sys::lock(&self.writing);
            let (written, drained) = (header.written.load(SeqCst), header.drained.load(SeqCst));
            if turn.drained.swap(drained, Relaxed) != drained {
                turn.bytes.store(0, Relaxed);
            }
            let is_stalled = self.is_stalled();
            let room = match turn.bytes.load(Relaxed) {
                _ if is_denial && is_stalled => CAPACITY / 2,
                FAIR_BYTES.. if is_denial => CAPACITY / 2,
                FAIR_BYTES.. if !is_stalled => CAPACITY / 4 * 3,
                _ => CAPACITY,
            };
            if written - drained + length <= room as u64 {
                break (writing, written);
            }
            drop(writing);
            if is_stalled {
                header.lost.fetch_add(1, SeqCst);
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        };
        turn.bytes.fetch_add(length, Relaxed);
        for (shared, offset, length) in self.spans(written, frame.len()) {
            // SAFETY: the span is inside the mapping, and not read until `written` moves past it.
            unsafe { shared.copy_from_nonoverlapping(frame[offset..].as_ptr(), length) };
        }
        header.written.store(written + length, SeqCst);
        drop(writing);
        if header.asleep.load(SeqCst) != 0 && header.asleep.swap(0, SeqCst) != 0 {
            self.doorbell.ring();
        }
    }

    pub fn ask_for_report(&self) {
        self.header().wants_report.store(1, SeqCst);
        self.doorbell.ring();
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.header().stalled.load(SeqCst) != 0
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned and cannot shrink, and any bits are valid atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// Where `length` bytes at `position` lie: the address, offset and length of two pieces.
    fn spans(&self, position: u64, length: usize) -> [(*mut u8, usize, usize); 2] {
        assert!(length <= CAPACITY);
        let start = position as usize % CAPACITY;
        let first = length.min(CAPACITY - start);
        let data = self.memory.as_mut_ptr().wrapping_add(HEADER_BYTES);
        [(data.wrapping_add(start), 0, first), (data, first, length - first)]
    }
}

impl Drain {
    pub fn new() -> io::Result<Self> {
        let file = rustix::fs::memfd_create(
            "egress-audit",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::ftruncate(&file, (HEADER_BYTES + CAPACITY) as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let doorbell = Bell::new()?.as_fd().try_clone_to_owned()?;
        Ok(Self { ring: Ring::open([file, doorbell])?, frames: Vec::new() })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.ring.file.as_fd(), self.ring.doorbell.as_fd()]
    }

    /// What has been committed since the last call.
    pub fn take(&mut self) -> &[u8] {
        let header = self.ring.header();
        let drained = header.drained.load(SeqCst);
        let length =
            header.written.load(SeqCst).wrapping_sub(drained).min(CAPACITY as u64) as usize;
        self.frames.resize(length, 0);
        for (shared, offset, length) in self.ring.spans(drained, length) {
            // SAFETY: the span is inside the mapping, and `frames` has room for both pieces.
            unsafe { shared.copy_to_nonoverlapping(self.frames[offset..].as_mut_ptr(), length) };
        }
        header.drained.store(drained.wrapping_add(length as u64), SeqCst);
        &self.frames
    }

    /// Tells the proxy whether the log can be written.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.ring.header().stalled.store(is_stalled.into(), SeqCst);
    }

    pub fn is_report_wanted(&self) -> bool {
        self.ring.header().wants_report.swap(0, SeqCst) != 0
    }

    /// Asks for the doorbell. False if frames are waiting already, so that it may not ring.
    pub fn sleep(&self) -> bool {
        let header = self.ring.header();
        header.asleep.store(1, SeqCst);
        header.written.load(SeqCst) == header.drained.load(SeqCst)
    }

    /// How many records were lost since the last call.
    pub fn take_lost(&self) -> u64 {
        self.ring.header().lost.swap(0, SeqCst)
    }

    pub fn silence_doorbell(&self) {
        self.ring.doorbell.silence();
    }
}

impl AsFd for Drain {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.doorbell.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Ring, Drain) {
        let drain = Drain::new().unwrap();
        (Ring::open(drain.descriptors().map(|fd| fd.try_clone_to_owned().unwrap())).unwrap(), drain)
    }

    #[test]
    fn a_writer_that_outruns_the_drain_waits_and_loses_nothing() {
        let (ring, mut drain) = pair();
        let lines: Vec<_> = (0..5000).map(|n| format!("{n:0>999}\n")).collect();
        let (expected, mut got) = (lines.concat(), Vec::<u8>::new());
        let writer = std::thread::spawn(move || {
            lines.iter().for_each(|line| ring.push(line.as_bytes(), false, &Turn::default()))
        });
        while got.len() < expected.len() {
            if drain.sleep() {
                let rang =
                    crate::sys::wait_readable([drain.as_fd()], Some(Duration::from_secs(30)));
                assert_eq!(rang.unwrap(), [true]);
                drain.silence_doorbell();
            }
            got.extend(drain.take());
        }
        writer.join().unwrap();
        assert!(got == expected.as_bytes());
    }

    #[test]
    fn a_sandbox_that_floods_waits_and_another_does_not() {
        let ((ring, mut drain), [flood, quiet]) = (pair(), <[Turn; 2]>::default());
        std::thread::scope(|scope| {
            scope.spawn(|| (0..1024).for_each(|_| ring.push(&[b'-'; 1024], false, &flood)));
            while flood.bytes.load(Relaxed) < CAPACITY as u64 / 4 * 3 {
                std::thread::yield_now();
            }
            ring.push(b"quiet", false, &quiet);
            let got = drain.take();
            assert_eq!((got.len(), got.ends_with(b"quiet")), (CAPACITY / 4 * 3 + 5, true));
        });
    }

    #[test]
    fn denials_during_a_stall_are_counted_and_leave_room_for_what_was_forwarded() {
        let (ring, mut drain) = pair();
        drain.set_stalled(true);
        (0..2000).for_each(|_| ring.push(&[b'-'; 1024], true, &Turn::default()));
        ring.push(b"forwarded", false, &Turn::default());
        let got = drain.take().to_vec();
        assert!(got.ends_with(b"forwarded"));
        assert_eq!(drain.take_lost() as usize, 2000 - got.len() / 1024);
    }
}
