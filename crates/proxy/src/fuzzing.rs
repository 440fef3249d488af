//! What must hold of this module's parsers, for the fuzz targets.

use crate::{
    inject::fuzzing::present,
    leak,
    upstream::{for_http1, for_http2, remove_hop_headers},
};
use egress_policy::{
    Class, Policy, Rules, Tunnel, classify,
    head::{self, ConnectionInfo},
};
use egress_scan::Content;
use http::{Method, Request, header, request::Parts};

/// An HTTP/1 head, through all that the proxy itself makes of one.
pub fn head(text: &[u8]) {
    let Some(mut head) = parse(text) else { return };
    leak::format(&head.headers, Content::Unstated);
    leak::accept_only_readable(&mut head.headers);
    let Ok((named, host)) = head::host(&head) else { return };
    let info =
        ConnectionInfo { port: Some(443), connected_to: None, tls_name: Some(named.host.clone()) };
    if head::validate(&head, &named, &info).is_err() {
        return;
    }
    let policy =
        Policy::new(Rules { tcp: vec!["any.test:1".parse().unwrap()], ..Rules::default() });
    let allow = |_| policy.decide_tunnel(Tunnel::Tcp, &"any.test".parse().unwrap(), 1);
    if let Ok(admitted) = classify::classify(&head, &named.host, false, allow) {
        let reads = [Method::GET, Method::HEAD, Method::OPTIONS].contains(&head.method);
        assert!(
            reads && !admitted.is_websocket
                || admitted.class == Class::ReadOnlyPost
                || !admitted.class.is_read()
        );
    }
    let path = head.uri.path().to_owned();
    remove_hop_headers(&mut head.headers, |_| false);
    assert!(!head.headers.contains_key(header::UPGRADE));
    present(head.clone(), &host);
    // The origin gets the host and the path that were judged.
    let mut other = head.clone();
    for_http1(&mut head, &host, true);
    assert_eq!((head::host(&head).unwrap().0, head.uri.path()), (named.clone(), &*path));
    if for_http2(&mut other, &host).is_ok() {
        assert_eq!((head::host(&other).unwrap().0, other.uri.path()), (named, &*path));
    }
}

fn parse(text: &[u8]) -> Option<Parts> {
    let (mut fields, text) = ([httparse::EMPTY_HEADER; 32], [text, b"\n\n"].concat());
    let mut parsed = httparse::Request::new(&mut fields);
    parsed.parse(&text).ok()?.is_complete().then_some(())?;
    let request = Request::builder().method(parsed.method?).uri(parsed.path?);
    let request = parsed
        .headers
        .iter()
        .fold(request, |request, field| request.header(field.name, field.value));
    Some(request.body(()).ok()?.into_parts().0)
}
