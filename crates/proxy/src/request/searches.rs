//! How far the files that a sandbox reads in ranges have been searched.
//!
//! A compressed file can be read only from its start. Keeping the search where it stopped lets a
//! download in parts cost twice the file's size, and not the square of it.

use super::response;
use crate::{
    context::RequestContext,
    leak::{
        self,
        range::{Sent, Widened},
    },
    upstream::UpstreamBody,
};
use aws_lc_rs::digest::{SHA256, digest};
use egress_net::{ForwardError, Target};
use egress_scan::{Content, Filter, Format, OnMatch, Stop};
use egress_sys as sys;
use http::{HeaderValue, Uri, header, response::Parts};
use http_body_util::BodyExt;
use lru::LruCache;
use std::{
    future::poll_fn,
    num::NonZeroUsize,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

const MAX_FILES: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// An unfinished search holds a decoder's memory, so it is dropped once it has gone unused this long.
const IDLE_TIME: Duration = Duration::from_secs(60);

/// Requests for one file take turns at it, whichever threads they are on.
pub type SharedSearch = Arc<tokio::sync::Mutex<Option<Search>>>;

/// The files are known by the hash of their URLs, which a worker can make long.
pub struct Searches(Mutex<LruCache<Vec<u8>, SharedSearch>>);

/// The search of one version of a file, from its start.
pub struct Search {
    pub version: Version,
    pub is_compressed: bool,
    /// How many of the file's bytes have been read.
    pub fetched: u64,
    /// How many of those a download of the whole file would have been given by now.
    pub clean: u64,
    /// `None` once there is nothing more to search.
    filter: Option<Box<Filter>>,
    last_used: Instant,
}

/// What a partial response says of the whole file.
#[derive(Clone, PartialEq)]
pub struct Version {
    pub size: Option<u64>,
    etag: Option<HeaderValue>,
    modified: Option<HeaderValue>,
    coding: Option<HeaderValue>,
}

impl Searches {
    pub fn new() -> Self {
        Self(LruCache::sparse(MAX_FILES).into())
    }

    pub fn of(&self, target: &Target, uri: &Uri) -> SharedSearch {
        let (path, query) = (uri.path(), uri.query().unwrap_or_default());
        let url = format!("{}:{}{path}?{query}", target.host, target.port);
        let key = digest(&SHA256, url.as_bytes()).as_ref().to_vec();
        sys::lock(&self.0).get_or_insert(key, SharedSearch::default).clone()
    }

    pub fn drop_idle(&self) {
        for (_, shared) in sys::lock(&self.0).iter() {
            if let Ok(mut search) = shared.try_lock() {
                search.take_if(|one| one.filter.is_some() && one.last_used.elapsed() > IDLE_TIME);
            }
        }
    }
}

impl Search {
    /// Searches a response that has the file's first bytes, which tell whether it is compressed.
    pub async fn start(
        range: &Widened,
        head: &Parts,
        body: UpstreamBody,
        context: &RequestContext,
    ) -> Result<Self, ForwardError> {
        let format = response::format_of(head)?;
        let content = match format.content {
            Content::Coded(coding) => Content::Claimed(coding),
            content => content,
        };
        let filter =
            Filter::new(Format { content, ..format }, OnMatch::Mask, context.memory_budget());
        let mut search = Self {
            version: Version::of(head),
            is_compressed: range.is_said_to_be_compressed(&head.headers),
            fetched: 0,
            clean: 0,
            filter: Some(filter.into()),
            last_used: Instant::now(),
        };
        search.read(body, context).await?;
        search.is_compressed |= search.filter.as_ref().is_some_and(|one| one.is_unpacking());
        search.filter.take_if(|_| !search.is_compressed);
        Ok(search)
    }

    /// Searches the bytes that follow those fetched so far. Nothing is lost if this is cancelled.
    pub async fn read(
        &mut self,
        mut body: UpstreamBody,
        context: &RequestContext,
    ) -> Result<(), ForwardError> {
        while let Some(frame) = body.frame().await.transpose()? {
            if let (Ok(data), Some(filter)) = (frame.into_data(), &mut self.filter) {
                self.fetched += data.len() as u64;
                filter.feed(data, self.version.size.is_some_and(|size| self.fetched >= size));
                self.catch_up(context).await?;
            }
        }
        Ok(())
    }

    /// Searches what has been fetched. Once that has shown a secret, it fails each time.
    pub async fn catch_up(&mut self, context: &RequestContext) -> Result<(), ForwardError> {
        let secrets = context.scanner();
        self.last_used = Instant::now();
        while let Some(filter) = &mut self.filter {
            match poll_fn(|cx| leak::poll_piece(filter, &secrets, cx)).await {
                Ok(Some(piece)) => self.clean += piece.len() as u64,
                Ok(None) if filter.has_ended() => self.filter = None,
                Ok(None) => break,
                Err(Stop::NoRoom) => {
                    // There may be room for the next request, which must then start over.
                    self.version.forget();
                    return Err(leak::refusal(Stop::NoRoom).into());
                }
                Err(stop) => return Err(response::explain(stop, context)),
            }
        }
        Ok(())
    }
}

impl Version {
    pub fn of(head: &Parts) -> Self {
        // A copy, since the value would keep its connection's whole buffer alive.
        let value = |name| HeaderValue::from_bytes(head.headers.get(name)?.as_bytes()).ok();
        Self {
            size: Sent::of(head).and_then(|sent| sent.total),
            etag: value(header::ETAG),
            modified: value(header::LAST_MODIFIED),
            coding: value(header::CONTENT_ENCODING),
        }
    }

    /// Whether a later request can tell that the file is still the same.
    pub fn can_be_recognised(&self) -> bool {
        self.etag.is_some() || self.modified.is_some()
    }

    fn forget(&mut self) {
        (self.etag, self.modified) = (None, None);
    }
}
