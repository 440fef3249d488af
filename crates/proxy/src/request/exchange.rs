//! One request: judge it, put in the keys, send it, and hand back the answer.

use super::{
    deep_range::DeepRange,
    local_response,
    response::{self, Watch},
    websocket,
};
use crate::{
    context::{RequestContext, Subject},
    downstream::connection::Downstream,
    inject::Signing,
    leak::{self, range::Asked},
    upstream::{RequestBody, ResponseBody, remove_hop_headers},
};
use egress_net::{Alpn, ForwardError, Target};
use egress_policy::{
    Class, Host, Permit, ReadOnlyPost, Reason, Refusal,
    classify::{self, Classified},
    head, verify_targets,
};
use http::{HeaderValue, Method, Request, Response, Version, header, request::Parts};
use hyper::body::{Body, Incoming};
use std::{convert::Infallible, pin::pin, rc::Rc, time::SystemTime};

/// Bedrock takes 25 MB.
const MAX_SIGNED_BYTES: usize = 32 << 20;

/// A request that may go out.
pub struct Admitted {
    pub target: Target,
    pub host_header: HeaderValue,
    pub is_read: bool,
    /// For a host that a key goes to.
    pub watch: Option<Watch>,
    is_websocket: bool,
    /// What it claims to be, if that is why it counts as a read.
    read_only_post: Option<ReadOnlyPost>,
}

pub async fn handle(
    downstream: Rc<Downstream>,
    request: Request<Incoming>,
) -> Result<Response<ResponseBody>, Infallible> {
    let is_head = request.method() == Method::HEAD;
    let mut response = answer(downstream, request).await;
    // Over HTTP/2 hyper would send it, and the client would see a broken stream and no refusal.
    if let (true, ResponseBody::Own(text)) = (is_head, response.body_mut()) {
        *text = Default::default();
    }
    Ok(response)
}

