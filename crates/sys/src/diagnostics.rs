//! What egress says on standard error: its messages, and with `EGRESS_LOG` each step that it takes.

use std::{
    ffi::OsStr,
    fmt::Display,
    io::{self, Write},
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};
use tracing::Metadata;
use tracing_subscriber::{
    Layer, Registry,
    filter::{Targets, filter_fn},
    fmt,
    layer::SubscriberExt,
};

pub const VARIABLE: &str = "EGRESS_LOG";

/// The variable's value, if diagnostics are on. Every helper is started with it.
static FILTER: OnceLock<String> = OnceLock::new();
static ADDS_TIME: AtomicBool = AtomicBool::new(false);

pub type Listener = Box<dyn Layer<Registry> + Send + Sync>;

/// Turns diagnostics on if `filter` asks for any. `listener` hears the events that it filters for in any case.
///
/// Without either, nothing is installed, and each event costs one comparison.
pub fn start(filter: Option<&OsStr>, listener: Option<Listener>) {
    let filter = filter
        .map(OsStr::to_string_lossy)
        .filter(|filter| !filter.is_empty() && FILTER.get().is_none());
    let printer = filter.and_then(|filter| match filter.parse() {
        Ok(targets) => {
            FILTER.get_or_init(|| filter.into());
            Some(printer(targets))
        }
        Err(error) => {
            warn(format_args!("${VARIABLE} is ignored: {error}; set it to `debug`"));
            None
        }
    });
    let layers: Vec<_> = printer.into_iter().chain(listener).collect();
    if !layers.is_empty() {
        // It fails only if there is one already.
        let _ = tracing::subscriber::set_global_default(Registry::default().with(layers));
    }
}

/// Has each message start with the time, for a file that has no other record of it.
pub fn add_time_to_messages() {
    ADDS_TIME.store(true, Relaxed);
}

/// Prints a message. Unlike `eprintln!`, it does not end the process when nobody reads.
pub fn warn(text: impl Display) {
    let time = if ADDS_TIME.load(Relaxed) {
        format!("{:.3} ", jiff::Timestamp::now())
    } else {
        String::new()
    };
    let _ = io::stderr().write_all(format!("{time}egress: {text}\n").as_bytes());
}

pub(crate) fn filter() -> Option<&'static str> {
    FILTER.get().map(String::as_str)
}

/// Libraries are never heard, since they print headers and names that may hold a key.
fn printer(targets: Targets) -> Listener {
    let is_wanted = move |event: &Metadata| {
        event.target().starts_with("egress") && targets.would_enable(event.target(), event.level())
    };
    fmt::layer()
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .with_filter(filter_fn(is_wanted))
        .boxed()
}
