//! One request: judge it, put in the keys, send it, and hand back the answer.

use super::{
    deep_range::DeepRange,
    local_response,
    response::{self, Watch},
    websocket,
};
use crate::{
    context::{Entry, Subject},
    downstream::connection::Client,
    inject::Signing,
    leak::{self, range::Asked},
    upstream::{Reply, Upload, remove_hop_headers},
};
use egress_net::{Alpn, Failure, Target};
use egress_policy::{
    Class, Host, Inquiry, Permit, Reason, Refusal,
    classify::{self, Admission},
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
    inquiry: Option<Inquiry>,
}

pub async fn handle(
    client: Rc<Client>,
    request: Request<Incoming>,
) -> Result<Response<Reply>, Infallible> {
    let is_head = request.method() == Method::HEAD;
    let mut response = answer(client, request).await;
    // Over HTTP/2 hyper would send it, and the client would see a broken stream and no refusal.
    if let (true, Reply::Own(text)) = (is_head, response.body_mut()) {
        *text = Default::default();
    }
    Ok(response)
}

async fn answer(client: Rc<Client>, request: Request<Incoming>) -> Response<Reply> {
    let (head, body) = request.into_parts();
    let outfit = client.tenant.outfit();
    let entry = Entry::new(client, outfit, Subject::Request(head.method.clone(), head.uri.clone()));
    let mut upload = Upload::new(body, &head.headers, &entry);
    let is_http1 = head.version < http::Version::HTTP_2;
    let answer = entry.unless_revoked(pin!(forward(head, &mut upload, &entry))).await;
    let response = answer.unwrap_or_else(|failure| {
        entry.failed(&failure);
        let mut response = local_response::explain(&failure, entry.host.get(), &entry.scanner());
        // The body may or may not follow, so the connection ends. A client that was not told would use it again.
        if is_http1 && upload.is_awaited() {
            response
                .headers_mut()
                .insert(http::header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    });
    entry.status.set(Some(response.status()));
    response
}

async fn forward(
    mut head: Parts,
    upload: &mut Upload,
    entry: &Rc<Entry>,
) -> Result<Response<Reply>, Failure> {
    let (mut admitted, mut permit) = admit(&mut head, !upload.is_end_stream(), entry)?;
    if matches!(&admitted.target.host, Host::Name(name) if name.as_str() == verify_targets::ALLOWED)
    {
        return Ok(local_response::greet(entry.outfit.terms.audit.sandbox()));
    }
    if !entry.scanner().is_empty() {
        upload.screen(&head.headers)?;
    }
    if let Some(inquiry) = admitted.inquiry
        && !Box::pin(bears_out(inquiry, &mut head, upload)).await?
    {
        admitted.is_read = false;
        permit = entry.judge(&admitted.target.host, Class::Write).map_err(
            |Refusal { reason, explanation, .. }| {
                let (what, limit) = (inquiry.describe(), inquiry.max_bytes() >> 20);
                reason.because(format!(
                    "The body is not that of {what}, of up to {limit} MiB. {explanation}"
                ))
            },
        )?;
    }
    let injected = entry.outfit.terms.keyring.inject(&permit, &mut head).await?;
    entry.credential.set(injected.credential);
    // A reload while its body was awaited has judged it only as a read, and with no key.
    if admitted.inquiry.is_some() {
        entry.review(&entry.client.tenant.outfit().terms);
        entry.revocation().cloned().map_or(Ok(()), Err)?;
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
        return Box::pin(websocket::open(&admitted, head, entry)).await;
    }
    let mut response = match admitted.watch.map(|watch| watch.range) {
        Some(Asked::Bytes(range)) if admitted.is_read && range.may_skip_start() => {
            let signing = injected.signing.as_deref();
            let deep = DeepRange { range, admitted: &admitted, head, upload, signing, entry };
            let (response, range) = Box::pin(deep.fetch()).await?;
            admitted.watch = Some(Watch { range: Asked::Bytes(range) });
            response
        }
        _ => entry.outfit.pool.send(&admitted, head, upload, entry).await?,
    };
    // The upload holds the only other reference, until it has ended.
    if Rc::strong_count(entry) > 1 {
        response.body_mut().run_by_itself();
    }
    response::pass_on(response, admitted.watch, entry).await
}

fn admit(head: &mut Parts, has_body: bool, entry: &Entry) -> Result<(Admitted, Permit), Refusal> {
    let judged = judge(head, has_body, entry);
    // A leak is named as such, even in a request that something else would refuse.
    let (secrets, host) = (entry.scanner(), entry.host.get());
    if leak::find_in_head(&secrets, host, head).is_some() {
        judged.iter().for_each(|(_, permit)| entry.outfit.terms.keyring.take_back(permit, head));
        leak::find_in_head(&secrets, host, head).map(leak::leak).map_or(Ok(()), Err)?;
    }
    let (mut admitted, permit) = judged?;
    // Before the keys go in, or `Connection: authorization` would remove a placeholder after it had counted.
    remove_hop_headers(&mut head.headers, |_| false);
    // An upstream proxy's own error page may quote a plain request, with the login for it.
    let shows_login = admitted.target.tls.is_none() && entry.outfit.terms.dialler.has_proxy_login();
    if permit.has_key || shows_login {
        leak::accept_only_readable(&mut head.headers);
        admitted.watch = Some(Watch { range: Asked::widen(head, secrets.reach()) });
    }
    Ok((admitted, permit))
}

fn judge(head: &Parts, has_body: bool, entry: &Entry) -> Result<(Admitted, Permit), Refusal> {
    let channel = &entry.client.channel;
    let (named, host_header) = head::host(head)?;
    entry.host.get_or_init(|| named.host.clone());
    head::check(head, &named, channel)?;
    entry.check_load()?;
    entry.port.update(|port| named.port.unwrap_or(port));
    let Admission { permit, class, inquiry, is_websocket } =
        classify::judge(head, &named.host, has_body, |class| entry.judge(&named.host, class))?;
    // Speaking the client's version where the origin can keeps header case, and costs the least.
    let alpn = if head.version == Version::HTTP_2 { Alpn::Either } else { Alpn::Http1 };
    let target = Target {
        host: named.host,
        port: entry.port.get(),
        tls: channel.tls_name.is_some().then_some(alpn),
    };
    Ok((
        Admitted {
            target,
            host_header,
            is_read: class.is_read(),
            watch: None,
            is_websocket,
            inquiry,
        },
        permit,
    ))
}

async fn bears_out(
    inquiry: Inquiry,
    head: &mut Parts,
    upload: &mut Upload,
) -> Result<bool, Refusal> {
    let body = upload.read_whole(inquiry.max_bytes()).await?;
    let text = body.and_then(|body| leak::unpack(&head.headers, body, inquiry.max_bytes()));
    let Some(text) = text.filter(|text| inquiry.is_borne_out_by(text)) else { return Ok(false) };
    // The origin gets just what was checked. Compressed data has room for more, and under another
    // type, such as the form that curl calls any body, the same bytes could say something else.
    head.headers.remove(header::CONTENT_ENCODING);
    head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(inquiry.media_type()));
    head.headers.insert(header::CONTENT_LENGTH, text.len().into());
    upload.replace(text).map(|()| true)
}

pub async fn sign(
    signing: &Signing,
    head: &mut Parts,
    admitted: &Admitted,
    upload: &mut Upload,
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
