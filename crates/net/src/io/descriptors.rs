//! Shares out the process's file descriptors among its sandboxes.

use egress_policy::Limit;
use std::sync::{
    Arc,
    atomic::{AtomicIsize, Ordering::Relaxed},
};

/// A sandbox may hold this many times what is still free. One alone gets four fifths, and each
/// further one that floods leaves a fifth of the rest.
const MAX_TIMES_FREE: isize = 4;
/// For what the process opens for itself.
const RESERVED: isize = 128;

/// One sandbox's.
pub struct Descriptors {
    free: Arc<AtomicIsize>,
    held: AtomicIsize,
}

/// They are counted until this is dropped.
pub struct Held(Arc<Descriptors>, isize);

impl Descriptors {
    /// The first, for a process that may have `limit` files open.
    pub fn new(limit: u64) -> Arc<Self> {
        let free = limit.min(u32::MAX.into()) as isize - RESERVED;
        Arc::new(Self { free: Arc::new(free.into()), held: 0.into() })
    }

    /// Another sandbox's.
    pub fn neighbour(&self) -> Arc<Self> {
        Arc::new(Self { free: self.free.clone(), held: 0.into() })
    }

    pub fn take(self: &Arc<Self>) -> Result<Held, Limit> {
        if self.held.load(Relaxed) < MAX_TIMES_FREE * self.free.load(Relaxed) {
            Ok(self.count(1))
        } else {
            Err(Limit::Descriptors)
        }
    }

    /// For those that are not the worker's to multiply.
    pub fn count(self: &Arc<Self>, number: usize) -> Held {
        self.add(number as isize);
        Held(self.clone(), number as isize)
    }

    fn add(&self, number: isize) {
        self.held.fetch_add(number, Relaxed);
        self.free.fetch_sub(number, Relaxed);
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.add(-self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_that_floods_leaves_some_for_the_next() {
        let first = Descriptors::new(10_000 + RESERVED as u64);
        let flood = |own: Arc<Descriptors>| Vec::from_iter(std::iter::from_fn(|| own.take().ok()));
        let floods = [(); 3].map(|()| flood(first.neighbour()));
        assert_eq!(floods.each_ref().map(Vec::len), [8000, 1600, 320]);
        drop(floods);
        assert_eq!(flood(first).len(), 8000);
    }
}
