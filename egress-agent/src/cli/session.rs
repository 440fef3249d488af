//! Stands in for the worker towards the shell: passes on signals, stops with it, and dies as it did.

use super::{
    ask::{Asker, SharedScreen},
    streams::Streams,
    terminal::{Relay, Terminal},
};
use anyhow::Result;
use egress_init::{Control, ControlChannel, Event, Exit};
use egress_sys::{self as sys, restore_default_action};
use nix::{
    sys::{
        signal::{
            self, SigSet,
            Signal::{self, *},
        },
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::Pid,
};
use rustix::{
    event::PollFlags,
    process::{Resource, Rlimit},
};
use std::{
    os::fd::{AsFd, BorrowedFd},
    process::ExitCode,
};

/// A terminal or a shell sends these to a whole job, and the others to one process.
const FOR_GROUP: [Signal; 6] = [SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTSTP, SIGWINCH];
const FOR_PROCESS: [Signal; 4] = [SIGALRM, SIGTERM, SIGUSR1, SIGUSR2];

/// Starts the worker, and returns once it has ended and all of its output is through.
pub fn attend(
    control: &ControlChannel,
    terminal: Option<Terminal>,
    streams: Streams,
    asker: Option<Asker>,
) -> Result<Exit> {
    // Before any thread starts, so that they all leave these to the descriptor.
    let handled = SigSet::from_iter(FOR_GROUP.into_iter().chain(FOR_PROCESS));
    handled.thread_block()?;
    let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC)?;
    let (_, master) = control.expect("the sandbox")?;
    let mut terminal = terminal
        .zip(master.into_iter().next())
        .map(|(terminal, master)| terminal.relay(master, asker.is_some()))
        .transpose()?;
    let relays = streams.start();
    let _announcer =
        asker.as_ref().map(|asker| asker.announce(terminal.as_ref().and_then(Relay::screen)));
    let in_foreground = terminal.as_ref().is_some_and(|terminal| terminal.is_taken());
    control.send(&Control::Start { in_foreground }, &[])?;
    // If process 1 has just ended, its last event is still waiting to be read.
    let tell = |message| drop(control.send(&message, &[]));
    let mut is_stopping = false;
    let exit = loop {
        let idle = (control.as_fd(), PollFlags::empty());
        let keyboard = terminal.as_ref().and_then(Relay::keyboard).unwrap_or(idle);
        let [reported, signalled, typed] = sys::wait_for(
            [(control.as_fd(), PollFlags::IN), (signals.as_fd(), PollFlags::IN), keyboard],
            None,
        )?;
        let open_question = |keyboard: BorrowedFd, screen: &SharedScreen| {
            asker.as_ref().is_some_and(|asker| {
                asker.converse(keyboard, screen, [control.as_fd(), signals.as_fd()])
            })
        };
        if typed
            && let Some(control) =
                terminal.as_mut().and_then(|terminal| terminal.attend(open_question))
        {
            tell(control);
        }
        if signalled && let Some(received) = signals.read_signal()? {
            let signal = Signal::try_from(received.ssi_signo as i32)?;
            match (signal, &mut terminal) {
                (SIGWINCH, Some(terminal)) => terminal.copy_size(),
                (SIGCONT, Some(terminal)) => terminal.resume(),
                (SIGTSTP, _) => is_stopping = true,
                _ => {}
            }
            tell(Control::Signal { number: signal as i32, to_group: FOR_GROUP.contains(&signal) });
        }
        match (reported.then(|| control.expect("the sandbox")).transpose()?, &mut terminal) {
            (Some((Event::Ended(exit), _)), _) => break exit,
            // Continuing a worker that was also told to stop would cancel that.
            (Some((Event::WantsTerminal, _)), Some(terminal)) if !is_stopping => {
                terminal.take();
                tell(Control::Foreground);
            }
            // Without a terminal there is no shell to continue this process, and the worker could
            // stop whatever started it.
            (Some((Event::Stopped | Event::WantsTerminal, _)), Some(terminal)) => {
                is_stopping = false;
                let whole_job = terminal.release_for_stop();
                raise_unblocked(SIGTSTP, whole_job)?;
                // The kernel ignores that in a group that no shell controls.
                terminal.resume();
                tell(Control::Signal { number: SIGCONT as i32, to_group: true });
            }
            _ => {}
        }
    };
    // A raw terminal sent Ctrl-C to the worker alone, and a script that ran this must hear of it.
    // This process has the signal blocked.
    if terminal.is_some_and(Relay::finish) {
        signal::kill(Pid::from_raw(0), SIGINT)?;
    }
    relays.finish()?;
    Ok(exit)
}

/// Ends this process by `signal`, so that its parent sees what it would have seen of the worker.
pub fn die_of(signal: i32) -> ExitCode {
    // A core of this process would be of no use, and would hold the keys.
    let no_core =
        rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    if let (Ok(()), Ok(signal)) = (no_core, Signal::try_from(signal)) {
        let _ = restore_default_action(signal);
        let _ = raise_unblocked(signal, false);
    }
    ExitCode::from(128 + signal as u8)
}

fn raise_unblocked(signal: Signal, whole_job: bool) -> nix::Result<()> {
    signal::kill(if whole_job { Pid::from_raw(0) } else { Pid::this() }, signal)?;
    SigSet::from(signal).thread_unblock()?;
    SigSet::from(signal).thread_block()
}
