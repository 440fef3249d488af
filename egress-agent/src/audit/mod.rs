//! The audit log: the proxy commits records to shared memory, and the supervisor appends them.

mod log;
mod record;
mod ring;

pub use self::log::Log;
pub use record::{Actor, Kind, Record};
pub use ring::{Drain, Ring};

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::Result;
use std::{
    borrow::Cow,
    sync::{Arc, Mutex},
};

/// Cuts a path that a worker made long, so that a record has a bounded size.
const MAX_TEXT_BYTES: usize = 2048;

/// Turns one sandbox's records into lines with no secret in them.
#[derive(Clone)]
pub struct Format {
    /// `None` for what concerns the whole node.
    sandbox: Option<String>,
    secrets: AhoCorasick,
}

/// The proxy's end of the log, for one sandbox.
pub struct Audit {
    format: Format,
    writer: Arc<Writer>,
}

pub struct Writer {
    ring: Ring,
    /// Holding it makes this thread the ring's one writer.
    line: Mutex<Vec<u8>>,
}

impl Format {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let secrets = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .ascii_case_insensitive(true)
            .build(secrets)?;
        Ok(Self { sandbox: None, secrets })
    }

    pub fn named(&self, sandbox: &str) -> Self {
        Self { sandbox: Some(sandbox.into()), secrets: self.secrets.clone() }
    }

    pub fn write(&self, record: &Record, line: &mut Vec<u8>) {
        record.write_line(
            jiff::Timestamp::now(),
            self.sandbox.as_deref(),
            |text| self.clean(text),
            line,
        );
    }

    fn clean<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let cut = |text: &str| text.floor_char_boundary(MAX_TEXT_BYTES);
        if !self.secrets.is_match(text) {
            return text[..cut(text)].into();
        }
        let mut clean =
            self.secrets.replace_all(text, &vec!["[secret]"; self.secrets.patterns_len()]);
        clean.truncate(cut(&clean));
        clean.into()
    }
}

impl Writer {
    pub fn new(ring: Ring) -> Arc<Self> {
        Arc::new(Self { ring, line: Mutex::default() })
    }
}

impl Audit {
    pub fn new(format: Format, writer: Arc<Writer>) -> Self {
        Self { format, writer }
    }

    /// Waits while the log is behind, which holds up the requests that would add to it.
    pub fn record(&self, record: &Record) {
        let mut line = crate::sys::lock(&self.writer.line);
        line.clear();
        self.format.write(record, &mut line);
        self.writer.ring.push(&line, record.denied.is_some());
    }

    /// While this is false, nothing may be forwarded, because it would go unrecorded.
    pub fn is_working(&self) -> bool {
        !self.writer.ring.is_stalled()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_holds_no_secret_and_nothing_that_a_terminal_would_act_on() {
        let path = format!("/SK-real/\"\n\u{1b}[2J\u{7f}\u{9b}\u{202e}é😀{}", "a".repeat(5000));
        let record = Record { path: Some(&path), ..Record::new(Kind::Http) };
        let mut line = Vec::new();
        Format::new(["sk-real"]).unwrap().named("job").write(&record, &mut line);
        assert_eq!(line.pop(), Some(b'\n'));
        assert!(line.iter().all(|byte| (b' '..=b'~').contains(byte)));
        let parsed: serde_json::Value = serde_json::from_slice(&line).unwrap();
        assert_eq!(parsed["path"], path.replace("SK-real", "[secret]")[..MAX_TEXT_BYTES]);
        assert_eq!(parsed.as_object().unwrap().len(), 5, "{parsed}");
    }
}
