//! One sandbox, as one of its threads knows it.

use super::RequestContext;
use crate::sandbox::{Sandbox, SandboxConfig};
use slab::Slab;
use std::{
    cell::RefCell,
    rc::{Rc, Weak},
    sync::Arc,
};

pub struct Shard {
    pub sandbox: Arc<Sandbox>,
    pub(super) requests: RefCell<Slab<Weak<RequestContext>>>,
    /// The config by which the open requests were last judged.
    applied: RefCell<Arc<SandboxConfig>>,
}

impl Shard {
    pub fn new(sandbox: Arc<Sandbox>) -> Rc<Self> {
        let applied = RefCell::new(sandbox.config.load_full());
        Rc::new(Self { sandbox, requests: RefCell::default(), applied })
    }

    pub fn open_requests(&self) -> Vec<Rc<RequestContext>> {
        self.requests.borrow().iter().filter_map(|(_, request)| request.upgrade()).collect()
    }

    /// Returns the config that is in force. If that has changed, the open requests are judged again first.
    pub fn config(&self) -> Arc<SandboxConfig> {
        let current = self.sandbox.config.load_full();
        if !Arc::ptr_eq(&current, &self.applied.borrow()) {
            self.applied.replace(current.clone());
            for request in self.open_requests() {
                request.review(&current);
            }
        }
        current
    }
}
