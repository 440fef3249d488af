//! Byte ranges from a credential's host. No I/O.
//!
//! A range can start or end within a secret, and a part of one cannot be recognised. So the origin
//! is asked for more on each side, the guard searches all of that, and the worker gets its own part.

use super::head;
use egress_net::{UpstreamError, UpstreamErrorKind};
use egress_policy::media_type;
use egress_scan::Content;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header, request, response};
use std::ops::Range;

/// Azure's storage prefers its own header.
const RANGE_HEADERS: [&str; 2] = ["x-ms-range", "range"];
/// An old name that Apache knows, and the requests for a checksum of the range.
const DROPPED_HEADERS: [&str; 3] =
    ["request-range", "x-ms-range-get-content-crc64", "x-ms-range-get-content-md5"];
/// Starts of the names of the headers that hold a checksum of the bytes that were sent.
const CHECKSUMS: [&str; 4] =
    ["content-digest", "content-md5", "x-amz-checksum-", "x-ms-content-crc64"];

/// A compressed file can be read only from its start. A range that begins this near to the start of
/// any file is fetched from there.
pub const NEAR_START: u64 = 64 << 10;
/// Two of zstd's blocks, each of which yields text only when it is whole.
pub const BLOCKS: u64 = 256 << 10;

const COMPRESSED_ENDINGS: [&str; 8] = ["bz2", "gz", "tbz2", "tgz", "txz", "xz", "zip", "zst"];
const COMPRESSED_TYPES: [&str; 4] = ["bzip2", "gzip", "xz", "zstd"];

#[derive(Clone, Copy)]
pub enum Asked {
    Whole,
    /// Rows or items, as some APIs page their lists.
    OtherUnit,
    Bytes(Widened),
}

#[derive(Clone, Copy)]
pub struct Widened {
    header: &'static str,
    wanted: Wanted,
    /// The length of the longest form of a secret.
    reach: u64,
    is_conditional: bool,
    is_named_compressed: bool,
    start: Start,
}

/// What is known of the part of the file before the range.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Unknown,
    /// It shows that the file is not compressed, or the file is clean up to the range's end.
    Searched,
    /// It is fetched with the range.
    Included,
}

#[derive(Clone, Copy)]
enum Wanted {
    /// The first byte, and the one after the last.
    Between(u64, u64),
    Last(u64),
}

/// What the origin sent of a file.
pub struct Sent {
    pub bytes: Range<u64>,
    pub total: Option<u64>,
}

/// What is to be done with the origin's body.
#[derive(Debug, PartialEq)]
pub enum Cut {
    Keep,
    /// Pass on only these bytes of it.
    Trim(Range<u64>),
    Drop,
}

impl Asked {
    /// Rewrites the request. One with several ranges, or one that is not valid, asks for the whole
    /// file, which is what many origins answer it with.
    pub fn widen(head: &mut request::Parts, reach: usize) -> Self {
        let is_about_ranges = |name: &header::HeaderName| name.as_str().contains("range");
        if head.method == Method::HEAD || !head.headers.keys().any(is_about_ranges) {
            return Self::Whole;
        }
        for name in DROPPED_HEADERS {
            head.headers.remove(name);
        }
        let values = || RANGE_HEADERS.iter().flat_map(|name| head.headers.get_all(*name));
        let Some(header) = RANGE_HEADERS.into_iter().find(|name| head.headers.contains_key(*name))
        else {
            return Self::Whole;
        };
        let speaks_of_bytes = |value: &HeaderValue| {
            value.as_bytes().windows(5).any(|word| word.eq_ignore_ascii_case(b"bytes"))
        };
        if !values().any(speaks_of_bytes) {
            return Self::OtherUnit;
        }
        let wanted = values().next().and_then(Wanted::parse);
        for name in RANGE_HEADERS {
            head.headers.remove(name);
        }
        let Some(wanted) = wanted else { return Self::Whole };
        let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy();
        let ending = path.rsplit('.').next().unwrap_or_default().to_ascii_lowercase();
        let widened = Widened {
            header,
            wanted,
            reach: reach as u64,
            is_conditional: head.headers.contains_key(header::IF_RANGE),
            is_named_compressed: COMPRESSED_ENDINGS.contains(&&*ending),
            start: Start::Unknown,
        };
        widened.ask(&mut head.headers);
        Self::Bytes(widened)
    }

