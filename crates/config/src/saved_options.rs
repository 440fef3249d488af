//! The `[run]` table, which saves options of `egress run`.

use crate::{Document, file};
use anyhow::Result;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{path::PathBuf, str::FromStr};

/// Options of `egress run`. Its flags add to the lists, and replace the rest.
#[serde_with::skip_serializing_none]
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct SavedOptions {
    /// Paths that the job may read. One that is relative starts at the workspace, and `~` is the home.
    pub ro: Vec<PathBuf>,
    /// Paths that it may write.
    pub rw: Vec<PathBuf>,
    /// Each `NAME=VALUE`, or `NAME` or `PREFIX_*` for the caller's.
    pub env: Vec<String>,
    /// Keep its home for the next run in the workspace.
    pub keep_home: Option<bool>,
    /// The most processes and threads that it may have.
    pub pids: Option<Processes>,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "u64")]
pub struct Processes(pub u64);

impl SavedOptions {
    pub fn of_policy(document: &Document) -> Result<Self> {
        Ok(document.parse::<file::Policy>()?.run)
    }
}

impl TryFrom<u64> for Processes {
    type Error = &'static str;

    fn try_from(count: u64) -> Result<Self, Self::Error> {
        (count >= 2).then_some(Self(count)).ok_or("expected a number of 2 or more")
    }
}

impl FromStr for Processes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<u64>().unwrap_or(0).try_into()
    }
}
