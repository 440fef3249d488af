//! The queue of frames from the proxy to the supervisor, which lies in a journal.
//!
//! A record costs the proxy no system call, and outlives both processes once it is committed.

use crate::{
    Ticket,
    memory::{Memory, Queue},
};
use egress_sys::{self as sys, EventFd};
use std::{
    collections::VecDeque,
    fs::File,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

const CAPACITY: usize = Queue::Proxy.capacity();
/// Of one sandbox between two drains, after which it leaves the last quarter to the others.
const FAIR_BYTES: u64 = 64 << 10;

/// The proxy's end.
pub struct Ring {
    memory: Memory,
    doorbell: EventFd,
    /// Holding it makes a thread the one writer. It has the [`Priority::Ending`] frames that found
    /// no room during a stall. Since nothing is forwarded then, they are bounded by what was open.
    writing: Mutex<VecDeque<Box<[u8]>>>,
    is_abandoned: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Priority {
    /// It ends a request that has left.
    Ending,
    Normal,
    /// A flood of denials gets only half of the ring.
    Denial,
}

/// What one sandbox has written since the last drain. Only the one writer touches it.
#[derive(Default)]
pub(super) struct Turn {
    drained: AtomicU64,
    bytes: AtomicU64,
}

/// The supervisor's end. It reads as readable when records have come since [`Drain::sleep`].
pub struct Drain {
    file: File,
    memory: Arc<Memory>,
    doorbell: EventFd,
}

impl Ring {
    /// From [`Drain::descriptors`]. The file is closed, so that the proxy cannot make it grow.
    pub fn open([file, doorbell]: [OwnedFd; 2]) -> io::Result<Self> {
        let memory = Memory::map(&file.into())?;
        Ok(Self {
            memory,
            doorbell: doorbell.into(),
            writing: Mutex::default(),
            is_abandoned: false.into(),
        })
    }

    pub(super) fn new_ticket(&self) -> Ticket {
        Ticket::after(self.memory.header().tickets.fetch_add(1, Relaxed))
    }

    /// It waits for room, unless the log is stalled. False if there is none then.
    #[must_use]
    pub(super) fn push(&self, frames: &[u8], priority: Priority, turn: &Turn) -> bool {
        // A run's job dies with its supervisor, which must not pass for the end of its requests.
        if priority == Priority::Ending && self.is_abandoned.load(Relaxed) {
            return true;
        }
        loop {
            let mut overdue = sys::lock(&self.writing);
            self.append_overdue(&mut overdue);
            let drained = self.memory.header().drained.load(SeqCst);
            if turn.drained.swap(drained, Relaxed) != drained {
                turn.bytes.store(0, Relaxed);
            }
            let is_stalled = self.is_stalled();
            let room = match (priority, turn.bytes.load(Relaxed)) {
                (Priority::Ending, _) if is_stalled => CAPACITY,
                _ if is_stalled => CAPACITY / 2,
                (Priority::Denial, FAIR_BYTES..) => CAPACITY / 2,
                (_, FAIR_BYTES..) => CAPACITY / 4 * 3,
                _ => CAPACITY,
            };
            if self.append(frames, room) {
                turn.bytes.fetch_add(frames.len() as u64, Relaxed);
                break;
            }
            if is_stalled {
                overdue.extend((priority == Priority::Ending).then(|| frames.into()));
                return priority == Priority::Ending;
            }
            drop(overdue);
            std::thread::sleep(Duration::from_millis(1));
        }
        self.wake_supervisor();
        true
    }

    /// Commits what a stall has kept out, even if no other record comes. It waits like a push.
    pub fn catch_up(&self) {
        while !self.is_stalled() && !sys::lock(&self.writing).is_empty() {
            self.append_overdue(&mut sys::lock(&self.writing));
            self.wake_supervisor();
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(super) fn count_lost(&self) {
        self.memory.header().lost.fetch_add(1, SeqCst);
    }

    pub fn ask_for_report(&self) {
        self.memory.header().wants_report.store(1, SeqCst);
        self.doorbell.notify();
    }

    /// The supervisor has died, so nothing may be forwarded, and nobody need wait for room.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
        self.memory.header().stalled.store(1, SeqCst);
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.memory.header().stalled.load(SeqCst) != 0
    }

    fn append_overdue(&self, overdue: &mut VecDeque<Box<[u8]>>) {
        while overdue.pop_front_if(|frame| self.append(frame, CAPACITY)).is_some() {}
    }

    /// False if the ring would then hold more than `room`.
    fn append(&self, frames: &[u8], room: usize) -> bool {
        let used = self.memory.written(Queue::Proxy) - self.memory.header().drained.load(SeqCst);
        let fits = used as usize + frames.len() <= room;
        if fits {
            self.memory.append(Queue::Proxy, frames);
        }
        fits
    }

    fn wake_supervisor(&self) {
        let asleep = &self.memory.header().asleep;
        if asleep.load(SeqCst) != 0 && asleep.swap(0, SeqCst) != 0 {
            self.doorbell.notify();
        }
    }
}

impl Drain {
    pub(super) fn new(file: File, memory: Arc<Memory>) -> io::Result<Self> {
        Ok(Self { file, memory, doorbell: EventFd::new()? })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.file.as_fd(), self.doorbell.as_fd()]
    }

    /// Tells the proxy whether the log can be written.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.memory.header().stalled.store(is_stalled.into(), SeqCst);
    }

    pub fn is_report_wanted(&self) -> bool {
        self.memory.header().wants_report.swap(0, SeqCst) != 0
    }

    /// Asks for the doorbell. False if frames are waiting already, so that it may not ring.
    pub fn sleep(&self) -> bool {
        self.memory.header().asleep.store(1, SeqCst);
        self.memory.written(Queue::Proxy) == self.memory.header().drained.load(SeqCst)
    }

    pub fn silence_doorbell(&self) {
        self.doorbell.clear();
    }
}

impl AsFd for Drain {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{journal::Journal, log::Place};

    fn ends() -> (Ring, Drain, Journal) {
        let directory = tempfile::tempdir().unwrap();
        let journal = Journal::create(directory.path(), "", Place::default()).unwrap();
        let drain = journal.drain().unwrap();
        let ring = Ring::open(drain.descriptors().map(|fd| fd.try_clone_to_owned().unwrap()));
        (ring.unwrap(), drain, journal)
    }

    fn take(journal: &mut Journal) -> Vec<u8> {
        let mut frames = Vec::new();
        journal.take(Queue::Proxy, &mut frames);
        journal.commit(Place::default());
        frames
    }

    #[test]
    fn a_writer_that_outruns_the_drain_waits_and_loses_nothing() {
        let (ring, drain, mut journal) = ends();
        let lines: Vec<_> = (0..5000).map(|n| format!("{n:0>999}\n")).collect();
        let (expected, mut got) = (lines.concat(), Vec::<u8>::new());
        let writer = std::thread::spawn(move || {
            lines.iter().all(|line| ring.push(line.as_bytes(), Priority::Normal, &Turn::default()))
        });
        while got.len() < expected.len() {
            if drain.sleep() {
                let rang = sys::wait_readable([drain.as_fd()], Some(Duration::from_secs(30)));
                assert_eq!(rang.unwrap(), [true]);
                drain.silence_doorbell();
            }
            got.extend(take(&mut journal));
        }
        assert!(writer.join().unwrap() && got == expected.as_bytes());
    }

    #[test]
    fn a_sandbox_that_floods_waits_and_another_does_not() {
        let ((ring, _, mut journal), [flood, quiet]) = (ends(), <[Turn; 2]>::default());
        let push = |frame: &[u8], turn| assert!(ring.push(frame, Priority::Normal, turn));
        std::thread::scope(|scope| {
            scope.spawn(|| (0..CAPACITY / 1024).for_each(|_| push(&[b'-'; 1024], &flood)));
            while flood.bytes.load(Relaxed) < CAPACITY as u64 / 4 * 3 {
                std::thread::yield_now();
            }
            push(b"quiet", &quiet);
            let got = take(&mut journal);
            assert_eq!((got.len(), got.ends_with(b"quiet")), (CAPACITY / 4 * 3 + 5, true));
        });
    }

    #[test]
    fn a_stall_turns_denials_away_and_keeps_the_end_of_all_that_was_forwarded() {
        let (ring, drain, mut journal) = ends();
        drain.set_stalled(true);
        let pushed = |byte, priority| {
            (0..3000).filter(|_| ring.push(&[byte; 1024], priority, &Turn::default())).count()
        };
        assert_eq!([pushed(b'-', Priority::Denial), pushed(b'+', Priority::Ending)], [1024, 3000]);
        let mut got = take(&mut journal);
        drain.set_stalled(false);
        ring.catch_up();
        got.extend(take(&mut journal));
        assert!(got == [vec![b'-'; 1024 * 1024], vec![b'+'; 3000 * 1024]].concat());
    }
}
