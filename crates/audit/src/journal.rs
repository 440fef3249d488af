//! A file that has each record from before its request leaves until it is in the log.
//!
//! It starts with the [`Memory`] that the queues are in, and ends with the [`Held`] frames. Its
//! supervisor keeps it locked and removes it at the end, so one that is unlocked has been left behind.

use crate::{
    Drain,
    checkpoint::Checkpoint,
    held::Held,
    log::Place,
    memory::{Memory, Queue},
};
use egress_sys::{self as sys, if_found};
use rustix::fs::{FallocateFlags, IFlags};
use std::{
    fs::{self, File, OpenOptions},
    io,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::SeqCst},
};

const FORMAT: u64 = 1;
/// The held frames are written anew once they take this much more than twice what they need.
const HELD_SLACK_BYTES: u64 = 256 << 10;
/// It is allocated at the start, since a write to a mapping has no way to fail on a full disk.
const RESERVED_BYTES: u64 = Memory::BYTES as u64 + HELD_SLACK_BYTES;

pub struct Journal {
    file: File,
    path: PathBuf,
    memory: Arc<Memory>,
    committed: Checkpoint,
    /// What will hold once the batch in hand is saved.
    next: Checkpoint,
}

impl Journal {
    /// Makes the first of `PREFIX0`, `PREFIX1` and so on that is free. `log` is the log's end.
    pub fn create(directory: &Path, prefix: &str, log: Place) -> io::Result<Self> {
        let disk = rustix::fs::statvfs(directory)?;
        // It must not take the last of the room that the log needs.
        if disk.f_blocks > 0 && disk.f_bfree.saturating_mul(disk.f_frsize) < 2 * RESERVED_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let (file, path) = create_locked(directory, prefix)?;
        // Btrfs would need new blocks for each write. Other file systems lack this flag.
        if let Ok(flags) = rustix::fs::ioctl_getflags(&file) {
            let _ = rustix::fs::ioctl_setflags(&file, flags | IFlags::NOCOW);
        }
        let reserved = rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, RESERVED_BYTES);
        let memory = reserved.map_err(io::Error::from).and_then(|()| Memory::map(&file));
        let memory = memory.inspect_err(|_| drop(fs::remove_file(&path)))?;
        let start = Checkpoint { log, ..Checkpoint::default() };
        memory.header().checkpoints.store(start);
        memory.header().format.store(FORMAT, SeqCst);
        Ok(Self { file, path, memory: memory.into(), committed: start, next: start })
    }

    /// `None` unless its supervisor has gone, and had finished making it.
    pub fn adopt(path: &Path) -> io::Result<Option<Self>> {
        let Some(file) = if_found(options().open(path))? else { return Ok(None) };
        if file.try_lock().is_err() || file.metadata()?.nlink() == 0 {
            return Ok(None);
        }
        let is_long_enough = file.metadata()?.len() >= Memory::BYTES as u64;
        let memory = is_long_enough.then(|| Memory::map(&file)).transpose()?;
        let Some(memory) = memory.filter(|memory| memory.header().format.load(SeqCst) != 0) else {
            return fs::remove_file(path).map(|()| None);
        };
        if memory.header().format.load(SeqCst) != FORMAT {
            return Err(io::Error::other("a later version of egress wrote it; upgrade egress"));
        }
        let committed = memory.header().checkpoints.load();
        Ok(Some(Self {
            file,
            path: path.into(),
            memory: memory.into(),
            committed,
            next: committed,
        }))
    }

    pub fn drain(&self) -> io::Result<Drain> {
        // A copy of the descriptor would share the lock, and a proxy can outlive its supervisor.
        let file = File::options().read(true).write(true).open(sys::path_of(&self.file))?;
        Drain::new(file, self.memory.clone())
    }

    /// Adds to the supervisor's own queue. False if that has no room.
    pub fn push(&self, frame: &[u8]) -> bool {
        let drained = self.committed.drained[Queue::Own as usize];
        let used = self.memory.written(Queue::Own).wrapping_sub(drained);
        let has_room = used.saturating_add(frame.len() as u64) <= Queue::Own.capacity() as u64;
        if has_room {
            self.memory.append(Queue::Own, frame);
        }
        has_room
    }

    pub fn count_lost(&self) {
        self.memory.header().lost.fetch_add(1, SeqCst);
    }

    /// How many records have been lost in all, and how many of those the log has been told of.
    pub fn lost(&self) -> (u64, u64) {
        (self.memory.header().lost.load(SeqCst), self.committed.lost)
    }

    /// How many records have been lost since the last call.
    pub fn take_lost(&mut self) -> u64 {
        let (lost, _) = self.lost();
        lost.saturating_sub(std::mem::replace(&mut self.next.lost, lost))
    }

    /// Fills `frames` with those that have not been taken yet.
    pub fn peek(&self, queue: Queue, frames: &mut Vec<u8>) {
        self.memory.read(queue, self.next.drained[queue as usize], frames);
    }

    /// The same, and the next commit frees their room.
    pub fn take(&mut self, queue: Queue, frames: &mut Vec<u8>) {
        self.peek(queue, frames);
        let drained = &mut self.next.drained[queue as usize];
        *drained = drained.wrapping_add(frames.len() as u64);
    }

    pub fn has_own_frames(&self) -> bool {
        self.memory.written(Queue::Own) != self.next.drained[Queue::Own as usize]
    }

    pub fn last_ticket(&self) -> u64 {
        self.memory.header().tickets.load(SeqCst)
    }

    /// A proxy that is still there forwards nothing more, so all that it has forwarded can be read.
    pub fn shut_out_proxy(&self) {
        self.memory.header().stalled.store(1, SeqCst);
    }

    pub fn log_place(&self) -> Place {
        self.committed.log
    }

    pub fn read_held(&self) -> io::Result<Held> {
        // After a power cut, the file may end sooner than its header says.
        let length = self.file.metadata()?.len().saturating_sub(Memory::BYTES as u64);
        let [start, end] = self.committed.held.map(|offset| offset.min(length));
        let mut frames = vec![0; end.saturating_sub(start) as usize];
        self.file.read_exact_at(&mut frames, Memory::BYTES as u64 + start)?;
        Ok(Held::replay(&frames))
    }

    /// What is committed is never overwritten, so the change counts only from the next commit.
    pub fn write_held(&mut self, held: &mut Held) -> io::Result<()> {
        if held.changes().is_empty() {
            return Ok(());
        }
        let [start, end] = self.committed.held;
        let write = |start: u64, offset: u64, frames: &[u8]| {
            let written = self.file.write_all_at(frames, Memory::BYTES as u64 + offset);
            written.map(|()| [start, offset + frames.len() as u64])
        };
        self.next.held = match held.bytes() {
            0 => [0, 0],
            needed if end - start < 2 * needed + HELD_SLACK_BYTES => {
                write(start, end, held.changes())?
            }
            needed if needed <= start => write(0, 0, &held.snapshot())?,
            _ => write(end, end, &held.snapshot())?,
        };
        held.forget_changes();
        Ok(())
    }

    /// All that has been taken is in the log, which now ends at `log`, or else is held.
    pub fn commit(&mut self, log: Place) {
        self.next.log = log;
        if self.next == self.committed {
            return;
        }
        let has_shrunk =
            self.committed.held[1] > HELD_SLACK_BYTES && self.next.held[1] <= HELD_SLACK_BYTES;
        self.committed = self.next;
        let header = self.memory.header();
        header.checkpoints.store(self.committed);
        header.drained.store(self.committed.drained[Queue::Proxy as usize], SeqCst);
        if has_shrunk {
            // If this fails, the file only stays larger than it need be.
            let _ = self.file.set_len(RESERVED_BYTES);
        }
    }

    pub fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}

