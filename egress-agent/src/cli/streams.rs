//! The standard streams that the worker gets: the caller's own where that is safe, or else pipes.

use anyhow::Result;
use rustix::{
    event::{PollFd, PollFlags},
    fs::{FileType, Stat},
    io::Errno,
    stdio,
};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    thread::{self, JoinHandle},
};

pub struct Streams {
    for_worker: [OwnedFd; 3],
    input: Option<OwnedFd>,
    outputs: Vec<(OwnedFd, BorrowedFd<'static>)>,
}

pub struct Relays(Vec<JoinHandle<()>>);

impl Streams {
    pub fn new(as_another_user: bool) -> Result<Self> {
        let own = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
        let [stdin, stdout, stderr] = own.map(rustix::fs::fstat);
        let (stdin, stdout, stderr) = (stdin?, stdout?, stderr?);
        let kind = |found: &Stat| FileType::from_raw_mode(found.st_mode);
        // A socket is the host's network, and a directory a way out of the worker's mounts.
        let leads_outside =
            |found: &Stat| matches!(kind(found), FileType::Socket | FileType::Directory);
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
            (for_worker[0], input) = (reader.into(), Some(writer.into()));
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
        if let Some(pipe) = self.input {
            thread::spawn(move || pump(stdio::stdin(), pipe));
        }
        Relays(
            self.outputs
                .into_iter()
                .map(|(pipe, to)| thread::spawn(move || pump(pipe, to)))
                .collect(),
        )
    }
}

impl Relays {
    /// Waits for the last of the worker's output.
    pub fn finish(self) {
        self.0.into_iter().for_each(|relay| drop(relay.join()));
    }
}

/// Copies until either side ends. Closing the other side then tells whoever is there.
pub fn pump(from: impl AsFd, to: impl AsFd) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) =
        patiently(from.as_fd(), PollFlags::IN, || rustix::io::read(&from, &mut buffer[..]))
    {
        if let Err(error) = write_all(to.as_fd(), &buffer[..length]) {
            // Run directly, the worker would have been told of a full disk itself.
            if matches!(error, Errno::NOSPC | Errno::DQUOT) {
                let _ = write_all(
                    stdio::stderr(),
                    format!("egress: cannot write the command's output: {error}\n").as_bytes(),
                );
            }
            return;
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
            Err(Errno::AGAIN | Errno::INTR) => {
                _ = rustix::event::poll(&mut [PollFd::new(&on, ready)], None)
            }
            done => return done,
        }
    }
}
