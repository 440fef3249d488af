//! The rows of `egress flows`.

use super::{BOLD, Paint};
use egress_audit::{Counts, Flow, Protocol, Rows, Verdict};
use egress_policy::SandboxName;
use egress_sys::Size;
use serde::{Serialize, ser::SerializeMap};
use std::fmt::Write;

pub struct Row<'a> {
    pub sandbox: &'a SandboxName,
    pub flow: &'a Flow,
    pub counts: Counts,
}

/// Denials first, and look-ups last. Rows that differ only in what is not shown are one.
pub fn rows<'a>(sandbox: &'a SandboxName, counted: &'a Rows) -> Vec<Row<'a>> {
    let mut rows: Vec<Row> = Vec::with_capacity(counted.len());
    for (flow, counts) in counted {
        match rows.last_mut() {
            Some(last) if last.flow.shares_row_with(flow) => last.counts += *counts,
            _ => rows.push(Row { sandbox, flow, counts: *counts }),
        }
    }
    rows.sort_by_key(|row| (row.flow.verdict, row.flow.protocol == Protocol::Dns));
    rows
}

impl Row<'_> {
    pub const HEADINGS: [&'static str; 9] = [
        "SANDBOX",
        "DESTINATION",
        "PROTOCOL",
        "VERDICT",
        "REASON",
        "CONNS",
        "REQUESTS",
        "OUT",
        "IN",
    ];
    /// The columns before this one are text, and the rest numbers.
    pub const FIRST_NUMBER: usize = 5;
    pub const VERDICT: usize = 3;

    pub fn cells(&self) -> [String; 9] {
        let Self { sandbox, flow, counts } = self;
        let name = |name: &str| name.to_owned();
        [
            name(sandbox.as_str()),
            flow.destination(),
            name(flow.protocol.into()),
            name(flow.verdict.into()),
            name(flow.reason.map_or("", |reason| reason.code())),
            counts.connections.to_string(),
            counts.requests.to_string(),
            Size(counts.bytes_out).to_string(),
            Size(counts.bytes_in).to_string(),
        ]
    }
}

impl Serialize for Row<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Self { sandbox, flow, counts }, mut row) = (self, serializer.serialize_map(None)?);
        row.serialize_entry("sandbox", sandbox.as_str())?;
        row.serialize_entry("host", &flow.host)?;
        row.serialize_entry("port", &flow.port)?;
        row.serialize_entry("protocol", <&str>::from(flow.protocol))?;
        row.serialize_entry("verdict", &flow.verdict)?;
        row.serialize_entry("reason", &flow.reason.map(|reason| reason.code()))?;
        for (name, value) in Counts::NAMES.into_iter().zip(counts.values()) {
            row.serialize_entry(name, &value)?;
        }
        row.end()
    }
}

pub fn table(rows: &[Row], paint: Paint) -> String {
    /// One long name must not push every row off the screen.
    const MAX_WIDTH: usize = 48;
    let has_tokens = rows.iter().any(|row| row.counts.tokens() > 0);
    let line = |cells: [String; 9], tokens: [String; 2]| -> Vec<_> {
        cells.into_iter().chain(tokens.into_iter().filter(|_| has_tokens)).collect()
    };
    let heading =
        line(Row::HEADINGS.map(String::from), ["TOKENS IN", "TOKENS OUT"].map(String::from));
    let mut lines = vec![(heading, None::<Verdict>)];
    for row in rows {
        let tokens = [row.counts.tokens_in, row.counts.tokens_out].map(|count| count.to_string());
        lines.push((line(row.cells(), tokens), Some(row.flow.verdict)));
    }
    let width = |column: usize| {
        let widths = lines.iter().map(|(cells, _)| cells[column].len());
        widths.filter(|width| *width <= MAX_WIDTH).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..lines[0].0.len()).map(width).collect();
    let mut text = String::new();
    for (cells, verdict) in &lines {
        for (column, cell) in cells.iter().enumerate() {
            let style = match verdict {
                None => paint.style(BOLD),
                Some(verdict) if column == Row::VERDICT => paint.verdict(*verdict),
                Some(_) => anstyle::Style::new(),
            };
            let room = widths[column].saturating_sub(cell.len());
            let (before, after) = if column < Row::FIRST_NUMBER { (0, room) } else { (room, 0) };
            text.extend(std::iter::repeat_n(' ', before + if column > 0 { 2 } else { 0 }));
            if style.is_plain() {
                text.push_str(cell)
            } else {
                let _ = write!(text, "{style}{cell}{style:#}");
            }
            text.extend(std::iter::repeat_n(' ', after));
        }
        text.push('\n');
    }
    text
}
