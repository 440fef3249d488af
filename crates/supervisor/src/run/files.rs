//! The supervisor's hold on `egress-files`.

use anyhow::{Context, Error, Result, bail};
use egress_files::{FilesChannel, Order, Prepared, Report, Setup};
use egress_init::Mount;
use egress_kernel::notifications::RefusedSocket;
use egress_sys::{self as sys, Helper};
use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
};

/// Reads as readable when it has something to report. Dropping it waits until it has cleared all away.
pub struct Files {
    channel: FilesChannel,
    process: Helper,
    state_dir: PathBuf,
    /// Its last words, once it has said them.
    end: Option<End>,
}

pub struct End {
    /// What the user is to be told.
    pub notes: Vec<String>,
    /// What they are to be told if the job has failed.
    pub hints: Vec<String>,
    pub outcome: Result<()>,
}

impl Files {
    /// Returns at once.
    pub fn prepare(setup: Setup, client: BorrowedFd) -> Result<Self> {
        Self::start(setup.state_dir.clone(), &Order::Prepare(setup.into()), &[client])
    }

    /// Brings home the work of the runs that were killed, and removes their files.
    pub fn recover(state_dir: &Path) -> End {
        match Self::start(state_dir.into(), &Order::Recover(state_dir.into()), &[]) {
            Ok(mut files) => files.wait(drop).unwrap_or_else(|| End {
                notes: Vec::new(),
                hints: Vec::new(),
                outcome: Err(Error::msg("egress-files was killed")),
            }),
            Err(error) => End { notes: Vec::new(), hints: Vec::new(), outcome: Err(error) },
        }
    }

    /// Also returns the mount namespace that the mounts are in.
    pub fn await_prepared(&mut self) -> Result<(Prepared, File)> {
        match self.channel.expect("egress-files")?.0 {
            Report::Prepared(prepared) => {
                Ok((prepared, File::open(format!("/proc/{}/ns/mnt", self.process.pid()))?))
            }
            Report::Finished { failure, .. } => bail!(failure.unwrap_or_default()),
            Report::RefusedSocket(_) => bail!("egress-files is out of step"),
        }
    }

    pub fn serve(&self, listener: OwnedFd, cgroup: &Path, mounts: &[Mount]) -> Result<()> {
        let sources = mounts.iter().map(|one| one.source.clone()).collect();
        self.channel.send(&Order::Serve { cgroup: cgroup.into(), sources }, &[listener.as_fd()])
    }

    /// Takes one report, and returns whether there can be more.
    pub fn handle_events(&mut self, record: impl FnOnce(RefusedSocket)) -> bool {
        match self.channel.receive() {
            Ok(Some((Report::RefusedSocket(socket), _))) => record(socket),
            Ok(Some((Report::Prepared(_), _))) => {}
            Ok(Some((Report::Finished { notes, hints, failure }, _))) => {
                self.end = Some(End {
                    notes,
                    hints,
                    outcome: failure.map_or(Ok(()), |why| Err(Error::msg(why))),
                });
                return false;
            }
            _ => return false,
        }
        true
    }

    /// Call it once the job has no process left.
    pub fn finish(mut self, record: impl FnMut(RefusedSocket)) -> End {
        self.wait(record).unwrap_or_else(|| {
            let End { notes, hints, outcome } = Self::recover(&self.state_dir);
            End {
                notes,
                hints,
                outcome: outcome
                    .and(Err(Error::msg("egress-files was killed, and the job with it"))),
            }
        })
    }

    fn start(state_dir: PathBuf, order: &Order, descriptors: &[BorrowedFd]) -> Result<Self> {
        let (channel, theirs) = FilesChannel::pair()?;
        let process = Helper::spawn("files", theirs).context("cannot start egress-files")?;
        channel.send(order, descriptors)?;
        Ok(Self { channel, process, state_dir, end: None })
    }

    /// `None` if it was killed.
    fn wait(&mut self, mut record: impl FnMut(RefusedSocket)) -> Option<End> {
        self.channel.hang_up();
        while self.end.is_none() && self.handle_events(&mut record) {}
        if self.end.is_none() {
            // Until it has quite ended, its directory is still locked.
            let _ = sys::wait_readable([self.process.as_fd()], None);
        }
        self.end.take()
    }
}

impl AsFd for Files {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        self.wait(drop).into_iter().flat_map(|end| end.notes).for_each(sys::warn);
    }
}
