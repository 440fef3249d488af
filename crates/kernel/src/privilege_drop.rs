//! How a process comes to be the worker's user, or root of a user namespace.
//!
//! The sandbox's mounts and network belong to the host's namespace, so such a root can change neither.

use crate::user_namespace;
use anyhow::{Context, Result};
use egress_sys::{self as sys, Ids};
use nix::{
    sched::{self, CloneFlags},
    sys::signal::SigSet,
};
use rustix::{
    fs::{Mode, OFlags},
    process::{Gid, Uid},
    thread,
};
use serde::{Deserialize, Serialize};
use std::{
    fs::File,
    io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{Child, Command},
};

pub struct PrivilegeDrop {
    user: Ids,
    user_mode: UserMode,
    namespace: Option<File>,
    /// The `tasks` files of the cgroups of v1 that hold the limits.
    cgroups: Vec<OwnedFd>,
}

impl PrivilegeDrop {
    /// Call it before the seccomp filter is in place.
    pub fn prepare(user: Ids, user_mode: UserMode, cgroups: Vec<OwnedFd>) -> Result<Self> {
        let map = |own: u32| match user_mode {
            UserMode::Daemon { first_id } => format!("0 {own} 1\n1 {first_id} {SUBORDINATE_IDS}\n"),
            _ => format!("0 {own} 1\n"),
        };
        let namespace = (user_mode != UserMode::User)
            .then(|| user_namespace(&map(user.uid), &map(user.gid)))
            .transpose();
        let namespace = namespace
            .context("cannot make a user namespace; check the sysctl user.max_user_namespaces")?;
        Ok(Self { user, user_mode, namespace, cgroups })
    }

    /// Starts `command` as the worker, in the foreground of `terminal` if there is one.
    #[expect(unsafe_code, reason = "the change of user belongs between fork and exec")]
    pub fn spawn(
        self,
        command: &mut Command,
        terminal: Option<OwnedFd>,
        umask: Mode,
    ) -> io::Result<Child> {
        let prepare = move || {
            if let Some(terminal) = &terminal {
                rustix::termios::tcsetpgrp(terminal, rustix::process::getpid())?;
            }
            rustix::process::umask(umask);
            self.take()?;
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: the closure makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(prepare) }.spawn()
    }

    /// It does not allocate.
    fn take(&self) -> io::Result<()> {
        self.cgroups.iter().try_for_each(|tasks| rustix::io::write(tasks, b"0").map(drop))?;
        // When memory runs out, the kernel is to pick the job and not egress. Once root has set
        // this, no process of the job can lower it.
        let score = rustix::fs::open(
            c"/proc/self/oom_score_adj",
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        rustix::io::write(score, b"1000")?;
        let Some(namespace) = &self.namespace else { return sys::become_user(self.user) };
        thread::set_thread_groups(&[])?;
        sched::setns(namespace, CloneFlags::CLONE_NEWUSER)?;
        thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        // Containers need their set-ID programs. The host's have no effect here, since root has no ID.
        if self.user_mode == UserMode::Root {
            thread::set_no_new_privs(true)?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum UserMode {
    User,
    /// Root of a user namespace that has no other ID.
    Root,
    /// Docker's. Its namespace has [`SUBORDINATE_IDS`] more, from this one of the host's on.
    Daemon {
        first_id: u32,
    },
}

pub const SUBORDINATE_IDS: u32 = 65536;
