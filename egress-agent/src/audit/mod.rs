//! The audit log and the counters: the proxy commits records to shared memory, and the supervisor
//! stores them.

mod directory;
mod flow;
mod frame;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod ledger;
mod log;
mod logged;
mod reader;
mod record;
mod repeats;
mod ring;
mod store;

pub use self::log::{LOG_NAME, Log};
pub use directory::Directory;
pub use flow::{Counts, Flow, Protocol, Verdict};
pub use ledger::{LEDGERS_NAME, Ledgers, Rows, SANDBOX_ENDING, read_all_rows, read_rows};
pub use logged::Logged;
pub use reader::Reader;
pub use record::{Actor, Kind, Record};
pub use ring::{Drain, Ring};
pub use store::Store;

use self::{frame::Frame, repeats::Repeats, ring::Turn};
use crate::policy::Host;
use arc_swap::ArcSwap;
use egress_scan::Scanner;
use std::{borrow::Cow, cell::RefCell, sync::Arc};

/// Cuts a path that a worker made long, so that a record has a bounded size.
const MAX_TEXT_BYTES: usize = 2048;

const REDACTED: &str = "[secret]";

/// Knows the node's secrets as they are now.
pub type SharedScanner = Arc<ArcSwap<Scanner>>;

/// Turns one sandbox's records into lines with no secret in them.
#[derive(Clone)]
pub struct Format {
    /// `None` for what concerns the whole node.
    sandbox: Option<String>,
    secrets: SharedScanner,
}

/// The proxy's end of the log, for one sandbox.
pub struct Audit {
    format: Format,
    ring: Arc<Ring>,
    turn: Turn,
}

thread_local! {
    static FRAME: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

impl Format {
    pub fn new(secrets: SharedScanner) -> Self {
        Self { sandbox: None, secrets }
    }

    pub fn named(&self, sandbox: &str) -> Self {
        Self { sandbox: Some(sandbox.into()), secrets: self.secrets.clone() }
    }

    /// Appends its [`Frame`].
    pub fn write(&self, record: &Record, out: &mut Vec<u8>) {
        self.write_frame(record, true, out);
    }

    fn write_frame(&self, record: &Record, has_line: bool, out: &mut Vec<u8>) {
        let (secrets, sandbox) = (self.secrets.load(), self.sandbox.as_deref());
        let host = record.host.map(|host| match host {
            Host::Name(name) => clean(name.as_str(), &secrets),
            Host::Ip(_) => host.to_string().into(),
        });
        let row = |out: &mut Vec<u8>| {
            if let Some(flow) = record.flow(host.as_deref()) {
                out.extend_from_slice(sandbox.unwrap_or_default().as_bytes());
                out.push(b' ');
                flow.write(out);
            }
        };
        let line = |out: &mut Vec<u8>| {
            if has_line {
                let now = jiff::Timestamp::now();
                record.write_line(now, sandbox, host.as_deref(), |text| clean(text, &secrets), out);
            }
        };
        Frame::write(out, record.verdict(), record.counts, row, line);
    }
}

fn clean<'t>(text: &'t str, secrets: &Scanner) -> Cow<'t, str> {
    let mut clean = Cow::Borrowed(text);
    for found in secrets.matches(text.as_bytes()).into_iter().rev() {
        // A match is ASCII, so it starts and ends between characters.
        clean.to_mut().replace_range(found, REDACTED);
    }
    match clean {
        _ if clean.contains('.') && !clean.contains('/') && secrets.finds_in_name(&clean) => {
            REDACTED.into()
        }
        _ if clean.len() > MAX_TEXT_BYTES => {
            clean[..clean.floor_char_boundary(MAX_TEXT_BYTES)].to_owned().into()
        }
        clean => clean,
    }
}

impl Audit {
    pub fn new(format: Format, ring: Arc<Ring>) -> Self {
        Self { format, ring, turn: Turn::default() }
    }

    /// Waits while the log is behind, which holds up the requests that would add to it.
    pub fn record(&self, record: &Record) {
        self.commit(record, true);
    }

    /// Adds to the counters alone, for a flow that is still open.
    pub fn count(&self, record: &Record) {
        self.commit(record, false);
    }

    fn commit(&self, record: &Record, has_line: bool) {
        FRAME.with_borrow_mut(|frame| {
            frame.clear();
            self.format.write_frame(record, has_line, frame);
            self.ring.push(frame, record.denied.is_some(), &self.turn);
        });
    }

    pub fn sandbox(&self) -> &str {
        self.format.sandbox.as_deref().unwrap_or_default()
    }

    /// While this is false, nothing may be forwarded, because it would go unrecorded.
    pub fn is_working(&self) -> bool {
        !self.ring.is_stalled()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_holds_no_secret_and_nothing_that_a_terminal_would_act_on() {
        let path =
            format!("/SK-real%2dkey/\"\n\u{1b}[2J\u{7f}\u{9b}\u{202e}é😀{}", "a".repeat(5000));
        let record = Record { path: Some(&path), ..Record::default() };
        let mut frame = Vec::new();
        Format::new(Arc::new(ArcSwap::from_pointee(Scanner::new(["sk-real-key"]))))
            .named("job")
            .write(&record, &mut frame);
        let mut line = Frame::all_in(&frame).next().unwrap().line.to_vec();
        assert_eq!(line.pop(), Some(b'\n'));
        assert!(line.iter().all(|byte| (b' '..=b'~').contains(byte)));
        let parsed: serde_json::Value = serde_json::from_slice(&line).unwrap();
        assert_eq!(parsed["path"], path.replace("SK-real%2dkey", "[secret]")[..MAX_TEXT_BYTES]);
        assert_eq!(parsed.as_object().unwrap().len(), 5, "{parsed}");
    }
}
