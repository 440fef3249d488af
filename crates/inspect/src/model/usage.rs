//! The tokens that an answer reports, as `data/usage.toml` describes them.

use crate::json::{Key, Reader, Result, fold};
use base64::{Engine, engine::general_purpose::STANDARD as BASE64};
use http::HeaderMap;
use jiter::Peek;
use serde::Deserialize;
use std::{ops::Add, sync::LazyLock};

static USAGE: LazyLock<Table> = LazyLock::new(|| {
    let mut table: Table =
        toml::from_str(include_str!("../../data/usage.toml")).expect("the usage parses");
    let shapes = table.shape.iter_mut().flat_map(|shape| [&mut shape.input, &mut shape.output]);
    for key in shapes.chain([&mut table.reports, &mut table.totals, &mut table.ends]).flatten() {
        *key = fold(key);
    }
    table.continues = fold(&table.continues);
    table
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    reports: Vec<String>,
    steps: String,
    totals: Vec<String>,
    asks: Vec<String>,
    begins: Vec<String>,
    continues: String,
    ends: Vec<String>,
    failed: String,
    rejected: String,
    input_header: String,
    output_header: String,
    shape: Vec<Shape>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Shape {
    input: Vec<String>,
    output: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tokens {
    /// Those read from a cache count too.
    pub input: u64,
    /// Those of reasoning count too.
    pub output: u64,
}

/// What matters of a whole answer, or of one event of a stream.
#[derive(Default)]
pub struct Message {
    /// A stream's reports are running totals.
    pub usage: Option<Tokens>,
    /// It has an empty list of choices, which only a client that asked for usage expects.
    pub has_no_choices: bool,
    pub progress: Option<Progress>,
}

/// What an event shows of the answer that it belongs to.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    Begun,
    Continued,
    Ended,
    Failed,
    /// It is an error that belongs to no answer.
    Rejected,
}

impl Tokens {
    /// What an answer may put out if its request states no limit. Few models write more at once.
    pub const UNSTATED_OUTPUT: Self = Self { input: 0, output: 128_000 };

    pub fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }

    pub fn max(self, other: Self) -> Self {
        Self { input: self.input.max(other.input), output: self.output.max(other.output) }
    }
}

impl Add for Tokens {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            input: self.input.saturating_add(other.input),
            output: self.output.saturating_add(other.output),
        }
    }
}

impl Message {
    /// Returns as much as it finds before anything that is not JSON.
    pub fn read(text: &[u8]) -> Self {
        let mut message = Self::default();
        let _ = Reader::leniently(text, |reader| {
            reader.elements(|reader| reader.members(|reader, key| message.member(reader, key)))
        });
        message
    }

    /// Reads the payload of an event of Bedrock's, which may wrap the model's own in base64.
    pub fn read_wrapped(payload: &[u8]) -> Self {
        let mut inner = None;
        let _ = Reader::leniently(payload, |reader| {
            reader.members(|reader, key| match key.as_str() {
                "bytes" => reader
                    .string()
                    .map(|text| inner = text.and_then(|text| BASE64.decode(text).ok())),
                _ => reader.skip(),
            })
        });
        Self::read(inner.as_deref().unwrap_or(payload))
    }

    fn member(&mut self, reader: &mut Reader, key: &Key) -> Result {
        let name = key.as_str();
        let within = |path: &'static String| path.strip_prefix(name)?.strip_prefix('.');
        if name == "type" {
            let progress = match reader.string()?.unwrap_or_default() {
                kind if USAGE.begins.iter().any(|one| one == kind) => Some(Progress::Begun),
                kind if kind == USAGE.failed => Some(Progress::Failed),
                kind if kind == USAGE.rejected => Some(Progress::Rejected),
                _ => None,
            };
            self.progress = progress.or(self.progress);
            Ok(())
        } else if name == "choices" && reader.peek()? == Peek::Array {
            self.has_no_choices = true;
            reader.elements(|reader| {
                self.has_no_choices = false;
                reader.skip()
            })
        } else if let Some(path) = USAGE.reports.iter().find(|report| *report == name) {
            self.report(reader, path)
        } else if USAGE.reports.iter().any(|report| within(report).is_some()) {
            reader.members(|reader, key| {
                match USAGE.reports.iter().find(|report| within(report) == Some(key.as_str())) {
                    Some(path) => self.report(reader, path),
                    None => reader.skip(),
                }
            })
        } else if let Some(inner) = within(&USAGE.continues) {
            reader.members(|reader, key| {
                self.progress =
                    self.progress.or((key.as_str() == inner).then_some(Progress::Continued));
                reader.skip()
            })
        } else {
            if name == USAGE.rejected && reader.peek()? == Peek::Object {
                self.progress.get_or_insert(Progress::Rejected);
            }
            reader.skip()
        }
    }

    fn report(&mut self, reader: &mut Reader, path: &String) -> Result {
        if let Some(tokens) = read_report(reader)? {
            self.usage = Some(tokens.max(self.usage.unwrap_or_default()));
            if USAGE.ends.contains(path) && self.progress != Some(Progress::Begun) {
                self.progress = Some(Progress::Ended);
            }
        }
        Ok(())
    }
}

fn read_report(reader: &mut Reader) -> Result<Option<Tokens>> {
    let mut shapes = vec![Tokens::default(); USAGE.shape.len()];
    let (mut steps, mut total, mut has_count) = (Tokens::default(), 0, false);
    reader.members(|reader, key| {
        let is_in = |names: &[String]| names.iter().any(|name| name == key.as_str());
        if key.as_str() == USAGE.steps {
            return reader.elements(|reader| {
                read_report(reader).map(|step| steps = steps + step.unwrap_or_default())
            });
        }
        let Some(count) = reader.count()? else { return Ok(()) };
        let if_in = |names| if is_in(names) { count } else { 0 };
        for (sum, shape) in shapes.iter_mut().zip(&USAGE.shape) {
            *sum = *sum + Tokens { input: if_in(&shape.input), output: if_in(&shape.output) };
            has_count |= is_in(&shape.input) || is_in(&shape.output);
        }
        total = total.max(if_in(&USAGE.totals));
        Ok(())
    })?;
    let tokens = shapes.into_iter().fold(steps, Tokens::max);
    let output = tokens.output.max(total.saturating_sub(tokens.input));
    Ok((has_count || total > 0).then_some(Tokens { output, ..tokens }))
}

pub fn usage_in_headers(headers: &HeaderMap) -> Option<Tokens> {
    let count = |name: &str| headers.get(name)?.to_str().ok()?.parse().ok();
    let output = count(&USAGE.output_header).unwrap_or(0);
    Some(Tokens { input: count(&USAGE.input_header)?, output })
}

/// Whether a message with this JSON for its `type` makes the model answer.
pub fn asks(kind: &[u8]) -> bool {
    serde_json::from_slice::<String>(kind).is_ok_and(|kind| USAGE.asks.contains(&kind))
}
