//! A terminal that a test types into and reads.

use crate::PATIENCE;
use rustix::{
    ioctl,
    pty::{self, OpenptFlags},
    termios::{self, Winsize},
};
use std::{
    fs::File,
    io::{Read, Write},
    os::fd::OwnedFd,
    process::Child,
    sync::mpsc,
};

const TIOCVHANGUP: ioctl::Opcode = 0x5437;

pub struct Terminal {
    master: File,
    output: mpsc::Receiver<String>,
    unread: String,
    child: Child,
}

impl Terminal {
    pub(crate) fn open_pty() -> (OwnedFd, OwnedFd) {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        (master, slave)
    }

    pub(crate) fn new(master: OwnedFd, child: Child) -> Self {
        let (master, (sender, output)) = (File::from(master), mpsc::channel());
        let (mut screen, mut buffer) = (master.try_clone().unwrap(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(length @ 1..) = screen.read(&mut buffer) {
                let _ = sender.send(String::from_utf8_lossy(&buffer[..length]).into());
            }
        });
        Self { master, output, unread: String::new(), child }
    }

    pub fn type_keys(&self, keys: &str) {
        (&self.master).write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, and returns what was shown since the last call and before it.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        loop {
            if let Some((before, after)) = self.unread.clone().split_once(text) {
                self.unread = after.into();
                return before.into();
            }
            match self.output.recv_timeout(PATIENCE) {
                Ok(more) => self.unread.push_str(&more),
                Err(_) => panic!("no {text:?} in {:?}", self.unread),
            }
        }
    }

    /// As when its window is closed.
    #[expect(unsafe_code, reason = "rustix has no TIOCVHANGUP")]
    pub fn hang_up(&self) {
        let slave =
            pty::ioctl_tiocgptpeer(&self.master, OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        // SAFETY: this request takes no argument.
        unsafe { ioctl::ioctl(slave, ioctl::NoArg::<TIOCVHANGUP>::new()) }.unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        termios::tcsetwinsize(
            &self.master,
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        )
        .unwrap();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
