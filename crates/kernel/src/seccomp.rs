//! Filters of system calls, and those that a worker may not make.

#![expect(unsafe_code, reason = "seccompiler has no user notifications")]

use anyhow::{Context, Result};
use egress_sys::seccomp::{Call, case, compile, load};
use libc::{c_int, c_long};
use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

const SYS_FCHMODAT2: c_long = 452;
const SYS_SETXATTRAT: c_long = 463;
pub(crate) const SYS_OPEN_TREE_ATTR: c_long = 467;
const SOCK_TYPE_MASK: u64 = 0xf;
const SOCK_PACKET: c_int = 10;

/// Confines this process and all that it starts, and returns the descriptor for its [notifications](super::notifications).
///
/// `writes_as_another` is for a workspace whose files are stored under another user's ID, who may
/// be root. The worker must then have no way to leave a set-ID file or file capabilities there, not
/// even as root of a user namespace.
pub fn confine(writes_as_another: bool) -> Result<OwnedFd> {
    let install = || {
        let mut absent = absent_calls();
        if writes_as_another {
            // Programs fall back on `mount` and `setxattr`, which are stopped.
            absent.extend([libc::SYS_fsopen, SYS_SETXATTRAT].map(|call| (call, Vec::new())));
        }
        load(&compile(absent, SeccompAction::Errno(libc::ENOSYS as u32))?, 0)?;
        load(
            &compile(
                forbidden_calls(writes_as_another)?,
                SeccompAction::Errno(libc::EPERM as u32),
            )?,
            0,
        )?;
        // The kernel refuses a raw socket before any eBPF hook runs, so only this can record it.
        notify_of([socket_calls()?, file_calls(writes_as_another)?].concat())
    };
    install().context("cannot install the seccomp filter (egress needs CONFIG_SECCOMP_FILTER)")
}

/// For a Docker daemon and its containers, which need far more. They get no kind of socket that
/// could lead out of a network namespace, such as a VM's vsock.
pub fn confine_daemon() -> Result<OwnedFd> {
    let families =
        [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK, libc::AF_PACKET];
    let other = case(&families.map(|family| (0, SeccompCmpOp::Ne, family as u64)))?;
    load(&compile(absent_calls(), SeccompAction::Errno(libc::ENOSYS as u32))?, 0)?;
    load(
        &compile(
            vec![(libc::SYS_socket, vec![other])],
            SeccompAction::Errno(libc::EAFNOSUPPORT as u32),
        )?,
        0,
    )?;
    notify_of(file_calls(false)?)
}

/// Binds the calling thread by a Landlock ruleset that another process has made.
pub fn obey_landlock(ruleset: impl AsFd) -> rustix::io::Result<()> {
    // SAFETY: the call takes two integers.
    let result =
        unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_fd().as_raw_fd(), 0) };
    let result = nix::errno::Errno::result(result).map(drop);
    result.map_err(|errno| rustix::io::Errno::from_raw_os_error(errno as c_int))
}

fn notify_of(calls: Vec<Call>) -> Result<OwnedFd> {
    let mut program = compile(calls, SeccompAction::Trace(0))?;
    for step in program.iter_mut().filter(|step| step.k == libc::SECCOMP_RET_TRACE) {
        step.k = libc::SECCOMP_RET_USER_NOTIF;
    }
    // Without the second flag, a signal would have a call that was carried out start again.
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let listener = load(&program, flags)?;
    // SAFETY: with the first flag, the call returned a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(listener) })
}

/// Calls whose arguments seccomp cannot see. Programs fall back on older ones when these are missing.
fn absent_calls() -> Vec<Call> {
    // io_uring opens sockets of any family, and clone3 starts a child in another cgroup.
    [libc::SYS_io_uring_setup, libc::SYS_clone3].map(|call| (call, Vec::new())).into()
}

