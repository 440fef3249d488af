//! WebSocket: the handshake is a request like any other, and the messages meet both guards.

use super::{
    ResponseBody,
    response::{self, Watch},
};
use crate::{
    context::{RequestContext, Side},
    inspect::{ModelCall, Session},
    relay::{self, Pump},
    upstream::{Outbound, RequestBody, Upstream, UpstreamBody, connection, for_http1},
};
use egress_net::ForwardError;
use egress_scan::{Content, Filter, Format, Framing, OnMatch, Stop};
use futures_util::TryFutureExt;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header, request::Parts};
use hyper::upgrade::{self, OnUpgrade};
use hyper_util::rt::TokioIo;
use std::{cell::Cell, io, rc::Rc, time::Duration};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

const PROTOCOL_ERROR: u16 = 1002;
const POLICY_VIOLATION: u16 = 1008;
/// For the worker to read why it was closed. Closing on one that still sends resets the connection.
const CLOSING_TIME: Duration = Duration::from_secs(2);

pub async fn open(
    upstream: &impl Upstream,
    outbound: &Outbound,
    watch: Option<Watch>,
    mut head: Parts,
    call: Option<Box<ModelCall>>,
    context: &Rc<RequestContext>,
) -> Result<Response<ResponseBody>, ForwardError> {
    let worker = head.extensions.remove::<OnUpgrade>();
    for_http1(&mut head, &outbound.host_header, true);
    // Compression, above all, would hide messages from the guards. Every client does without.
    head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
    state_upgrade(&mut head.headers);
    let stream = upstream.dial_apart(&outbound.permit, &outbound.target, context).await?;
    let (mut sender, connection) = connection::speak_http1(stream, Default::default()).await?;
    tokio::task::spawn_local(connection.with_upgrades());
    let mut response =
        sender.send_request(Request::from_parts(head, RequestBody::default())).await?;
    let agrees = response.status() == StatusCode::SWITCHING_PROTOCOLS
        && response
            .headers()
            .get(header::UPGRADE)
            .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let Some(worker) = worker.filter(|_| agrees) else {
        return response::pass_on(
            response.map(|body| UpstreamBody::new(body, None)),
            watch,
            context,
        )
        .await;
    };
    let origin = TokioIo::new(upgrade::on(&mut response).await?);
    let mut head = response.into_parts().0;
    response::clean_head(&mut head, watch, context);
    state_upgrade(&mut head.headers);
    let own = context.clone();
    context.downstream.set_successor(async move {
        if let Ok(worker) = worker.await {
            converse(TokioIo::new(worker), origin, call.map(|call| call.into_session()), &own)
                .await;
        }
    });
    Ok(Response::from_parts(head, ResponseBody::Own(Default::default())))
}

fn state_upgrade(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

async fn converse(
    worker: impl AsyncRead + AsyncWrite,
    origin: impl AsyncRead + AsyncWrite,
    session: Option<Session>,
    context: &RequestContext,
) {
    let ((mut from_worker, mut to_worker), (from_origin, to_origin)) =
        (tokio::io::split(worker), tokio::io::split(origin));
    let filter = |on_match| {
        Some(Filter::new(
            Format { framing: Some(Framing::WebSocket), content: Content::Unstated },
            on_match,
            context.memory_budget(),
        ))
    };
    let (unused, can_close) = (Cell::default(), Cell::new(true));
    let out = Pump {
        context,
        side: Side::Request,
        filter: filter(OnMatch::Stop),
        is_between_frames: &unused,
    };
    let back = filter(OnMatch::Mask);
    let back = Pump { context, side: Side::Response, filter: back, is_between_frames: &can_close };
    let status = Cell::new(POLICY_VIOLATION);
    let note = |error: &io::Error| {
        if error.get_ref().and_then(|cause| cause.downcast_ref()) == Some(&Stop::Framing) {
            status.set(PROTOCOL_ERROR);
        }
    };
    match session.as_ref().map(Session::stages) {
        Some((checked, counted)) => {
            let out = out.run_through(checked, &mut from_worker, to_origin).inspect_err(note);
            let back = back.run_through(counted, from_origin, &mut to_worker).inspect_err(note);
            relay::both_ways(context, out, back).await
        }
        None => {
            let out = out.run(&mut from_worker, to_origin).inspect_err(note);
            relay::both_ways(context, out, back.run(from_origin, &mut to_worker).inspect_err(note))
                .await
        }
    };
    drop(session);
    if let Some(refusal) = context.revocation().filter(|_| can_close.get()) {
        let code = refusal.reason.code().as_bytes();
        let frame = [&[0x88, 2 + code.len() as u8], &status.get().to_be_bytes(), code].concat();
        let close = async {
            to_worker.write_all(&frame).await?;
            to_worker.shutdown().await?;
            tokio::io::copy(&mut from_worker, &mut tokio::io::sink()).await
        };
        // The connection closes either way.
        let _ = tokio::time::timeout(CLOSING_TIME, close).await;
    }
}
