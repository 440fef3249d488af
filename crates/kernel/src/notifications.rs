//! The system calls that a job's seccomp filter has stopped, and the answers to them.

#![expect(unsafe_code, reason = "seccompiler has no user notifications")]

use crate::seccomp;
use egress_common::Protocol;
use libc::{c_int, c_long};
use rustix::{fs::OFlags, io::Errno};
use serde::{Deserialize, Serialize};
use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

const SET_FLAGS: libc::Ioctl = 0x4008_2104;
const SYNC_WAKE_UP: libc::c_ulong = 1;

/// Reads as readable when a call waits for its answer, and closes when the job has no process left.
pub struct Notifications(OwnedFd);

pub struct Notification {
    id: u64,
    /// The calling thread, as the host numbers it.
    pub thread: u32,
    pub call: Call,
}

#[derive(Serialize, Deserialize)]
pub struct RefusedSocket {
    /// The calling thread, as the host numbers it.
    pub pid: u32,
    pub process: String,
    is_raw: bool,
}

pub enum Call {
    Socket { is_raw: bool },
    File(FileCall),
}

/// A call that could change a file or a directory, or reach a socket in one.
#[derive(Clone, Copy)]
pub enum FileCall {
    Open {
        path: PathArgument,
        flags: OFlags,
        mode: u32,
    },
    /// Its flags are in the caller's memory.
    OpenHow {
        path: PathArgument,
        how: u64,
    },
    Name {
        path: PathArgument,
        call: Naming,
    },
    Remove {
        path: PathArgument,
        is_directory: bool,
    },
    BindMount {
        source: PathArgument,
    },
    NewMount(NewMount),
    SetAttribute(SetAttribute),
    Bind {
        address: u64,
        length: u32,
    },
    Connect {
        address: u64,
        length: u32,
    },
    EnterLandlock {
        ruleset: c_int,
    },
}

/// A `mount` that has options. Its texts are addresses in the caller's memory.
#[derive(Clone, Copy)]
pub struct NewMount {
    pub source: u64,
    pub target: PathArgument,
    pub kind: u64,
    pub flags: u64,
    pub options: u64,
}

/// A call that sets an extended attribute. Its name and value are addresses in the caller's memory.
#[derive(Clone, Copy)]
pub struct SetAttribute {
    pub file: FileArgument,
    pub name: u64,
    pub value: u64,
    pub length: u64,
    pub flags: u32,
}

#[derive(Clone, Copy)]
pub enum FileArgument {
    Descriptor(c_int),
    Path { path: PathArgument, follows: bool },
}

/// What a call does at a name, if it returns no file and so can be made for the caller.
#[derive(Clone, Copy)]
pub enum Naming {
    Directory { mode: u32 },
    Node { mode: u32, device: u32 },
    Symlink { target: u64 },
    Truncate { length: u64 },
    Link { from: PathArgument, follows: bool },
    Rename { from: PathArgument, flags: u32 },
}

/// A path as a call names it: a descriptor of the caller's, and an address in its memory.
#[derive(Clone, Copy)]
pub struct PathArgument {
    pub directory: c_int,
    pub address: u64,
}

pub enum Answer {
    /// The kernel carries the call out.
    Continue,
    /// It has been carried out for the caller.
    Done,
    /// The same, and it returns this file.
    Opened {
        file: OwnedFd,
        closes_on_exec: bool,
    },
    Fail(Errno),
}

impl RefusedSocket {
    /// Call it while the thread still waits, and so has its name.
    pub fn by(pid: u32, is_raw: bool) -> Self {
        let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        Self { pid, process: String::from_utf8_lossy(name.trim_ascii_end()).into(), is_raw }
    }

    pub fn protocol(&self) -> Protocol {
        if self.is_raw { Protocol::Raw } else { Protocol::Other }
    }

    pub fn answer(&self) -> Answer {
        Answer::Fail(if self.is_raw { Errno::PERM } else { Errno::AFNOSUPPORT })
    }
}

impl Notifications {
    pub fn new(listener: OwnedFd) -> Self {
        // This hands the caller's CPU straight over, which takes a sixth of the time. Before
        // Linux 6.6 it fails, and the answers are the same.
        // SAFETY: this request takes an integer.
        unsafe { libc::ioctl(listener.as_raw_fd(), SET_FLAGS, SYNC_WAKE_UP) };
        Self(listener)
    }

