//! What a budget needs of a request: its worst case, and a report of its usage.

use super::{Cost, Endpoint, Tokens, outline::Outline, tools};
use crate::{
    edit::Edit,
    json::{Reader, fold},
};
use serde_json::Value;

/// What a request may read besides its body. Few models have a larger context.
const ATTACHED_INPUT: u64 = 1_000_000;
/// What one piece of audio or one image counts as, if its model reports no tokens.
const MEDIA_TOKENS: u64 = 8_000;

/// Returns the most that a request can be expected to use. No token is shorter than a byte.
pub fn worst_case(endpoint: &Endpoint, body: &[u8], outline: &Outline) -> Tokens {
    let reads_more = outline.has_attachment || !outline.tools.is_empty();
    let stated = endpoint.output.iter().filter_map(|path| output_limit(body, outline, path));
    let (input, output) = match endpoint.cost {
        Cost::Free => (0, 0),
        Cost::Embedding => (body.len() as u64, 0),
        Cost::Media => (0, MEDIA_TOKENS),
        Cost::Generation => (
            body.len() as u64 + if reads_more { ATTACHED_INPUT } else { 0 },
            stated.max().unwrap_or(Tokens::UNSTATED_OUTPUT.output),
        ),
    };
    Tokens { input, output: output.saturating_mul(outline.copies.max(1)).min(u32::MAX.into()) }
}

/// Returns the limit at a path of one or two keys, or `None` if there is no such field.
fn output_limit(body: &[u8], outline: &Outline, path: &str) -> Option<u64> {
    let (first, second) = path.split_once('.').map_or((path, None), |(a, b)| (a, Some(fold(b))));
    let field = outline.field(first).filter(|field| &body[field.value.clone()] != b"null")?;
    let mut found = None;
    let read = Reader::leniently(&body[field.value.clone()], |reader| match &second {
        // A provider that goes by the spelling would ignore it.
        None => reader.count().map(|count| found = count.filter(|_| field.is_spelt(first, body))),
        Some(second) => reader.members(|reader, key| {
            if key.as_str() == second {
                reader.count().map(|count| found = count)
            } else {
                reader.skip()
            }
        }),
    });
    Some(read.ok().and(found).filter(|limit| *limit > 0).unwrap_or(Tokens::UNSTATED_OUTPUT.output))
}

/// Returns the edit that turns on `OPTIONS.FLAG`, unless it is on.
pub fn ask_for_usage(body: &[u8], outline: &Outline, path: &str) -> Option<Edit> {
    let (key, flag) = path.split_once('.')?;
    let field = outline.field(key);
    let written = field.map(|field| &body[field.value.clone()]).filter(|text| text.len() <= 1024);
    let mut options =
        written.and_then(|text| serde_json::from_slice(text).ok()).unwrap_or(Value::Null);
    let is_as_written = field.is_some_and(|field| field.is_spelt(key, body));
    if is_as_written && options[flag] == true {
        return None;
    }
    tools::put(&mut options, flag, Some(true.into()));
    Some(match field {
        Some(field) => Edit::Replace(field.whole.clone(), format!("\"{key}\":{options}").into()),
        None => {
            let end = outline.fields.last()?.whole.end;
            Edit::Replace(end..end, format!(",\"{key}\":{options}").into())
        }
    })
}
