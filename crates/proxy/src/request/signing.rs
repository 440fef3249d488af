//! Signs a request to AWS anew, reading its body first where the signature covers that.

use crate::{
    inject::Signing,
    upstream::{Outbound, RequestBody},
};
use egress_policy::{Reason, Refusal};
use http::request::Parts;
use std::time::SystemTime;

/// Bedrock takes 25 MB.
const MAX_SIGNED_BYTES: usize = 32 << 20;

pub async fn sign(
    signing: &Signing,
    head: &mut Parts,
    outbound: &Outbound,
    request_body: &mut RequestBody,
) -> Result<(), Refusal> {
    let body = if signing.needs_body() {
        request_body.read_whole(MAX_SIGNED_BYTES).await?.ok_or_else(|| {
        Reason::BadRequest.because(format!(
            "A body must be read whole to be signed, and this one is over {} MiB. Put it in S3, which has no such limit.",
            MAX_SIGNED_BYTES >> 20
        ))
    })?
    } else {
        Default::default()
    };
    signing.sign(head, &outbound.host_header, &body, SystemTime::now())
}
