//! What must hold of this module's parsers, for the fuzz targets.

use super::{
    Signing,
    presentation::{holds, holds_only, subprotocols, swap, swap_in_query},
    sigv4::Claim,
};
use egress_ipc::Value;
use http::{HeaderValue, request::Parts};
use std::{sync::Arc, time::SystemTime};

const PLACEHOLDER: &str = "PLACEHOLDER";

/// Puts a key in a head in each way that there is.
pub fn present(mut head: Parts, host: &HeaderValue) {
    for value in head.headers.values().map(HeaderValue::as_bytes) {
        let is_held = holds(value, PLACEHOLDER);
        assert!(is_held || !holds_only(value, PLACEHOLDER));
        assert!(subprotocols(value).all(|(offer, _)| !offer.contains(&b',')));
        assert_eq!(swap(value, PLACEHOLDER, "the-key").is_some(), is_held);
    }
    if let Some(swapped) = swap_in_query(&head.uri, |name| name == "key", PLACEHOLDER, "a&b#c") {
        assert_eq!(swapped.path(), head.uri.path());
    }
    if let Some(claim) = Claim::find(&head, PLACEHOLDER, "made-up") {
        let value: Value =
            serde_json::from_str(r#"{"secret": "the-key", "aws": {"key_id": "AKID"}}"#).unwrap();
        drop(Signing::new(claim, Arc::new(value)).sign(&mut head, host, b"", SystemTime::now()));
    }
}
