//! One request: judge it, put in the keys, send it, and hand back the answer.

use super::{
    body::{Download, Reply, Source, Upload},
    connection::Client,
    entry::{Entry, Side},
    head, reply,
};
use crate::{
    net::{Alpn, Failure, Target, TroubleKind},
    policy::{self, Reason},
};
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, header, request::Parts};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use std::{
    convert::Infallible,
    future::poll_fn,
    pin::{Pin, pin},
    rc::Rc,
    task::Poll,
    time::Duration,
};

/// For each sandbox on each thread of the proxy.
const MAX_OPEN_REQUESTS: usize = 8192;

/// How long a refused request's body is read and thrown away. Closing on a client that is still
/// sending resets the connection, and it would never see why.
const LINGER_TIME: Duration = Duration::from_secs(10);

/// A request that may go out, with its keys in place.
pub struct Admitted {
    pub target: Target,
    pub host_header: HeaderValue,
    pub is_read: bool,
    passes_trailers: bool,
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
    let (mut head, body) = request.into_parts();
    // A client that waits for `100 Continue` sends nothing, unless reading makes hyper ask for it.
    let is_sending = !body.is_end_stream() && !head.headers.contains_key(header::EXPECT);
    let discard = |mut body: Incoming| {
        let read_all = async move { while let Some(Ok(_)) = body.frame().await {} };
        is_sending.then(|| tokio::task::spawn_local(tokio::time::timeout(LINGER_TIME, read_all)));
    };
    let outfit = client.tenant.outfit();
    if !outfit.terms.audit.is_working() {
        discard(body);
        return reply::cannot_record();
    }
    let entry = Entry::new(client.clone(), outfit, &head);
    let has_body = !body.is_end_stream() && body.size_hint().exact() != Some(0);
    let answer = match admit(&client, &mut head, has_body, &entry) {
        Ok(admitted) => {
            let passes_trailers = admitted.passes_trailers;
            let mut upload =
                Upload(has_body.then(|| Source { body, entry: entry.clone(), passes_trailers }));
            let answer = unless_revoked(
                &entry,
                pin!(entry.outfit.pool.send(&admitted, head, &mut upload, &entry.address)),
            )
            .await;
            if let Some(unsent) = upload.0 {
                discard(unsent.body);
            }
            answer.and_then(pass_on)
        }
        Err(refusal) => {
            discard(body);
            Err(refusal.into())
        }
    };
    match answer {
        Ok(mut response) => {
            entry.status.set(Some(response.status()));
            // The upload holds the only other reference, until it has ended.
            if Rc::strong_count(&entry) > 1 {
                response.body_mut().run_by_itself();
            }
            response.map(|download| Reply::Origin { download, entry })
        }
        Err(failure) => {
            let response = reply::explain(&failure, entry.host.get());
            entry.status.set(Some(response.status()));
            entry.failed(&failure);
            response
        }
    }
}

fn admit(
    client: &Client,
    head: &mut Parts,
    has_body: bool,
    entry: &Entry,
) -> Result<Admitted, policy::Refusal> {
    let channel = &client.channel;
    let (named, host_header) = head::host(head)?;
    entry.host.get_or_init(|| named.host.clone());
    head::check(head, &named, channel)?;
    if client.tenant.open_requests.borrow().len() > MAX_OPEN_REQUESTS {
        return Err(Reason::LimitReached
            .because(format!("Over {MAX_OPEN_REQUESTS} requests are open; finish some.")));
    }
    let marks = head::marks(head);
    let (permit, is_read) =
        entry.judge(&named.host, has_body || marks.upgrade, marks.method_override)?;
    let (host, port, tls) = (named.host, channel.port, channel.tls_name.is_some());
    if marks.websocket {
        return Err(Reason::ProtocolNotAllowed.because("WebSocket is not forwarded."));
    }
    // First, or `Connection: authorization` would remove a placeholder after it had counted.
    head::remove_hop_headers(&mut head.headers, |_| false);
    let query_names = head::query_names(head.uri.query().unwrap_or_default());
    entry.credential.set(entry.outfit.terms.keyring.inject(
        &permit,
        &mut head.headers,
        query_names,
    )?);
    // A trailer could carry the key that the headers may not.
    let passes_trailers = permit.needs_one_of.is_empty();
    // Speaking the client's version where the origin can keeps header case, and costs the least.
    let alpn = if head.version == Version::HTTP_2 { Alpn::Either } else { Alpn::Http1 };
    Ok(Admitted {
        target: Target { host, port, tls: tls.then_some(alpn) },
        host_header,
        is_read,
        passes_trailers,
    })
}

async fn unless_revoked<T>(
    entry: &Entry,
    mut work: Pin<&mut impl Future<Output = Result<T, Failure>>>,
) -> Result<T, Failure> {
    poll_fn(|cx| match entry.revocation() {
        Some(refusal) => Poll::Ready(Err(refusal.clone().into())),
        None => {
            let polled = work.as_mut().poll(cx);
            entry.wake_if_revoked(Side::Response, cx, polled)
        }
    })
    .await
}

fn pass_on(mut response: Response<Download>) -> Result<Response<Download>, Failure> {
    if response.status() == StatusCode::SWITCHING_PROTOCOLS
        || !head::has_plain_framing(response.headers())
    {
        return Err(TroubleKind::Http
            .because("it used an upgrade or transfer coding that was not offered")
            .into());
    }
    // `Alt-Svc` would send clients to try QUIC.
    head::remove_hop_headers(response.headers_mut(), |name| {
        name == header::ALT_SVC || name == reply::EGRESS_REASON
    });
    // hyper reads `5, 5` as a length, but will not write it.
    if let Some(length) = response.body().length()
        && let Some(stated) = response.headers_mut().get_mut(header::CONTENT_LENGTH)
        && stated.as_bytes().contains(&b',')
    {
        *stated = length.into();
    }
    *response.version_mut() = Version::default();
    Ok(response)
}
