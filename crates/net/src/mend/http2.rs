//! HTTP/2 requests whose path hyper would refuse.
//!
//! An escaped path is longer, and in the table of remembered headers it would push out others that
//! the client still counts on. So a stand-in takes its place, and the path travels in a header.

use super::{
    Mender, Step,
    hpack::{self, Block, Entry},
    target,
};
use egress_policy::head::Malformed;
use hyper::{Request, Uri};
use std::{borrow::Cow, collections::VecDeque};

const PREFACE_BYTES: u64 = 24;
const FRAME_HEADER_BYTES: usize = 9;
const MAX_FRAME_BYTES: usize = 16 << 10;
/// More than hyper takes for one head.
const MAX_FRAMES: usize = 32;
/// The most that a client's table holds.
const TABLE_BYTES: usize = 4096;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
const PRIORITY_BYTES: usize = 5;

/// No path is shorter, and it is refused if it is ever left in place.
const STAND_IN: &str = "*";
const CARRIER: &str = "egress-target";

#[derive(Default)]
pub struct Http2Requests {
    is_past_preface: bool,
    /// How many headers the client has added to its table.
    added: usize,
    /// The paths among them that have a stand-in, oldest first.
    remembered: VecDeque<Remembered>,
}

struct Remembered {
    number: usize,
    length: usize,
    escaped: String,
}

struct Frame<'i> {
    length: usize,
    kind: u8,
    flags: u8,
    stream: &'i [u8],
}

impl Http2Requests {
    /// Call it for each request as hyper delivers it, before anything looks at its path.
    pub fn deliver<B>(request: &mut Request<B>) {
        if request.uri().path() != STAND_IN {
            return;
        }
        let Some(escaped) = request.headers_mut().remove(CARRIER) else { return };
        let mut parts = request.uri().clone().into_parts();
        parts.path_and_query = escaped.as_bytes().try_into().ok().filter(|_| !escaped.is_empty());
        match Some(parts).filter(|parts| parts.path_and_query.is_some()).map(Uri::from_parts) {
            Some(Ok(uri)) => *request.uri_mut() = uri,
            _ => drop(request.extensions_mut().insert(Malformed(target::refusal()))),
        }
    }

    /// `input` starts with `first`.
    fn head(&mut self, first: &Frame, input: &[u8]) -> Step {
        let mut end = 0;
        for count in 0..MAX_FRAMES {
            let Some(frame) = Frame::parse(&input[end..]) else { return Step::Wait };
            let follows = frame.kind == CONTINUATION && frame.stream == first.stream;
            if frame.length > MAX_FRAME_BYTES || count > 0 && !follows {
                break;
            }
            end += FRAME_HEADER_BYTES + frame.length;
            if end > input.len() {
                return Step::Wait;
            }
            if frame.flags & END_HEADERS != 0 {
                let Some((priority, block)) = first.unwrap(&input[..end]) else { break };
                return match self.mend(&block) {
                    Some(block) => Step::Replace(end, first.wrap(&[priority, &block].concat())),
                    None => Step::Pass(end as u64),
                };
            }
        }
        // hyper ends the connection.
        Step::REST
    }

    /// Returns `None` if the block needs no change.
    fn mend(&mut self, block: &[u8]) -> Option<Vec<u8>> {
        let (mut mended, mut copied, mut carried) = (Vec::new(), 0, None);
        for entry in Block::new(block) {
            match entry {
                Entry::Other { is_added } => self.added += usize::from(is_added),
                Entry::Remembered { age } if carried.is_none() => {
                    let known = self.remembered.iter().find(|one| one.number + age == self.added);
                    carried = known.map(|one| one.escaped.clone());
                }
                Entry::Remembered { .. } => {}
                Entry::Path { value, place, is_added } => {
                    self.added += usize::from(is_added);
                    let Some(path) = value.decode().filter(|path| !target::is_plain(path)) else {
                        continue;
                    };
                    let escaped = target::escape(&path).unwrap_or_default();
                    mended.extend(&block[copied..place.start]);
                    hpack::write_text(STAND_IN, &mut mended);
                    copied = place.end;
                    if is_added {
                        self.remember(path.len(), &escaped);
                    }
                    carried = Some(escaped);
                }
            }
        }
        let carried = carried?;
        mended.extend(&block[copied..]);
        hpack::write_header(CARRIER, &carried, &mut mended);
        Some(mended)
    }

    fn remember(&mut self, length: usize, escaped: &str) {
        // The table counts this much more for each header.
        let length = length + 32;
        self.remembered.push_back(Remembered {
            number: self.added,
            length,
            escaped: escaped.into(),
        });
        while self.remembered.iter().map(|one| one.length).sum::<usize>() > TABLE_BYTES {
            self.remembered.pop_front();
        }
    }
}

impl Mender for Http2Requests {
    fn step(&mut self, input: &[u8]) -> Step {
        if !std::mem::replace(&mut self.is_past_preface, true) {
            return Step::Pass(PREFACE_BYTES);
        }
        match Frame::parse(input) {
            Some(frame) if frame.kind == HEADERS => self.head(&frame, input),
            Some(frame) => Step::Pass((FRAME_HEADER_BYTES + frame.length) as u64),
            None => Step::Wait,
        }
    }
}

impl<'i> Frame<'i> {
    fn parse(input: &'i [u8]) -> Option<Self> {
        let [a, b, c, kind, flags, stream @ ..] = input.first_chunk::<FRAME_HEADER_BYTES>()?;
        let length = u32::from_be_bytes([0, *a, *b, *c]) as usize;
        Some(Self { length, kind: *kind, flags: *flags, stream })
    }

    /// Returns the priority and the block of the head that `frames` hold, of which this is the first.
    fn unwrap<'f>(&self, frames: &'f [u8]) -> Option<(&'f [u8], Cow<'f, [u8]>)> {
        let (mut own, mut rest) = frames[FRAME_HEADER_BYTES..].split_at(self.length);
        if self.flags & PADDED != 0 {
            let (padding, padded) = own.split_first()?;
            own = &padded[..padded.len().checked_sub(usize::from(*padding))?];
        }
        let has_priority = self.flags & PRIORITY != 0;
        let (priority, own) = own.split_at_checked(usize::from(has_priority) * PRIORITY_BYTES)?;
        let mut block = Cow::Borrowed(own);
        while let Some(frame) = Frame::parse(rest) {
            let more;
            (more, rest) = rest[FRAME_HEADER_BYTES..].split_at(frame.length);
            block.to_mut().extend(more);
        }
        Some((priority, block))
    }

    /// Returns the frames that say what this one does, with another payload and no padding.
    fn wrap(&self, payload: &[u8]) -> Vec<u8> {
        let (mut frames, mut pieces) = (Vec::new(), payload.chunks(MAX_FRAME_BYTES).peekable());
        let (mut kind, mut flags) = (HEADERS, self.flags & !(PADDED | END_HEADERS));
        while let Some(piece) = pieces.next() {
            frames.extend(&(piece.len() as u32).to_be_bytes()[1..]);
            frames
                .extend([kind, if pieces.peek().is_none() { flags | END_HEADERS } else { flags }]);
            frames.extend([self.stream, piece].concat());
            (kind, flags) = (CONTINUATION, 0);
        }
        frames
    }
}
