//! A record, as a line for people.

use super::{DIM, Escaped, Paint};
use egress_audit::{Kind, LogLine};
use egress_sys::Size;
use std::fmt::Write;

const SANDBOX_WIDTH: usize = 12;
const VERDICT_WIDTH: usize = 5;

pub fn write_line(record: &LogLine, paint: Paint, out: &mut String) {
    let column = |out: &mut String, text: &str, width: usize, style| {
        if paint.0 {
            let _ = write!(out, "{style}");
        }
        Escaped(text).push_to(out);
        if paint.0 {
            let _ = write!(out, "{style:#}");
        }
        out.extend(std::iter::repeat_n(' ', width.saturating_sub(text.len()) + 2));
    };
    column(out, &record.time, 0, DIM);
    column(
        out,
        if record.sandbox.is_empty() { "-" } else { &record.sandbox },
        SANDBOX_WIDTH,
        anstyle::Style::new(),
    );
    match record.kind {
        Some(Kind::Agent) => column(out, "event", VERDICT_WIDTH, DIM),
        _ => column(out, record.verdict.into(), VERDICT_WIDTH, paint.verdict(record.verdict)),
    }
    details(record, out);
    out.push('\n');
}

/// What was tried, how it went, and who did it.
pub fn details(record: &LogLine, out: &mut String) {
    let text = |out: &mut String, before: &str, text: &str| {
        if !text.is_empty() {
            out.push_str(before);
            Escaped(text).push_to(out);
        }
    };
    let number = |out: &mut String, before: &str, number: Option<u64>, after: &str| {
        if let Some(number) = number {
            out.extend([before, itoa::Buffer::new().format(number), after]);
        }
    };
    let what = match record.kind {
        Some(Kind::Http) => &record.method,
        Some(Kind::Dns) => "dns",
        Some(Kind::Connect) => &record.protocol,
        Some(Kind::Docker) => "docker",
        _ => &record.event,
    };
    text(out, "", what);
    if !record.rule.is_empty() {
        text(out, " ", &record.id);
        text(out, "  ", record.list.map_or("", Into::into));
        text(out, " ", &record.rule);
        text(out, "  by ", &record.by);
        text(out, "  until ", &record.until);
        out.push_str(if record.host.is_empty() { "" } else { "  for" });
        text(out, " ", &record.method);
    }
    text(out, " ", &record.query);
    text(out, " ", &record.host);
    let is_usual = |port: &u16| record.kind == Some(Kind::Http) && *port == 443;
    number(out, ":", record.port.filter(|port| !is_usual(port)).map(u64::from), "");
    if record.kind == Some(Kind::Docker) {
        text(out, " ", &record.method);
        out.push(' ');
    }
    text(out, "", &record.path);
    text(out, "  via ", &record.via);
    text(out, "  tool ", &record.tool);
    number(out, "  ", record.status.map(u64::from), "");
    text(out, "  ", &record.reason);
    text(out, ": ", &record.field);
    text(out, ": ", &record.limit);
    text(out, "  error: ", &record.error);
    text(out, "  ", if record.kind == Some(Kind::Agent) { "" } else { &record.event });
    number(out, "  x", record.count, "");
    for (direction, bytes) in [("out", record.bytes_out), ("in", record.bytes_in)] {
        if let Some(bytes @ 1..) = bytes {
            let _ = write!(out, "  {} {direction}", Size(bytes));
        }
    }
    number(
        out,
        "  ",
        record.duration_ms.filter(|_| record.reason.is_empty()).map(|ms| ms.round() as u64),
        " ms",
    );
    text(out, "  with ", &record.credential);
    text(out, "  model ", &record.model);
    number(out, if record.estimated { "  about " } else { "  " }, record.tokens_in, " tokens in");
    number(out, ", ", record.tokens_out, " out");
    text(out, "  took out ", &record.tools_removed);
    text(out, "  narrowed ", &record.tools_narrowed);
    text(out, "  ", if record.masked { "masked" } else { "" });
    text(out, "  by ", &record.process);
    number(out, "[", record.pid.map(u64::from), "]");
    text(out, " in container ", &record.container);
    if let Some(source) = record.source {
        let _ = write!(out, "  from {source}");
    }
}

/// A line that has parsed. Egress writes only printable ASCII, but another hand may have touched the file.
pub fn push_json(line: &[u8], out: &mut String) {
    let line = str::from_utf8(line).unwrap_or_default();
    if line.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        out.push_str(line)
    } else {
        line.encode_utf16().for_each(|unit| match unit {
            ..0x20 => {}
            0x20..0x7f => out.push(char::from(unit as u8)),
            _ => drop(write!(out, "\\u{unit:04x}")),
        })
    }
    out.push('\n');
}
