//! The bytes that clients leave as they are in a request's target, and that hyper takes only escaped.

use egress_policy::{Reason, Refusal};
use percent_encoding::percent_encode_byte;

/// Whether it is a path that surely needs no escaping.
pub fn is_plain(target: &[u8]) -> bool {
    let is_odd = |byte: &u8| !byte.is_ascii_graphic() || matches!(byte, b'"' | b'<' | b'>' | b'`');
    !target.iter().any(is_odd)
}

/// Percent-encodes what hyper would refuse, and nothing else. Returns `None` if there is a space or
/// a control character, at which one server ends the target and another does not.
pub fn escape(target: &[u8]) -> Option<String> {
    let (mut escaped, mut is_in_query) = (String::new(), false);
    for chunk in target.utf8_chunks() {
        for one in chunk.valid().chars() {
            is_in_query |= one == '?';
            match (one, is_in_query) {
                (..=' ', _) => return None,
                ('<' | '>' | '\x7f', _) | ('"', true) | ('`', false) => {
                    escaped.push_str(percent_encode_byte(one as u8));
                }
                _ => escaped.push(one),
            }
        }
        escaped.extend(chunk.invalid().iter().copied().map(percent_encode_byte));
    }
    Some(escaped)
}

pub fn refusal() -> Refusal {
    Reason::BadRequest.because(
        "The request's target is not a path, or holds a space or a control character. \
         Percent-encode it.",
    )
}
