//! One result of `doctor`, `verify` or `teardown`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub subject: String,
    pub check: String,
    pub status: Outcome,
    /// Unless it passed, the cause and the fix.
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Warning,
    Failed,
}

impl Finding {
    pub fn passed(subject: &str, check: &str, detail: impl Into<String>) -> Self {
        Self {
            subject: subject.into(),
            check: check.into(),
            status: Outcome::Ok,
            detail: detail.into(),
        }
    }

    pub fn warning(subject: &str, check: &str, detail: impl Into<String>) -> Self {
        Self { status: Outcome::Warning, ..Self::passed(subject, check, detail) }
    }

    pub fn failed(subject: &str, check: &str, detail: impl Into<String>) -> Self {
        Self { status: Outcome::Failed, ..Self::passed(subject, check, detail) }
    }

    pub fn of(subject: &str, check: &str, outcome: anyhow::Result<String>) -> Self {
        match outcome {
            Ok(detail) => Self::passed(subject, check, detail),
            Err(error) => Self::failed(subject, check, format!("{error:#}")),
        }
    }

    pub fn is_failure(&self) -> bool {
        self.status == Outcome::Failed
    }

    pub fn is_warning(&self) -> bool {
        self.status == Outcome::Warning
    }
}
