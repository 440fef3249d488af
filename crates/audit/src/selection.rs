//! Reads the records that somebody has asked for, from the start or from where they left off.

use crate::{LogLine, Reader, Verdict, log::Place};
use egress_policy::{SandboxName, serde_as_text};
use jiff::{Timestamp, fmt::temporal::DateTimePrinter};
use memchr::memmem::Finder;
use std::{fmt, io, path::Path, str::FromStr};

pub struct Selection {
    pub reader: Reader,
    pub sandbox: Option<SandboxName>,
    pub only_denied: bool,
    /// In the form that records have, in which times sort as text.
    since: String,
    /// The record that its reader has had already.
    seen: Option<Place>,
    /// Counts the lines that were no record, such as one that a power cut tore.
    pub damaged: u64,
}

/// Names one record. Its time stands in for its place, once its file has been written anew.
#[derive(Clone, Copy)]
pub struct Cursor {
    place: Place,
    time: Timestamp,
}

/// Where a record was found.
#[derive(Clone, Copy)]
pub struct Position(Place);

impl Selection {
    pub fn new(state_dir: &Path) -> Self {
        Self {
            reader: Reader::new(state_dir),
            sandbox: None,
            only_denied: false,
            since: String::new(),
            seen: None,
            damaged: 0,
        }
    }

    pub fn start_at(&mut self, time: Timestamp) {
        self.since = DateTimePrinter::new().precision(Some(3)).timestamp_to_string(&time);
    }

    pub fn resume_after(&mut self, Cursor { place, time }: Cursor) -> io::Result<()> {
        self.reader.skip_to(place)?;
        let found = LogLine::parse(self.reader.peek()?).and_then(|record| record.time.parse().ok());
        if found == Some(time) {
            self.seen = Some(place);
        } else {
            self.reader.rewind();
            self.start_at(time);
        }
        Ok(())
    }

    /// Hands `each` the records that are new, with their lines.
    pub fn read(
        &mut self,
        mut each: impl FnMut(&LogLine, &[u8], Position) -> io::Result<()>,
    ) -> io::Result<()> {
        // Searching a line is far quicker than parsing it.
        let quoted = self.sandbox.iter().map(|name| format!("\"{name}\""));
        let words: Vec<_> = quoted.chain(self.only_denied.then(|| "deny\"".into())).collect();
        let words: Vec<_> = words.iter().map(Finder::new).collect();
        self.reader.read_with_places(|line, place| {
            if self.seen.take() == Some(place)
                || line.is_empty()
                || words.iter().any(|word| word.find(line).is_none())
            {
                return Ok(());
            }
            let Some(record) = LogLine::parse(line) else {
                self.damaged += 1;
                return Ok(());
            };
            let is_wanted =
                self.sandbox.as_ref().is_none_or(|name| record.sandbox == name.as_str())
                    && !(self.only_denied && record.verdict == Verdict::Allow)
                    && *record.time >= *self.since;
            if is_wanted { each(&record, line, Position(place)) } else { Ok(()) }
        })
    }
}

impl Position {
    pub fn cursor(self, record: &LogLine) -> Cursor {
        Cursor { place: self.0, time: record.time.parse().unwrap_or_default() }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}-{}", self.time.as_millisecond(), self.place.inode, self.place.offset)
    }
}

impl FromStr for Cursor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let numbers: Vec<i64> =
                text.split('-').map(|part| part.parse().ok()).collect::<Option<_>>()?;
            let [time, inode, offset] = numbers.try_into().ok()?;
            let place = Place { inode: inode as u64, offset: offset as u64 };
            Some(Self { place, time: Timestamp::from_millisecond(time).ok()? })
        };
        parse().ok_or("expected the `cursor` of a record")
    }
}

serde_as_text!(Cursor);