/// Every call that makes, moves, removes or opens for writing what a path names, or connects to it.
fn file_calls(writes_as_another: bool) -> Result<Vec<Call>> {
    let writes = |argument| {
        [libc::O_WRONLY, libc::O_RDWR, libc::O_CREAT, libc::O_TRUNC]
            .map(|flag| case(&[(argument, SeccompCmpOp::MaskedEq(flag as u64), flag as u64)]))
            .into_iter()
            .collect::<Result<_>>()
    };
    let has_address = case(&[(5, SeccompCmpOp::Ne, 0)])?;
    let mut calls = vec![(libc::SYS_openat, writes(2)?), (libc::SYS_sendto, vec![has_address])];
    let binds = (3, SeccompCmpOp::MaskedEq(libc::MS_BIND | libc::MS_REMOUNT), libc::MS_BIND);
    let mut mounts = vec![case(&[binds])?];
    if writes_as_another {
        let is_new = SeccompCmpOp::MaskedEq(libc::MS_BIND | libc::MS_REMOUNT);
        // No overlay and no FUSE can be mounted without options.
        mounts.push(SeccompRule::new(vec![
            SeccompCondition::new(3, SeccompCmpArgLen::Dword, is_new, 0)?,
            SeccompCondition::new(4, SeccompCmpArgLen::Qword, SeccompCmpOp::Ne, 0)?,
        ])?);
        let attributes = [libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr];
        calls.extend(attributes.map(|call| (call, Vec::new())));
    }
    calls.push((libc::SYS_mount, mounts));
    let always = [
        libc::SYS_open_tree,
        SYS_OPEN_TREE_ATTR,
        libc::SYS_bind,
        libc::SYS_connect,
        libc::SYS_landlock_restrict_self,
        libc::SYS_linkat,
        libc::SYS_mkdirat,
        libc::SYS_mknodat,
        libc::SYS_openat2,
        libc::SYS_renameat,
        libc::SYS_renameat2,
        libc::SYS_symlinkat,
        libc::SYS_truncate,
        libc::SYS_unlinkat,
    ];
    calls.extend(always.map(|call| (call, Vec::new())));
    // arm64 has only their successors, above.
    #[cfg(target_arch = "x86_64")]
    {
        calls.push((libc::SYS_open, writes(1)?));
        let older = [
            libc::SYS_creat,
            libc::SYS_link,
            libc::SYS_mkdir,
            libc::SYS_mknod,
            libc::SYS_rename,
            libc::SYS_rmdir,
            libc::SYS_symlink,
            libc::SYS_unlink,
        ];
        calls.extend(older.map(|call| (call, Vec::new())));
    }
    Ok(calls)
}

fn forbidden_calls(writes_as_another: bool) -> Result<Vec<Call>> {
    let typing =
        [libc::TIOCSTI, libc::TIOCLINUX].map(|request| case(&[(1, SeccompCmpOp::Eq, request)]));
    let mut calls = vec![(libc::SYS_ioctl, typing.into_iter().collect::<Result<_>>()?)];
    // No namespace separates the keyrings, which hold the user's Kerberos tickets and the like.
    calls.extend(
        [libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key].map(|call| (call, Vec::new())),
    );
    if !writes_as_another {
        return Ok(calls);
    }
    let has = |argument, bit: u32| (argument, SeccompCmpOp::MaskedEq(bit.into()), u64::from(bit));
    // Each with the place of its mode, and of the flags without which it ignores the mode.
    let with_mode = [
        (libc::SYS_fchmod, 1, None),
        (libc::SYS_fchmodat, 2, None),
        (SYS_FCHMODAT2, 2, None),
        (libc::SYS_mknodat, 2, None),
        (libc::SYS_openat, 3, Some(2)),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chmod, 1, None),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_creat, 1, None),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_mknod, 1, None),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_open, 2, Some(1)),
    ];
    for (call, mode, flags) in with_mode {
        let mut cases = Vec::new();
        for set_id in [libc::S_ISUID, libc::S_ISGID].map(|bit| has(mode, bit)) {
            match flags {
                None => cases.push(case(&[set_id])?),
                Some(flags) => {
                    for creates in [libc::O_CREAT, libc::O_TMPFILE] {
                        cases.push(case(&[set_id.clone(), has(flags, creates as u32)])?);
                    }
                }
            }
        }
        calls.push((call, cases));
    }
    Ok(calls)
}

fn socket_calls() -> Result<Vec<Call>> {
    let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
    let mut cases = vec![case(&families.map(|family| (0, SeccompCmpOp::Ne, family as u64)))?];
    for family in [libc::AF_INET, libc::AF_INET6] {
        for kind in [libc::SOCK_RAW, SOCK_PACKET] {
            let is_kind = (1, SeccompCmpOp::MaskedEq(SOCK_TYPE_MASK), kind as u64);
            cases.push(case(&[(0, SeccompCmpOp::Eq, family as u64), is_kind])?);
        }
    }
    Ok(vec![(libc::SYS_socket, cases.clone()), (libc::SYS_socketpair, cases)])
}
