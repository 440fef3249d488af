//! Reads a request's head for policy, and rewrites heads for the next hop. No I/O.

#![forbid(unsafe_code)]

use super::heads::AmbiguousFraming;
use crate::{
    credentials::query_pairs,
    policy::{Authority, Host, Limit, Reason, Refusal},
};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Uri, Version,
    header::{self, Entry},
    request::Parts,
    uri::{self, PathAndQuery, Scheme},
};

pub const MAX_BYTES: usize = 64 << 10;
/// Every reading of a path is judged, so its length bounds the work for one request.
const MAX_PATH_BYTES: usize = 8 << 10;

/// What the connection says of where its requests go.
#[derive(Default)]
pub struct Channel {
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
        (None, _, None) => Err(Reason::BadRequest.because("The request has no Host header.")),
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
pub fn check(head: &Parts, named: &Authority, channel: &Channel) -> Result<(), Refusal> {
    // TRACE and TRACK would show the worker the request as the origin got it, key and all.
    if ["CONNECT", "TRACE", "TRACK"]
        .iter()
        .any(|method| head.method.as_str().eq_ignore_ascii_case(method))
    {
        return Err(Reason::ProtocolNotAllowed.because(
            "CONNECT, TRACE and TRACK are not forwarded. Connect directly, with no proxy variables.",
        ));
    }
    if let Some(shown) = channel.tls_name.as_ref().filter(|shown| **shown != named.host) {
        let named = &named.host;
        return Err(Reason::HostMismatch
            .because(format!("The request is for {named}, but TLS was set up for {shown}.")));
    }
    if let Some(Host::Name(asked)) = &channel.connected_to
        && named.host != Host::Name(asked.clone())
    {
        let named = &named.host;
        return Err(Reason::HostMismatch
            .because(format!("The request is for {named}, but the CONNECT was for {asked}.")));
    }
    if channel.port.is_none() && head.uri.scheme() != Some(&Scheme::HTTP) {
        return Err(
            Reason::BadRequest.because("The explicit proxy takes CONNECT, or a whole http:// URL.")
        );
    }
    if named.port.zip(channel.port).is_some_and(|(named, own)| named != own) {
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
    if head.extensions.get::<AmbiguousFraming>().is_some() {
        return Err(Reason::BadRequest
            .because("The request has both Content-Length and Transfer-Encoding; send one."));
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
pub fn has_plain_framing(headers: &HeaderMap) -> bool {
    let mut codings = headers.get_all(header::TRANSFER_ENCODING).iter();
    codings.next().is_none_or(|only| {
        only.as_bytes().eq_ignore_ascii_case(b"chunked") && codings.next().is_none()
    })
}

/// Removes the headers that speak only of the hop that they came over, and those that `also` picks.
pub fn remove_hop_headers(headers: &mut HeaderMap, also: impl Fn(&HeaderName) -> bool) {
    let mut doomed: Vec<HeaderName> = Vec::new();
    for (name, value) in &*headers {
        if name == header::CONNECTION {
            let listed = value.as_bytes().split(|byte| *byte == b',').map(<[u8]>::trim_ascii);
            let listed = listed.filter(|name| !name.eq_ignore_ascii_case(b"keep-alive"));
            doomed.extend(listed.filter_map(|name| HeaderName::from_bytes(name).ok()));
        }
        let is_for_hop = match name.as_str() {
            "connection" | "keep-alive" | "transfer-encoding" | "upgrade" => true,
            "proxy-authenticate" | "proxy-authorization" | "proxy-connection" => true,
            // gRPC servers insist on this one value.
            "te" => value != "trailers",
            _ => also(name),
        };
        if is_for_hop {
            doomed.push(name.clone());
        }
    }
    doomed.into_iter().for_each(|name| drop(headers.remove(name)));
}

pub fn for_http1(head: &mut Parts, host: &HeaderValue, length_is_known: bool) {
    if head.version == Version::HTTP_2 {
        join_cookies(&mut head.headers);
    }
    head.version = Version::HTTP_11;
    if head.uri.authority().is_some() {
        head.uri = path_of(head).into();
    }
    head.headers.entry(header::HOST).or_insert_with(|| host.clone());
    // hyper would otherwise send a GET without its body.
    if !length_is_known {
        head.headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
}

pub fn for_http2(head: &mut Parts, host: &HeaderValue) -> Result<(), http::Error> {
    head.version = Version::HTTP_2;
    head.headers.remove(header::HOST);
    let authority = uri::Authority::try_from(host.as_bytes())?;
    head.uri = Uri::builder()
        .scheme(Scheme::HTTPS)
        .authority(authority)
        .path_and_query(path_of(head))
        .build()?;
    Ok(())
}

fn path_of(head: &Parts) -> PathAndQuery {
    // A whole URL may have no path at all, and a request line must.
    let target = match head.uri.path() {
        "/" => head.uri.query().and_then(|query| format!("/?{query}").parse().ok()),
        _ => head.uri.path_and_query().cloned(),
    };
    target.unwrap_or(PathAndQuery::from_static("/"))
}

/// HTTP/2 may split the cookies over several headers, and HTTP/1.1 may not.
fn join_cookies(headers: &mut HeaderMap) {
    if let Entry::Occupied(mut cookies) = headers.entry(header::COOKIE) {
        let parts: Vec<_> = cookies.iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&parts.join(&b"; "[..])) {
            cookies.insert(joined);
        }
    }
}
