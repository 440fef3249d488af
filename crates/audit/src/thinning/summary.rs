//! What stands in the log for the records that were dropped from it.
//!
//! Its lines are records with a `count`, like the repeats of a denial. So sums over the log stay
//! right, and a summary can be dropped into a later one.

use super::census::Class;
use crate::{
    flow::Verdict,
    logged::Logged,
    record::{Kind, write_json},
};
use egress_policy::List;
use foldhash::HashMap;
use serde::Serialize;

pub const RECORDS_DROPPED: &str = "records-dropped";

/// What a line takes at most, besides its [`Group`] and the name of its sandbox.
const ROW_BYTES: u64 = 200;
/// A worker can make up any number of others.
const USUAL_METHODS: [&str; 7] = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"];
const MAX_METHOD_BYTES: usize = 32;

pub struct Summary {
    rows: HashMap<Group, Totals>,
    /// How many more groups of each class may name their host.
    room: [usize; 3],
    dropped_bytes: u64,
    own_bytes: u64,
}

/// What the records of one line have in common. It has all that `egress suggest` needs of them.
#[serde_with::skip_serializing_none]
#[derive(PartialEq, Eq, Hash, Serialize)]
struct Group {
    kind: Kind,
    verdict: Verdict,
    reason: Option<String>,
    host: Option<String>,
    port: Option<u16>,
    protocol: Option<String>,
    method: Option<String>,
    method_override: Option<bool>,
    list: Option<List>,
    credential: Option<String>,
    error: Option<String>,
}

#[derive(Default)]
struct Totals {
    /// Of the last.
    time: String,
    bytes_out: u64,
    bytes_in: u64,
    count: u64,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
struct Line<'a> {
    time: &'a str,
    sandbox: Option<&'a str>,
    #[serde(flatten)]
    group: &'a Group,
    bytes_out: Option<u64>,
    bytes_in: Option<u64>,
    event: &'a str,
    count: u64,
}

impl Summary {
    pub fn new(rows: usize) -> Self {
        Self { rows: HashMap::default(), room: [rows; 3], dropped_bytes: 0, own_bytes: 0 }
    }

    /// A line that is no record counts as an event.
    pub fn add(&mut self, line: &[u8], class: Class) {
        self.dropped_bytes += line.len() as u64 + 1;
        let record = Logged::parse(line).unwrap_or_default();
        let mut group = Group::of(&record);
        if !self.rows.contains_key(&group) {
            let room = &mut self.room[group.class() as usize];
            match room.checked_sub(1) {
                Some(left) => *room = left,
                None => group = group.without_detail(),
            }
        }
        let totals = self.rows.entry(group).or_insert_with_key(|group| {
            self.own_bytes +=
                ROW_BYTES + serde_json::to_vec(group).map_or(0, |json| json.len() as u64);
            Totals::default()
        });
        // The count of any other event is not one of records.
        let count = record.count.filter(|_| record.event.is_empty() || class == Class::Summary);
        totals.count = totals.count.saturating_add(count.unwrap_or(1));
        totals.bytes_out = totals.bytes_out.saturating_add(record.bytes_out);
        totals.bytes_in = totals.bytes_in.saturating_add(record.bytes_in);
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
            let line = Line {
                time: &totals.time,
                sandbox: Some(sandbox).filter(|name| !name.is_empty()),
                group,
                bytes_out: Some(totals.bytes_out).filter(|bytes| *bytes > 0),
                bytes_in: Some(totals.bytes_in).filter(|bytes| *bytes > 0),
                event: RECORDS_DROPPED,
                count: totals.count,
            };
            write_json(&line, out);
        }
    }
}

impl Group {
    fn of(record: &Logged) -> Self {
        let text = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let kind = record.kind.unwrap_or(Kind::Agent);
        Self {
            kind,
            verdict: record.verdict,
            reason: text(&record.reason),
            host: text(&record.host),
            port: record.port,
            protocol: text(&record.protocol),
            method: text(&record.method).filter(|method| method.len() <= MAX_METHOD_BYTES),
            method_override: record.method_override.then_some(true),
            list: record.list,
            credential: text(&record.credential),
            // That of an event is a sentence, and not a code.
            error: text(&record.error).filter(|_| kind != Kind::Agent),
        }
    }

    fn class(&self) -> Class {
        match self.verdict {
            Verdict::Deny => Class::Denial,
            _ if self.list == Some(List::Write) || self.credential.is_some() => Class::Write,
            _ => Class::Other,
        }
    }

    /// It keeps only what has few values, whatever a worker does.
    fn without_detail(self) -> Self {
        Self {
            reason: None,
            host: None,
            port: None,
            protocol: None,
            method: self.method.filter(|method| USUAL_METHODS.contains(&method.as_str())),
            method_override: None,
            list: None,
            error: None,
            ..self
        }
    }
}
