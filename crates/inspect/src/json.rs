//! Reads JSON in one pass, and refuses what two parsers could read in two ways.

use egress_policy::{Reason, Refusal};
use foldhash::fast::RandomState;
use jiter::{Jiter, JiterError, Peek};
use std::{hash::BuildHasher, ops::Range};

const MAX_DEPTH: usize = 100;
/// No key that means something is longer. Of a longer one, the end is kept.
const KEY_BYTES: usize = 48;

pub type Span = Range<usize>;

#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("it is not UTF-8")]
    Encoding,
    #[error("it is not JSON ({0})")]
    Syntax(JiterError),
    #[error("an object has one key twice, perhaps in another case or with other underscores")]
    RepeatedKey,
    #[error("a key holds a control character")]
    ControlInKey,
    #[error("it is nested over {MAX_DEPTH} deep")]
    TooDeep,
    #[error("{0}")]
    Shape(&'static str),
}

pub type Result<T = ()> = std::result::Result<T, Malformed>;

pub struct Reader<'j> {
    jiter: Jiter<'j>,
    text: &'j [u8],
    depth: usize,
    /// The hashes of the keys of each open object. `None` if keys may repeat.
    seen: Option<Vec<u64>>,
    hasher: RandomState,
}

/// An object's key, folded as [`fold`] does.
pub struct Key<'k> {
    folded: &'k [u8],
    /// Where its opening quote is.
    pub start: usize,
}

/// Go's parsers ignore the case of a key, and those for Protocol Buffers take `fileUri` for `file_uri`.
pub fn fold(key: &str) -> String {
    key.chars().filter_map(fold_char).collect()
}

fn fold_char(one: char) -> Option<char> {
    match one {
        '_' => None,
        // The long s and the Kelvin sign fold to ASCII letters.
        'ſ' => Some('s'),
        '\u{212a}' => Some('k'),
        other => Some(other.to_ascii_lowercase()),
    }
}

impl<'j> Reader<'j> {
    /// Has `read` take the one value that a worker's `text` must be.
    pub fn strictly<T>(text: &'j [u8], read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        simdutf8::basic::from_utf8(text).or(Err(Malformed::Encoding))?;
        Self::run(text, Some(Vec::new()), read)
    }

    /// The same for an origin's text, where nothing depends on how another would read it.
    pub fn leniently<T>(text: &'j [u8], read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        Self::run(text, None, read)
    }

    fn run<T>(
        text: &'j [u8],
        seen: Option<Vec<u64>>,
        read: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let hasher = RandomState::default();
        let mut reader = Self { jiter: Jiter::new(text), text, depth: 0, seen, hasher };
        let value = read(&mut reader)?;
        reader.jiter.finish()?;
        Ok(value)
    }

    pub fn peek(&mut self) -> Result<Peek> {
        Ok(self.jiter.peek()?)
    }

    pub fn position(&self) -> usize {
        self.jiter.current_index()
    }

    pub fn skip(&mut self) -> Result {
        Ok(self.jiter.next_skip()?)
    }

    /// Returns where the value is that `read` takes.
    pub fn span(&mut self, read: impl FnOnce(&mut Self) -> Result) -> Result<Span> {
        self.peek()?;
        let start = self.position();
        read(self)?;
        Ok(start..self.position())
    }

    /// Takes any value, and returns it if it is a string.
    pub fn string(&mut self) -> Result<Option<&str>> {
        match self.peek()? {
            Peek::String => Ok(Some(self.jiter.known_str()?)),
            _ => self.skip().map(|()| None),
        }
    }

    /// Takes any value, and returns it if it is a whole number.
    pub fn count(&mut self) -> Result<Option<u64>> {
        let span = self.span(Self::skip)?;
        Ok(str::from_utf8(&self.text[span]).ok().and_then(|digits| digits.parse().ok()))
    }

    /// Takes any value. If it is an object, `each` must take the value of each key.
    pub fn members(&mut self, mut each: impl FnMut(&mut Self, &Key) -> Result) -> Result {
        if self.peek()? != Peek::Object {
            return self.skip();
        }
        self.descend()?;
        let first_hash = self.seen.as_ref().map_or(0, Vec::len);
        let (mut is_first, mut buffer) = (true, [0; KEY_BYTES]);
        loop {
            let after = self.position();
            let raw = if is_first { self.jiter.known_object() } else { self.jiter.next_key() }?;
            let Some(raw) = raw else { break };
            let start =
                after + self.text[after..].iter().position(|byte| *byte == b'"').unwrap_or(0);
            // Most keys are folded as they stand.
            let written = self.text.get(start + 1..start + 1 + raw.len());
            let plain = written
                .filter(|own| own.len() < KEY_BYTES && own.iter().all(u8::is_ascii_lowercase));
            let folded = match plain {
                Some(plain) => plain,
                None => fold_into(raw, &mut buffer)?,
            };
            if let Some(seen) = &mut self.seen {
                seen.push(self.hasher.hash_one(if folded.len() < KEY_BYTES {
                    folded
                } else {
                    raw.as_bytes()
                }));
            }
            let key = Key { folded, start };
            each(self, &key)?;
            is_first = false;
        }
        self.depth -= 1;
        let Some(seen) = &mut self.seen else { return Ok(()) };
        let own = &mut seen[first_hash..];
        own.sort_unstable();
        if own.array_windows().any(|[one, next]| one == next) {
            return Err(Malformed::RepeatedKey);
        }
        seen.truncate(first_hash);
        Ok(())
    }

    /// Has `each` take every element of an array, or else the one value that stands in its place.
    pub fn elements(&mut self, mut each: impl FnMut(&mut Self) -> Result) -> Result {
        if self.peek()? != Peek::Array {
            return each(self);
        }
        self.descend()?;
        let mut next = self.jiter.known_array()?;
        while next.is_some() {
            each(self)?;
            next = self.jiter.array_step()?;
        }
        self.depth -= 1;
        Ok(())
    }

    fn descend(&mut self) -> Result {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(Malformed::TooDeep) } else { Ok(()) }
    }
}

/// A key that is long or not ASCII means nothing. It fills the buffer, with its own end last.
fn fold_into<'b>(raw: &str, buffer: &'b mut [u8; KEY_BYTES]) -> Result<&'b [u8]> {
    let (mut length, mut is_ascii) = (0, true);
    for one in raw.chars().filter_map(fold_char) {
        // A parser in C would end the key at a NUL.
        if one.is_ascii_control() {
            return Err(Malformed::ControlInKey);
        }
        if length == KEY_BYTES {
            buffer.copy_within(1.., 0);
            length -= 1;
        }
        is_ascii &= one.is_ascii();
        buffer[length] = if one.is_ascii() { one as u8 } else { b'?' };
        length += 1;
    }
    if is_ascii {
        return Ok(&buffer[..length]);
    }
    buffer[length..].fill(b'?');
    buffer.rotate_right(KEY_BYTES - length);
    Ok(buffer)
}

impl Key<'_> {
    pub fn bytes(&self) -> &[u8] {
        self.folded
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(self.folded).unwrap_or_default()
    }
}

impl From<JiterError> for Malformed {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

impl From<Malformed> for Refusal {
    fn from(malformed: Malformed) -> Self {
        Reason::BadRequest.because(format!(
            "egress must read this body as its receiver would, and cannot: {malformed}. Send one \
             JSON value in UTF-8, with no byte order mark and each key once."
        ))
    }
}
