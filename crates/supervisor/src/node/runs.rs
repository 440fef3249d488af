//! The runs that have joined a node.

use super::{
    Node,
    control::Caller,
    owners::OwnerCall,
    requests::{Event, Waiting},
};
use crate::{pki::CaSet, proxy::SandboxParams, state::owner_socket};
use anyhow::{Result, ensure};
use egress_config::PolicyFlags;
use egress_ipc::ca::CaId;
use egress_kernel::{Cgroup, Links, NetNs};
use egress_policy::SandboxName;
use egress_sys as sys;
use jiff::Timestamp;
use std::os::unix::{fs::chown, net::UnixListener};

pub struct Run {
    pub name: SandboxName,
    pub terms: Joined,
    /// It is here once the run has had its answer. The run leaves by closing it.
    pub connection: Option<Caller>,
    /// Its owner calls here.
    pub listener: UnixListener,
    pub calls: Vec<OwnerCall>,
    _links: Links,
}

/// What a run brings along.
pub struct Joined {
    pub policy: PolicyFlags,
    pub salt: String,
    pub ca: Option<CaId>,
    pub owner: u32,
}

impl Joined {
    pub fn params<'a>(
        &'a self,
        id: u32,
        name: &'a SandboxName,
        cas: &'a CaSet,
    ) -> SandboxParams<'a> {
        let ca = cas.signer(self.ca.as_ref(), Timestamp::now());
        SandboxParams {
            id,
            name,
            flags: &self.policy,
            salt: &self.salt,
            is_explicit: false,
            is_container: false,
            ca,
            decisions: None,
        }
    }
}

impl Node {
    /// Returns the sandbox's ID.
    pub fn join(
        &mut self,
        name: SandboxName,
        terms: Joined,
        cgroup: &Cgroup,
        network: &NetNs,
    ) -> Result<u32> {
        ensure!(
            !self.enforcer.attachments.contains_key(&name),
            "a sandbox called {name} is attached; pass another --name"
        );
        self.check_applicable(&terms.policy, None)?;
        let id = self.free_id()?;
        // The run may have renewed it just now.
        if terms.ca.as_ref() != Some(&self.cas.current.id) {
            self.read_cas()?;
        }
        let served = self.resolved.sandbox(terms.params(id, &name, &self.cas), None)?;
        let listener = sys::listen_for_root(&owner_socket(&name))?;
        chown(owner_socket(&name), Some(terms.owner), None)?;
        match self.proxy.put_alone(served, &mut self.enforcer.programs, cgroup, network) {
            Ok(links) => self.runs.insert(
                id,
                Run { name, terms, connection: None, listener, calls: Vec::new(), _links: links },
            ),
            Err(error) => return self.leave(id).and(Err(error)),
        };
        // It has some if it had joined an earlier agent.
        self.restore_decisions(id).map(|()| id)
    }

    pub fn leave(&mut self, id: u32) -> Result<()> {
        self.proxy.remove(id)?;
        if let Some(Run { name, connection: Some(caller), .. }) = self.runs.remove(&id) {
            self.waiting.push(Waiting { sandbox: name, caller, event: Event::Left });
        }
        self.enforcer.programs.set_ports(&self.proxy.ports())
    }
}
