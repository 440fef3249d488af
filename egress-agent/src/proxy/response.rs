//! An origin's response, made fit for the worker.

use super::{
    body::{Download, Reply},
    entry::Entry,
    guard, head, reply,
    screen::Screen,
};
use crate::net::{Failure, Trouble, TroubleKind};
use bytes::Bytes;
use egress_scan::{Content, Filter, Format, OnMatch, Scanner};
use http::{Response, StatusCode, Version, header, response::Parts};
use hyper::body::Body;
use std::rc::Rc;

/// A compressed body up to this size is read first, and passes unchanged if it is clean.
const SMALL_BODY_BYTES: u64 = 1 << 20;

/// What the response guard needs to know of the request.
#[derive(Clone, Copy)]
pub struct Watch {
    pub accepts_compression: bool,
}

pub async fn pass_on(
    response: Response<Download>,
    watch: Option<Watch>,
    entry: &Rc<Entry>,
) -> Result<Response<Reply>, Failure> {
    let (mut head, mut download) = response.into_parts();
    if head.status == StatusCode::SWITCHING_PROTOCOLS || !head::has_plain_framing(&head.headers) {
        return Err(TroubleKind::Http
            .because("it used an upgrade or transfer coding that was not offered")
            .into());
    }
    clean_head(&mut head, watch, entry);
    // hyper reads `5, 5` as a length, but will not write it.
    if let Some(length) = download.length()
        && let Some(stated) = head.headers.get_mut(header::CONTENT_LENGTH)
        && stated.as_bytes().contains(&b',')
    {
        *stated = length.into();
    }
    let screen = match watch.filter(|_| !download.is_end_stream()) {
        Some(watch) => screen(&mut head, &mut download, watch, entry).await?,
        None => None,
    };
    Ok(Response::from_parts(head, Reply::Origin { download, screen, entry: entry.clone() }))
}

pub fn clean_head(head: &mut Parts, watch: Option<Watch>, entry: &Entry) {
    // `Alt-Svc` would send clients to try QUIC.
    head::remove_hop_headers(&mut head.headers, |name| {
        name == header::ALT_SVC || name == reply::EGRESS_REASON
    });
    head.version = Version::default();
    entry.masked.set(watch.is_some() && guard::mask_head(&entry.scanner(), head));
}

/// A secret cannot be masked within compressed bytes, so those are unpacked for the worker wherever
/// it has no need of them as they are.
async fn screen(
    head: &mut Parts,
    download: &mut Download,
    watch: Watch,
    entry: &Entry,
) -> Result<Option<Box<Screen>>, Trouble> {
    let format = guard::format(&head.headers, Content::Plain).ok_or_else(|| {
        TroubleKind::Http.because("its Content-Encoding cannot be searched for secrets")
    })?;
    let length = download.length();
    let lets_go = length.is_none() && !guard::marks_its_events(&head.headers);
    let masking = |filter| Ok(Some(Screen::new(filter, OnMatch::Mask, lets_go)));
    let as_it_is = |content| Filter::new(Format { content, ..format }, OnMatch::Mask, entry.room());
    let Content::Coded(coding) = format.content else { return masking(as_it_is(Content::Plain)) };
    match length {
        // A part of a compressed file can be read only if it is the first.
        _ if head.status == StatusCode::PARTIAL_CONTENT => {
            return masking(as_it_is(Content::Unstated));
        }
        Some(..=SMALL_BODY_BYTES) => {
            let whole = Box::pin(download.read_whole()).await?;
            if is_clean(as_it_is(format.content), whole, &entry.scanner())
                && !download.has_trailers()
            {
                return Ok(None);
            }
        }
        // A stored object, whose checksum the client may know. A secret in it breaks it off.
        Some(_) if !watch.accepts_compression => return masking(as_it_is(format.content)),
        _ => {}
    }
    head.headers.remove(header::CONTENT_ENCODING);
    head.headers.remove(header::CONTENT_LENGTH);
    let plain = guard::format(&head.headers, Content::Plain).unwrap_or(format);
    masking(Filter::new(plain, OnMatch::Mask, entry.room()).unpacking(coding, entry.room()))
}

fn is_clean(mut filter: Filter, whole: Bytes, secrets: &Scanner) -> bool {
    filter.feed(whole, true);
    std::iter::from_fn(|| filter.next(secrets).transpose()).all(|piece| piece.is_ok())
}