    /// Rewrites the response's head for the worker's own range.
    pub fn narrow(
        self,
        head: &mut response::Parts,
        length: Option<u64>,
    ) -> Result<Cut, UpstreamError> {
        let unsearchable = || {
            UpstreamErrorKind::Http.because("the range that it sent cannot be searched for secrets")
        };
        let is_partial = head.status == StatusCode::PARTIAL_CONTENT;
        let sent = Sent::of(head);
        let widened = match self {
            Self::OtherUnit if sent.is_some() || is_partial && is_multipart(&head.headers) => {
                return Err(unsearchable());
            }
            Self::Whole | Self::OtherUnit => return Ok(Cut::Keep),
            Self::Bytes(widened) => widened,
        };
        let sent = match (sent, length) {
            (Some(sent), _) => sent,
            _ if is_partial => return Err(unsearchable()),
            // The wider range covers the file, which some origins answer as if there were none.
            (None, Some(length)) if widened.stands_for_whole(head, length) => {
                Sent { bytes: 0..length, total: Some(length) }
            }
            (None, _) => return Ok(Cut::Keep),
        };
        let total = sent.total.map_or("*".into(), |total| total.to_string());
        let part = widened.part_of(&sent, &head.headers).ok_or_else(unsearchable)?;
        if is_partial && part == sent.bytes {
            return Ok(Cut::Keep);
        }
        let is_checksum = |name: &&header::HeaderName| {
            CHECKSUMS.iter().any(|start| name.as_str().starts_with(start))
        };
        let checksums: Vec<_> = head.headers.keys().filter(is_checksum).cloned().collect();
        for name in checksums {
            head.headers.remove(name);
        }
        let (status, stated, cut) = if part.is_empty() {
            (StatusCode::RANGE_NOT_SATISFIABLE, "*".into(), Cut::Drop)
        } else {
            (
                StatusCode::PARTIAL_CONTENT,
                format!("{}-{}", part.start, part.end - 1),
                Cut::Trim(part.start - sent.bytes.start..part.end - sent.bytes.start),
            )
        };
        head.status = status;
        head.extensions.remove::<hyper::ext::ReasonPhrase>();
        head.headers.insert(header::CONTENT_LENGTH, (part.end - part.start).into());
        set(&mut head.headers, "content-range", format!("bytes {stated}/{total}"));
        Ok(cut)
    }
}

impl Widened {
    pub fn with_start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Whether the origin may answer with bytes that do not begin at the file's start.
    pub fn may_skip_start(&self) -> bool {
        !matches!(self.wider(), Wanted::Between(0, _))
    }

    /// Whether this response has bytes for the worker, and lacks the file's start.
    pub fn skips_start(&self, response: &response::Parts) -> bool {
        Sent::of(response).is_some_and(|sent| self.is_deep_in(&sent))
    }

    /// The bytes that the worker wants of a file of this size.
    pub fn wanted_in(&self, size: u64) -> Range<u64> {
        match self.wanted {
            Wanted::Between(start, end) => start..end.min(size),
            Wanted::Last(length) => size.saturating_sub(length)..size,
        }
    }

    /// Whether the file's name, or these headers of a response, say that it is compressed.
    pub fn is_said_to_be_compressed(&self, headers: &HeaderMap) -> bool {
        let kind = media_type(headers).trim_start_matches("application/").trim_start_matches("x-");
        self.is_named_compressed
            || COMPRESSED_TYPES.contains(&kind)
            || head::format(headers, Content::Plain).is_none_or(|one| one.content != Content::Plain)
    }

    /// Makes the request one for just these bytes, which must be at least one.
    pub fn ask_for(&self, bytes: &Range<u64>, headers: &mut HeaderMap) {
        set(headers, self.header, format!("bytes={}-{}", bytes.start, bytes.end - 1));
    }

