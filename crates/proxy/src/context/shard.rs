//! One sandbox on one shard.

use super::RequestContext;
use crate::{
    sandbox::{Sandbox, SandboxConfig},
    upstream::Pool,
};
use slab::Slab;
use std::{
    cell::RefCell,
    rc::{Rc, Weak},
    sync::Arc,
};

pub struct Shard {
    pub sandbox: Arc<Sandbox>,
    pub open_requests: RefCell<Slab<Weak<RequestContext>>>,
    generation: RefCell<Rc<Generation>>,
}

/// Terms, and the connections that were dialled under them.
pub struct Generation {
    pub config: Arc<SandboxConfig>,
    pub pool: Rc<Pool>,
}

impl Shard {
    pub fn new(sandbox: Arc<Sandbox>) -> Rc<Self> {
        let generation = Generation::new(sandbox.config.load_full()).into();
        Rc::new(Self { sandbox, open_requests: RefCell::default(), generation })
    }

    pub fn open(&self) -> Vec<Rc<RequestContext>> {
        self.open_requests.borrow().iter().filter_map(|(_, context)| context.upgrade()).collect()
    }

    /// What is in force now. If that has changed, the open requests are judged again first.
    pub fn generation(&self) -> Rc<Generation> {
        let (config, mut generation) = (self.sandbox.config.load(), self.generation.borrow_mut());
        if !Arc::ptr_eq(&config, &generation.config) {
            *generation = Generation::new(config.clone());
            self.open().iter().for_each(|context| context.review(&config));
        }
        generation.clone()
    }
}

impl Generation {
    fn new(config: Arc<SandboxConfig>) -> Rc<Self> {
        Rc::new(Self { pool: Pool::new(config.dialler.clone()), config })
    }
}
