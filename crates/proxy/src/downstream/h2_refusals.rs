//! Notices the HTTP/2 requests that h2 refuses by itself.
//!
//! It answers an oversized head with a 431, resets a malformed stream, and hands over no request. Its
//! only sign of that is a diagnostic event, so this listens for those, at no cost to any other request.

use super::hello::ConnectionRefusal;
use egress_policy::{Limit, Reason};
use egress_sys::diagnostics::Listener;
use std::{cell::RefCell, fmt::Debug};
use tracing::{Event, Level, Metadata, field::Field};
use tracing_subscriber::{Layer, Registry, filter::filter_fn, layer::Context};

const SOURCES: [&str; 3] = ["h2::codec::framed_read", "h2::proto::streams::recv", "h2::server"];
const OVERSIZE: &str = "stream error REQUEST_HEADER_FIELDS_TOO_LARGE";
const MALFORMED: [&str; 2] = ["stream error PROTOCOL_ERROR", "malformed headers"];
/// curl ends its upload short when an error is answered early. That request has a record of its own.
const ENDED_SHORT: &str = "content-length underflow";

thread_local! {
    /// `None` while the thread does other work, such as reading an origin's frames.
    static REFUSED: RefCell<Option<Vec<ConnectionRefusal>>> = const { RefCell::new(None) };
}

struct Collector;

/// Runs `work`, and also returns what h2 refused meanwhile.
pub(super) fn during<T>(work: impl FnOnce() -> T) -> (T, Vec<ConnectionRefusal>) {
    REFUSED.set(Some(Vec::new()));
    (work(), REFUSED.take().unwrap_or_default())
}

/// The proxy's process must be started with this.
pub fn listener() -> Listener {
    let is_wanted = |metadata: &Metadata| {
        // The event for each frame that comes in has a second field.
        let is_message = metadata.is_event() && metadata.fields().len() == 1;
        is_message && *metadata.level() == Level::DEBUG && SOURCES.contains(&metadata.target())
    };
    Collector.with_filter(filter_fn(is_wanted).with_max_level_hint(Level::DEBUG)).boxed()
}

impl Layer<Registry> for Collector {
    fn on_event(&self, event: &Event, _: Context<Registry>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            let refusal = match format!("{value:?}") {
                text if text.starts_with(OVERSIZE) => ConnectionRefusal::Over(Limit::Head),
                text if text.contains(ENDED_SHORT) => return,
                text if MALFORMED.iter().any(|mark| text.starts_with(mark)) => {
                    Reason::ProtocolNotAllowed.into()
                }
                _ => return,
            };
            REFUSED.with_borrow_mut(|refused| refused.as_mut().map(|all| all.push(refusal)));
        });
    }
}
