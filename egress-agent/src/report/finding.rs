//! One result of `doctor`, `verify` or `teardown`.

use super::{BOLD, Paint};
use crate::audit::Verdict;
use serde::{Deserialize, Serialize};
use std::fmt::Write;

#[derive(Serialize, Deserialize)]
pub struct Finding {
    subject: String,
    check: String,
    status: Status,
    /// Unless it passed, the cause and the fix.
    detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Failed,
}

impl Finding {
    pub fn passed(subject: &str, check: &str, detail: impl Into<String>) -> Self {
        Self {
            subject: subject.into(),
            check: check.into(),
            status: Status::Ok,
            detail: detail.into(),
        }
    }

    pub fn warning(subject: &str, check: &str, detail: impl Into<String>) -> Self {
        Self { status: Status::Warning, ..Self::passed(subject, check, detail) }
    }

    pub fn failed(subject: &str, check: &str, detail: impl Into<String>) -> Self {
        Self { status: Status::Failed, ..Self::passed(subject, check, detail) }
    }

    pub fn of(subject: &str, check: &str, outcome: anyhow::Result<String>) -> Self {
        match outcome {
            Ok(detail) => Self::passed(subject, check, detail),
            Err(error) => Self::failed(subject, check, format!("{error:#}")),
        }
    }

    pub fn is_failure(&self) -> bool {
        self.status == Status::Failed
    }

    pub fn is_warning(&self) -> bool {
        self.status == Status::Warning
    }

    pub fn list(findings: &[Self], paint: Paint) -> String {
        let (mut text, bold) = (String::new(), paint.style(BOLD));
        for group in findings.chunk_by(|a, b| a.subject == b.subject) {
            let _ = writeln!(text, "{bold}{}{bold:#}", group[0].subject);
            for Self { check, status, detail, .. } in group {
                let (word, colour) = match status {
                    Status::Ok => ("ok  ", paint.verdict(Verdict::Allow)),
                    Status::Warning => ("warn", paint.verdict(Verdict::WouldDeny)),
                    Status::Failed => ("FAIL", paint.verdict(Verdict::Deny)),
                };
                let (colon, detail) = (
                    if detail.is_empty() { "" } else { ": " },
                    detail.replace(char::is_control, " "),
                );
                let _ = writeln!(text, "  {colour}{word}{colour:#}  {check}{colon}{detail}");
            }
        }
        text
    }
}
