//! Shell scripts on a host of the lab.

use crate::{ALICE, BOB, PATIENCE, TEAM, Terminal, WORKSPACE, canary, hosts::Namespaces};
use rustix::{
    process::{self as os, Gid, Pid, Signal, Uid},
    thread,
};
use std::{
    ffi::CString,
    io::{self, BufRead, BufReader, Read, Write},
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{self, Child, ExitStatus, Stdio},
    sync::{Arc, mpsc},
    time::Duration,
};

#[must_use]
pub struct Command {
    inner: process::Command,
    namespaces: Arc<Namespaces>,
    directory: String,
    user: Option<u32>,
    input: Vec<u8>,
}

/// A script that the test talks to while it runs.
pub struct Running {
    child: Child,
    lines: mpsc::Receiver<String>,
    stderr: mpsc::Receiver<String>,
    patience: Duration,
}

#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Command {
    pub(crate) fn new(namespaces: Arc<Namespaces>, script: &str) -> Self {
        let mut inner = process::Command::new("/usr/bin/env");
        // Whatever runs the tests may be ignoring some signals.
        inner
            .args(["--default-signal", "/bin/sh", "-c", script, "sh"])
            .env_clear()
            .env("HOME", "/root");
        inner.env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        inner.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { inner, namespaces, directory: WORKSPACE.into(), user: None, input: Vec::new() }
    }

    /// The next of `$1`, `$2` and so on.
    pub fn argument(mut self, argument: &str) -> Self {
        self.inner.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.inner.env(name, value);
        self
    }

    pub fn directory(self, directory: &str) -> Self {
        Self { directory: directory.into(), ..self }
    }

    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// In her `~/project`.
    pub fn as_alice(self) -> Self {
        Self { user: Some(ALICE), ..self }
            .env("HOME", "/home/alice")
            .directory("/home/alice/project")
    }

    pub fn as_bob(self) -> Self {
        Self { user: Some(BOB), ..self }.env("HOME", "/home/bob").directory("/home/bob/project")
    }

    pub fn start(mut self) -> Running {
        let input = std::mem::take(&mut self.input);
        let mut child = self.spawn(false);
        child.stdin.as_ref().unwrap().write_all(&input).unwrap();
        let (mut stdout, mut stderr) =
            (BufReader::new(child.stdout.take().unwrap()), child.stderr.take().unwrap());
        let ((line_sender, lines), (stderr_sender, whole_stderr)) =
            (mpsc::channel(), mpsc::channel());
        std::thread::spawn(move || {
            let mut line = Vec::new();
            while stdout.read_until(b'\n', &mut line).unwrap() > 0
                && line_sender.send(String::from_utf8_lossy(&line).into()).is_ok()
            {
                line.clear();
            }
        });
        std::thread::spawn(move || {
            let mut text = Vec::new();
            stderr.read_to_end(&mut text).unwrap();
            stderr_sender.send(String::from_utf8_lossy(&text).into())
        });
        Running { child, lines, stderr: whole_stderr, patience: PATIENCE }
    }

    pub fn in_terminal(mut self) -> Terminal {
        let (master, slave): (OwnedFd, OwnedFd) = Terminal::open_pty();
        self.inner
            .stdin(slave.try_clone().unwrap())
            .stdout(slave.try_clone().unwrap())
            .stderr(slave);
        Terminal::new(master, self.env("TERM", "dumb").spawn(true))
    }

    pub fn output(self) -> Output {
        self.start().finish()
    }

    #[track_caller]
    pub fn succeeds(self) -> Output {
        let output = self.output();
        assert!(output.status.success(), "{}\n{}\n{}", output.status, output.stdout, output.stderr);
        output
    }

    /// It must succeed and print `expected`, give or take the white space around each line.
    #[track_caller]
    pub fn prints(self, expected: &str) {
        let output = self.succeeds();
        let lines =
            |text: &str| text.trim().lines().map(|line| line.trim().to_owned()).collect::<Vec<_>>();
        assert_eq!(lines(&output.stdout), lines(expected), "{}", output.stderr);
    }

    #[expect(unsafe_code, reason = "the child enters the lab between fork and exec")]
    fn spawn(mut self, takes_terminal: bool) -> Child {
        let (namespaces, directory, user) =
            (self.namespaces, CString::new(self.directory).unwrap(), self.user);
        let enter = move || -> io::Result<()> {
            namespaces.enter()?;
            os::chdir(directory.as_c_str())?;
            // Also leaves the terminal of whoever runs the tests.
            os::setsid()?;
            if takes_terminal {
                os::ioctl_tiocsctty(rustix::stdio::stdin())?;
            }
            if let Some(id) = user {
                thread::set_thread_groups(&[Gid::from_raw(TEAM)])?;
                thread::set_thread_gid(Gid::from_raw(id))?;
                thread::set_thread_uid(Uid::from_raw(id))?;
            }
            Ok(())
        };
        // SAFETY: the closure makes only system calls, and allocates nothing.
        unsafe { self.inner.pre_exec(enter) }.spawn().unwrap()
    }
}

impl Running {
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// The next line of its output, without the line break.
    #[track_caller]
    pub fn line(&self) -> String {
        match self.lines.recv_timeout(self.patience) {
            Ok(line) => {
                canary::assert_absent(line.as_bytes());
                line.trim_end().into()
            }
            Err(error) => panic!(
                "no further line: {error}; {:?}",
                self.stderr.recv_timeout(Duration::from_secs(1))
            ),
        }
    }

    pub fn say(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        os::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Ends its input, and waits until it and whatever holds its output have ended.
    #[track_caller]
    pub fn finish(mut self) -> Output {
        drop(self.child.stdin.take());
        let Ok(stderr) = self.stderr.recv_timeout(self.patience) else {
            panic!(
                "it did not end, after printing {:?}",
                self.lines.try_iter().collect::<String>()
            );
        };
        let stdout: String = self.lines.iter().collect();
        [&stdout, &stderr].iter().for_each(|text| canary::assert_absent(text.as_bytes()));
        Output { stdout, stderr, status: self.child.wait().unwrap() }
    }
}
