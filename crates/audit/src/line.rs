//! A line of the audit log, as it is written and as it is read back. `docs/audit.md` explains the fields.

use crate::{Kind, Verdict};
use egress_policy::List;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{borrow::Cow, io, net::IpAddr};

/// A field that is empty, false or `None` is left out of the line.
///
/// The merging of repeats relies on the time coming first, and the duration and process ID last.
#[serde_with::apply(
    Cow => #[serde(borrow, skip_serializing_if = "str::is_empty")],
    bool => #[serde(skip_serializing_if = "std::ops::Not::not")],
    Option => #[serde(skip_serializing_if = "Option::is_none")],
)]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "A record of the audit log. Fields that do not apply are left out.")]
#[serde(default)]
pub struct LogLine<'a> {
    pub time: Cow<'a, str>,
    pub sandbox: Cow<'a, str>,
    pub kind: Option<Kind>,
    pub verdict: Verdict,
    pub reason: Cow<'a, str>,
    pub limit: Cow<'a, str>,
    pub host: Cow<'a, str>,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub protocol: Cow<'a, str>,
    pub query: Cow<'a, str>,
    pub method: Cow<'a, str>,
    pub method_override: bool,
    pub path: Cow<'a, str>,
    pub via: Cow<'a, str>,
    pub tool: Cow<'a, str>,
    pub field: Cow<'a, str>,
    pub list: Option<List>,
    pub status: Option<u16>,
    pub bytes_out: Option<u64>,
    pub bytes_in: Option<u64>,
    pub credential: Cow<'a, str>,
    pub model: Cow<'a, str>,
    pub tokens_in: Option<u64>,
    pub tokens_out: Option<u64>,
    pub estimated: bool,
    pub tools_removed: Cow<'a, str>,
    pub tools_narrowed: Cow<'a, str>,
    pub masked: bool,
    pub error: Cow<'a, str>,
    pub event: Cow<'a, str>,
    pub id: Cow<'a, str>,
    pub rule: Cow<'a, str>,
    pub by: Cow<'a, str>,
    pub until: Cow<'a, str>,
    pub count: Option<u64>,
    pub source: Option<IpAddr>,
    pub container: Cow<'a, str>,
    pub process: Cow<'a, str>,
    pub duration_ms: Option<f64>,
    pub pid: Option<u32>,
}

impl<'a> LogLine<'a> {
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        serde_json::from_str::<Self>(str::from_utf8(line).ok()?)
            .ok()
            .filter(|own| own.kind.is_some())
    }

    /// Appends it as JSON in printable ASCII, with a line feed.
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        let mut serializer = serde_json::Serializer::with_formatter(&mut *out, PrintableAscii);
        self.serialize(&mut serializer).expect("strings and numbers serialise into memory");
        out.push(b'\n');
    }
}

/// JSON may hold DEL, C1 controls and direction overrides as they are, and terminals act on them.
struct PrintableAscii;

impl serde_json::ser::Formatter for PrintableAscii {
    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().all(|byte| byte < 0x7f) {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}
