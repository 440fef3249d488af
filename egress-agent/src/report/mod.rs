//! What operators read, made from records and counters. No I/O.
//!
//! Any text from the log may be a worker's, so it is shown only through [`Inert`].

#![forbid(unsafe_code)]

mod finding;
mod line;
mod suggestion;
mod summary;
mod table;

pub use finding::Finding;
pub use line::{details, push_json, write_line};
pub use suggestion::Suggestion;
pub use summary::Summary;
pub use table::{Row, rows, table};

use crate::audit::Verdict;
use anstyle::{AnsiColor, Style};
use std::fmt::{self, Display};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();

/// Whether text gets colours.
#[derive(Clone, Copy)]
pub struct Paint(pub bool);

/// Shows all but printable ASCII as escapes.
pub struct Inert<'t>(pub &'t str);

/// To three figures, in binary units.
pub struct Size(pub u64);

impl Paint {
    /// `{style}` starts it, and `{style:#}` ends it.
    pub fn style(self, style: Style) -> Style {
        if self.0 { style } else { Style::new() }
    }

    pub fn verdict(self, verdict: Verdict) -> Style {
        self.style(match verdict {
            Verdict::Allow => AnsiColor::Green.on_default(),
            Verdict::WouldDeny => AnsiColor::Yellow.on_default(),
            Verdict::Deny => AnsiColor::Red.on_default(),
        })
    }
}

impl Inert<'_> {
    pub fn push_to(&self, out: &mut String) {
        let is_plain = |c: char| matches!(c, ' '..='~');
        match self.0.bytes().all(|byte| is_plain(byte.into())) {
            true => out.push_str(self.0),
            false => self.0.chars().for_each(|c| {
                if is_plain(c) { out.push(c) } else { out.extend(c.escape_default()) }
            }),
        }
    }
}

impl Display for Inert<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut text = String::new();
        self.push_to(&mut text);
        f.pad(&text)
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (mut amount, mut units) =
            (self.0 as f64, ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"].into_iter());
        let mut unit = "B";
        while amount >= 999.5
            && let Some(next) = units.next()
        {
            (amount, unit) = (amount / 1024.0, next);
        }
        match (unit, amount) {
            ("B", _) | (_, 99.95..) => write!(f, "{} {unit}", amount.round() as u64),
            (_, 9.995..) => write!(
                f,
                "{}.{} {unit}",
                (amount * 10.0).round() as u64 / 10,
                (amount * 10.0).round() as u64 % 10
            ),
            _ => write!(
                f,
                "{}.{:02} {unit}",
                (amount * 100.0).round() as u64 / 100,
                (amount * 100.0).round() as u64 % 100
            ),
        }
    }
}

/// Such as "1 time" and "2 times".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_have_three_figures() {
        let sizes = [0, 999, 1000, 1536, 10 << 10, 1023 << 10, 123 << 20, u64::MAX]
            .map(|bytes| Size(bytes).to_string());
        assert_eq!(
            sizes,
            ["0 B", "999 B", "0.98 KiB", "1.50 KiB", "10.0 KiB", "1.00 MiB", "123 MiB", "16.0 EiB"]
        );
    }
}