async fn answer(downstream: Rc<Downstream>, request: Request<Incoming>) -> Response<ResponseBody> {
    let (head, body) = request.into_parts();
    let generation = downstream.shard.generation();
    let context = RequestContext::new(
        downstream,
        generation,
        Subject::Request(head.method.clone(), head.uri.clone()),
    );
    let mut upload = RequestBody::new(body, &head.headers, &context);
    let is_http1 = head.version < http::Version::HTTP_2;
    let answer = context.unless_revoked(pin!(forward(head, &mut upload, &context))).await;
    let response = answer.unwrap_or_else(|failure| {
        context.failed(&failure);
        let mut response =
            local_response::explain(&failure, context.host.get(), &context.scanner());
        // The body may or may not follow, so the connection ends. A client that was not told would use it again.
        if is_http1 && upload.is_awaited() {
            response
                .headers_mut()
                .insert(http::header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    });
    context.status.set(Some(response.status()));
    response
}

async fn forward(
    mut head: Parts,
    upload: &mut RequestBody,
    context: &Rc<RequestContext>,
) -> Result<Response<ResponseBody>, ForwardError> {
    let (mut admitted, mut permit) = admit(&mut head, !upload.is_end_stream(), context)?;
    if matches!(&admitted.target.host, Host::Name(name) if name.as_str() == verify_targets::ALLOWED)
    {
        return Ok(local_response::greet(context.generation.config.audit.sandbox()));
    }
    if !context.scanner().is_empty() {
        upload.screen(&head.headers)?;
    }
    if let Some(read_only_post) = admitted.read_only_post
        && !Box::pin(body_matches(read_only_post, &mut head, upload)).await?
    {
        admitted.is_read = false;
        permit = context.authorize(&admitted.target.host, Class::Write).map_err(
            |Refusal { reason, explanation, .. }| {
                let (what, limit) = (read_only_post.describe(), read_only_post.max_bytes() >> 20);
                reason.because(format!(
                    "The body is not that of {what}, of up to {limit} MiB. {explanation}"
                ))
            },
        )?;
    }
    let injected = context.generation.config.keyring.inject(&permit, &mut head).await?;
    context.credential.set(injected.credential);
    // A reload while its body was awaited has judged it only as a read, and with no key.
    if admitted.read_only_post.is_some() {
        context.review(&context.downstream.shard.generation().config);
        context.revocation().cloned().map_or(Ok(()), Err)?;
    }
    upload.read_if_small().await?;
    // A trailer could carry the key that the headers may not, or what the body may not.
    if !permit.needs_one_of.is_empty() || admitted.is_read {
        upload.drop_trailers();
    }
    if let Some(signing) = &injected.signing {
        Box::pin(sign(signing, &mut head, &admitted, upload)).await?;
    }
    if admitted.is_websocket {
        return Box::pin(websocket::open(&admitted, head, context)).await;
    }
    let mut response = match admitted.watch.map(|watch| watch.range) {
        Some(Asked::Bytes(range)) if admitted.is_read && range.may_skip_start() => {
            let signing = injected.signing.as_deref();
            let deep = DeepRange { range, admitted: &admitted, head, upload, signing, context };
            let (response, range) = Box::pin(deep.fetch()).await?;
            admitted.watch = Some(Watch { range: Asked::Bytes(range) });
            response
        }
        _ => context.generation.pool.send(&admitted, head, upload, context).await?,
    };
    // The upload holds the only other reference, until it has ended.
    if Rc::strong_count(context) > 1 {
        response.body_mut().run_by_itself();
    }
    response::pass_on(response, admitted.watch, context).await
}

fn admit(
    head: &mut Parts,
    has_body: bool,
    context: &RequestContext,
) -> Result<(Admitted, Permit), Refusal> {
    let validated = validate(head, has_body, context);
    // A leak is named as such, even in a request that something else would refuse.
    let (secrets, host) = (context.scanner(), context.host.get());
    if leak::find_in_head(&secrets, host, head).is_some() {
        validated
            .iter()
            .for_each(|(_, permit)| context.generation.config.keyring.take_back(permit, head));
        leak::find_in_head(&secrets, host, head).map(leak::leak).map_or(Ok(()), Err)?;
    }
    let (mut admitted, permit) = validated?;
    // Before the keys go in, or `Connection: authorization` would remove a placeholder after it had counted.
    remove_hop_headers(&mut head.headers, |_| false);
    // An upstream proxy's own error page may quote a plain request, with the login for it.
    let shows_login =
        admitted.target.tls.is_none() && context.generation.config.dialler.has_proxy_login();
    if permit.has_key || shows_login {
        leak::accept_only_readable(&mut head.headers);
        admitted.watch = Some(Watch { range: Asked::widen(head, secrets.reach()) });
    }
    Ok((admitted, permit))
}

fn validate(
    head: &Parts,
    has_body: bool,
    context: &RequestContext,
) -> Result<(Admitted, Permit), Refusal> {
    let info = &context.downstream.info;
    let (named, host_header) = head::host(head)?;
    context.host.get_or_init(|| named.host.clone());
    head::validate(head, &named, info)?;
    context.check_load()?;
    context.port.update(|port| named.port.unwrap_or(port));
    let Classified { permit, class, read_only_post, is_websocket } =
        classify::classify(head, &named.host, has_body, |class| {
            context.authorize(&named.host, class)
        })?;
    // Speaking the client's version where the origin can keeps header case, and costs the least.
    let alpn = if head.version == Version::HTTP_2 { Alpn::Either } else { Alpn::Http1 };
    let target = Target {
        host: named.host,
        port: context.port.get(),
        tls: info.tls_name.is_some().then_some(alpn),
    };
    Ok((
        Admitted {
            target,
            host_header,
            is_read: class.is_read(),
            watch: None,
            is_websocket,
            read_only_post,
        },
        permit,
    ))
}

async fn body_matches(
    read_only_post: ReadOnlyPost,
    head: &mut Parts,
    upload: &mut RequestBody,
) -> Result<bool, Refusal> {
    let body = upload.read_whole(read_only_post.max_bytes()).await?;
    let text = body.and_then(|body| leak::unpack(&head.headers, body, read_only_post.max_bytes()));
    let Some(text) = text.filter(|text| read_only_post.matches_body(text)) else {
        return Ok(false);
    };
    // The origin gets just what was checked. Compressed data has room for more, and under another
    // type, such as the form that curl calls any body, the same bytes could say something else.
    head.headers.remove(header::CONTENT_ENCODING);
    head.headers
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(read_only_post.media_type()));
    head.headers.insert(header::CONTENT_LENGTH, text.len().into());
    upload.replace(text).map(|()| true)
}

pub async fn sign(
    signing: &Signing,
    head: &mut Parts,
    admitted: &Admitted,
    upload: &mut RequestBody,
) -> Result<(), Refusal> {
    let body = match signing.needs_body() {
        true => upload.read_whole(MAX_SIGNED_BYTES).await?.ok_or_else(|| {
            Reason::BadRequest.because(format!(
                "A body must be read whole to be signed, and this one is over {} MiB. Put it in S3, which has no such limit.",
                MAX_SIGNED_BYTES >> 20
            ))
        })?,
        false => Default::default(),
    };
    signing.sign(head, &admitted.host_header, &body, SystemTime::now())
}
