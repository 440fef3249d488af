//! Joins the caller's terminal to the worker's pty.
//!
//! Where the terminal is the worker's alone, it is made raw at once and the pty does the rest. In a
//! pipeline, a pager may be using it too. So there it is left as it is, with the worker in the
//! background of its pty, until the worker turns to it.

use super::{
    ask::{self, Screen, SharedScreen},
    streams,
};
use anyhow::Result;
use egress_init::Control;
use egress_sys as sys;
use rustix::{
    event::PollFlags,
    fs::FileType,
    stdio,
    termios::{self, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex, Termios},
};
use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::mpsc,
    thread::{self, JoinHandle},
    time::Duration,
};

pub struct Terminal {
    /// Which standard streams are terminals.
    pub streams: [bool; 3],
    input: OwnedFd,
    output: OwnedFd,
}

pub struct Relay {
    terminal: Terminal,
    master: OwnedFd,
    is_shared: bool,
    state: State,
    /// The modes that the terminal had when it was last someone else's.
    modes: Termios,
    typed: mpsc::Sender<Vec<u8>>,
    last_typed: Vec<u8>,
    output: Option<JoinHandle<()>>,
    /// Only a run that asks has one.
    screen: Option<SharedScreen>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// A line that is typed while nobody else has changed the modes is taken to be for the worker.
    Watching,
    /// Left alone until the worker asks for it.
    Aside,
    Taken,
    /// Was taken, and will be again when this job is back in the foreground.
    Lent,
    HungUp,
}

impl Terminal {
    pub fn find() -> Result<Option<Self>> {
        let own = [stdio::stdin(), stdio::stdout(), stdio::stderr()];
        let streams = own.map(termios::isatty);
        let controlling = File::options().read(true).write(true).open("/dev/tty").ok();
        let [stdin, stdout, stderr] = own.map(|stream| termios::isatty(stream).then_some(stream));
        let controlling = controlling.as_ref().map(AsFd::as_fd);
        let Some(input) = stdin.or(controlling).or(stdout).or(stderr) else { return Ok(None) };
        let output = stdout.or(stderr).or(controlling).unwrap_or(input);
        Ok(Some(Self {
            streams,
            input: input.try_clone_to_owned()?,
            output: output.try_clone_to_owned()?,
        }))
    }

    pub fn relay(self, master: OwnedFd, is_asking: bool) -> Result<Relay> {
        let is_piped = |stream| {
            let kind =
                rustix::fs::fstat(stream).map(|found| FileType::from_raw_mode(found.st_mode));
            matches!(kind, Ok(FileType::Fifo | FileType::Socket))
        };
        let is_shared = !self.streams[0]
            || is_piped(stdio::stdout())
            || is_piped(stdio::stderr())
            || !self.is_in_foreground();
        let modes = termios::tcgetattr(&self.input)?;
        // A pager may have changed the modes already, so a shared terminal's are no model.
        let mut inner = if is_shared { termios::tcgetattr(&master)? } else { modes.clone() };
        // Exactly one of the two turns line feeds into new lines.
        if is_shared {
            inner.output_modes.remove(OutputModes::OPOST);
        }
        termios::tcsetattr(&master, OptionalActions::Now, &inner)?;

        let (from, to) = (master.try_clone()?, self.output.try_clone()?);
        // In a pipeline the job's output reaches the terminal by other ways too, and could draw over a question.
        let screen = (is_asking && !is_shared).then(|| Screen::new(&to, &master)).transpose()?;
        let output = Some(match screen.clone() {
            Some(screen) => thread::spawn(move || {
                _ = streams::drain(from, |bytes| sys::lock(&screen).pass_on(bytes))
            }),
            None => thread::spawn(move || _ = streams::pump(from, to)),
        });
        // A worker that reads no input would block this write, so it has a thread of its own.
        let ((typed, waiting), to) = (mpsc::channel::<Vec<u8>>(), master.try_clone()?);
        thread::spawn(move || {
            waiting.iter().try_for_each(|keys| streams::write_all(to.as_fd(), &keys))
        });

        let state = if self.streams[0] { State::Watching } else { State::Aside };
        let mut relay = Relay {
            terminal: self,
            master,
            is_shared,
            state,
            modes,
            typed,
            last_typed: Vec::new(),
            output,
            screen,
        };
        relay.copy_size();
        if !is_shared {
            relay.take();
        }
        Ok(relay)
    }

    fn is_untouched(&self) -> bool {
        termios::tcgetattr(&self.input)
            .is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON | LocalModes::ECHO))
    }

    /// A terminal that does not control this process has no foreground to lose.
    fn is_in_foreground(&self) -> bool {
        termios::tcgetpgrp(&self.input).ok().is_none_or(|group| group == rustix::process::getpgrp())
    }
}

impl Relay {
    pub fn is_taken(&self) -> bool {
        self.state == State::Taken
    }

