//! Counts how many of something there are at present.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Its clones share one count.
#[derive(Clone, Default)]
pub struct Gauge(Arc<AtomicUsize>);

/// One of the things that a gauge counts, until this is dropped.
pub struct Counted(Gauge);

impl Gauge {
    pub fn count(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn add_one(&self) -> Counted {
        self.0.fetch_add(1, Relaxed);
        Counted(self.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
