//! Rewrites the heads of requests and responses for the next hop. No I/O.

use http::{
    HeaderMap, HeaderName, HeaderValue, Uri, Version,
    header::{self, Entry},
    request::Parts,
    uri::{self, PathAndQuery, Scheme},
};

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
    for name in doomed {
        drop(headers.remove(name));
    }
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
