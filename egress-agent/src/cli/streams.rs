//! The standard streams that the worker gets.
//!
//! It gets none of the caller's sockets, which are the host's network, nor a directory, which leads
//! out of its mounts. It gets none of the caller's pipes either: through `/proc/self/fd` it could
//! open one the other way round, and write commands for a shell that is reading its script there.

use anyhow::{Context, Result};
use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{FileType, Stat},
    io::{Errno, retry_on_intr},
    pipe::{self, SpliceFlags},
    stdio,
};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    thread::{self, JoinHandle},
};

const BUFFER_BYTES: usize = 64 << 10;

pub struct Streams {
    for_worker: [OwnedFd; 3],
    input: Option<(OwnedFd, FileType)>,
    outputs: Vec<(OwnedFd, BorrowedFd<'static>)>,
}

pub struct Relays(Vec<JoinHandle<Result<(), Errno>>>);

impl Streams {
    pub fn new(as_another_user: bool) -> Result<Self> {
        let own = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
        let [stdin, stdout, stderr] = own.map(rustix::fs::fstat);
        let (stdin, stdout, stderr) = (stdin?, stdout?, stderr?);
        let kind = |found: &Stat| FileType::from_raw_mode(found.st_mode);
        let leads_outside = |found: &Stat| {
            matches!(kind(found), FileType::Socket | FileType::Directory | FileType::Fifo)
        };
        // Another user could not open the caller's file as `/dev/stdout`.
        let needs_pipe = |found: &Stat| {
            leads_outside(found) || as_another_user && kind(found) == FileType::RegularFile
        };

        let mut for_worker = [
            own[0].try_clone_to_owned()?,
            own[1].try_clone_to_owned()?,
            own[2].try_clone_to_owned()?,
        ];
        let (mut input, mut outputs) = (None, Vec::new());
        if leads_outside(&stdin) {
            let (reader, writer) = io::pipe()?;
            (for_worker[0], input) = (reader.into(), Some((writer.into(), kind(&stdin))));
        }
        for (index, found) in
            [(1, &stdout), (2, &stderr)].into_iter().filter(|(_, found)| needs_pipe(found))
        {
            // After `2>&1`, one pipe keeps the two in order.
            if index == 2 && (found.st_dev, found.st_ino) == (stdout.st_dev, stdout.st_ino) {
                for_worker[2] = for_worker[1].try_clone()?;
            } else {
                let (reader, writer) = io::pipe()?;
                for_worker[index] = writer.into();
                outputs.push((reader.into(), own[index]));
            }
        }
        Ok(Self { for_worker, input, outputs })
    }

    pub fn for_worker(&self) -> [BorrowedFd<'_>; 3] {
        self.for_worker.each_ref().map(AsFd::as_fd)
    }

    pub fn start(self) -> Relays {
        let mut relays: Vec<_> = self
            .outputs
            .into_iter()
            .map(|(pipe, to)| thread::spawn(move || pump(pipe, to)))
            .collect();
        match self.input {
            Some((pipe, FileType::Fifo)) => {
                relays.push(thread::spawn(move || lend(stdio::stdin(), pipe)))
            }
            // This one may wait for input that never comes, so nothing waits for it.
            Some((pipe, _)) => drop(thread::spawn(move || pump(stdio::stdin(), pipe))),
            None => {}
        }
        Relays(relays)
    }
}

impl Relays {
    /// Waits for the last of the worker's output. Run directly, it would have seen an error itself.
    pub fn finish(self) -> Result<()> {
        let outcomes: Vec<_> = self.0.into_iter().filter_map(|relay| relay.join().ok()).collect();
        // A reader that has had enough is no failure.
        let mut failures = outcomes
            .into_iter()
            .filter(|outcome| !matches!(outcome, Err(Errno::PIPE | Errno::CONNRESET)));
        failures
            .try_for_each(|outcome| outcome)
            .context("cannot pass on all of the command's input and output")
    }
}

/// Copies until `from` ends or `to` fails. Closing both then tells whoever is at their other ends.
pub fn pump(from: impl AsFd, to: impl AsFd) -> Result<(), Errno> {
    drain(from, |bytes| write_all(to.as_fd(), bytes))
}

/// Hands `each` what comes, until `from` ends or `each` fails.
pub fn drain(
    from: impl AsFd,
    mut each: impl FnMut(&[u8]) -> Result<(), Errno>,
) -> Result<(), Errno> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(length @ 1..) =
        patiently(from.as_fd(), PollFlags::IN, || rustix::io::read(&from, &mut buffer[..]))
    {
        each(&buffer[..length])?;
    }
    Ok(())
}

/// Shows the worker what is in the pipe `from`, and takes out only what it has read. The rest is
/// still there for the caller's next command.
fn lend(from: BorrowedFd, to: OwnedFd) -> Result<(), Errno> {
    // A pipe of one page is writable only once it is empty.
    pipe::fcntl_setpipe_size(&to, 1)?;
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let mut either = [PollFd::new(&from, PollFlags::IN), PollFd::new(&to, PollFlags::empty())];
        retry_on_intr(|| poll(&mut either, None))?;
        let shown = match pipe::tee(from, &to, buffer.len(), SpliceFlags::NONBLOCK) {
            Ok(0) => return Ok(()),
            Err(Errno::AGAIN) => 0,
            shown => shown?,
        };
        let mut emptied = [PollFd::new(&to, PollFlags::OUT)];
        retry_on_intr(|| poll(&mut emptied, None))?;
        let has_ended = emptied[0].revents().contains(PollFlags::ERR);
        let unread = if has_ended { rustix::io::ioctl_fionread(&to)? as usize } else { 0 };
        rustix::io::read(from, &mut buffer[..shown.saturating_sub(unread)])?;
        if has_ended {
            return Ok(());
        }
    }
}

pub fn write_all(to: BorrowedFd, mut data: &[u8]) -> Result<(), Errno> {
    while !data.is_empty() {
        data = &data[patiently(to, PollFlags::OUT, || rustix::io::write(to, data))?..];
    }
    Ok(())
}

/// The caller's descriptors may be non-blocking, and that is not ours to change.
fn patiently(
    on: BorrowedFd,
    ready: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> Result<usize, Errno> {
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&on, ready)], None),
            done => return done,
        }
    }
}
