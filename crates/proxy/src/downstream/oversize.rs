//! Notices the HTTP/2 heads that h2 refuses by itself for their size.
//!
//! It answers them with a 431 and hands over no request. Its only sign of that is a diagnostic
//! event, so this listens for that one, at no cost to any other request.

use egress_sys::diagnostics::Listener;
use std::{cell::Cell, fmt::Debug};
use tracing::{Event, Level, Metadata, field::Field};
use tracing_subscriber::{Layer, Registry, filter::filter_fn, layer::Context};

const SOURCE: &str = "h2::proto::streams::recv";
const MARK: &str = "REQUEST_HEADER_FIELDS_TOO_LARGE";

thread_local! {
    static REFUSED: Cell<u64> = const { Cell::new(0) };
}

struct Counter;

/// Runs `work`, and also returns how many heads h2 refused meanwhile.
pub fn count_during<T>(work: impl FnOnce() -> T) -> (T, u64) {
    let before = REFUSED.get();
    let outcome = work();
    (outcome, REFUSED.get() - before)
}

/// The proxy's process must be started with this.
pub fn listener() -> Listener {
    let is_wanted = |metadata: &Metadata| {
        metadata.is_event() && *metadata.level() == Level::DEBUG && metadata.target() == SOURCE
    };
    Counter.with_filter(filter_fn(is_wanted).with_max_level_hint(Level::DEBUG)).boxed()
}

impl Layer<Registry> for Counter {
    fn on_event(&self, event: &Event, _: Context<Registry>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            if format!("{value:?}").contains(MARK) {
                REFUSED.set(REFUSED.get() + 1);
            }
        });
    }
}