    /// Makes the request one for the wider range.
    pub fn ask(&self, headers: &mut HeaderMap) {
        let range = match self.wider() {
            Wanted::Between(start, u64::MAX) => format!("bytes={start}-"),
            Wanted::Between(start, end) => format!("bytes={start}-{}", end - 1),
            Wanted::Last(length) => format!("bytes=-{length}"),
        };
        set(headers, self.header, range);
    }

    fn wider(&self) -> Wanted {
        // Origins read these as signed numbers.
        const LARGEST: u64 = i64::MAX as u64;
        let after = |end: u64, more: u64| {
            Some(end.saturating_add(more)).filter(|end| *end <= LARGEST).unwrap_or(u64::MAX)
        };
        let is_included = self.start == Start::Included;
        match self.wanted {
            Wanted::Between(start, end) if is_included || start <= NEAR_START.max(self.reach) => {
                Wanted::Between(0, after(end, self.reach + BLOCKS))
            }
            Wanted::Last(_) if is_included => Wanted::Between(0, u64::MAX),
            Wanted::Between(start, end) => {
                Wanted::Between(start - self.reach, after(end, self.reach))
            }
            Wanted::Last(length) => {
                Wanted::Last(length.saturating_add(NEAR_START.max(self.reach)).min(LARGEST))
            }
        }
    }

    fn stands_for_whole(&self, head: &response::Parts, length: u64) -> bool {
        let covers_it = match self.wider() {
            Wanted::Between(start, end) => start == 0 && length <= end,
            Wanted::Last(last) => length <= last,
        };
        covers_it
            && length > 0
            && !self.is_conditional
            && head.status == StatusCode::OK
            && head.headers.get(header::ACCEPT_RANGES).is_some_and(|unit| unit == "bytes")
    }

    /// The bytes of the file that the worker gets. `None` if too little was sent around them.
    fn part_of(&self, sent: &Sent, headers: &HeaderMap) -> Option<Range<u64>> {
        let wanted = self.wanted_in(self.size_of(sent));
        if wanted.is_empty() {
            return Some(0..0);
        }
        let start =
            if sent.bytes.start == 0 { 0 } else { sent.bytes.start.checked_add(self.reach)? };
        // An origin may send less than it was asked for, and then so does the proxy.
        let end = if sent.bytes.end == self.size_of(sent) {
            wanted.end
        } else {
            wanted.end.min(sent.bytes.end.saturating_sub(self.reach))
        };
        let is_searched = start <= wanted.start && !self.lacks_start(sent, headers);
        (is_searched && wanted.start < end).then_some(wanted.start..end)
    }

    /// Where the origin does not state it, a file ends where the origin stopped short.
    fn size_of(&self, sent: &Sent) -> u64 {
        sent.total.unwrap_or(match self.wider() {
            Wanted::Between(_, end) if end <= sent.bytes.end => u64::MAX,
            _ => sent.bytes.end,
        })
    }

    fn is_deep_in(&self, sent: &Sent) -> bool {
        sent.bytes.start > 0 && !self.wanted_in(self.size_of(sent)).is_empty()
    }

    fn lacks_start(&self, sent: &Sent, headers: &HeaderMap) -> bool {
        self.is_deep_in(sent)
            && match self.start {
                Start::Unknown => self.is_said_to_be_compressed(headers),
                Start::Searched => false,
                Start::Included => true,
            }
    }
}

impl Wanted {
    fn parse(value: &HeaderValue) -> Option<Self> {
        let text = value.to_str().ok()?.to_ascii_lowercase();
        let (first, last) = text.strip_prefix("bytes=")?.split_once('-')?;
        Some(match (first.trim(), last.trim()) {
            ("", length) => Self::Last(length.parse().ok()?),
            (first, "") => Self::Between(first.parse().ok()?, u64::MAX),
            (first, last) => {
                let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
                (first <= last).then_some(Self::Between(first, last.saturating_add(1)))?
            }
        })
    }
}

