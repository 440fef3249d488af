//! A worker's calls for a socket that its seccomp filter has stopped.

#![expect(unsafe_code, reason = "seccompiler has no user notifications")]

use crate::audit::Protocol;
use libc::c_int;
use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

/// Reads as readable when a worker waits to hear that it cannot have a socket.
pub struct SocketRequests(OwnedFd);

pub struct RefusedSocket {
    /// Of the calling thread, as the host numbers it.
    pub pid: u32,
    pub protocol: Protocol,
}

impl SocketRequests {
    pub fn new(listener: OwnedFd) -> Self {
        Self(listener)
    }

    /// Tells `record` of the waiting call, and then fails it. The answer is never anything else.
    pub fn refuse(&self, record: impl FnOnce(RefusedSocket)) -> io::Result<()> {
        let listener = self.0.as_raw_fd();
        // SAFETY: the structure is integers only, and the kernel wants it zeroed.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request fills in exactly that structure.
        nix::errno::Errno::result(unsafe {
            libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call)
        })?;
        let (protocol, errno) = match call.data.args[0] as c_int {
            libc::AF_INET | libc::AF_INET6 | libc::AF_PACKET => (Protocol::Raw, libc::EPERM),
            _ => (Protocol::Other, libc::EAFNOSUPPORT),
        };
        record(RefusedSocket { pid: call.pid, protocol });
        let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: -errno, flags: 0 };
        // SAFETY: this request reads exactly that structure.
        nix::errno::Errno::result(unsafe {
            libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer)
        })?;
        Ok(())
    }
}

impl AsFd for SocketRequests {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