fn options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

fn create_locked(directory: &Path, prefix: &str) -> io::Result<(File, PathBuf)> {
    for number in 0..u32::MAX {
        let path = directory.join(format!("{prefix}{number}"));
        let file = match options().create_new(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
            file => file?,
        };
        file.lock()?;
        // Until it was locked, it could pass for one that had been left behind, and be removed.
        if file.metadata()?.nlink() > 0 {
            return Ok((file, path));
        }
    }
    Err(io::ErrorKind::AlreadyExists.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::{Frame, Standing, Ticket};

    #[test]
    fn what_was_committed_can_be_read_back_at_any_moment_and_the_file_shrinks_again() {
        let directory = tempfile::tempdir().unwrap();
        let mut journal = Journal::create(directory.path(), "", Place::default()).unwrap();
        let (mut held, mut longest) = (Held::default(), 0);
        for round in 0..600 {
            let committed = held.snapshot();
            // The first request lasts, and for a while each of the others lasts for 50 rounds.
            let (ticket, mut frame) = (Ticket::after(round), Vec::new());
            Frame::write_line(&mut frame, Standing::Provisional, Some(ticket), &[b'-'; 8000]);
            held.insert(ticket, &frame);
            let ended = if round < 400 { round.saturating_sub(50) } else { round };
            held.remove_all(Ticket::after(1)..Ticket::after(ended.max(1)));
            journal.write_held(&mut held).unwrap();
            assert!(journal.read_held().unwrap().snapshot() == committed);
            journal.commit(Place::default());
            assert!(journal.read_held().unwrap().snapshot() == held.snapshot());
            longest = longest.max(journal.file.metadata().unwrap().len() - RESERVED_BYTES);
        }
        assert!((1..3 << 20).contains(&longest), "{longest}");
        assert!(journal.file.metadata().unwrap().len() < RESERVED_BYTES + HELD_SLACK_BYTES);
    }
}
