//! A line of the log, read back.

use crate::{Kind, Verdict};
use egress_policy::List;
use serde::Deserialize;
use std::borrow::Cow;

/// A line of the log. Text that it lacks is empty.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Logged<'a> {
    #[serde(borrow)]
    pub time: Cow<'a, str>,
    #[serde(borrow)]
    pub sandbox: Cow<'a, str>,
    pub kind: Option<Kind>,
    pub verdict: Verdict,
    #[serde(borrow)]
    pub reason: Cow<'a, str>,
    #[serde(borrow)]
    pub limit: Cow<'a, str>,
    #[serde(borrow)]
    pub host: Cow<'a, str>,
    pub port: Option<u16>,
    #[serde(borrow)]
    pub protocol: Cow<'a, str>,
    #[serde(borrow)]
    pub query: Cow<'a, str>,
    #[serde(borrow)]
    pub method: Cow<'a, str>,
    pub method_override: bool,
    #[serde(borrow)]
    pub path: Cow<'a, str>,
    #[serde(borrow)]
    pub field: Cow<'a, str>,
    pub list: Option<List>,
    pub status: Option<u16>,
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub duration_ms: Option<f64>,
    #[serde(borrow)]
    pub credential: Cow<'a, str>,
    pub masked: bool,
    pub pid: Option<u32>,
    #[serde(borrow)]
    pub process: Cow<'a, str>,
    #[serde(borrow)]
    pub container: Cow<'a, str>,
    #[serde(borrow)]
    pub source: Cow<'a, str>,
    #[serde(borrow)]
    pub error: Cow<'a, str>,
    #[serde(borrow)]
    pub event: Cow<'a, str>,
    pub count: Option<u64>,
}

impl<'a> Logged<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        serde_json::from_str::<Self>(str::from_utf8(line).ok()?)
            .ok()
            .filter(|own| own.kind.is_some())
    }
}
