//! The audit log and the counters: the proxy commits records to a journal that it has mapped, and
//! the supervisor stores them.

#![forbid(unsafe_code)]

mod archive;
mod batch;
mod checkpoint;
mod directory;
mod flow;
mod frame;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod held;
mod journal;
mod journals;
mod ledger;
mod line;
mod log;
mod memory;
mod reader;
mod record;
mod repeats;
mod ring;
mod row;
mod selection;
mod store;
mod thinning;

pub use self::log::LOG_NAME;
pub use archive::ROTATION_NAME;
pub use flow::{Counts, Flow, Inference, Protocol, Verdict};
pub use frame::Ticket;
pub use journals::{JOURNAL_PREFIX, Journals};
pub use ledger::{LEDGERS_NAME, Rows, SANDBOX_ENDING, read_all_rows, read_rows};
pub use line::LogLine;
pub use reader::Reader;
pub use record::{Actor, EventSubject, Kind, ModelUse, Record};
pub use ring::{Drain, Ring};
pub use row::{FlowRow, Row, rows};
pub use selection::{Cursor, Position, Selection};
pub use store::{RECORDS_LOST, Store};
pub use thinning::RECORDS_DROPPED;

use self::{
    frame::{Frame, Standing},
    ring::{Priority, Turn},
};
use arc_swap::ArcSwap;
use egress_policy::Host;
use egress_scan::Scanner;
use std::{
    borrow::Cow,
    cell::{Cell, RefCell},
    sync::Arc,
};

/// Cuts a path that a worker made long, so that a record has a bounded size.
const MAX_TEXT_BYTES: usize = 2048;

const REDACTED: &str = "[secret]";

/// The error of a request whose end nobody was left to record.
const INTERRUPTED: &str = "interrupted";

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

/// The log cannot be written, so nothing may leave.
pub struct Stalled;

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

    /// Makes a worker's or an origin's text fit for a diagnostic: no secret, and no control character.
    pub fn redact(&self, text: &str) -> String {
        clean(text, &self.secrets.load()).escape_default().to_string()
    }

    /// Appends its [`Frame`].
    pub fn write(&self, record: &Record, out: &mut Vec<u8>) {
        self.write_final(record, None, out);
    }

    fn write_final(&self, record: &Record, ticket: Option<Ticket>, out: &mut Vec<u8>) {
        let standing = if record.denied.is_some() { Standing::Denied } else { Standing::Passed };
        self.write_frame(record, standing, ticket, true, out);
    }

    fn write_provisional(&self, record: Record, ticket: Ticket, out: &mut Vec<u8>) {
        let record = Record { error: Some(INTERRUPTED), duration: None, ..record };
        self.write_frame(&record, Standing::Provisional, Some(ticket), true, out);
    }

    fn write_frame(
        &self,
        record: &Record,
        standing: Standing,
        ticket: Option<Ticket>,
        has_line: bool,
        out: &mut Vec<u8>,
    ) {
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
        Frame::write(out, standing, ticket, record.counts, row, line);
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
        self.end(None, record);
    }

    /// Call it before anything of a request leaves. Unless [`Self::end`] follows with the ticket that
    /// this fills in, `record` is logged as interrupted, whichever processes are killed.
    pub fn begin(&self, ticket: &Cell<Option<Ticket>>, record: Record) -> Result<(), Stalled> {
        if self.ring.is_stalled() {
            return Err(Stalled);
        }
        let own = ticket.get().unwrap_or_else(|| self.ring.new_ticket());
        if !self.commit(Priority::Normal, |out| self.format.write_provisional(record, own, out)) {
            return Err(Stalled);
        }
        ticket.set(Some(own));
        // Whoever adopts a journal stalls it before reading it. So either that reader finds this
        // frame, or the stall shows here.
        if self.ring.is_stalled() { Err(Stalled) } else { Ok(()) }
    }

    /// Adds `done` to the counters, and has `record` replace the one that would be logged if the
    /// request were interrupted. During a stall it does neither, and returns false.
    pub fn update(&self, ticket: Ticket, done: Counts, record: Record) -> bool {
        !self.ring.is_stalled()
            && self.commit(Priority::Normal, |out| {
                let counted = Record { counts: done, ..record };
                self.format.write_frame(&counted, Standing::Passed, None, false, out);
                self.format.write_provisional(record, ticket, out);
            })
    }

    /// A request that has no ticket was never forwarded.
    pub fn end(&self, ticket: Option<Ticket>, record: &Record) {
        let priority = match (ticket, record.denied) {
            (Some(_), _) => Priority::Ending,
            (None, None) => Priority::Normal,
            (None, Some(_)) => Priority::Denial,
        };
        if !self.commit(priority, |out| self.format.write_final(record, ticket, out)) {
            self.ring.count_lost();
        }
    }

    pub fn redact(&self, text: &str) -> String {
        self.format.redact(text)
    }

    pub fn sandbox(&self) -> &str {
        self.format.sandbox.as_deref().unwrap_or_default()
    }

    fn commit(&self, priority: Priority, write: impl FnOnce(&mut Vec<u8>)) -> bool {
        FRAME.with_borrow_mut(|frames| {
            frames.clear();
            write(frames);
            self.ring.push(frames, priority, &self.turn)
        })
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
