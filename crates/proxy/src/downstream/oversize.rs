//! Notices the HTTP/2 heads that h2 refuses by itself for their size.
//!
//! It answers them with a 431 and hands over no request. Its only sign of that is a diagnostic
//! event, so this listens for that one, at no cost to any other request.

use anyhow::Result;
use std::{cell::Cell, fmt::Debug};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::Field,
    level_filters::LevelFilter,
    span::{Attributes, Id, Record},
};

const SOURCE: &str = "h2::proto::streams::recv";
const MARK: &str = "REQUEST_HEADER_FIELDS_TOO_LARGE";

thread_local! {
    static REFUSED: Cell<u64> = const { Cell::new(0) };
}

struct Counter;

/// Call it once in a process.
pub fn start_counting() -> Result<()> {
    Ok(tracing::subscriber::set_global_default(Counter)?)
}

/// Runs `work`, and also returns how many heads h2 refused meanwhile.
pub fn count_during<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let before = REFUSED.get();
    let outcome = work();
    (outcome, REFUSED.get() - before)
}

impl Subscriber for Counter {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() == Level::DEBUG && metadata.target() == SOURCE
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::DEBUG)
    }

    fn event(&self, event: &Event) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            if format!("{value:?}").contains(MARK) {
                REFUSED.set(REFUSED.get() + 1);
            }
        });
    }

    // No span is enabled, so the rest is never called.
    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
