//! Reads single header fields and query parameters.

use http::{HeaderMap, Uri, header};
use std::borrow::Cow;

/// Endings of the names under which APIs take keys, in lower case and without separators.
const KEY_NAMES: [&str; 10] = [
    "auth",
    "authentication",
    "authorization",
    "credential",
    "key",
    "password",
    "secret",
    "sig",
    "signature",
    "token",
];

/// Names that end so mark a retry, a handshake or a place in a listing, and prove nobody's identity.
const NOT_KEY_NAMES: [&str; 8] = [
    "cachekey",
    "clienttoken",
    "continuationtoken",
    "idempotencykey",
    "idempotencytoken",
    "nexttoken",
    "pagetoken",
    "websocketkey",
];

/// Some servers split a query at semicolons too.
pub fn query_pairs(uri: &Uri) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
    uri.query()
        .into_iter()
        .flat_map(|query| query.split(';'))
        .flat_map(|part| form_urlencoded::parse(part.as_bytes()))
}

/// Whether APIs are known to take a key in a header or query parameter called `name`.
pub fn names_a_key(name: &str) -> bool {
    let letters = || name.bytes().filter(u8::is_ascii_alphabetic).map(|b| b.to_ascii_lowercase());
    let ends_with = |ending: &&str| letters().rev().take(ending.len()).eq(ending.bytes().rev());
    KEY_NAMES.iter().any(ends_with) && !NOT_KEY_NAMES.iter().any(ends_with)
}

pub fn media_type(headers: &HeaderMap) -> &str {
    let mut values = headers.get_all(header::CONTENT_TYPE).iter();
    let only =
        values.next().filter(|_| values.next().is_none()).and_then(|value| value.to_str().ok());
    only.and_then(|value| value.split(';').next()).unwrap_or_default().trim()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_names_are_told_from_their_look_alikes() {
        for name in [
            "Authorization",
            "X_API_KEY",
            "api-key",
            "private-token",
            "X-Auth-Key",
            "X-Amz-Signature",
            "sig",
            "access_token",
            "key",
        ] {
            assert!(names_a_key(name), "{name}");
        }
        for name in ["idempotency-key", "pageToken", "anthropic-version", "x-stainless-os", ""] {
            assert!(!names_a_key(name), "{name}");
        }
    }
}
