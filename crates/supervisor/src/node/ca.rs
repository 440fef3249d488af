//! Which CA signs for each sandbox, and the files that make workers trust it.

use super::Node;
use crate::{
    pki::{CaSet, trust},
    state::directory::StateDir,
};
use anyhow::Result;
use jiff::Timestamp;

impl Node {
    pub fn read_cas(&mut self) -> Result<()> {
        let cas = CaSet::load(&StateDir::open(&self.locations.state_dir)?)?;
        if cas != self.cas {
            let before = std::mem::replace(&mut self.cas, cas);
            // No sandbox is signed for by one that its files lack.
            self.publish_trust().inspect_err(|_| self.cas = before)?;
            self.proxy.ca_expiry = self.cas.current.expiry();
            self.proxy.recorder.event(None, "ca-changed");
        }
        self.assign_cas()
    }

    /// Another process has changed them, or one comes to be renewed or expires.
    pub fn follow_cas(&mut self) -> Result<()> {
        let changed = self.locations.state_dir.metadata()?.modified()?;
        if self.cas_read == Some(changed) && !self.cas.is_due(Timestamp::now()) {
            return self.assign_cas();
        }
        self.read_cas().map(|()| self.cas_read = Some(changed))
    }

    pub fn assign_cas(&mut self) -> Result<()> {
        let attached = self.enforcer.attachments.values().map(|one| (one.id, &one.ca));
        let joined = self.runs.iter().map(|(id, run)| (*id, &run.terms.ca));
        for (id, first) in attached.chain(joined) {
            let ca = self.cas.signer(first.as_ref(), Timestamp::now());
            if let Some(stale) = self.proxy.sandboxes().get(&id).filter(|one| one.setup.ca != *ca) {
                let mut served = stale.clone();
                served.setup.ca = ca.clone();
                self.proxy.put(served)?;
            }
        }
        Ok(())
    }

    pub fn publish_trust(&self) -> Result<()> {
        let cas = Vec::from_iter(self.cas.all().into_iter().map(|ca| ca.certificate.as_str()));
        trust::publish(&self.roots, &cas)
    }
}
