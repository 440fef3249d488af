//! Reads JSON in one pass, and refuses what two parsers could read in two ways.

use crate::prose;
use egress_policy::{Reason, Refusal};
use foldhash::fast::RandomState;
use jiter::{Jiter, JiterError, Peek};
use std::{hash::BuildHasher, ops::Range};
use wide::u8x16;

const MAX_DEPTH: usize = 100;
/// No key that means something is longer. Of a longer one, the end is kept.
const KEY_BYTES: usize = 48;

pub type Span = Range<usize>;

#[derive(Debug, thiserror::Error)]
pub enum Malformed {
    #[error("it is not UTF-8")]
    Encoding,
    #[error("it is not JSON ({0})")]
    Syntax(Box<JiterError>),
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
    /// Where in `text` the input of `jiter` starts.
    base: usize,
    depth: usize,
    /// The hashes of the keys of each open object. `None` if keys may repeat.
    seen: Option<Vec<u64>>,
    hasher: RandomState,
}

/// An object's key, folded as [`fold`] does.
pub struct Key<'k> {
    folded: &'k [u8],
    pub short: Option<Short>,
    /// Where its opening quote is.
    pub start: usize,
}

/// A folded key of up to 16 bytes, as one number. No key holds a NUL, so each has its own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Short(u128);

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
        let mut reader = Self { jiter: Jiter::new(text), text, base: 0, depth: 0, seen, hasher };
        let mut outcome = read(&mut reader);
        if outcome.is_ok()
            && let Err(error) = reader.jiter.finish()
        {
            outcome = Err(error.into());
        }
        if let Err(Malformed::Syntax(error)) = &mut outcome {
            error.index += reader.base;
        }
        outcome
    }

    #[inline]
    pub fn peek(&mut self) -> Result<Peek> {
        Ok(self.jiter.peek()?)
    }

    pub fn position(&self) -> usize {
        self.base + self.jiter.current_index()
    }

    pub fn skip(&mut self) -> Result {
        let peek = self.peek()?;
        if peek == Peek::String
            && let Some(length) = prose::length(&self.text[self.position()..])
        {
            self.base = self.position() + length;
            self.jiter = Jiter::new(&self.text[self.base..]);
            return Ok(());
        }
        Ok(self.jiter.known_skip(peek)?)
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
            let jiter = &mut self.jiter;
            let raw = if is_first { jiter.next_object_bytes() } else { jiter.next_key_bytes() }?;
            let Some(raw) = raw else { break };
            let first = raw.as_ptr().addr() - self.text.as_ptr().addr();
            let span = first..first + raw.len();
            let key = match Short::if_plain(self.text, &span) {
                short @ Some(_) => Key { folded: &self.text[span], short, start: first - 1 },
                None => self.fold_key(span, &mut buffer)?,
            };
            if let (Some(seen), Some(short)) = (&mut self.seen, key.short) {
                seen.push(self.hasher.hash_one(short));
            }
            each(self, &key)?;
            is_first = false;
        }
        self.depth -= 1;
        let Some(seen) = &mut self.seen else { return Ok(()) };
        if has_repeat(&mut seen[first_hash..]) {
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

    /// Reads the key between the quotes around `span`. Unless it is short, it also notes it as seen.
    fn fold_key<'k>(&mut self, span: Span, buffer: &'k mut [u8; KEY_BYTES]) -> Result<Key<'k>> {
        let start = span.start - 1;
        let mut quoted = Jiter::new(&self.text[start..]);
        let raw = quoted.known_str()?;
        let folded = fold_into(raw, buffer)?;
        let short = Short::new(folded);
        if let (Some(seen), None) = (&mut self.seen, short) {
            let is_whole = folded.len() < KEY_BYTES;
            seen.push(self.hasher.hash_one(if is_whole { folded } else { raw.as_bytes() }));
        }
        Ok(Key { folded, short, start })
    }

    fn descend(&mut self) -> Result {
        self.depth += 1;
        if self.depth > MAX_DEPTH { Err(Malformed::TooDeep) } else { Ok(()) }
    }
}

fn has_repeat(hashes: &mut [u64]) -> bool {
    // Sorting a few random numbers takes longer than comparing them all.
    if hashes.len() <= 8 {
        return (1..hashes.len()).any(|at| hashes[..at].contains(&hashes[at]));
    }
    hashes.sort_unstable();
    hashes.array_windows().any(|[one, next]| one == next)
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

impl Short {
    pub fn new(folded: &[u8]) -> Option<Self> {
        let mut bytes = [0; 16];
        bytes.get_mut(..folded.len())?.copy_from_slice(folded);
        Some(Self(u128::from_le_bytes(bytes)))
    }

    /// Returns the key at `span` if it is folded as it stands, as most are.
    fn if_plain(text: &[u8], span: &Span) -> Option<Self> {
        let bytes = text[span.start..].first_chunk::<16>().filter(|_| span.len() < 16)?;
        let letters = u8x16::from_array(*bytes) - u8x16::splat(b'a');
        let are_small = letters.min(u8x16::splat(25)).simd_eq(letters).to_bitmask();
        let own = (1 << (8 * span.len())) - 1;
        (are_small.trailing_ones() as usize == span.len())
            .then(|| Self(u128::from_le_bytes(*bytes) & own))
    }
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
        Self::Syntax(error.into())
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
