//! The lines of an HTTP/1 head, as tolerant programs read them.

use httparse::Header;

/// Of one head.
pub const MAX_HEADERS: usize = 1000;
/// A head with more than these takes the slow way.
pub const USUAL_HEADERS: usize = 100;

/// Finds the blank line after a head, and looks at no byte twice while that comes in pieces.
#[derive(Default)]
pub struct HeadEnd {
    searched: usize,
}

/// One header, with the lines that continue it.
pub struct Field<'h> {
    pub name: &'h [u8],
    pub value: Vec<u8>,
}

/// How a head says that its body ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    Unstated,
    Length(u64),
    Chunked,
}

impl HeadEnd {
    /// Returns the head's length.
    pub fn find(&mut self, input: &[u8]) -> Option<usize> {
        let from = std::mem::take(&mut self.searched).saturating_sub(2);
        let end = memchr::memchr_iter(b'\n', &input[from..]).find_map(|at| {
            let next = from + at + 1;
            line_break(&input[next..]).map(|length| next + length)
        });
        self.searched = if end.is_none() { input.len() } else { 0 };
        end
    }
}

impl<'h> Field<'h> {
    /// Returns `None` for a line with no colon.
    pub fn parse(line: &'h [u8]) -> Option<Self> {
        let (name, rest) = line.split_at(memchr::memchr(b':', line)?);
        Some(Self { name, value: trim(&rest[1..]).into() })
    }

    pub fn is(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name.as_bytes())
    }

    pub fn is_framing(&self) -> bool {
        self.is("content-length") || self.is("transfer-encoding")
    }

    pub fn continue_with(&mut self, line: &[u8]) {
        if !self.value.is_empty() && !trim(line).is_empty() {
            self.value.push(b' ');
        }
        self.value.extend(trim(line));
    }

    /// Returns it as hyper can hold it: with spaces for control characters, and not at all if its name is no token.
    pub fn tidied(mut self) -> Option<Self> {
        self.name = Some(trim(self.name)).filter(|name| is_token(name))?;
        self.value = without_controls(&self.value);
        Some(self)
    }

    pub fn write(&self, head: &mut Vec<u8>) {
        head.extend([self.name, b": ", &self.value, b"\r\n"].concat());
    }

    pub fn as_header(&self) -> Header<'_> {
        Header { name: str::from_utf8(self.name).unwrap_or_default(), value: &self.value }
    }
}

impl Framing {
    /// Returns `None` unless the headers state it at most once, and in the plainest way.
    pub fn if_plain(headers: &[Header]) -> Option<Self> {
        headers.iter().try_fold(Self::Unstated, |found, Header { name, value }| {
            let stated = if name.eq_ignore_ascii_case("content-length") {
                Self::Length(number(value)?)
            } else if name.eq_ignore_ascii_case("transfer-encoding") {
                value.eq_ignore_ascii_case(b"chunked").then_some(Self::Chunked)?
            } else {
                return Some(found);
            };
            (found == Self::Unstated).then_some(stated)
        })
    }
}

/// The lines of a head, without their line breaks and up to the blank one.
pub fn lines(head: &[u8]) -> impl Iterator<Item = &[u8]> {
    let all = head.split(|byte| *byte == b'\n');
    all.map(|line| line.strip_suffix(b"\r").unwrap_or(line)).take_while(|line| !line.is_empty())
}

/// The length of the line break that `input` starts with.
pub fn line_break(input: &[u8]) -> Option<usize> {
    match input {
        [b'\n', ..] => Some(1),
        [b'\r', b'\n', ..] => Some(2),
        _ => None,
    }
}

/// How many carriage returns and line feeds `input` starts with.
pub fn blank_start(input: &[u8]) -> usize {
    input.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count()
}

pub fn is_continuation(line: &[u8]) -> bool {
    matches!(line, [b' ' | b'\t', ..])
}

pub fn is_token(name: &[u8]) -> bool {
    let fits = |byte: &u8| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(byte);
    !name.is_empty() && name.iter().all(fits)
}

pub fn is_control(byte: &u8) -> bool {
    byte.is_ascii_control() && *byte != b'\t'
}

pub fn without_controls(text: &[u8]) -> Vec<u8> {
    text.iter().map(|byte| if is_control(byte) { b' ' } else { *byte }).collect()
}

/// Takes nothing but digits.
pub fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok().filter(|text| !text.starts_with('+'))?.parse().ok()
}

fn trim(mut text: &[u8]) -> &[u8] {
    while let [b' ' | b'\t', rest @ ..] | [rest @ .., b' ' | b'\t'] = text {
        text = rest;
    }
    text
}
