//! HTTP/1 responses. What curl takes is put in its plain form, and means what it does to curl.

use super::{
    Mender, Step,
    chunks::Chunks,
    lines::{self, Field, Framing, HeadEnd, USUAL_HEADERS},
};
use std::{
    mem::MaybeUninit,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// More than curl takes.
pub const MAX_RESPONSE_HEAD_BYTES: usize = 384 << 10;
/// The header that names a compression which a response had as a transfer coding, and still has.
pub const TRANSFER_CODING: &str = "egress-transfer-coding";
const PROTOCOL: &[u8] = b"HTTP/";

#[derive(Default)]
pub struct Responses {
    state: State,
    end: HeadEnd,
    next: NextResponse,
}

/// Tells a connection's mender of each request, since only hyper knows where a response ends.
#[derive(Clone, Default)]
pub struct NextResponse(Arc<AtomicBool>);

#[derive(Default)]
enum State {
    #[default]
    Head,
    Chunks(Chunks),
    /// Until the next request.
    Unread,
}

impl NextResponse {
    /// Call it before a request is handed to hyper.
    pub fn expect(&self) {
        self.0.store(true, Relaxed);
    }
}

impl Responses {
    pub fn new(next: NextResponse) -> Self {
        Self { next, ..Self::default() }
    }

    fn head(&mut self, input: &[u8]) -> Step {
        if let blank @ 1.. = input.len() - input.trim_ascii_start().len() {
            return Step::Replace(blank, Vec::new());
        }
        if !input.iter().zip(PROTOCOL).all(|(own, expected)| own.eq_ignore_ascii_case(expected)) {
            return Step::REST;
        }
        let Some(end) = self.end.find(input) else {
            return if input.len() > MAX_RESPONSE_HEAD_BYTES { Step::REST } else { Step::Wait };
        };
        let (step, next) = match after_plain(&input[..end]) {
            Some(next) => (Step::Pass(end as u64), next),
            None => match mend(&input[..end]) {
                Some((head, next)) => (Step::Replace(end, head), next),
                None => (Step::REST, State::Unread),
            },
        };
        self.state = next;
        step
    }
}

impl Mender for Responses {
    fn step(&mut self, input: &[u8]) -> Step {
        match &mut self.state {
            State::Head => self.head(input),
            State::Chunks(chunks) => chunks.step(input),
            State::Unread => Step::REST,
        }
    }

    fn starts_anew(&mut self) -> bool {
        let is_expected = self.next.0.load(Relaxed);
        if is_expected {
            self.next.0.store(false, Relaxed);
            (self.state, self.end) = (State::Head, HeadEnd::default());
        }
        is_expected
    }
}

/// Returns what follows a head, if that needs no change.
fn after_plain(head: &[u8]) -> Option<State> {
    let mut headers = [MaybeUninit::uninit(); USUAL_HEADERS];
    let mut response = httparse::Response::new(&mut []);
    let parser = httparse::ParserConfig::default();
    let parsed = parser.parse_response_with_uninit_headers(&mut response, head, &mut headers);
    parsed.ok()?.is_complete().then_some(())?;
    match Framing::if_plain(response.headers)? {
        Framing::Chunked if response.version == Some(0) => None,
        framing => Some(after(response.code?.into(), framing)),
    }
}

fn after(status: u64, framing: Framing) -> State {
    match (status, framing) {
        (100 | 102..200, _) => State::Head,
        (200.., Framing::Chunked) => State::Chunks(Chunks::default()),
        _ => State::Unread,
    }
}

/// Returns `None` for a head with no status, or with a length that is no number.
fn mend(head: &[u8]) -> Option<(Vec<u8>, State)> {
    let mut lines = lines::lines(head);
    let first = lines.next()?;
    let (version, rest) = first.split_at(first.iter().position(u8::is_ascii_whitespace)?);
    let rest = rest.trim_ascii_start();
    let (digits, reason) = split_number(rest);
    let status = lines::number(digits).filter(|status| (100..1000).contains(status))?;

    let mut fields: Vec<Option<Field>> = Vec::new();
    for line in lines {
        match fields.last_mut().filter(|_| lines::is_continuation(line)) {
            Some(last) => last.iter_mut().for_each(|last| last.continue_with(line)),
            None => fields.push(Field::parse(line)),
        }
    }
    let (stated, mut fields): (Vec<_>, Vec<_>) =
        fields.into_iter().flatten().filter_map(Field::tidied).partition(Field::is_framing);
    let framing = reframe(&stated, &mut fields)?;

    let is_old = version.ends_with(b"/1.0") && framing != Framing::Chunked;
    let mut mended = format!("HTTP/1.{} {status} ", u8::from(!is_old)).into_bytes();
    mended.extend(lines::without_controls(reason).trim_ascii());
    mended.extend(b"\r\n");
    for field in &fields {
        field.write(&mut mended);
    }
    // What follows a body whose end was in doubt must not pass for the next response.
    let headers: Vec<_> = stated.iter().map(Field::as_header).collect();
    if Framing::if_plain(&headers).is_none() || version.ends_with(b"/1.0") && !is_old {
        mended.extend(b"connection: close\r\n");
    }
    mended.extend(b"\r\n");
    Some((mended, after(status, framing)))
}

/// Adds to `fields` the one header that says what all of `stated` do.
fn reframe<'h>(stated: &[Field<'h>], fields: &mut Vec<Field<'h>>) -> Option<Framing> {
    let mut is_chunked = false;
    let encodings = stated.iter().filter(|field| field.is("transfer-encoding"));
    for coding in encodings.flat_map(|field| field.value.split(|byte| *byte == b',')) {
        match &coding.trim_ascii().to_ascii_lowercase()[..] {
            b"chunked" => is_chunked = true,
            b"" | b"identity" => {}
            other => fields.push(Field { name: TRANSFER_CODING.as_bytes(), value: other.into() }),
        }
    }
    if is_chunked {
        fields.push(Field { name: b"Transfer-Encoding", value: "chunked".into() });
        return Some(Framing::Chunked);
    }
    let Some(last) = stated.iter().rfind(|field| field.is("content-length")) else {
        return Some(Framing::Unstated);
    };
    let length =
        lines::number(split_number(last.value.strip_prefix(b"+").unwrap_or(&last.value)).0)?;
    fields.push(Field { name: last.name, value: length.to_string().into() });
    Some(Framing::Length(length))
}

fn split_number(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}
