//! What a request counts as, and whether it may go. The proxy and `egress explain` both ask here.

use crate::{Class, Host, Permit, ReadOnlyPost, Reason, Refusal, head, media_type};
use http::{Method, Version, header, request::Parts};

pub struct Classified {
    pub permit: Permit,
    pub class: Class,
    /// What it claims to be, if that is why it counts as a read.
    pub read_only_post: Option<ReadOnlyPost>,
    pub is_websocket: bool,
}

/// `decide` gives policy's verdict on the request as one of a class. Its last call is the one that counts.
pub fn classify(
    head: &Parts,
    host: &Host,
    has_body: bool,
    decide: impl Fn(Class) -> Result<Permit, Refusal>,
) -> Result<Classified, Refusal> {
    let marks = head::marks(head);
    let mut class = Class::of(&head.method, has_body || marks.upgrade, marks.method_override);
    let mut read_only_post =
        (class == Class::Write).then(|| ReadOnlyPost::from_head(host, head)).flatten();
    // Where any write is allowed, no body need be read. A rule that denies GET counts all the same.
    let is_free = |permit: Permit| permit.needs_one_of.is_empty() && permit.would_deny.is_none();
    read_only_post.take_if(|_| decide(Class::ReadOnlyPost).and(decide(class)).is_ok_and(is_free));
    if read_only_post.is_some() {
        class = Class::ReadOnlyPost;
    }
    let permit = decide(class);
    let is_refused = |permit: &Result<Permit, Refusal>| match permit {
        Ok(permit) => !permit.needs_one_of.is_empty(),
        Err(refusal) => refusal.reason.wants_a_rule(),
    };
    if is_refused(&permit) && is_registry_login(head) {
        return Err(Reason::MethodNotAllowed.because(format!(
            "A login to a registry goes by GET, as its client will now try. A login with an identity \
             token cannot; for that, add \"POST {host}\" and the path to `http.write`."
        )));
    }
    let permit = permit?;
    if marks.dns && !permit.is_named {
        return Err(Reason::DnsOverHttps.because(format!(
            "This is DNS over HTTPS, which would go round the approved resolvers. `*` does not \
             cover it; to allow it, name {host} in a rule."
        )));
    }
    if marks.websocket {
        check_websocket(head, has_body)?;
    }
    Ok(Classified { permit, class, read_only_post, is_websocket: marks.websocket })
}

/// containerd's client, which Docker and BuildKit use too, posts a password as a form. After a 405,
/// but not after a 403, it sends that in a GET as Basic authentication, where a placeholder is swapped.
fn is_registry_login(head: &Parts) -> bool {
    let client = || head.headers.get(header::USER_AGENT)?.to_str().ok();
    head.method == Method::POST
        && media_type(&head.headers) == "application/x-www-form-urlencoded"
        && client().is_some_and(|client| {
            ["buildkit/", "containerd"].iter().any(|name| client.contains(name))
        })
}

fn check_websocket(head: &Parts, has_body: bool) -> Result<(), Refusal> {
    let is_handshake = head.method == Method::GET && head.version == Version::HTTP_11 && !has_body;
    let refusal = || {
        Reason::ProtocolNotAllowed.because("A WebSocket handshake is an HTTP/1.1 GET with no body.")
    };
    is_handshake.then_some(()).ok_or_else(refusal)
}
