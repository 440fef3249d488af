//! HTTP/1 requests. One that has a single meaning is put in its plain form. Any other is replaced by
//! a stand-in, so that it is refused and recorded as every request is.

use super::{
    Mender, Step,
    chunks::Chunks,
    lines::{self, Field, Framing, HeadEnd, MAX_HEADERS, USUAL_HEADERS},
    target,
};
use egress_policy::{
    Limit, Reason, Refusal,
    head::{MAX_BYTES, Malformed},
};
use httparse::Header;
use hyper::{Request, Uri};
use std::mem::MaybeUninit;

/// Of the path and of the host that a stand-in keeps.
const MAX_KEPT_BYTES: usize = 8 << 10;

#[derive(Default)]
pub struct Requests {
    state: State,
    end: HeadEnd,
    /// The heads that hyper has read, and has not yet delivered.
    undelivered: usize,
}

#[derive(Default)]
enum State {
    #[default]
    Head,
    Length(u64),
    Chunks(Chunks),
    /// A WebSocket follows, or hyper ends the connection.
    Unread,
    /// All further input is thrown away.
    Refused(Refusal),
}

struct RequestLine<'h> {
    method: &'h [u8],
    target: &'h [u8],
    version: &'h [u8],
}

impl Requests {
    /// Call it for each request as hyper delivers it.
    pub fn deliver<B>(&mut self, request: &mut Request<B>) {
        self.undelivered = self.undelivered.saturating_sub(1);
        if let (State::Refused(refusal), 0) = (&self.state, self.undelivered) {
            request.extensions_mut().insert(Malformed(refusal.clone()));
        }
    }

    /// Whether no part of a request is still to come.
    pub fn is_between_requests(&self) -> bool {
        matches!(self.state, State::Head)
    }

    pub fn has_undelivered(&self) -> bool {
        self.undelivered > 0
    }

    pub fn is_upgrading(&self) -> bool {
        matches!(self.state, State::Unread)
    }

    pub fn has_refused(&self) -> bool {
        matches!(self.state, State::Refused(_))
    }

    fn head(&mut self, input: &[u8]) -> Step {
        if let blank @ 1.. = lines::blank_start(input) {
            return Step::Replace(blank, Vec::new());
        }
        let whole = self.end.find(input).map(|end| &input[..end]);
        if let Some(head) = whole.filter(|head| head.len() <= MAX_BYTES)
            && let Some(next) = after_plain(head)
        {
            (self.state, self.undelivered) = (next, self.undelivered + 1);
            return Step::Pass(head.len() as u64);
        }
        let seen = whole.unwrap_or(input);
        let has_room = seen.len() <= MAX_BYTES;
        let line = match memchr::memchr(b'\n', seen).map(|end| RequestLine::parse(&seen[..end])) {
            Some(Some(line)) if whole.is_some() || !has_room => line,
            Some(Some(_)) => return Step::Wait,
            None if has_room && starts_with_method(seen) => return Step::Wait,
            // It is not HTTP.
            _ => return Step::REST,
        };
        let mended = if has_room { mend(&line, seen) } else { Err(Limit::Head.refusal()) };
        let (head, next) =
            mended.unwrap_or_else(|refusal| (stand_in(&line, seen), State::Refused(refusal)));
        (self.state, self.undelivered) = (next, self.undelivered + 1);
        Step::Replace(seen.len(), head)
    }
}

impl Mender for Requests {
    fn step(&mut self, input: &[u8]) -> Step {
        match &mut self.state {
            State::Head => self.head(input),
            &mut State::Length(length) => {
                self.state = State::Head;
                Step::Pass(length)
            }
            State::Chunks(chunks) => {
                let step = chunks.step(input);
                if *chunks == Chunks::Ended {
                    self.state = State::Head;
                }
                // Sloppy chunks are the usual means of smuggling, and no client sends them.
                if let Step::Replace(length, _) = step { Step::Pass(length as u64) } else { step }
            }
            State::Unread => Step::REST,
            State::Refused(_) => Step::Replace(input.len(), Vec::new()),
        }
    }
}

impl<'h> RequestLine<'h> {
    fn parse(line: &'h [u8]) -> Option<Self> {
        let line = line.trim_ascii_end();
        let (method, rest) = line.split_at(memchr::memchr(b' ', line)?);
        let (target, version) = rest.split_at(memchr::memrchr(b' ', rest)?);
        let (target, version) = (target.trim_ascii(), &version[1..]);
        (lines::is_token(method) && matches!(version, b"HTTP/1.0" | b"HTTP/1.1")).then_some(Self {
            method,
            target,
            version,
        })
    }

