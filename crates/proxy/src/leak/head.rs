//! The leak guard and the response guard, but for the streaming of bodies. No I/O.

use bytes::Bytes;
use egress_policy::{Host, Limit, Reason, Refusal, media_type};
use egress_scan::{Coding, Content, Format, Framing, Scanner, Stop};
use http::{HeaderMap, HeaderValue, header, request, response};
use hyper::ext::ReasonPhrase;

/// Clients and buckets state these for a body that has no coding at all.
const NO_CODING: [&str; 6] = ["", "binary", "identity", "none", "utf-8", "utf8"];

pub fn leak(place: &str) -> Refusal {
    Reason::CredentialLeak.because(format!(
        "Its {place} holds a secret that egress manages. No rule allows that; send the placeholder \
         from the credential's variable, in the credential's own header."
    ))
}

pub fn refusal(stop: Stop) -> Refusal {
    match stop {
        Stop::Secret => leak("body"),
        Stop::NoRoom => Limit::Unpacking.refusal(),
        other => Reason::UnreadableBody.because(format!(
            "The body cannot be searched for secrets, since {other}. Send it uncompressed."
        )),
    }
}

/// The part of the head that holds a secret, if one does.
pub fn find_in_head(
    secrets: &Scanner,
    host: Option<&Host>,
    head: &request::Parts,
) -> Option<&'static str> {
    let target = head.uri.path_and_query().map_or("", |target| target.as_str());
    if matches!(host, Some(Host::Name(name)) if secrets.finds_in_name(name.as_str())) {
        Some("host name")
    } else if secrets.finds(target.as_bytes()) || secrets.finds(head.method.as_str().as_bytes()) {
        Some("URL")
    } else {
        finds_in_fields(secrets, &head.headers).then_some("head")
    }
}

fn finds_in_fields(secrets: &Scanner, fields: &HeaderMap) -> bool {
    fields
        .iter()
        .any(|(name, value)| secrets.finds(value.as_bytes()) || secrets.finds(name.as_ref()))
}

/// Returns whether there was anything to mask.
pub fn mask_head(secrets: &Scanner, head: &mut response::Parts) -> bool {
    let in_reason = head
        .extensions
        .get::<ReasonPhrase>()
        .is_some_and(|reason| secrets.finds(reason.as_bytes()));
    if in_reason {
        head.extensions.remove::<ReasonPhrase>();
    }
    mask_fields(secrets, &mut head.headers) || in_reason
}

/// A field whose name holds a secret is removed.
pub fn mask_fields(secrets: &Scanner, fields: &mut HeaderMap) -> bool {
    if !finds_in_fields(secrets, fields) {
        return false;
    }
    let doomed: Vec<_> =
        fields.keys().filter(|name| secrets.finds(name.as_ref())).cloned().collect();
    for name in doomed {
        drop(fields.remove(name));
    }
    for value in fields.values_mut() {
        let mut text = value.as_bytes().to_vec();
        if secrets.mask(&mut text) {
            *value = HeaderValue::from_bytes(&text).unwrap_or(HeaderValue::from_static(""));
        }
    }
    true
}

/// How a body with these headers is read. `plain` is its content if they name no coding. `None` if
/// they name one that is unknown, or several.
pub fn format(headers: &HeaderMap, plain: Content) -> Option<Format> {
    let mut format = Format { framing: message_framing(headers), content: plain };
    for value in headers.get_all(header::CONTENT_ENCODING) {
        for name in value.to_str().ok()?.to_ascii_lowercase().split(',').map(str::trim) {
            match (name, format.content) {
                _ if NO_CODING.contains(&name) => {}
                // A bucket may have stored this with an object, so only the hash header counts.
                ("aws-chunked", _) => {}
                (_, Content::Coded(_)) => return None,
                _ => {
                    format = Format { framing: None, content: Content::Coded(Coding::named(name)?) }
                }
            }
        }
    }
    if headers
        .get("x-amz-content-sha256")
        .is_some_and(|hash| hash.as_bytes().starts_with(b"STREAMING-"))
    {
        format.framing = Some(Framing::AwsChunks);
    }
    Some(format)
}

/// The text of a whole body. `None` if it cannot be read, or is longer than `limit`.
pub fn unpack(headers: &HeaderMap, body: Bytes, limit: usize) -> Option<Bytes> {
    let Content::Coded(coding) = format(headers, Content::Plain)?.content else {
        return Some(body);
    };
    coding.unpack(body, limit).map(Bytes::from)
}

/// Whether each event of such a body ends in something that no key has.
pub fn marks_its_events(headers: &HeaderMap) -> bool {
    let kind = media_type(headers);
    kind == "text/event-stream" || kind.contains("json")
}

/// Keeps the origin from choosing a coding that the response guard could not read.
pub fn accept_only_readable(headers: &mut HeaderMap) {
    let is_readable = |offer: &&str| {
        let name = offer.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        name == "identity" || Coding::named(&name).is_some()
    };
    let offers = || {
        headers
            .get_all(header::ACCEPT_ENCODING)
            .iter()
            .flat_map(|value| value.to_str().unwrap_or("?").split(','))
    };
    if !offers().all(|offer| is_readable(&offer)) {
        let kept = offers()
            .filter(is_readable)
            .map(str::trim)
            .chain(["identity"])
            .collect::<Vec<_>>()
            .join(", ");
        headers.remove(header::ACCEPT_ENCODING);
        headers.extend(HeaderValue::try_from(kept).map(|value| (header::ACCEPT_ENCODING, value)));
    }
    // A compressed message could only be stopped, not masked.
    if message_framing(headers).is_some() {
        for name in ["grpc-accept-encoding", "connect-accept-encoding"] {
            if let Some(value) = headers.get_mut(name) {
                *value = HeaderValue::from_static("identity");
            }
        }
    }
}

fn message_framing(headers: &HeaderMap) -> Option<Framing> {
    let kind = media_type(headers).strip_prefix("application/")?;
    let coding = |name| Coding::named(headers.get(name)?.to_str().ok()?);
    match kind.split('+').next()? {
        "grpc" | "grpc-web" => Some(Framing::Grpc(coding("grpc-encoding"))),
        "connect" => Some(Framing::Grpc(coding("connect-content-encoding"))),
        "vnd.amazon.eventstream" => Some(Framing::AwsEvents),
        _ => None,
    }
}
