//! Small pieces of the operating system that every layer uses.

mod channel;
mod privileges;
mod process;

pub use channel::{Channel, take};
pub use privileges::{Ids, become_user};
pub use process::{Helper, close_inherited_descriptors, spawn_detached};

use anyhow::{Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};
use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read},
    os::fd::BorrowedFd,
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// A process's variables. They may hold keys, so this is never printed.
#[derive(Default, Serialize, Deserialize)]
pub struct Environment(pub Vec<(OsString, OsString)>);

impl Environment {
    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.0.iter().find(|(key, _)| key == name.as_ref()).map(|(_, value)| value.as_os_str())
    }
}

/// Waits until one of `descriptors` can be read or has closed, and tells which.
pub fn wait_readable<const N: usize>(
    descriptors: [BorrowedFd; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    wait_for(descriptors.map(|fd| (fd, PollFlags::IN)), timeout)
}

/// The same, with the events to wait for on each. A close always counts.
pub fn wait_for<const N: usize>(
    descriptors: [(BorrowedFd, PollFlags); N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut polled = descriptors.map(|(fd, events)| PollFd::from_borrowed_fd(fd, events));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, timeout.as_ref()))?;
    Ok(polled.map(|fd| !fd.revents().is_empty()))
}

/// A text file that a person saved, without its byte order mark.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= max_bytes,
        "it is larger than the limit of {} KiB",
        max_bytes >> 10
    );
    let text =
        String::from_utf8(bytes).map_err(|_| anyhow!("it is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

pub fn random<const BYTES: usize>() -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

pub fn random_hex<const BYTES: usize>() -> io::Result<String> {
    Ok(random::<BYTES>()?.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// A panic aborts the process, so no lock is ever found poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