    fn with_target(&self, target: &str) -> Vec<u8> {
        [self.method, b" ", target.as_bytes(), b" ", self.version, b"\r\n"].concat()
    }

    fn escaped_target(&self) -> Option<String> {
        target::escape(self.target).filter(|target| target.parse::<Uri>().is_ok())
    }
}

fn starts_with_method(input: &[u8]) -> bool {
    input.split(|byte| *byte == b' ').next().is_some_and(lines::is_token)
}

/// Returns what follows a head, if that needs no change.
fn after_plain(head: &[u8]) -> Option<State> {
    let mut headers = [MaybeUninit::uninit(); USUAL_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    request.parse_with_uninit_headers(head, &mut headers).ok()?.is_complete().then_some(())?;
    request.path.filter(|path| path.starts_with('/') && target::is_plain(path.as_bytes()))?;
    after(request.headers, request.version == Some(1))
}

/// Returns `None` unless the headers leave no doubt where the body ends.
fn after(headers: &[Header], knows_chunks: bool) -> Option<State> {
    let is_upgrade = |Header { name, value }: &Header| {
        name.eq_ignore_ascii_case("upgrade") && value.eq_ignore_ascii_case(b"websocket")
    };
    Some(match Framing::if_plain(headers)? {
        Framing::Chunked if !knows_chunks => return None,
        _ if headers.iter().any(is_upgrade) => State::Unread,
        Framing::Unstated | Framing::Length(0) => State::Head,
        Framing::Length(length) => State::Length(length),
        Framing::Chunked => State::Chunks(Chunks::default()),
    })
}

fn mend(line: &RequestLine, head: &[u8]) -> Result<(Vec<u8>, State), Refusal> {
    let mut mended = line.with_target(&line.escaped_target().ok_or_else(target::refusal)?);
    let fields = fields(head)?;
    let headers: Vec<_> = fields.iter().map(Field::as_header).collect();
    let next = after(&headers, line.version == b"HTTP/1.1").ok_or_else(|| {
        Reason::BadRequest.because(
            "It is not clear where the request's body ends. Send either one Content-Length of \
             digits, or in HTTP/1.1 `Transfer-Encoding: chunked`.",
        )
    })?;
    for field in &fields {
        field.write(&mut mended);
    }
    mended.extend(b"\r\n");
    if mended.len() > MAX_BYTES { Err(Limit::Head.refusal()) } else { Ok((mended, next)) }
}

fn fields(head: &[u8]) -> Result<Vec<Field<'_>>, Refusal> {
    let refuse = |explanation: &str| Err(Reason::BadRequest.because(explanation));
    let is_vital = |field: &Field| field.is_framing() || field.is("host");
    let mut fields: Vec<Field> = Vec::new();
    for line in lines::lines(head).skip(1) {
        if line.iter().any(lines::is_control) {
            return refuse(
                "A header holds a control character. Leave it out, or encode the value.",
            );
        }
        match (fields.last_mut().filter(|_| lines::is_continuation(line)), Field::parse(line)) {
            (Some(last), own) => {
                // Another server could take the line for a header of its own.
                if is_vital(last) || own.and_then(Field::tidied).is_some_and(|own| is_vital(&own)) {
                    return refuse(
                        "A header is folded so that the host or the body's length is in doubt. \
                         Send each header on one line.",
                    );
                }
                last.continue_with(line);
            }
            (None, Some(field)) if lines::is_token(field.name) => {
                let is_same =
                    |other: &Field| other.is("content-length") && other.value == field.value;
                if !(field.is("content-length") && fields.iter().any(is_same)) {
                    fields.push(field);
                }
            }
            _ => {
                return refuse(
                    "A header has no valid name. Use letters, digits and hyphens, with the colon \
                     right after them.",
                );
            }
        }
        if fields.len() > MAX_HEADERS {
            return Err(Limit::Head.refusal());
        }
    }
    Ok(fields)
}

/// A head with no more of a refused one than its record needs.
fn stand_in(line: &RequestLine, head: &[u8]) -> Vec<u8> {
    let target = line.escaped_target().filter(|target| target.len() <= MAX_KEPT_BYTES);
    let mut stand_in = line.with_target(target.as_deref().unwrap_or("/"));
    let mut fields = lines::lines(head).filter_map(Field::parse).filter_map(Field::tidied);
    if let Some(host) = fields.find(|field| field.is("host") && field.value.len() <= MAX_KEPT_BYTES)
    {
        host.write(&mut stand_in);
    }
    stand_in.extend(b"connection: close\r\n\r\n");
    stand_in
}
