//! The rows of `egress flows`.

use super::{BOLD, Paint};
use egress_audit::{Row, Verdict};
use egress_sys::Size;
use std::fmt::Write;

const HEADINGS: [&str; 9] =
    ["SANDBOX", "DESTINATION", "PROTOCOL", "VERDICT", "REASON", "CONNS", "REQUESTS", "OUT", "IN"];
/// The columns before this one are text, and the rest numbers.
pub const FIRST_NUMBER: usize = 5;
pub const VERDICT_COLUMN: usize = 3;

pub fn cells(Row { sandbox, flow, counts }: &Row) -> [String; 9] {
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

pub fn table(rows: &[Row], paint: Paint) -> String {
    /// One long name must not push every row off the screen.
    const MAX_WIDTH: usize = 48;
    let has_tokens = rows.iter().any(|row| row.counts.tokens() > 0);
    let line = |cells: [String; 9], tokens: [String; 2]| -> Vec<_> {
        cells.into_iter().chain(tokens.into_iter().filter(|_| has_tokens)).collect()
    };
    let heading = line(HEADINGS.map(String::from), ["TOKENS IN", "TOKENS OUT"].map(String::from));
    let mut lines = vec![(heading, None::<Verdict>)];
    for row in rows {
        let tokens = [row.counts.tokens_in, row.counts.tokens_out].map(|count| count.to_string());
        lines.push((line(cells(row), tokens), Some(row.flow.verdict)));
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
                Some(verdict) if column == VERDICT_COLUMN => paint.verdict(*verdict),
                Some(_) => anstyle::Style::new(),
            };
            let room = widths[column].saturating_sub(cell.len());
            let (before, after) = if column < FIRST_NUMBER { (0, room) } else { (room, 0) };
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
