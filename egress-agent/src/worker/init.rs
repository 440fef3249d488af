//! The life of process 1. When it ends, the kernel kills everything else in the sandbox.
//!
//! It stays root, so that the worker can neither signal nor trace it, and it reads nothing that
//! the worker wrote.

use super::{
    Control, Event, Exit, Rank, Spec,
    command::{self, Pty},
    guard::Guards,
    input::InputFile,
    rank::Descent,
    view,
};
use crate::{
    kernel::seccomp,
    sys::{self, Channel},
};
use anyhow::{Context, Result};
use nix::{
    sched::{self, CloneFlags},
    sys::{
        signal::{SIGCHLD, SIGINT, SIGQUIT, SIGTSTP, SigSet},
        signalfd::{SfdFlags, SignalFd},
    },
};
use rustix::process::{self, Pid, Signal, WaitOptions};
use std::os::fd::{AsFd, OwnedFd};

struct Init {
    supervisor: Channel<Result<(), String>, Spec>,
    client: Channel<Event, Control>,
    guards: Guards,
    pty: Option<Pty>,
    /// The worker is in the background of its pty until it first needs it.
    in_foreground: bool,
}

pub fn main() -> Result<()> {
    let supervisor = Channel::<Result<(), String>, Spec>::from_stdin()?;
    let Some((spec, descriptors)) = supervisor.receive()? else { return Ok(()) };
    let [network, client, stdin, stdout, stderr] = sys::take::<5>(descriptors)?;
    let client = Channel::from(client);
    let input = InputFile::reopen(&stdin);
    let streams = [input.as_ref().map_or(Ok(stdin), InputFile::for_worker)?, stdout, stderr];
    let (guards, pty, descent) = match confine(&spec, network, &client) {
        Ok((guards, pty, descent, listener)) => {
            supervisor.send(&Ok(()), listener.as_ref().map(AsFd::as_fd).as_slice())?;
            (guards, pty, descent)
        }
        Err(error) => return supervisor.send(&Err(format!("{error:#}")), &[]),
    };
    let Some((Control::Start { in_foreground }, _)) = client.receive()? else { return Ok(()) };
    let mut init = Init { supervisor, client, guards, pty, in_foreground };
    let exit = match command::spawn(&spec, descent, streams, init.pty.as_ref(), in_foreground)? {
        Ok(worker) => init.watch(worker)?,
        Err(not_started) => Some(not_started),
    };
    drop(input);
    exit.map_or(Ok(()), |exit| init.client.send(&Event::Ended(exit), &[]))
}

fn confine(
    spec: &Spec,
    network: OwnedFd,
    client: &Channel<Event, Control>,
) -> Result<(Guards, Option<Pty>, Descent, Option<OwnedFd>)> {
    SigSet::all().thread_block()?;
    process::setsid()?;
    sched::unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC)
        .context("cannot make the mount and IPC namespaces (egress needs CONFIG_IPC_NS)")?;
    sched::setns(network, CloneFlags::CLONE_NEWNET)?;
    let view = view::build(spec)?;
    let (pty, master) = spec.launch.terminal.map(|_| Pty::open(spec.user)).transpose()?.unzip();
    let descent = Descent::prepare(spec.user, spec.rank)?;
    let listener = match spec.rank {
        Rank::Daemon { .. } => seccomp::confine_daemon().map(|()| None)?,
        _ => Some(seccomp::confine(view.writes_as_another)?),
    };
    client.send(&Event::Ready, master.as_ref().map(AsFd::as_fd).as_slice())?;
    Ok((view.guards, pty, descent, listener))
}

impl Init {
    /// `None` if the client or the supervisor has gone, which ends the job.
    fn watch(&mut self, worker: Pid) -> Result<Option<Exit>> {
        let signals = SigSet::from_iter([SIGCHLD, SIGINT, SIGQUIT, SIGTSTP]);
        let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?;
        loop {
            let watched = [
                self.supervisor.as_fd(),
                self.client.as_fd(),
                signals.as_fd(),
                self.guards.as_fd(),
            ];
            let [orphaned, told, signalled, replaced] = sys::wait_readable(watched, None)?;
            if orphaned {
                return Ok(None);
            }
            if replaced {
                self.guards.renew()?;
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
                    return Ok(Some(exit));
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
