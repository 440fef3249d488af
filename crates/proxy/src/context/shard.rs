//! One sandbox on one lane.

use super::Entry;
use crate::{
    sandbox::{Sandbox, Terms},
    upstream::Pool,
};
use slab::Slab;
use std::{
    cell::RefCell,
    rc::{Rc, Weak},
    sync::Arc,
};

pub struct Tenant {
    pub sandbox: Arc<Sandbox>,
    pub open_requests: RefCell<Slab<Weak<Entry>>>,
    outfit: RefCell<Rc<Outfit>>,
}

/// Terms, and the connections that were dialled under them.
pub struct Outfit {
    pub terms: Arc<Terms>,
    pub pool: Rc<Pool>,
}

impl Tenant {
    pub fn new(sandbox: Arc<Sandbox>) -> Rc<Self> {
        let outfit = Outfit::new(sandbox.terms.load_full()).into();
        Rc::new(Self { sandbox, open_requests: RefCell::default(), outfit })
    }

    pub fn open(&self) -> Vec<Rc<Entry>> {
        self.open_requests.borrow().iter().filter_map(|(_, entry)| entry.upgrade()).collect()
    }

    /// What is in force now. If that has changed, the open requests are judged again first.
    pub fn outfit(&self) -> Rc<Outfit> {
        let (terms, mut outfit) = (self.sandbox.terms.load(), self.outfit.borrow_mut());
        if !Arc::ptr_eq(&terms, &outfit.terms) {
            *outfit = Outfit::new(terms.clone());
            self.open().iter().for_each(|entry| entry.review(&terms));
        }
        outfit.clone()
    }
}

impl Outfit {
    fn new(terms: Arc<Terms>) -> Rc<Self> {
        Rc::new(Self { pool: Pool::new(terms.dialler.clone()), terms })
    }
}
