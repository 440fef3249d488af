//! What operators read, made from records and counters. No I/O.
//!
//! Any text from the log may be a worker's, so it is shown only through [`Escaped`].

mod findings;
mod line;
pub mod question;
mod status;
mod suggestion;
mod summary;
mod table;

pub use findings::list_findings;
pub use line::{details, push_json, write_line};
pub use status::{lifetime, sandbox, status};
pub use suggestion::Suggestion;
pub use summary::Summary;
pub use table::{FIRST_NUMBER, VERDICT_COLUMN, cells, table};

use anstyle::{AnsiColor, Style};
use egress_audit::Verdict;
use std::fmt::{self, Display};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();

/// Whether text gets colours.
#[derive(Clone, Copy)]
pub struct Paint(pub bool);

/// Shows all but printable ASCII as escapes.
pub struct Escaped<'t>(pub &'t str);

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

impl Escaped<'_> {
    pub fn push_to(&self, out: &mut String) {
        let is_plain = |c: char| matches!(c, ' '..='~');
        if self.0.bytes().all(|byte| is_plain(byte.into())) {
            out.push_str(self.0)
        } else {
            self.0.chars().for_each(|c| {
                if is_plain(c) { out.push(c) } else { out.extend(c.escape_default()) }
            })
        }
    }
}

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut text = String::new();
        self.push_to(&mut text);
        f.pad(&text)
    }
}

/// Such as "1 time" and "2 times".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