    pub fn screen(&self) -> Option<SharedScreen> {
        self.screen.clone()
    }

    /// What to wait for before [`Self::attend`].
    pub fn keyboard(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let events = match self.state {
            State::Watching | State::Taken => PollFlags::IN,
            State::Aside | State::Lent => PollFlags::empty(),
            State::HungUp => return None,
        };
        Some((self.terminal.input.as_fd(), events))
    }

    /// Passes on what was typed, and returns what process 1 must be told. The escape key goes to
    /// `open_question` first, which returns whether it had one.
    pub fn attend(
        &mut self,
        open_question: impl FnOnce(BorrowedFd, &SharedScreen) -> bool,
    ) -> Option<Control> {
        let hung_up = sys::wait_for(
            [(self.terminal.input.as_fd(), PollFlags::empty())],
            Some(Duration::ZERO),
        );
        match self.state {
            State::HungUp => None,
            _ if hung_up.is_ok_and(|[hung_up]| hung_up) => {
                self.state = State::HungUp;
                Some(Control::HangUp)
            }
            State::Watching if self.terminal.is_in_foreground() && self.terminal.is_untouched() => {
                self.forward_keys(open_question);
                self.take();
                Some(Control::Foreground)
            }
            State::Watching => {
                self.state = State::Aside;
                None
            }
            State::Taken => {
                self.forward_keys(open_question);
                None
            }
            State::Aside | State::Lent => None,
        }
    }

    /// In the background this stops the process until it is in the foreground, as it would the worker.
    pub fn take(&mut self) {
        if matches!(self.state, State::Taken | State::HungUp) {
            return;
        }
        // This fails on a terminal that has hung up, which `attend` is about to find.
        let input = &self.terminal.input;
        let Ok(modes) = termios::tcdrain(input).and_then(|()| termios::tcgetattr(input)) else {
            return;
        };
        let mut raw = modes.clone();
        raw.make_raw();
        if self.is_shared {
            raw.output_modes = modes.output_modes;
        }
        if termios::tcsetattr(input, OptionalActions::Now, &raw).is_ok() {
            (self.modes, self.state) = (modes, State::Taken);
            self.tell_screen();
        }
    }

    fn forward_keys(&mut self, open_question: impl FnOnce(BorrowedFd, &SharedScreen) -> bool) {
        let mut keys = vec![0; 4096];
        match rustix::io::read(&self.terminal.input, &mut keys[..]) {
            // A terminal that is not raw yet has turned the key into an end of file.
            Ok(0) => keys = vec![self.modes.special_codes[SpecialCodeIndex::VEOF]],
            Ok(length) => keys.truncate(length),
            Err(_) => return,
        }
        if let Some(screen) = self.screen.as_ref().filter(|_| self.is_taken())
            && let Some(start) = ask::find_escape_key(&keys)
            && open_question(self.terminal.input.as_fd(), screen)
        {
            keys.truncate(start);
        }
        // To a program that has turned signals off, Ctrl-C is a key like any other.
        let signals = termios::tcgetattr(&self.master)
            .is_ok_and(|modes| modes.local_modes.contains(LocalModes::ISIG));
        self.last_typed = if signals { keys.clone() } else { Vec::new() };
        // The other end goes only when the worker has.
        let _ = self.typed.send(keys);
    }

    /// Returns whether the user asked for the stop, which the rest of the job has then not heard of.
    pub fn release_for_stop(&mut self) -> bool {
        let was_typed = self.was_typed(SpecialCodeIndex::VSUSP);
        self.release();
        was_typed
    }

    pub fn resume(&mut self) {
        self.copy_size();
        if self.state == State::Lent && self.terminal.is_in_foreground() {
            self.take();
        }
    }

    pub fn copy_size(&self) {
        // A terminal that has hung up has no size.
        let _ = termios::tcgetwinsize(&self.terminal.input)
            .and_then(|size| termios::tcsetwinsize(&self.master, size));
    }

    /// Waits for the last of the worker's output. Returns whether the user's last key was Ctrl-C.
    pub fn finish(mut self) -> bool {
        self.output.take().map(JoinHandle::join);
        self.was_typed(SpecialCodeIndex::VINTR)
    }

    fn was_typed(&mut self, key: SpecialCodeIndex) -> bool {
        std::mem::take(&mut self.last_typed).contains(&self.modes.special_codes[key])
    }

    fn release(&mut self) {
        if self.state == State::Taken {
            // This fails only on a terminal that has hung up.
            let _ = termios::tcsetattr(&self.terminal.input, OptionalActions::Drain, &self.modes);
            self.state = State::Lent;
            self.tell_screen();
        }
    }

    fn tell_screen(&self) {
        if let Some(screen) = &self.screen {
            sys::lock(screen).has_keyboard = self.is_taken();
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.release();
    }
}
