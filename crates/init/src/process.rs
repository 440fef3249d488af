//! The life of process 1. When it ends, the kernel kills everything else in the sandbox.
//!
//! It stays root, so that the worker can neither signal nor trace it, and it reads nothing that
//! the worker wrote.

use crate::{Control, Event, Exit, Spec, command, input::InputFile, view};
use anyhow::{Context, Result};
use egress_kernel::{PrivilegeDrop, Pty, UserMode, seccomp};
use egress_sys::{self as sys, Channel};
use nix::{
    sched::{self, CloneFlags},
    sys::{
        signal::{self, SIGCHLD, SIGINT, SIGQUIT, SIGTSTP, SigSet},
        signalfd::{SfdFlags, SignalFd},
    },
};
use rustix::process::{self, Pid, Signal, WaitOptions};
use std::{
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

/// Between SIGTERM and SIGKILL, for a job that has run out of time.
const GRACE: Duration = Duration::from_secs(5);

struct Init {
    supervisor: Channel<Result<(), String>, Spec>,
    client: Channel<Event, Control>,
    pty: Option<Pty>,
    /// The worker is in the background of its pty until it first needs it.
    in_foreground: bool,
}

pub fn main() -> Result<()> {
    let supervisor = Channel::<Result<(), String>, Spec>::from_stdin()?;
    let Some((spec, descriptors)) = supervisor.receive()? else { return Ok(()) };
    let mut descriptors = descriptors.into_iter();
    let [network, mounts, client, stdin, stdout, stderr] = sys::take::<6>(&mut descriptors)?;
    let client = Channel::from(client);
    let input = InputFile::reopen(&stdin);
    let streams = [input.as_ref().map_or(Ok(stdin), InputFile::for_worker)?, stdout, stderr];
    let (pty, privilege_drop) =
        match confine(&spec, [network, mounts], descriptors.collect(), &client) {
            Ok((pty, privilege_drop, listener)) => {
                supervisor.send(&Ok(()), &[listener.as_fd()])?;
                (pty, privilege_drop)
            }
            Err(error) => return supervisor.send(&Err(format!("{error:#}")), &[]),
        };
    let Some((Control::Start { in_foreground }, _)) = client.receive()? else { return Ok(()) };
    let mut init = Init { supervisor, client, pty, in_foreground };
    let exit =
        match command::spawn(&spec, privilege_drop, streams, init.pty.as_ref(), in_foreground)? {
            Ok(worker) => init.watch(worker, spec.launch.timeout)?,
            Err(not_started) => Some(not_started),
        };
    drop(input);
    exit.map_or(Ok(()), |exit| init.client.send(&Event::Ended(exit), &[]))
}

fn confine(
    spec: &Spec,
    [network, mounts]: [OwnedFd; 2],
    cgroups: Vec<OwnedFd>,
    client: &Channel<Event, Control>,
) -> Result<(Option<Pty>, PrivilegeDrop, OwnedFd)> {
    SigSet::all().thread_block()?;
    process::setsid()?;
    let shown = view::take_shown(spec)?;
    sched::setns(mounts, CloneFlags::CLONE_NEWNS)?;
    sched::unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)
        .context("cannot make the mount and IPC namespaces (egress needs CONFIG_IPC_NS)")?;
    sched::setns(network, CloneFlags::CLONE_NEWNET)?;
    view::build(spec, shown)?;
    let (pty, master) = spec.launch.terminal.map(|_| Pty::open(spec.user)).transpose()?.unzip();
    let privilege_drop = PrivilegeDrop::prepare(spec.user, spec.user_mode, cgroups)?;
    let listener = match spec.user_mode {
        UserMode::Daemon { .. } => seccomp::confine_daemon()?,
        _ => seccomp::confine(spec.writes_as_another)?,
    };
    client.send(&Event::Ready, master.as_ref().map(AsFd::as_fd).as_slice())?;
    Ok((pty, privilege_drop, listener))
}

impl Init {
    /// `None` if the client or the supervisor has gone, which ends the job.
    fn watch(&mut self, worker: Pid, timeout: Option<Duration>) -> Result<Option<Exit>> {
        let (mut deadline, mut is_late) =
            (timeout.and_then(|time| Instant::now().checked_add(time)), false);
        let signals = SigSet::from_iter([SIGCHLD, SIGINT, SIGQUIT, SIGTSTP]);
        let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?;
        loop {
            let watched = [self.supervisor.as_fd(), self.client.as_fd(), signals.as_fd()];
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let [orphaned, told, signalled] = sys::wait_readable(watched, left)?;
            if orphaned {
                return Ok(None);
            }
            if left == Some(Duration::ZERO) {
                if is_late {
                    return Ok(Some(Exit::TimedOut));
                }
                // To process 1, this ID stands for all the others. A stopped one must wake to hear.
                for signal in [signal::SIGTERM, signal::SIGCONT] {
                    let _ = signal::kill(nix::unistd::Pid::from_raw(-1), signal);
                }
                (deadline, is_late) = (Some(Instant::now() + GRACE), true);
            }
            if told {
                let Some((control, _)) = self.client.receive()? else { return Ok(None) };
                self.obey(control, worker);
            }
            // Controls come first: a key that was typed after one must not overtake it.
            if signalled
                && !told
                && let Some(received) = signals.read_signal()?
            {
                // A key that came just before the worker had the foreground was meant for it.
                if received.ssi_code == libc::SI_KERNEL {
                    let number = received.ssi_signo as i32;
                    self.obey(Control::Signal { number, to_group: true }, worker);
                }
                if let Some(exit) = self.reap(worker)? {
                    return Ok(Some(if is_late { Exit::TimedOut } else { exit }));
                }
            }
        }
    }

    /// These calls fail only when their target has ended, which `reap` is about to find.
    fn obey(&mut self, control: Control, worker: Pid) {
        let _ = match control {
            Control::Start { .. } => Ok(()),
            Control::HangUp => self.pty.iter().try_for_each(Pty::hang_up),
            Control::Foreground => {
                if let (Some(pty), false) =
                    (&self.pty, std::mem::replace(&mut self.in_foreground, true))
                {
                    let _ = rustix::termios::tcsetpgrp(pty, worker);
                }
                process::kill_process_group(worker, Signal::CONT)
            }
            Control::Signal { number, to_group } => match Signal::from_named_raw(number) {
                Some(signal) if to_group => process::kill_process_group(worker, signal),
                Some(signal) => process::kill_process(worker, signal),
                None => Ok(()),
            },
        };
    }

    /// Collects the worker, and the orphans that it has left to process 1.
    fn reap(&self, worker: Pid) -> Result<Option<Exit>> {
        while let Some((child, status)) =
            process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
        {
            match (status.exit_status(), status.terminating_signal(), status.stopping_signal()) {
                _ if child != worker => {}
                (Some(code), ..) => return Ok(Some(Exit::Code(code as u8))),
                (_, Some(signal), _) => return Ok(Some(Exit::Signal(signal))),
                (.., Some(libc::SIGTTIN | libc::SIGTTOU)) if self.pty.is_some() => {
                    self.client.send(&Event::WantsTerminal, &[])?
                }
                _ => self.client.send(&Event::Stopped, &[])?,
            }
        }
        Ok(None)
    }
}
