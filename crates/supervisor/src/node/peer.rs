//! Who is at the other end of a socket, by the kernel's word.

use super::{Node, Scope};
use crate::{enforce::seals, state::account};
use anyhow::{Result, ensure};
use egress_api::{ApiError, Code};
use egress_sys as sys;
use rustix::net::sockopt;
use std::{os::unix::net::UnixStream, path::PathBuf};

/// A caller that is in no sandbox.
pub struct Peer {
    pub uid: u32,
    /// It is in the group whose members may read.
    pub is_reader: bool,
}

impl Node {
    /// Fails for a caller that is in a sandbox, or may be.
    pub fn identify(&self, socket: &UnixStream) -> Result<Peer, ApiError> {
        let peer = self.peer_of(socket).map_err(|error| {
            Code::Forbidden.because(format_args!("cannot tell who is calling: {error:#}"))
        })?;
        peer.ok_or_else(|| Code::Forbidden.because("this process is in a sandbox, or not on the host's network, and may not control egress"))
    }

    pub(super) fn cgroup_of(&self, socket: &UnixStream) -> Result<PathBuf> {
        let pid = sockopt::socket_peercred(socket)?.pid;
        let cgroup = self.enforcer.hierarchy.directory_of(pid.as_raw_nonzero())?;
        ensure!(!sys::peer_has_ended(socket), "the process that connected has ended");
        Ok(cgroup)
    }

    fn peer_of(&self, socket: &UnixStream) -> Result<Option<Peer>> {
        // The accepted socket is in the caller's network namespace. Each run has its own, and so has
        // whatever is behind an interface.
        if sys::namespace_cookie(socket)? != self.enforcer.namespace() {
            return Ok(None);
        }
        let peer = sockopt::socket_peercred(socket)?;
        let cgroup = self.cgroup_of(socket)?;
        let is_confined = match self.scope {
            Scope::Host => self.enforcer.holds(&cgroup),
            Scope::Private => seals::in_force().any(|(_, targets)| targets.holds(&cgroup)),
        };
        let is_reader = account::readers()
            .is_some_and(|gid| peer.gid.as_raw() == gid || sys::peer_has_group(socket, gid));
        Ok((!is_confined).then_some(Peer { uid: peer.uid.as_raw(), is_reader }))
    }
}
