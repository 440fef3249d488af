//! The escapes that are undone before a text is searched again.

use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Escape {
    Percent,
    /// Percent-encoding with `+` for a space.
    Form,
    /// JSON's, and `\xNN`.
    Backslash,
    /// Those of wrapped Base64 and hex, which are dropped.
    LineBreak,
}

impl Escape {
    /// Where in `text` those things lie that `search` finds once this is undone. `None` if there is
    /// nothing to undo.
    pub fn search_under(
        self,
        text: &[u8],
        search: impl FnOnce(&[u8]) -> Vec<Range<usize>>,
    ) -> Option<Vec<Range<usize>>> {
        self.markers(text).next()?;
        let mut plain = Vec::with_capacity(text.len());
        self.walk(text, |_, piece| plain.extend_from_slice(piece));
        let mut found = (plain != text).then(|| search(&plain))?;
        if !found.is_empty() {
            let mut origins = Vec::with_capacity(plain.len());
            self.walk(text, |at, piece| origins.extend(at..at + piece.len()));
            for one in &mut found {
                let last = origins[one.end - 1];
                *one = origins[one.start]..last + self.unit(&text[last..]).0;
            }
        }
        Some(found)
    }

    #[inline]
    fn walk(self, text: &[u8], mut emit: impl FnMut(usize, &[u8])) {
        let mut done = 0;
        for at in self.markers(text) {
            if at >= done {
                let (length, byte) = self.unit(&text[at..]);
                emit(done, &text[done..at]);
                if let Some(byte) = &byte {
                    emit(at, &[*byte]);
                }
                done = at + length;
            }
        }
        emit(done, &text[done..]);
    }

    fn markers(self, text: &[u8]) -> impl Iterator<Item = usize> {
        let (one, other) = match self {
            Self::Percent => (b'%', b'%'),
            Self::Form => (b'%', b'+'),
            Self::Backslash => (b'\\', b'\\'),
            Self::LineBreak => (b'\n', b'\r'),
        };
        memchr::memchr2_iter(one, other, text)
    }

    /// The length of what `text` starts with, and the byte that it stands for.
    #[inline(always)]
    fn unit(self, text: &[u8]) -> (usize, Option<u8>) {
        let hex = |length, high: &u8, low: &u8| {
            let digit = |byte: &u8| char::from(*byte).to_digit(16);
            Some((length, Some((digit(high)? << 4 | digit(low)?) as u8)))
        };
        let escaped = match (self, text) {
            (Self::Percent | Self::Form, [b'%', high, low, ..]) => hex(3, high, low),
            (Self::Form, [b'+', ..]) => Some((1, Some(b' '))),
            (Self::Backslash, [b'\\', b'u', b'0', b'0', high, low, ..]) => hex(6, high, low),
            (Self::Backslash, [b'\\', b'x', high, low, ..]) => hex(4, high, low),
            (Self::Backslash, [b'\\', b'n' | b'r', ..]) => Some((2, Some(b'\n'))),
            (Self::Backslash, [b'\\', own @ (b'\\' | b'/' | b'"' | b'\''), ..]) => {
                Some((2, Some(*own)))
            }
            (Self::LineBreak, [b'\n' | b'\r', ..]) => Some((1, None)),
            _ => None,
        };
        escaped.unwrap_or((1, text.first().copied()))
    }
}
