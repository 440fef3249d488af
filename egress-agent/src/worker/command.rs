//! Starts the worker itself.

use super::{Exit, Spec, rank::Descent};
use crate::sys::Ids;
use anyhow::{Context, Result};
use nix::sys::{signal::SigSet, statfs::FsType};
use rustix::{
    fs::Mode,
    ioctl,
    process::{self, Pid},
    pty::{self, OpenptFlags},
};
use std::{
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{fs::fchown, process::CommandExt},
    },
    path::Path,
    process::Command,
};

const PIPEFS_MAGIC: FsType = FsType(0x5049_5045);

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

/// The inner error is a command that cannot be run, as opposed to a sandbox that failed.
pub fn spawn(
    spec: &Spec,
    descent: Descent,
    mut streams: [OwnedFd; 3],
    pty: Option<&Pty>,
    in_foreground: bool,
) -> Result<Result<Pid, Exit>> {
    let launch = &spec.launch;
    for (stream, is_terminal) in streams.iter_mut().zip(launch.terminal.unwrap_or_default()) {
        if let Some(pty) = pty.filter(|_| is_terminal) {
            *stream = pty.0.try_clone()?;
        } else if nix::sys::statfs::fstatfs(&*stream)?.filesystem_type() == PIPEFS_MAGIC {
            // `/dev/stdout` opens the pipe anew, which only its owner may. The client made it for this.
            fchown(&*stream, Some(spec.user.uid), None)?;
        }
    }
    let [stdin, stdout, stderr] = streams;
    let mut command = Command::new(&launch.program);
    command.args(&launch.arguments).env_clear().envs(spec.environment.0.iter().cloned());
    command
        .current_dir(&spec.workspace)
        .stdin(stdin)
        .stdout(stdout)
        .stderr(stderr)
        .process_group(0);
    let terminal = pty.filter(|_| in_foreground).map(|pty| pty.0.try_clone()).transpose()?;
    let umask = Mode::from_raw_mode(launch.umask);
    let prepare = move || {
        terminal
            .iter()
            .try_for_each(|terminal| rustix::termios::tcsetpgrp(terminal, process::getpid()))?;
        process::umask(umask);
        descent.take()?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    #[expect(unsafe_code, reason = "the change of user belongs between fork and exec")]
    // SAFETY: this process has one thread, and the closure makes only system calls.
    let spawned = unsafe { command.pre_exec(prepare) }.spawn();
    Ok(spawned.map(|child| Pid::from_child(&child)).map_err(|error| not_started(spec, &error)))
}

fn not_started(spec: &Spec, error: &io::Error) -> Exit {
    let program = Path::new(&spec.launch.program);
    // A directory on the PATH that the user may not enter turns "not found" into "not permitted".
    let exists = match program.components().count() {
        1 => std::env::split_paths(spec.environment.get("PATH").unwrap_or_default())
            .any(|directory| spec.workspace.join(directory).join(program).exists()),
        _ => spec.workspace.join(program).exists(),
    };
    let program = program.display();
    let (code, why) = match exists && error.kind() != io::ErrorKind::NotFound {
        true => (126, format!("cannot run {program} as user {}: {error}", spec.user.uid)),
        false if exists => (127, format!("cannot run {program}: its interpreter is missing")),
        false => (127, format!("{program}: command not found in the sandbox")),
    };
    Exit::NotStarted { code, why }
}
