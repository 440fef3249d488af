//! Starts helpers: this same executable in one of its roles, or the operator's own programs.

#![expect(unsafe_code, reason = "neither std nor rustix has clone3 or close_range")]

use crate::{Ids, diagnostics};
use anyhow::{Result, anyhow, ensure};
use rustix::process::{Signal, WaitId, WaitIdOptions};
use std::{
    ffi::{CStr, CString},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::{fs::MetadataExt, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    ptr,
};

/// Still this very program after the file has been replaced or removed.
const OWN_EXECUTABLE: &CStr = c"/proc/self/exe";

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A child that is killed and reaped when this is dropped. It reads as readable once it has ended.
pub struct Helper {
    pidfd: OwnedFd,
    pid: u32,
}

/// Starts a helper that may outlive this process, in a session of its own.
///
/// Like every helper it is `egress internal ROLE`, with `channel` as its input and no variable but
/// `EGRESS_LOG`.
pub fn spawn_detached(role: &str, channel: OwnedFd) -> io::Result<Child> {
    let mut command = Command::new(OWN_EXECUTABLE.to_string_lossy().as_ref());
    command
        .arg0("egress")
        .args(["internal", role])
        .env_clear()
        .envs(diagnostics::filter().map(|filter| (diagnostics::VARIABLE, filter)))
        .stdin(channel)
        .stdout(Stdio::null());
    let prepare = || rustix::process::setsid().map_err(Into::into).and(close_others_on_exec());
    // SAFETY: the closure makes only async-signal-safe system calls.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Has `command` start in a session of its own, with no signal blocked, and as `user` if there is one.
pub fn run_as(command: &mut Command, user: Option<Ids>) -> &mut Command {
    let prepare = move || {
        rustix::process::setsid()?;
        nix::sys::signal::SigSet::empty().thread_set_mask()?;
        user.map_or(Ok(()), crate::become_user)
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) }
}

impl Helper {
    pub fn spawn(role: &str, channel: OwnedFd) -> io::Result<Self> {
        Self::clone_and_exec(role, channel, 0, 0)
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Says how it ended, as in "was killed by SIGKILL". Returns `None` while it runs.
    pub fn describe_exit(&self) -> Option<String> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), options).ok()??;
        Some(match status.terminating_signal().map(nix::sys::signal::Signal::try_from) {
            Some(Ok(signal)) => format!("was killed by {signal}"),
            Some(Err(_)) => "was killed by a signal".into(),
            None => format!("exited with status {}", status.exit_status()?),
        })
    }

    pub fn spawn_in(role: &str, channel: OwnedFd, cgroup: BorrowedFd) -> io::Result<Self> {
        Self::clone_and_exec(role, channel, CLONE_INTO_CGROUP, cgroup.as_raw_fd() as u64)
    }

    /// Starts the helper as process 1 of a new PID namespace, in `cgroup` from its first instant.
    /// Moving it there afterwards would wait out an RCU grace period.
    pub fn spawn_as_init(role: &str, channel: OwnedFd, cgroup: BorrowedFd) -> io::Result<Self> {
        let flags = libc::CLONE_NEWPID as u64 | CLONE_INTO_CGROUP;
        Self::clone_and_exec(role, channel, flags, cgroup.as_raw_fd() as u64)
    }

    fn clone_and_exec(role: &str, channel: OwnedFd, flags: u64, cgroup: u64) -> io::Result<Self> {
        let role = CString::new(role)?;
        let arguments = [c"egress".as_ptr(), c"internal".as_ptr(), role.as_ptr(), ptr::null()];
        let log = diagnostics::filter().map(|filter| format!("{}={filter}", diagnostics::VARIABLE));
        let log = log.map(CString::new).transpose()?;
        let environment = [log.as_deref().map_or(ptr::null(), CStr::as_ptr), ptr::null()];
        let mut pidfd: libc::c_int = -1;
        // SAFETY: the structure is integers only, and zero leaves each feature off.
        let mut request: libc::clone_args = unsafe { std::mem::zeroed() };
        request.flags = flags | libc::CLONE_PIDFD as u64;
        request.pidfd = &raw mut pidfd as u64;
        request.exit_signal = libc::SIGCHLD as u64;
        request.cgroup = cgroup;
        // SAFETY: without CLONE_VM this is a fork. The child makes only async-signal-safe calls, on
        // memory prepared above, and never returns. In the parent the kernel has filled in `pidfd`.
        unsafe {
            match libc::syscall(libc::SYS_clone3, &raw mut request, size_of_val(&request)) {
                -1 => Err(io::Error::last_os_error()),
                0 => {
                    libc::dup2(channel.as_raw_fd(), libc::STDIN_FILENO);
                    if close_others_on_exec().is_ok() {
                        libc::execve(
                            OWN_EXECUTABLE.as_ptr(),
                            arguments.as_ptr(),
                            environment.as_ptr(),
                        );
                    }
                    libc::_exit(127)
                }
                pid => Ok(Self { pidfd: OwnedFd::from_raw_fd(pidfd), pid: pid as u32 }),
            }
        }
    }
}

impl AsFd for Helper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        // Either call fails only if the child is gone already.
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| {
            rustix::process::waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED)
        });
    }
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

/// Identifies the namespace of this `kind` that `process` is in. `None` if it has ended.
pub fn namespace_of(process: impl std::fmt::Display, kind: &str) -> Option<u64> {
    std::fs::metadata(format!("/proc/{process}/ns/{kind}")).ok().map(|found| found.ino())
}

/// Keeps every descriptor but the standard streams from the next program. The caller of egress may
/// have left some open.
fn close_others_on_exec() -> io::Result<()> {
    // SAFETY: this only sets a flag, so each descriptor stays valid for its owner.
    match unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Undoes what Rust's runtime has set up for `signal`, such as ignoring SIGPIPE.
pub fn restore_default_action(signal: nix::sys::signal::Signal) -> nix::Result<()> {
    // SAFETY: the default action runs no code in this process.
    unsafe { nix::sys::signal::signal(signal, nix::sys::signal::SigHandler::SigDfl) }.map(drop)
}
