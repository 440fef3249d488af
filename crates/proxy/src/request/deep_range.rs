//! Fetches a range that lies deep in a file on a credential's host.
//!
//! If the file is compressed, the range alone says nothing of its text. So the file's first bytes
//! are read to tell, and a compressed file is searched up to the range's end before it is answered.

use super::{
    Handler,
    searches::{Search, Version},
    signing,
};
use crate::{
    context::RequestContext,
    inject::Signing,
    leak::range::{BLOCKS, NEAR_START, Sent, Start, Widened},
    upstream::{Outbound, RequestBody, Upstream, UpstreamBody},
};
use egress_net::{ForwardError, UpstreamErrorKind};
use http::{HeaderMap, Response, request, response};
use std::ops::Range;

/// The first attempt may go by the search of a file that has since been replaced.
const ATTEMPTS: usize = 2;

/// A read, which can be sent as often as it takes.
pub struct DeepRange<'a, U> {
    pub handler: &'a Handler<U>,
    pub range: Widened,
    pub outbound: &'a Outbound,
    pub head: request::Parts,
    pub body: &'a RequestBody,
    pub signing: Option<&'a Signing>,
    pub context: &'a RequestContext,
}

/// What the search of the file has come to.
enum Finding {
    /// The range may be fetched by itself from this version of the file.
    Clear(Version),
    /// The file has just been seen not to be compressed. That holds for one that is growing, too.
    Plain,
    /// The range is as long as all before it, so it is quicker to search the file as it passes.
    FetchFromStart,
    /// The origin did not send the bytes that were asked for.
    Nothing,
}

impl<U: Upstream> DeepRange<'_, U> {
    /// Returns the response with the range by which it is to be narrowed.
    pub async fn fetch(self) -> Result<(Response<UpstreamBody>, Widened), ForwardError> {
        let searches = &self.handler.searches;
        let shared = searches.of(&self.outbound.target, &self.head.uri);
        for _ in 0..ATTEMPTS {
            let finding = self.search(&mut *shared.lock().await).await?;
            let range = self.range.with_start(match finding {
                Finding::FetchFromStart => Start::Included,
                _ => Start::Searched,
            });
            let (head, body) = self.send(|headers| range.ask(headers)).await?;
            let is_covered = match finding {
                Finding::Clear(version) => version == Version::of(&head),
                Finding::Plain => true,
                Finding::FetchFromStart | Finding::Nothing => false,
            };
            if is_covered || !range.skips_start(&head) {
                return Ok((Response::from_parts(head, body), range));
            }
            *shared.lock().await = None;
        }
        Err(unsearchable("the file keeps changing, or the origin does not send its start"))
    }

    async fn search(&self, kept: &mut Option<Search>) -> Result<Finding, ForwardError> {
        kept.take_if(|search| !search.version.can_be_recognised());
        let search = match kept {
            Some(search) => search,
            None => {
                let Some((head, body)) = self.fetch_part(0..NEAR_START).await? else {
                    return Ok(Finding::Nothing);
                };
                let search =
                    kept.insert(Search::start(&self.range, &head, body, self.context).await?);
                if !search.is_compressed {
                    return Ok(Finding::Plain);
                }
                search
            }
        };
        if !search.is_compressed {
            return Ok(Finding::Clear(search.version.clone()));
        }
        let Some(size) = search.version.size else { return Ok(Finding::FetchFromStart) };
        let wanted = self.range.wanted_in(size);
        if wanted.end > search.clean && wanted.start <= wanted.end / 2 {
            return Ok(Finding::FetchFromStart);
        }
        while !wanted.is_empty() && search.clean < wanted.end {
            match self.advance(search, wanted.end, size).await {
                Ok(true) => {}
                // The secret lies beyond the range.
                Err(_) if search.clean >= wanted.end => {}
                Ok(false) => return Ok(Finding::Nothing),
                Err(failure) => return Err(failure),
            }
        }
        Ok(Finding::Clear(search.version.clone()))
    }

    /// Takes the search on towards `end`. Returns false if it can get no further in this version.
    async fn advance(
        &self,
        search: &mut Search,
        end: u64,
        size: u64,
    ) -> Result<bool, ForwardError> {
        if let Err(failure) = search.catch_up(self.context).await {
            // The file that held a secret may have been replaced since.
            let now = self.fetch_part(0..1).await?.map(|(head, _)| Version::of(&head));
            return if now.as_ref() == Some(&search.version) { Err(failure) } else { Ok(false) };
        }
        if search.clean >= end {
            return Ok(true);
        }
        let start = search.fetched;
        let part = start..end.max(start).saturating_add(BLOCKS).min(size);
        match self.fetch_part(part).await? {
            Some((head, body)) if Version::of(&head) == search.version => {
                search.read(body, self.context).await?;
                Ok(search.fetched > start)
            }
            _ => Ok(false),
        }
    }

    /// `None` unless the origin sends bytes from the start of `part` on.
    async fn fetch_part(
        &self,
        part: Range<u64>,
    ) -> Result<Option<(response::Parts, UpstreamBody)>, ForwardError> {
        if part.is_empty() {
            return Ok(None);
        }
        let (head, body) = self.send(|headers| self.range.ask_for(&part, headers)).await?;
        let is_that_part = Sent::of(&head).is_some_and(|sent| sent.bytes.start == part.start);
        Ok(is_that_part.then_some((head, body)))
    }

    async fn send(
        &self,
        ask: impl FnOnce(&mut HeaderMap),
    ) -> Result<(response::Parts, UpstreamBody), ForwardError> {
        let mut body = self.body.spare().ok_or_else(|| unsearchable("it has a body"))?;
        let mut head = self.head.clone();
        ask(&mut head.headers);
        if let Some(signing) = self.signing {
            signing::sign(signing, &mut head, self.outbound, &mut body).await?;
        }

        Ok(self
            .handler
            .upstream
            .send(self.outbound, head, &mut body, self.context)
            .await?
            .into_parts())
    }
}

fn unsearchable(cause: &str) -> ForwardError {
    let cause =
        format!("the range cannot be searched for secrets, since {cause}; ask for the whole file");
    UpstreamErrorKind::Http.because(cause).into()
}