impl Sent {
    /// `None` unless the response is a valid partial one.
    pub fn of(head: &response::Parts) -> Option<Self> {
        Self::parse(&head.headers).filter(|_| head.status == StatusCode::PARTIAL_CONTENT)
    }

    fn parse(headers: &HeaderMap) -> Option<Self> {
        let text = headers.get(header::CONTENT_RANGE)?.to_str().ok()?.to_ascii_lowercase();
        let (range, total) =
            text.strip_prefix("bytes")?.trim_start_matches([' ', '=']).split_once('/')?;
        let (first, last) = range.split_once('-')?;
        let bytes = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
        Some(Self { bytes, total: total.parse().ok() })
    }
}

/// Whether a response's body begins where its file does.
pub fn is_from_start(head: &response::Parts) -> bool {
    Sent::of(head).is_none_or(|sent| sent.bytes.start == 0)
}

fn is_multipart(headers: &HeaderMap) -> bool {
    media_type(headers).ends_with("byteranges")
}

fn set(headers: &mut HeaderMap, name: &'static str, value: String) {
    headers.insert(name, value.try_into().expect("it is made of digits and punctuation"));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the origin is asked for, and what becomes of an answer with this `Content-Range`.
    fn exchange(range: &str, sent: &str) -> (String, Option<(Cut, String)>) {
        let request = http::Request::builder().header("range", range).body(()).unwrap();
        let mut request = request.into_parts().0;
        let asked = Asked::widen(&mut request, 100);
        let response = http::Response::builder().status(206).header("content-range", sent);
        let mut response = response.body(()).unwrap().into_parts().0;
        let text =
            |value: Option<&HeaderValue>| value.map_or("", |one| one.to_str().unwrap()).into();
        let cut = asked.narrow(&mut response, None).ok();
        let outcome = cut.map(|cut| (cut, text(response.headers.get("content-range"))));
        (text(request.headers.get("range")), outcome)
    }

    #[test]
    fn the_worker_gets_only_bytes_that_were_searched_with_their_neighbours() {
        const WANTED: &str = "bytes=70000-70009";
        const WIDER: &str = "bytes=69900-70109";
        let trim = |part, stated: &str| Some((Cut::Trim(part), format!("bytes {stated}")));
        for (range, wider, sent, outcome) in [
            (WANTED, WIDER, "69900-70109/90000", trim(100..110, "70000-70009/90000")),
            (WANTED, WIDER, "69900-70109/*", trim(100..110, "70000-70009/*")),
            (WANTED, WIDER, "69900-70004/70005", trim(100..105, "70000-70004/70005")),
            (WANTED, WIDER, "69900-70104/90000", trim(100..105, "70000-70004/90000")),
            (WANTED, WIDER, "69900-69999/70000", Some((Cut::Drop, "bytes */70000".into()))),
            (WANTED, WIDER, "69900-70099/90000", None),
            (WANTED, WIDER, "69901-70109/90000", None),
            (WANTED, WIDER, "nonsense", None),
            ("Bytes=5-", "bytes=0-", "0-9/10", trim(5..10, "5-9/10")),
            ("bytes=-3", "bytes=-65539", "0-9/10", trim(7..10, "7-9/10")),
            ("bytes=1-18446744073709551615", "bytes=0-", "0-9/10", trim(1..10, "1-9/10")),
            ("0-4", "0-4", "0-4/10", None),
        ] {
            assert_eq!(
                exchange(range, &format!("bytes {sent}")),
                (wider.into(), outcome),
                "{range}"
            );
        }
    }

    #[test]
    fn several_ranges_become_none_and_other_units_stay() {
        for (range, wider) in [
            ("bytes=0-1,5-6", ""),
            ("bytes=9-1", ""),
            ("bytes 1-2", ""),
            ("items=0-9", "items=0-9"),
        ] {
            assert_eq!(exchange(range, "items 0-9/20").0, wider);
        }
        assert_eq!(exchange("items=0-9", "items 0-9/20").1.unwrap().0, Cut::Keep);
    }
}
