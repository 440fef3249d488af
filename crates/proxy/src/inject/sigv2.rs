//! S3's older signature, with which boto3 presigns URLs in most regions.
//!
//! It cannot be replaced by SigV4, since it names no region. It is made anew in the `Authorization`
//! header, where it is good for minutes, and no redirect can hand it to the worker.

use super::presentation::without_parameters;
use aws_lc_rs::hmac;
use base64::prelude::*;
use egress_ipc::Value;
use egress_policy::query_pairs;
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{AUTHORIZATION, DATE, HOST},
    request::Parts,
};
use jiff::fmt::rfc2822::DateTimePrinter;
use percent_encoding::percent_decode_str;
use std::{collections::BTreeMap, time::SystemTime};

const SIGNATURE_PARAMETERS: [&str; 3] = ["AWSAccessKeyId", "Expires", "Signature"];
const CONTENT_HEADERS: [&str; 2] = ["content-md5", "content-type"];
/// The only parameters that the signature covers, besides those that start with `response-`.
const SUBRESOURCES: &str = "accelerate acl analytics cors defaultObjectAcl delete inventory lifecycle location \
    logging metrics notification object-lock partNumber policy replication requestPayment restore select \
    select-type storageClass tagging torrent uploadId uploads versionId versioning versions website";

/// A signature of the worker's that has been verified.
pub struct Claim {
    /// `/BUCKET` if the host names the bucket, and else empty.
    bucket: String,
}

impl Claim {
    /// The signature covers the bucket's name, and only the client knows which part of the host that
    /// is. The right one gives the worker's own signature, with the made-up `secret` that it has.
    pub fn find(head: &Parts, key_id: &str, secret: &str) -> Option<Self> {
        let parameter =
            |wanted| query_pairs(&head.uri).find(|(name, _)| name == wanted).map(|pair| pair.1);
        let (signature, date) = match head.headers.get(AUTHORIZATION) {
            Some(header) => {
                let login = header.to_str().ok()?.strip_prefix("AWS ")?;
                let date =
                    head.headers.get(DATE).filter(|_| !head.headers.contains_key("x-amz-date"));
                let date = date.map_or(Ok(""), HeaderValue::to_str).ok()?;
                (login.strip_prefix(key_id)?.strip_prefix(':')?.into(), date.into())
            }
            None if parameter("AWSAccessKeyId")? == key_id => {
                (parameter("Signature")?, parameter("Expires")?)
            }
            None => return None,
        };
        let stated = head.headers.get(HOST).and_then(|host| host.to_str().ok()?.split(':').next());
        let host = head.uri.host().or(stated)?;
        let ends = host.match_indices('.').map(|(end, _)| end).chain([host.len()]);
        let buckets =
            [String::new()].into_iter().chain(ends.map(|end| format!("/{}", &host[..end])));
        let headers = signed_headers(head)?;
        let mut claims = buckets.map(|bucket| Self { bucket });
        claims.find(|claim| claim.signature(head, &headers, &date, secret) == signature)
    }

    pub fn sign(&self, head: &mut Parts, value: &Value, now: SystemTime) -> Option<()> {
        let aws = value.aws.as_ref()?;
        let mut headers = signed_headers(head)?;
        headers.remove("x-amz-date");
        headers.remove("x-amz-security-token");
        if let Some(token) = &aws.session_token {
            headers.insert("x-amz-security-token", sensitive(token.expose())?);
        }
        let date =
            DateTimePrinter::new().timestamp_to_rfc9110_string(&now.try_into().ok()?).ok()?;
        let signature = self.signature(head, &headers, &date, value.secret.expose());
        headers.insert(DATE, date.parse().ok()?);
        headers
            .insert(AUTHORIZATION, sensitive(&format!("AWS {}:{signature}", aws.key_id.expose()))?);
        head.uri = without_parameters(&head.uri, |name| {
            SIGNATURE_PARAMETERS.contains(&name)
                || CONTENT_HEADERS.contains(&name)
                || is_amazons(name)
        })?;
        head.headers.remove("x-amz-date");
        head.headers.remove("x-amz-security-token");
        head.headers.extend(headers);
        Some(())
    }

    fn signature(&self, head: &Parts, headers: &HeaderMap, date: &str, secret: &str) -> String {
        let mut joined = BTreeMap::<&str, Vec<&[u8]>>::new();
        for (name, value) in headers {
            joined.entry(name.as_str()).or_default().push(value.as_bytes().trim_ascii());
        }
        let mut lines = vec![head.method.as_str().into()];
        lines.extend(
            CONTENT_HEADERS.map(|name| joined.remove(name).unwrap_or_default().join(&b',')),
        );
        lines.push(date.into());
        lines.extend(
            joined
                .iter()
                .map(|(name, values)| [name.as_bytes(), b":", &values.join(&b',')].concat()),
        );
        let mut resource = [&self.bucket, head.uri.path()].concat().into_bytes();
        let name_of = |pair: &'_ &str| pair.split('=').next().unwrap_or_default().to_owned();
        let mut subresources: Vec<_> = head.uri.query().unwrap_or_default().split('&').collect();
        subresources.retain(|pair| is_subresource(&name_of(pair)));
        subresources.sort_by_cached_key(name_of);
        for (index, pair) in subresources.into_iter().enumerate() {
            resource.push(if index == 0 { b'?' } else { b'&' });
            resource.extend(percent_decode_str(pair));
        }
        lines.push(resource);
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret.as_bytes());
        BASE64_STANDARD.encode(hmac::sign(&key, &lines.join(&b'\n')))
    }
}

/// A presigned URL has Amazon's headers in its query, and the client need not repeat them.
fn signed_headers(head: &Parts) -> Option<HeaderMap> {
    let is_signed = |name: &str| is_amazons(name) || CONTENT_HEADERS.contains(&name);
    let mut headers = HeaderMap::new();
    for (name, value) in head.headers.iter().filter(|(name, _)| is_signed(name.as_str())) {
        headers.try_append(name, value.clone()).ok()?;
    }
    for (name, value) in query_pairs(&head.uri).filter(|(name, _)| is_amazons(name)) {
        let name = HeaderName::try_from(&*name).ok()?;
        headers
            .try_entry(name)
            .ok()?
            .or_try_insert(HeaderValue::from_bytes(value.as_bytes()).ok()?)
            .ok()?;
    }
    Some(headers)
}

fn is_amazons(name: &str) -> bool {
    name.get(..6).is_some_and(|start| start.eq_ignore_ascii_case("x-amz-"))
}

fn is_subresource(name: &str) -> bool {
    name.starts_with("response-") || SUBRESOURCES.split(' ').any(|known| known == name)
}

fn sensitive(text: &str) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_str(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}
