//! An origin's response, made fit for the worker.

use super::{ResponseBody, local_response};
use crate::{
    context::RequestContext,
    inspect::{Tap, Tapped},
    leak::{
        self, BodyScanner, Broken,
        range::{self, Asked, Cut},
    },
    upstream::{UpstreamBody, remove_hop_headers},
};
use egress_net::{ForwardError, UpstreamErrorKind, mend::TRANSFER_CODING};
use egress_policy::media_type;
use egress_scan::{Coding, Content, Filter, Format, OnMatch, Stop};
use http::{Response, StatusCode, Version, header, response::Parts};
use hyper::body::Body;
use std::{rc::Rc, time::Duration};

/// This much of a compressed body is searched before its head goes out, while there is still a
/// choice of how to answer.
const AHEAD_BYTES: usize = 4 << 20;
/// The longest that the head waits for that. Clients give up on silence after 10 s or more.
const AHEAD_TIME: Duration = Duration::from_secs(5);
/// The same for a body of no stated length, which may be a live stream.
const STREAM_AHEAD_TIME: Duration = Duration::from_secs(1);

/// What the response guard needs to know of the request.
#[derive(Clone, Copy)]
pub struct Watch {
    pub range: Asked,
}

pub async fn pass_on(
    response: Response<UpstreamBody>,
    watch: Option<Watch>,
    context: &Rc<RequestContext>,
) -> Result<Response<ResponseBody>, ForwardError> {
    let (mut head, mut download) = response.into_parts();
    if context.open_bodies.get() > 0 {
        download.run_by_itself();
    }
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        return Err(UpstreamErrorKind::Http
            .because("it used an upgrade that was not offered")
            .into());
    }
    let coding = transfer_coding(&head)?;
    clean_head(&mut head, watch, context);
    // It has no body whatever it says, and HTTP/2 clients refuse one that says otherwise.
    if head.status == StatusCode::NO_CONTENT
        && head.headers.get(header::CONTENT_LENGTH).is_some_and(|length| length != "0")
    {
        head.headers.remove(header::CONTENT_LENGTH);
    }
    let mut screen = None;
    if let Some(coding) = coding.filter(|_| !download.is_end_stream()) {
        let lets_go = download.length().is_none() && !leak::marks_its_events(&head.headers);
        screen = Some(unpacking(coding, &mut head, lets_go, context)?);
    }
    if let Some(watch) = watch.filter(|_| !download.is_end_stream()) {
        let is_from_start = range::is_from_start(&head);
        let cut = watch.range.narrow(&mut head, download.length().filter(|_| coding.is_none()))?;
        if cut == Cut::Drop {
            return Ok(Response::from_parts(head, ResponseBody::Own(Default::default())));
        }
        let made = match &mut screen {
            Some(made) => made,
            None => {
                screen.insert(screen_for(&mut head, &mut download, is_from_start, context).await?)
            }
        };
        if let Cut::Trim(part) = cut {
            made.trim(part);
        }
    }
    Ok(Response::from_parts(
        head,
        ResponseBody::Origin { download, screen, context: context.clone() },
    ))
}

/// Has the body pass through the tap that `tap` makes for its head, if it makes one.
pub fn tapped(
    response: Response<ResponseBody>,
    tap: impl FnOnce(&mut Parts) -> Option<Tap>,
) -> Response<ResponseBody> {
    let (mut head, mut body) = response.into_parts();
    if let Some(tap) = tap(&mut head) {
        body = ResponseBody::Tapped(Tapped::new(body, tap).into());
    }
    Response::from_parts(head, body)
}

pub fn clean_head(head: &mut Parts, watch: Option<Watch>, context: &RequestContext) {
    // `Alt-Svc` would send clients to try QUIC.
    remove_hop_headers(&mut head.headers, |name| {
        name == header::ALT_SVC || name == TRANSFER_CODING || name == local_response::EGRESS_REASON
    });
    head.version = Version::default();
    context.masked.set(watch.is_some() && leak::mask_head(&context.scanner(), head));
}

