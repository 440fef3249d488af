//! Decides whether a request may go out: validates its head, asks policy, and looks for a leak in it.

use super::response::Watch;
use crate::{
    context::RequestContext,
    leak::{self, range::Asked},
    upstream::{Outbound, RequestBody, remove_hop_headers},
};
use egress_inspect::mcp;
use egress_net::{Alpn, Target};
use egress_policy::{Class, Host, ReadOnlyPost, Refusal, classify::classify, head};
use http::{HeaderValue, Version, header, request::Parts};

/// A request that may go out, as far as its head tells.
pub struct Admitted {
    pub outbound: Outbound,
    /// Set if the response has to be searched for secrets.
    pub watch: Option<Watch>,
    pub is_websocket: bool,
    /// What the request claims to be, if that is why it counts as a read.
    pub read_only_post: Option<ReadOnlyPost>,
}

pub fn admit(
    head: &mut Parts,
    has_body: bool,
    context: &RequestContext,
) -> Result<Admitted, Refusal> {
    let admitted = validate_and_authorize(head, has_body, context);
    // A leak is named as such, even in a request that something else would refuse.
    let (secrets, host) = (context.scanner(), context.host.get());
    if leak::find_in_head(&secrets, host, head).is_some() {
        if let Ok(admitted) = &admitted {
            context.config.keyring.take_back(&admitted.outbound.permit, head);
        }
        if let Some(place) = leak::find_in_head(&secrets, host, head) {
            return Err(leak::leak(place));
        }
    }
    // A refused client's body is never read, so `suggest` has only this to go by.
    let mut admitted = admitted.inspect_err(|_| {
        let is_named =
            |host: &Host| host.to_string().contains("mcp") || head.uri.path().contains("mcp");
        let is_likely = mcp::is_likely(head) && host.is_some_and(is_named);
        context.speaks_mcp.set(is_likely || mcp::has_own_header(&head.headers));
    })?;
    // Before the keys go in, or `Connection: authorization` would remove a placeholder after it had counted.
    remove_hop_headers(&mut head.headers, |_| false);
    // An upstream proxy's own error page may quote a plain request, with the login for it.
    let shows_login =
        admitted.outbound.target.tls.is_none() && context.config.dialler.has_proxy_login();
    if admitted.outbound.permit.has_key() || shows_login {
        leak::accept_only_readable(&mut head.headers);
        admitted.watch = Some(Watch { range: Asked::widen(head, secrets.reach()) });
    }
    Ok(admitted)
}

/// Reads the body of a POST that claims only to read. If it is something else, the request must be allowed as a write.
pub async fn check_read_only_post(
    post: ReadOnlyPost,
    outbound: &mut Outbound,
    head: &mut Parts,
    body: &mut RequestBody,
    context: &RequestContext,
) -> Result<(), Refusal> {
    let whole = body.read_whole(post.max_bytes()).await?;
    let text = whole.and_then(|whole| leak::unpack(&head.headers, whole, post.max_bytes()));
    let Some(text) = text.filter(|text| post.matches_body(text)) else {
        let explain = |Refusal { reason, explanation, .. }| {
            let (what, limit) = (post.describe(), post.max_bytes() >> 20);
            reason.because(format!(
                "The body is not that of {what}, of up to {limit} MiB. {explanation}"
            ))
        };
        outbound.is_read = false;
        outbound.permit =
            context.authorize_or_ask(&outbound.target.host, Class::Write).await.map_err(explain)?;
        return Ok(());
    };
    // The origin gets just what was checked. Compressed data has room for more, and under another
    // type, such as the form that curl calls any body, the same bytes could say something else.
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(post.media_type()));
    body.replace(text, &mut head.headers)
}

fn validate_and_authorize(
    head: &Parts,
    has_body: bool,
    context: &RequestContext,
) -> Result<Admitted, Refusal> {
    let info = &context.downstream.info;
    let (named, host_header) = head::host(head)?;
    let full_name = context.downstream.full_name(&named.host, &context.config);
    let host = context.host.get_or_init(|| full_name.clone().unwrap_or(named.host.clone()));
    head::validate(head, &named, info)?;
    context.check_load()?;
    context.port.update(|port| named.port.unwrap_or(port));
    let classified = classify(head, host, has_body, |class| context.authorize(host, class))?;
    // Speaking the client's version where the origin can keeps header case, and costs the least.
    let alpn = if head.version == Version::HTTP_2 { Alpn::Either } else { Alpn::Http1 };
    let target = Target {
        // A key goes only to a server that proves the very name that the key is for.
        short_name: Some(named.host)
            .filter(|_| full_name.is_some() && !classified.permit.has_key()),
        host: host.clone(),
        port: context.port.get(),
        tls: info.tls_name.is_some().then_some(alpn),
    };
    let is_read = classified.class.is_read();
    Ok(Admitted {
        outbound: Outbound { permit: classified.permit, target, host_header, is_read },
        watch: None,
        is_websocket: classified.is_websocket,
        read_only_post: classified.read_only_post,
    })
}
