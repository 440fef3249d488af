//! The terminal that a worker gets.

use anyhow::{Context, Result};
use egress_sys::Ids;
use rustix::{
    ioctl, process,
    pty::{self, OpenptFlags},
};
use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::fchown,
    },
};

/// The worker's side of a terminal of its own. The caller's real one never enters the sandbox.
pub struct Pty(OwnedFd);

impl Pty {
    /// Makes it the controlling terminal, and returns the master side too.
    pub fn open(owner: Ids) -> Result<(Self, OwnedFd)> {
        let open = || {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = pty::openpt(flags)?;
            pty::unlockpt(&master)?;
            let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
            fchown(&slave, Some(owner.uid), None)?;
            process::ioctl_tiocsctty(&slave)?;
            io::Result::Ok((Self(slave), master))
        };
        open().context("cannot make a terminal for the worker")
    }

    /// From now on, reading it gives an end of file and writing it an error.
    #[expect(unsafe_code, reason = "rustix has no TIOCVHANGUP")]
    pub fn hang_up(&self) -> rustix::io::Result<()> {
        // SAFETY: this request takes no argument.
        unsafe {
            ioctl::ioctl(&self.0, ioctl::NoArg::<{ libc::TIOCVHANGUP as ioctl::Opcode }>::new())
        }
    }
}

impl AsFd for Pty {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
