//! User namespaces that no process is in yet.

use anyhow::Result;
use nix::{
    sched::{self, CloneFlags},
    sys::{signal, wait},
};
use std::fs::{self, File};

/// One exists only while a process holds it.
#[expect(unsafe_code, reason = "a process cannot make a user namespace without entering it")]
pub fn user_namespace(uid_map: &str, gid_map: &str) -> Result<File> {
    let mut stack = vec![0; 64 << 10];
    let wait_to_be_killed = Box::new(|| {
        loop {
            nix::unistd::pause()
        }
    });
    // SAFETY: the child has its own copy of memory, and makes one system call that needs little stack.
    let holder = unsafe {
        sched::clone(wait_to_be_killed, &mut stack, CloneFlags::CLONE_NEWUSER, Some(libc::SIGCHLD))
    }?;
    let mapping = fs::write(format!("/proc/{holder}/uid_map"), uid_map)
        .and_then(|()| fs::write(format!("/proc/{holder}/gid_map"), gid_map))
        .and_then(|()| File::open(format!("/proc/{holder}/ns/user")));
    signal::kill(holder, signal::SIGKILL)?;
    wait::waitpid(holder, None)?;
    Ok(mapping?)
}