    /// It fails if the caller has been killed or interrupted meanwhile.
    pub fn receive(&self) -> io::Result<Notification> {
        // SAFETY: the structure is integers only, and the kernel wants it zeroed.
        let mut raw: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: this request fills in exactly that structure.
        nix::errno::Errno::result(unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut raw)
        })?;
        let call = decode(raw.data.nr.into(), raw.data.args);
        Ok(Notification { id: raw.id, thread: raw.pid, call })
    }

    /// Once it is not, another thread may have the caller's ID.
    pub fn is_waiting(&self, Notification { id, .. }: &Notification) -> bool {
        // SAFETY: this request reads exactly that integer.
        unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const *id) == 0
        }
    }

    /// A caller that has been killed needs no answer, so a failure is ignored.
    pub fn answer(&self, Notification { id, .. }: Notification, answer: Answer) {
        let mut response = libc::seccomp_notif_resp { id, val: 0, error: 0, flags: 0 };
        match answer {
            Answer::Continue => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Answer::Done => {}
            Answer::Fail(errno) => response.error = -errno.raw_os_error(),
            Answer::Opened { file, closes_on_exec } => match self.give(id, &file, closes_on_exec) {
                Ok(()) => return,
                Err(errno) => response.error = -(errno as c_int),
            },
        }
        // SAFETY: this request reads exactly that structure.
        unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response)
        };
    }

    fn give(&self, id: u64, file: &OwnedFd, closes_on_exec: bool) -> nix::Result<()> {
        let request = libc::seccomp_notif_addfd {
            id,
            flags: libc::SECCOMP_ADDFD_FLAG_SEND as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: 0,
            newfd_flags: if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this request reads exactly that structure.
        nix::errno::Errno::result(unsafe {
            libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request)
        })
        .map(drop)
    }
}

impl AsFd for Notifications {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// `seccomp` stops no other calls than these.
fn decode(number: c_long, [a, b, c, d, e, f]: [u64; 6]) -> Call {
    use {FileCall::*, Naming::*};
    let name = |path, call| Name { path, call };
    let at = |directory: u64, address| PathArgument { directory: directory as c_int, address };
    let here = |address| PathArgument { directory: libc::AT_FDCWD, address };
    let open = |path, flags: u64, mode: u64| Open {
        path,
        flags: OFlags::from_bits_retain(flags as u32),
        mode: mode as u32,
    };
    let set_attribute = |file| {
        SetAttribute(self::SetAttribute { file, name: b, value: c, length: d, flags: e as u32 })
    };
    let has = |flags: u64, flag: c_int| flags as c_int & flag != 0;
    Call::File(match number {
        libc::SYS_openat => open(at(a, b), c, d),
        libc::SYS_openat2 => OpenHow { path: at(a, b), how: c },
        libc::SYS_bind => Bind { address: b, length: c as u32 },
        libc::SYS_connect => Connect { address: b, length: c as u32 },
        libc::SYS_mount if d & libc::MS_BIND != 0 => BindMount { source: here(a) },
        libc::SYS_mount => {
            NewMount(self::NewMount { source: a, target: here(b), kind: c, flags: d, options: e })
        }
        libc::SYS_fsetxattr => set_attribute(FileArgument::Descriptor(a as c_int)),
        libc::SYS_setxattr | libc::SYS_lsetxattr => set_attribute(FileArgument::Path {
            path: here(a),
            follows: number == libc::SYS_setxattr,
        }),
        libc::SYS_open_tree | seccomp::SYS_OPEN_TREE_ATTR => BindMount { source: at(a, b) },
        libc::SYS_truncate => name(here(a), Truncate { length: b }),
        libc::SYS_sendto => Connect { address: e, length: f as u32 },
        libc::SYS_landlock_restrict_self => EnterLandlock { ruleset: a as c_int },
        libc::SYS_mkdirat => name(at(a, b), Directory { mode: c as u32 }),
        libc::SYS_mknodat => name(at(a, b), Node { mode: c as u32, device: d as u32 }),
        libc::SYS_symlinkat => name(at(b, c), Symlink { target: a }),
        libc::SYS_linkat => {
            name(at(c, d), Link { from: at(a, b), follows: has(e, libc::AT_SYMLINK_FOLLOW) })
        }
        libc::SYS_renameat => name(at(c, d), Rename { from: at(a, b), flags: 0 }),
        libc::SYS_renameat2 => name(at(c, d), Rename { from: at(a, b), flags: e as u32 }),
        libc::SYS_unlinkat => Remove { path: at(a, b), is_directory: has(c, libc::AT_REMOVEDIR) },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open => open(here(a), b, c),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_creat => {
            open(here(a), (libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC) as u64, b)
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_mkdir => name(here(a), Directory { mode: b as u32 }),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_mknod => name(here(a), Node { mode: b as u32, device: c as u32 }),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_symlink => name(here(b), Symlink { target: a }),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_link => name(here(b), Link { from: here(a), follows: false }),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rename => name(here(b), Rename { from: here(a), flags: 0 }),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_unlink | libc::SYS_rmdir => {
            Remove { path: here(a), is_directory: number == libc::SYS_rmdir }
        }
        _ => {
            let is_raw = matches!(a as c_int, libc::AF_INET | libc::AF_INET6 | libc::AF_PACKET);
            return Call::Socket { is_raw };
        }
    })
}
