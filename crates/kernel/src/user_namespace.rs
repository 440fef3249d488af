//! Making user namespaces, and mounting in those of others.

use anyhow::Result;
use egress_sys::{self as sys, Ids};
use nix::{
    sched::{self, CloneFlags},
    sys::{signal, wait},
};
use rustix::{
    io::Errno,
    mount::MountFlags,
    thread::{LinkNameSpaceType, move_into_link_name_space},
};
use std::{
    ffi::CString,
    fs::{self, File},
    io,
    os::fd::{AsFd, OwnedFd},
};

const STACK_BYTES: usize = 64 << 10;

/// A new file system, as root of a user namespace would mount it there.
pub struct MountInNamespace {
    pub user_namespace: File,
    pub mount_namespace: File,
    pub owner: Ids,
    pub place: OwnedFd,
    pub source: CString,
    pub kind: CString,
    pub flags: MountFlags,
    pub options: CString,
}

impl MountInNamespace {
    #[expect(unsafe_code, reason = "only a process of one thread can enter a user namespace")]
    pub fn make(&self) -> io::Result<()> {
        let mut stack = vec![0; STACK_BYTES];
        let work = Box::new(|| {
            let outcome = sys::as_user(self.owner, || self.enter_and_mount());
            outcome.err().map_or(0, |errno| errno.raw_os_error() as isize)
        });
        // SAFETY: the child has its own copy of memory, makes only system calls, and needs little stack.
        let child =
            unsafe { sched::clone(work, &mut stack, CloneFlags::empty(), Some(libc::SIGCHLD)) }?;
        match wait::waitpid(child, None)? {
            wait::WaitStatus::Exited(_, 0) => Ok(()),
            wait::WaitStatus::Exited(_, errno) => Err(io::Error::from_raw_os_error(errno)),
            _ => Err(Errno::IO.into()),
        }
    }

    fn enter_and_mount(&self) -> rustix::io::Result<()> {
        move_into_link_name_space(self.mount_namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
        move_into_link_name_space(self.user_namespace.as_fd(), Some(LinkNameSpaceType::User))?;
        rustix::process::fchdir(&self.place)?;
        rustix::mount::mount(&*self.source, c".", &*self.kind, self.flags, &*self.options)
    }
}

/// One exists only while a process holds it.
#[expect(unsafe_code, reason = "a process cannot make a user namespace without entering it")]
pub fn user_namespace(uid_map: &str, gid_map: &str) -> Result<File> {
    let mut stack = vec![0; STACK_BYTES];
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
