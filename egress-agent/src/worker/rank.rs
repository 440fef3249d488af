//! How a process comes to be the worker's user, or root of a user namespace.
//!
//! The sandbox's mounts and network belong to the host's namespace, so such a root can change neither.

use super::{Rank, SUBORDINATE_IDS};
use crate::sys::{self, Ids};
use anyhow::{Context, Result};
use nix::{
    sched::{self, CloneFlags},
    sys::{signal, wait},
};
use rustix::{
    process::{Gid, Uid},
    thread::{self, CapabilitySet},
};
use std::{
    fs::{self, File},
    io,
};

pub struct Descent {
    user: Ids,
    rank: Rank,
    namespace: Option<File>,
}

impl Descent {
    /// Call it before the seccomp filter is in place.
    pub fn prepare(user: Ids, rank: Rank) -> Result<Self> {
        let map = |own: u32| match rank {
            Rank::Daemon { first_id } => format!("0 {own} 1\n1 {first_id} {SUBORDINATE_IDS}\n"),
            _ => format!("0 {own} 1\n"),
        };
        let namespace = (rank != Rank::User)
            .then(|| user_namespace(&map(user.uid), &map(user.gid)))
            .transpose();
        let namespace = namespace
            .context("cannot make a user namespace; check the sysctl user.max_user_namespaces")?;
        Ok(Self { user, rank, namespace })
    }

    /// It does not allocate.
    pub fn take(&self) -> io::Result<()> {
        let Some(namespace) = &self.namespace else { return sys::become_user(self.user) };
        thread::set_thread_groups(&[])?;
        sched::setns(namespace, CloneFlags::CLONE_NEWUSER)?;
        thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        // Containers need their set-ID programs. The host's have no effect here, since root has no ID.
        if self.rank == Rank::Root {
            thread::set_no_new_privs(true)?;
            // In a workspace that is stored as root's, file capabilities would be real ones.
            thread::remove_capability_from_bounding_set(CapabilitySet::SETFCAP)?;
        }
        Ok(())
    }
}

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
