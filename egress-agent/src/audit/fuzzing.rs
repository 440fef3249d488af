//! See [`crate::fuzzing`].

use super::{Frame, Repeats, ledger::rows_in, store::parse_row};
use std::time::Instant;

/// The ring as a proxy that has been taken over could fill it, and a file of counters that is damaged.
pub fn frames(bytes: &[u8]) {
    let (mut repeats, now, mut log) = (Repeats::default(), Instant::now(), Vec::new());
    for frame in Frame::all_in(bytes) {
        let name = parse_row(frame.row).and_then(|(sandbox, _)| sandbox);
        // It becomes the name of a file.
        assert!(name.is_none_or(|name| !name.as_str().contains('/')));
        repeats.add(frame.line, frame.counts.attempts(), now, &mut log);
    }
    repeats.end(now, &mut log);
    rows_in(bytes).for_each(|(flow, _)| assert!(flow.to_string().is_ascii()));
}