/// A clean body passes as it was sent. A secret cannot be masked within compressed bytes, so a body
/// that is seen to hold one in time is unpacked for the worker, and any other is broken off.
async fn screen_for(
    head: &mut Parts,
    download: &mut UpstreamBody,
    is_from_start: bool,
    context: &RequestContext,
) -> Result<Box<BodyScanner>, ForwardError> {
    let format = format_of(head)?;
    let content = match format.content {
        Content::Coded(coding) if is_from_start => Content::Claimed(coding),
        Content::Coded(_) => Content::Unstated,
        content => content,
    };
    let length = download.length();
    let lets_go = length.is_none() && !leak::marks_its_events(&head.headers);
    let masking = |format| Filter::new(format, OnMatch::Mask, context.memory_budget());
    let mut screen =
        BodyScanner::new(masking(Format { content, ..format }), OnMatch::Mask, lets_go);
    let Some(patience) = time_to_search_ahead(head, content, length) else { return Ok(screen) };
    let mut body = download.rewindable();
    let search =
        tokio::time::timeout(patience, screen.search_ahead(&mut body, AHEAD_BYTES, context));
    let stop = match Box::pin(search).await {
        Ok(Ok(())) | Err(_) => return Ok(screen),
        Ok(Err(Broken::Source(error))) => return Err(error.into()),
        Ok(Err(Broken::Stopped(stop))) => stop,
    };
    match (stop, content) {
        (Stop::Secret, Content::Claimed(coding)) if head.status != StatusCode::PARTIAL_CONTENT => {
            context.masked.set(true);
            body.rewind();
            head.headers.remove(header::CONTENT_ENCODING);
            unpacking(coding, head, lets_go, context)
        }
        _ => Err(explain(stop, context)),
    }
}

/// Takes off `coding`, and masks any secret in what that leaves.
fn unpacking(
    coding: Coding,
    head: &mut Parts,
    lets_go: bool,
    context: &RequestContext,
) -> Result<Box<BodyScanner>, ForwardError> {
    head.headers.remove(header::CONTENT_LENGTH);
    let filter = Filter::new(format_of(head)?, OnMatch::Mask, context.memory_budget());
    Ok(BodyScanner::new(filter.unpacking(coding, context.memory_budget()), OnMatch::Mask, lets_go))
}

/// Returns the compression that the origin has used for this hop alone.
fn transfer_coding(head: &Parts) -> Result<Option<Coding>, ForwardError> {
    let mut names = head.headers.get_all(TRANSFER_CODING).iter();
    let Some(name) = names.next() else { return Ok(None) };
    // A part of a body is searched together with other parts, as they are sent.
    let is_readable = names.next().is_none() && head.status != StatusCode::PARTIAL_CONTENT;
    match name.to_str().ok().and_then(Coding::named) {
        Some(coding) if is_readable => Ok(Some(coding)),
        _ => Err(UpstreamErrorKind::Http
            .because("it used a transfer coding that was not offered")
            .into()),
    }
}

pub fn format_of(head: &Parts) -> Result<Format, ForwardError> {
    leak::format(&head.headers, Content::Unstated).ok_or_else(|| {
        UpstreamErrorKind::Http
            .because("its Content-Encoding cannot be searched for secrets")
            .into()
    })
}

/// What the worker is told of a search that stopped before the response's head went out.
pub fn explain(stop: Stop, context: &RequestContext) -> ForwardError {
    context.masked.update(|masked| masked || stop == Stop::Secret);
    match stop {
        Stop::Secret => UpstreamErrorKind::Http
            .because("its body holds a secret within compressed bytes, where it cannot be masked")
            .into(),
        Stop::NoRoom => leak::refusal(stop).into(),
        other => UpstreamErrorKind::Http
            .because(format!("its body cannot be searched for secrets, since {other}"))
            .into(),
    }
}

/// `None` for a body whose head must not wait, or that is unlikely to be compressed.
fn time_to_search_ahead(head: &Parts, content: Content, length: Option<u64>) -> Option<Duration> {
    let kind = media_type(&head.headers);
    match (content, length) {
        (Content::Unstated, _) if kind.starts_with("text/") || kind.contains("json") => None,
        (_, Some(_)) => Some(AHEAD_TIME),
        (Content::Unstated, None) => None,
        (_, None) => (kind != "text/event-stream").then_some(STREAM_AHEAD_TIME),
    }
}
