//! The results of `doctor`, `verify` or `teardown`, as a list.

use super::{BOLD, Paint};
use egress_audit::Verdict;
use egress_supervisor::{Finding, Outcome};
use std::fmt::Write;

pub fn list_findings(findings: &[Finding], paint: Paint) -> String {
    let (mut text, bold) = (String::new(), paint.style(BOLD));
    for group in findings.chunk_by(|a, b| a.subject == b.subject) {
        let _ = writeln!(text, "{bold}{}{bold:#}", group[0].subject);
        for Finding { check, status, detail, .. } in group {
            let (word, colour) = match status {
                Outcome::Ok => ("ok  ", paint.verdict(Verdict::Allow)),
                Outcome::Warning => ("warn", paint.verdict(Verdict::WouldDeny)),
                Outcome::Failed => ("FAIL", paint.verdict(Verdict::Deny)),
            };
            let (colon, detail) =
                (if detail.is_empty() { "" } else { ": " }, detail.replace(char::is_control, " "));
            let _ = writeln!(text, "  {colour}{word}{colour:#}  {check}{colon}{detail}");
        }
    }
    text
}
