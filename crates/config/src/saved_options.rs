//! The `[run]` table, which saves options of `egress run`.

use crate::{Document, file};
use anyhow::Result;
use egress_policy::serde_as_text;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

/// With less, the sandbox itself could not start.
const MIN_MEMORY_BYTES: u64 = 16 << 20;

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
    /// The most memory that it may take, such as "4G".
    pub memory: Option<Memory>,
    /// The most processes and threads that it may have.
    pub pids: Option<Processes>,
    /// How long it may run, such as "1h30m".
    pub timeout: Option<Timeout>,
}

/// A number of bytes.
#[derive(Clone, Copy)]
pub struct Memory(pub u64);

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "u64")]
pub struct Processes(pub u64);

#[derive(Clone, Copy)]
pub struct Timeout(pub Duration);

impl SavedOptions {
    pub fn of_policy(document: &Document) -> Result<Self> {
        Ok(document.parse::<file::Policy>()?.run)
    }
}

impl FromStr for Memory {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = parse_size::Config::new().with_binary().parse_size(text).ok();
        bytes
            .filter(|bytes| *bytes >= MIN_MEMORY_BYTES)
            .map(Self)
            .ok_or("expected a size of 16M or more, such as 512M or 4G")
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

/// A bare number is seconds.
impl FromStr for Timeout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let time = humantime::parse_duration(text)
            .or_else(|_| humantime::parse_duration(&format!("{text}s")))
            .ok();
        time.filter(|time| !time.is_zero())
            .map(Self)
            .ok_or("expected a duration such as 90s, 10m or 1h30m")
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 % (1 << 20) {
            0 => write!(f, "{}M", self.0 >> 20),
            _ => self.0.fmt(f),
        }
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

serde_as_text!(Memory);
serde_as_text!(Timeout);
