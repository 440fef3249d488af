//! What stands in the log for the records that were dropped from it.
//!
//! Its lines are records with a `count`, like the repeats of a denial. So sums over the log stay
//! right, and a summary can be dropped into a later one.

use super::census::Class;
use crate::{flow::Verdict, line::LogLine, record::Kind};
use egress_policy::List;
use foldhash::HashMap;

pub const RECORDS_DROPPED: &str = "records-dropped";

/// What a line takes at most, besides its [`Group`] and the name of its sandbox.
const ROW_BYTES: u64 = 270;
/// A worker can make up any number of others.
const USUAL_METHODS: [&str; 7] = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"];
const MAX_METHOD_BYTES: usize = 32;
const MAX_NAME_BYTES: usize = 128;

pub struct Summary {
    rows: HashMap<Group, Totals>,
    /// How many more groups of each class may name their host.
    room: [usize; 3],
    dropped_bytes: u64,
    own_bytes: u64,
}

/// What the records of one line have in common. It has all that `egress suggest` needs of them.
#[derive(PartialEq, Eq, Hash)]
struct Group {
    kind: Kind,
    verdict: Verdict,
    reason: String,
    host: String,
    port: Option<u16>,
    protocol: String,
    method: String,
    method_override: bool,
    list: Option<List>,
    credential: String,
    error: String,
    /// These two are kept only for MCP, whose rules name them.
    path: String,
    tool: String,
}

#[derive(Default)]
struct Totals {
    /// When the last of them was written.
    time: String,
    bytes_out: u64,
    bytes_in: u64,
    tokens_in: u64,
    tokens_out: u64,
    count: u64,
}

impl Summary {
    pub fn new(rows: usize) -> Self {
        Self { rows: HashMap::default(), room: [rows; 3], dropped_bytes: 0, own_bytes: 0 }
    }

    /// A line that is no record counts as an event.
    pub fn add(&mut self, line: &[u8], class: Class) {
        self.dropped_bytes += line.len() as u64 + 1;
        let record = LogLine::parse(line).unwrap_or_default();
        let mut group = Group::of(&record);
        if !self.rows.contains_key(&group) {
            let room = &mut self.room[group.class() as usize];
            match room.checked_sub(1) {
                Some(left) => *room = left,
                None => group = group.without_detail(),
            }
        }
        let totals = self.rows.entry(group).or_insert_with_key(|group| {
            let mut written = Vec::new();
            group.as_line().write(&mut written);
            self.own_bytes += ROW_BYTES + written.len() as u64;
            Totals::default()
        });
        // The count of any other event is not one of records.
        let count = record.count.filter(|_| record.event.is_empty() || class == Class::Summary);
        totals.count = totals.count.saturating_add(count.unwrap_or(1));
        totals.bytes_out = totals.bytes_out.saturating_add(record.bytes_out.unwrap_or(0));
        totals.bytes_in = totals.bytes_in.saturating_add(record.bytes_in.unwrap_or(0));
        totals.tokens_in = totals.tokens_in.saturating_add(record.tokens_in.unwrap_or(0));
        totals.tokens_out = totals.tokens_out.saturating_add(record.tokens_out.unwrap_or(0));
        if *record.time > *totals.time {
            (*record.time).clone_into(&mut totals.time);
        }
    }

    /// How much shorter it is than the lines that it stands for, at least.
    pub fn saving(&self) -> u64 {
        self.dropped_bytes.saturating_sub(self.own_bytes)
    }

    /// `sandbox` is empty for the node.
    pub fn write(&self, sandbox: &str, out: &mut Vec<u8>) {
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_key(|(_, totals)| &totals.time);
        for (group, totals) in rows {
            let line = LogLine {
                time: totals.time.as_str().into(),
                sandbox: sandbox.into(),
                bytes_out: Some(totals.bytes_out).filter(|bytes| *bytes > 0),
                bytes_in: Some(totals.bytes_in).filter(|bytes| *bytes > 0),
                tokens_in: Some(totals.tokens_in).filter(|tokens| *tokens > 0),
                tokens_out: Some(totals.tokens_out).filter(|tokens| *tokens > 0),
                event: RECORDS_DROPPED.into(),
                count: Some(totals.count),
                ..group.as_line()
            };
            line.write(out);
        }
    }
}

impl Group {
    fn of(record: &LogLine) -> Self {
        let kind = record.kind.unwrap_or(Kind::Agent);
        let text_if = |is_kept: bool, text: &str| if is_kept { text.into() } else { String::new() };
        let is_mcp = record.list == Some(List::Mcp);
        Self {
            kind,
            verdict: record.verdict,
            reason: record.reason.to_string(),
            host: record.host.to_string(),
            port: record.port,
            protocol: record.protocol.to_string(),
            method: text_if(record.method.len() <= MAX_METHOD_BYTES, &record.method),
            method_override: record.method_override,
            list: record.list,
            credential: record.credential.to_string(),
            path: text_if(is_mcp && record.path.len() <= MAX_NAME_BYTES, &record.path),
            tool: text_if(is_mcp && record.tool.len() <= MAX_NAME_BYTES, &record.tool),
            // That of an event is a sentence, and not a code.
            error: text_if(kind != Kind::Agent, &record.error),
        }
    }

    fn as_line(&self) -> LogLine<'_> {
        LogLine {
            kind: Some(self.kind),
            verdict: self.verdict,
            reason: self.reason.as_str().into(),
            host: self.host.as_str().into(),
            port: self.port,
            protocol: self.protocol.as_str().into(),
            method: self.method.as_str().into(),
            method_override: self.method_override,
            list: self.list,
            credential: self.credential.as_str().into(),
            error: self.error.as_str().into(),
            path: self.path.as_str().into(),
            tool: self.tool.as_str().into(),
            ..LogLine::default()
        }
    }

    fn class(&self) -> Class {
        match self.verdict {
            Verdict::Deny => Class::Denial,
            _ if matches!(self.list, Some(List::Write | List::Mcp))
                || !self.credential.is_empty() =>
            {
                Class::Write
            }
            _ => Class::Other,
        }
    }

    /// It keeps only what has few values, whatever a worker does.
    fn without_detail(self) -> Self {
        let is_usual = USUAL_METHODS.contains(&self.method.as_str());
        Self {
            reason: String::new(),
            host: String::new(),
            port: None,
            protocol: String::new(),
            method: if is_usual { self.method } else { String::new() },
            method_override: false,
            list: None,
            error: String::new(),
            path: String::new(),
            tool: String::new(),
            ..self
        }
    }
}
