//! Rules that are given to a sandbox while it runs.

use egress_policy::{List, RuleEntry, serde_as_text};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr, time::Duration};

const MAX_LIFETIME: Duration = Duration::from_hours(366 * 24);

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    pub id: String,
    /// `read`, `write` or `tcp`.
    pub list: List,
    pub rule: RuleEntry,
    /// The user who gave it.
    pub by: String,
    /// When it ends. Without this, it lasts as long as the sandbox.
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub until: Option<Timestamp>,
}

/// The rules to grant. Each becomes a grant of its own.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GrantSpec {
    pub read: Vec<RuleEntry>,
    pub write: Vec<RuleEntry>,
    /// Each `HOST:PORT`.
    pub tcp: Vec<RuleEntry>,
    /// How long they last, such as `10m`. By default it is the rest of the job.
    #[serde(rename = "for")]
    pub lifetime: Option<Lifetime>,
}

#[derive(Clone, Copy)]
pub struct Lifetime(Duration);

impl Grant {
    pub fn has_ended(&self, now: Timestamp) -> bool {
        self.until.is_some_and(|until| until <= now)
    }
}

impl GrantSpec {
    pub fn rules(&self) -> impl Iterator<Item = (List, &RuleEntry)> {
        let lists = [(List::Read, &self.read), (List::Write, &self.write), (List::Tcp, &self.tcp)];
        lists.into_iter().flat_map(|(list, entries)| entries.iter().map(move |entry| (list, entry)))
    }
}

impl Lifetime {
    pub const TEN_MINUTES: Self = Self(Duration::from_mins(10));

    pub fn duration(self) -> Duration {
        self.0
    }
}

impl FromStr for Lifetime {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let time = parse_duration(text).filter(|time| !time.is_zero() && *time <= MAX_LIFETIME);
        time.map(Self).ok_or("expected a duration such as 90s, 10m or 1h30m, of up to a year")
    }
}

impl fmt::Display for Lifetime {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

serde_as_text!(Lifetime);

/// Reads a duration such as `90s` or `1h30m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Option<Duration> {
    // humantime panics on some sums that come near the largest number.
    let is_modest = text.len() <= 64
        && text.split(|c: char| !c.is_ascii_digit() && c != ' ').all(|number| number.len() <= 9);
    let text = is_modest.then_some(text)?;
    humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s"))).ok()
}
