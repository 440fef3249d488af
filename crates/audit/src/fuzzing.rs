//! What must hold of this module's parsers, for the fuzz targets.

use crate::{
    batch::{Batch, parse_row},
    held::Held,
    ledger::rows_in,
};
use std::time::Instant;

/// A journal as a proxy that has been taken over could fill it, and a file of counters that is damaged.
pub fn frames(bytes: &[u8]) {
    let (mut batch, now) = (Batch::default(), Instant::now());
    batch.take_in(bytes, now);
    batch.hold_repeats();
    assert!(Held::replay(batch.held.changes()).snapshot() == batch.held.snapshot());
    batch.settle(.., now);
    batch.release_repeats(true, now);
    for (name, _) in batch.counts.keys().filter_map(|row| parse_row(row)) {
        // It becomes the name of a file.
        assert!(name.is_none_or(|name| !name.as_str().contains('/')));
    }
    rows_in(bytes).for_each(|(flow, _)| assert!(flow.to_string().is_ascii()));
}
