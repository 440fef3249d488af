//! Small pieces of the operating system that every layer uses.

mod channel;
mod heap;
mod privileges;
mod process;
mod secret_text;
mod socket;
mod wiped;

pub use channel::{Channel, take};
pub use heap::{Account, Metered};
pub use privileges::{Ids, become_user, forbid_dumps, leave_root};
pub use process::{Helper, close_inherited_descriptors, run_as, spawn_detached};
pub use secret_text::SecretText;
pub use socket::{dropped_messages, namespace_cookie, set_low_water};
pub use wiped::WipedBuffer;

use anyhow::{Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};
use std::{
    ffi::{OsStr, OsString},
    fs::{File, Permissions},
    io::{self, Read, Write},
    os::{
        fd::BorrowedFd,
        unix::{
            fs::{MetadataExt, PermissionsExt},
            net::UnixListener,
        },
    },
    path::Path,
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use zeroize::{Zeroize, Zeroizing};

/// Of a file that [`write_atomically`] has not yet put in its place.
pub const UNFINISHED_ENDING: &str = ".egress-unfinished";
pub const DEFAULT_SEARCH_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A process's variables. They may hold keys, so this is never printed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Environment(pub Vec<(OsString, OsString)>);

impl Environment {
    pub fn own() -> Self {
        Self(std::env::vars_os().collect())
    }

    /// These variables, and those of `fallback` for the names that they lack.
    pub fn or(&self, fallback: &Self) -> Self {
        Self([self.0.as_slice(), &fallback.0].concat())
    }

    /// An empty variable counts as unset, which is how CI systems pass on a missing secret.
    pub fn is_set(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| !value.is_empty())
    }

    /// Of two with one name, the first counts.
    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.0.iter().find(|(key, _)| key == name.as_ref()).map(|(_, value)| value.as_os_str())
    }
}

impl Drop for Environment {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|(_, value)| value.into_encoded_bytes().zeroize());
    }
}

/// Identifies the namespace of this `kind` that `process` is in. `None` if it has ended.
pub fn namespace_of(process: impl std::fmt::Display, kind: &str) -> Option<u64> {
    std::fs::metadata(format!("/proc/{process}/ns/{kind}")).ok().map(|found| found.ino())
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
    poll(&mut polled, timeout)?;
    Ok(polled.map(|fd| !fd.revents().is_empty()))
}

/// The same, for a number of descriptors that varies.
pub fn wait_any_readable(
    descriptors: &[BorrowedFd],
    timeout: Option<Duration>,
) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> = descriptors.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    poll(&mut polled, timeout)?;
    Ok(polled.iter().map(|fd| !fd.revents().is_empty()).collect())
}

fn poll(descriptors: &mut [PollFd], timeout: Option<Duration>) -> io::Result<()> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    Ok(rustix::io::retry_on_intr(|| rustix::event::poll(descriptors, timeout.as_ref()))
        .map(drop)?)
}

/// For work that moves its thread to another namespace.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|_| Err(anyhow!("a thread panicked")))
}

/// The caller holds a lock on the name, so a socket that is there is a dead process's.
pub fn listen_for_root(path: &Path) -> Result<UnixListener> {
    use rustix::{fs::Mode, net};
    let _ = std::fs::remove_file(path);
    let listen = || {
        let socket = net::socket_with(
            net::AddressFamily::UNIX,
            net::SocketType::STREAM,
            net::SocketFlags::CLOEXEC,
            None,
        )?;
        // The file gets this mode from its first instant.
        rustix::fs::fchmod(&socket, Mode::from_raw_mode(0o600))?;
        net::bind(&socket, &net::SocketAddrUnix::new(path)?)?;
        net::listen(&socket, 4096).map(|()| socket.into())
    };
    listen().map_err(|error| anyhow!("cannot listen on {}: {error}", path.display()))
}

pub fn allow_many_files() -> io::Result<()> {
    let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    files.current = files.maximum;
    Ok(rustix::process::setrlimit(rustix::process::Resource::Nofile, files)?)
}

/// A text file that a person saved, without its byte order mark.
pub fn read_text(path: &Path, max_bytes: u64) -> Result<String> {
    let file = File::open(path)?;
    // With room for all of it, no copy of a key is left behind as the buffer grows.
    let room = file.metadata()?.len().min(max_bytes) as usize + 1;
    let mut bytes = Zeroizing::new(Vec::with_capacity(room));
    file.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= max_bytes,
        "it is larger than the limit of {} KiB",
        max_bytes >> 10
    );
    let text =
        str::from_utf8(&bytes).map_err(|_| anyhow!("it is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').unwrap_or(text).into())
}

/// Whole or not at all, with its final mode from the first byte, and never through a symlink.
pub fn write_atomically(path: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut file = tempfile::Builder::new()
        .suffix(UNFINISHED_ENDING)
        .permissions(Permissions::from_mode(mode))
        .tempfile_in(directory)?;
    file.write_all(contents)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(directory)?.sync_all()
}

/// What another program prints. If it fails, what it says is the error.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| anyhow!("cannot run {program}: {error}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Unlike `eprintln!`, it does not end the process when nobody reads.
pub fn warn(text: impl std::fmt::Display) {
    let _ = io::Write::write_all(&mut io::stderr(), format!("egress: {text}\n").as_bytes());
}

pub fn random<const BYTES: usize>() -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

pub fn random_hex<const BYTES: usize>() -> io::Result<String> {
    Ok(hex(&random::<BYTES>()?))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A panic aborts the process, so no lock is ever found poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
