//! Small pieces of the operating system that every layer uses.

mod channel;
pub mod diagnostics;
mod environment;
mod files;
mod heap;
mod hierarchy;
pub mod jail;
mod paths;
mod privileges;
mod process;
#[cfg(feature = "tokio")]
mod reactor;
mod removal;
pub mod seccomp;
mod secret_text;
mod shared_memory;
mod size;
mod socket;
mod wait;
mod wiped;

pub use channel::{Channel, take};
pub use diagnostics::warn;
pub use environment::{DEFAULT_SEARCH_PATH, Environment};
pub use files::{
    UNFINISHED_ENDING, allow_many_files, if_found, path_of, read_text, read_text_or_stream,
    write_atomically, write_public,
};
pub use heap::{Account, Metered};
pub use hierarchy::Hierarchy;
pub use paths::{normalize, trace};
pub use privileges::{Ids, as_user, become_user, forbid_dumps, leave_root};
pub use process::{Helper, namespace_of, output, restore_default_action, run_as, spawn_detached};
#[cfg(feature = "tokio")]
pub use reactor::{register_readable, runtime};
pub use removal::remove_tree;
pub use secret_text::SecretText;
pub use shared_memory::SharedMemory;
pub use size::Size;
pub use socket::{
    dropped_messages, listen_for_root, namespace_cookie, own_addresses, peer_has_ended,
    peer_has_group, set_low_water,
};
pub use wait::{EventFd, poll, wait_any_readable, wait_for, wait_readable};
pub use wiped::WipedBuffer;

use anyhow::{Result, anyhow};
use std::{
    io,
    sync::{Mutex, MutexGuard, PoisonError},
};

/// For work that moves its thread to another namespace.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|_| Err(anyhow!("a thread panicked")))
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

/// A release build aborts on a panic, so poisoning is ignored.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
