//! Checks a request's head, and reads from it what policy needs to know.

use crate::{Authority, Host, Limit, Reason, Refusal, query_pairs};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Version, header, request::Parts, uri::Scheme,
};

pub const MAX_BYTES: usize = 64 << 10;
/// Every reading of a path is judged, so its length bounds the work for one request.
const MAX_PATH_BYTES: usize = 8 << 10;

/// What the connection says of where its requests go.
#[derive(Default)]
pub struct ConnectionInfo {
    /// `None` for plain HTTP to the explicit proxy, where each request names its own.
    pub port: Option<u16>,
    /// The host that a CONNECT to the explicit proxy named.
    pub connected_to: Option<Host>,
    /// The name that the certificate was shown for; `None` without TLS.
    pub tls_name: Option<Host>,
}

/// What one pass over the header names found.
#[derive(Default)]
pub struct Marks {
    pub upgrade: bool,
    pub websocket: bool,
    pub method_override: bool,
    pub dns: bool,
}

/// The one host that every part of the request names, and the `Host` value to pass on.
pub fn host(head: &Parts) -> Result<(Authority, HeaderValue), Refusal> {
    let parse = |text: &[u8]| {
        let text = str::from_utf8(text)
            .map_err(|_| Reason::BadRequest.because("The host is not ASCII."))?;
        text.parse::<Authority>()
            .map_err(|error| Reason::BadRequest.because(format!("The host is not valid: {error}.")))
    };
    let mut headers = head.headers.get_all(header::HOST).iter();
    let in_target =
        head.uri.authority().and_then(|authority| HeaderValue::from_str(authority.as_str()).ok());
    match (headers.next(), headers.next(), in_target) {
        (Some(_), Some(_), _) => {
            Err(Reason::HostMismatch.because("The request has more than one Host header."))
        }
        (None, _, None) => check_wellformed(head)
            .and(Err(Reason::BadRequest.because("The request has no Host header."))),
        (Some(header), _, Some(target))
            if parse(header.as_bytes())? != parse(target.as_bytes())? =>
        {
            Err(Reason::HostMismatch
                .because("The Host header and the request's target name different hosts."))
        }
        (Some(header), ..) => Ok((parse(header.as_bytes())?, header.clone())),
        (None, _, Some(target)) => Ok((parse(target.as_bytes())?, target)),
    }
}

/// Refuses what no rule can allow.
pub fn validate(head: &Parts, named: &Authority, info: &ConnectionInfo) -> Result<(), Refusal> {
    check_wellformed(head)?;
    // TRACE and TRACK would show the worker the request as the origin got it, key and all.
    if ["CONNECT", "TRACE", "TRACK"]
        .iter()
        .any(|method| head.method.as_str().eq_ignore_ascii_case(method))
    {
        return Err(Reason::ProtocolNotAllowed.because(
            "CONNECT, TRACE and TRACK are not forwarded. Connect directly, with no proxy variables.",
        ));
    }
    if let Some(shown) = info.tls_name.as_ref().filter(|shown| **shown != named.host) {
        let named = &named.host;
        return Err(Reason::HostMismatch
            .because(format!("The request is for {named}, but TLS was set up for {shown}.")));
    }
    if let Some(Host::Name(asked)) = &info.connected_to
        && named.host != Host::Name(asked.clone())
    {
        let named = &named.host;
        return Err(Reason::HostMismatch
            .because(format!("The request is for {named}, but the CONNECT was for {asked}.")));
    }
    if info.port.is_none() && head.uri.scheme() != Some(&Scheme::HTTP) {
        return Err(
            Reason::BadRequest.because("The explicit proxy takes CONNECT, or a whole http:// URL.")
        );
    }
    if named.port.zip(info.port).is_some_and(|(named, own)| named != own) {
        return Err(Reason::HostMismatch
            .because("The Host header names another port than the connection's."));
    }
    // hyper sees to this for HTTP/1.
    let size = |(name, value): (&HeaderName, &HeaderValue)| name.as_str().len() + value.len();
    if head.version == Version::HTTP_2 && head.headers.iter().map(size).sum::<usize>() > MAX_BYTES {
        return Err(Limit::Head.refusal());
    }
    let path = head.uri.path();
    if path.len() > MAX_PATH_BYTES {
        return Err(
            Reason::BadRequest.because(format!("The path is longer than {MAX_PATH_BYTES} bytes."))
        );
    }
    if !path.starts_with('/') && (path != "*" || head.method != Method::OPTIONS) {
        return Err(Reason::BadRequest.because("The request's target is not a path."));
    }
    if !has_plain_framing(&head.headers) {
        return Err(
            Reason::BadRequest.because("The only transfer coding that is forwarded is `chunked`.")
        );
    }
    Ok(())
}

pub fn marks(head: &Parts) -> Marks {
    let mut marks = Marks::default();
    for (name, value) in &head.headers {
        if name == header::UPGRADE {
            // Java's clients offer these with each plain request. The header is dropped all the same.
            marks.upgrade |= value != "h2c" && !value.as_bytes().starts_with(b"TLS/");
            marks.websocket |= value.as_bytes().eq_ignore_ascii_case(b"websocket");
        }
        if name == header::ACCEPT || name == header::CONTENT_TYPE {
            marks.dns |= names_dns(value.as_bytes());
        }
        // CGI and its heirs read `_` as `-`.
        let spelt = |word: &str| {
            name.as_str().bytes().map(|b| if b == b'_' { b'-' } else { b }).eq(word.bytes())
        };
        marks.method_override |=
            ["x-http-method-override", "x-http-method", "x-method-override"].into_iter().any(spelt);
    }
    let last_segment = head.uri.path().trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    marks.dns |= last_segment.eq_ignore_ascii_case("dns-query");
    for (name, value) in query_pairs(&head.uri) {
        marks.method_override |= name.eq_ignore_ascii_case("_method");
        marks.dns |= match &*name {
            // In Base64, one question and no answer.
            "dns" => value.get(4..12).is_some_and(|counts| counts.ends_with("ABAAAA")),
            "name" => head.uri.path() == "/resolve",
            "ct" => names_dns(value.as_bytes()),
            _ => false,
        };
    }
    marks
}

/// Whether a list of media types has one of DNS over HTTPS.
fn names_dns(types: &[u8]) -> bool {
    let has =
        |part: &[u8]| types.windows(part.len()).any(|window| window.eq_ignore_ascii_case(part));
    has(b"/dns-") || has(b"/oblivious-dns-")
}

/// Any other transfer coding would be lost when the body is framed anew.
fn has_plain_framing(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(header::TRANSFER_ENCODING).iter();
    codings.next().is_none_or(|only| {
        only.as_bytes().eq_ignore_ascii_case(b"chunked") && codings.next().is_none()
    })
}

/// An extension of a request that stands in for one which could not be read.
#[derive(Clone)]
pub struct Malformed(pub Refusal);

fn check_wellformed(head: &Parts) -> Result<(), Refusal> {
    head.extensions.get().map_or(Ok(()), |Malformed(refusal)| Err(refusal.clone()))
}
