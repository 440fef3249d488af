//! The bytes that a secret can be written with, and the runs of them in a text.
//!
//! There are only two alphabets, so that a run tells nothing of which characters a secret has.

use crate::MIN_SECRET_BYTES;
use std::{array, ops::Range};
use wide::{i8x16, u8x16};

const BLOCK: usize = 64;
/// The longest run that can be asked for: half a block, so that two blocks' bits show it.
const MAX_RUN: usize = 32;

/// `xxd`, `openssl` and `base64` wrap their lines at 60, 64 and 76 characters.
const WRAPPED_LINE: usize = 60;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Alphabet {
    /// That of nearly all keys, of Base64 and of the escapes.
    Token,
    Printable,
}

impl Alphabet {
    pub fn of<'a>(mut secrets: impl Iterator<Item = &'a [u8]>) -> Self {
        let is_token = secrets.all(|secret| secret.iter().all(|byte| Self::Token.has(*byte)));
        if is_token { Self::Token } else { Self::Printable }
    }

    /// Stretches of `text` that between them hold every run of `shortest` bytes or more. Line breaks
    /// do not end a run here.
    pub fn regions(self, text: &[u8], shortest: usize, visit: impl FnMut(Range<usize>)) {
        // Each is compiled with its constants.
        match (self, shortest) {
            (Self::Token, MAX_RUN..) => {
                runs::<MAX_RUN>(text, |block| Self::Token.bits(block), visit)
            }
            (Self::Token, 16..) => runs::<16>(text, |block| Self::Token.bits(block), visit),
            _ => runs::<MIN_SECRET_BYTES>(text, |block| self.bits(block), visit),
        }
    }

    /// Where the run begins that more text could continue. One line break after a full line does not
    /// end it. This looks back at most `reach` bytes.
    pub fn open_run(self, text: &[u8], reach: usize) -> usize {
        let limit = text.len().saturating_sub(reach);
        let floor = limit.saturating_sub(WRAPPED_LINE + "\r\n".len());
        let mut start = self.line_start(text, floor, text.len());
        while start > limit {
            let line_end = match &text[..start] {
                [.., b'\r', b'\n'] => start - 2,
                [.., b'\n' | b'\r'] => start - 1,
                _ => break,
            };
            if line_end - Self::Token.line_start(text, floor, line_end) < WRAPPED_LINE {
                break;
            }
            start = self.line_start(text, floor, line_end);
        }
        start.max(limit)
    }

    fn line_start(self, text: &[u8], floor: usize, end: usize) -> usize {
        let (rest, vectors) = text[floor..end].as_rchunks::<16>();
        for (index, vector) in vectors.iter().enumerate().rev() {
            let inside = self.members(u8x16::from_array(*vector)).to_bitmask() as u16;
            if inside != u16::MAX {
                return floor + rest.len() + index * 16 + 16 - inside.leading_ones() as usize;
            }
        }
        floor + rest.iter().rposition(|byte| !self.has(*byte)).map_or(0, |other| other + 1)
    }

    fn has(self, byte: u8) -> bool {
        self.members(u8x16::splat(byte)).to_bitmask() != 0
    }

    /// A bit for each byte, set for line breaks, the members, and whichever others are cheap to include.
    #[inline(always)]
    fn bits(self, block: &[u8; BLOCK]) -> u64 {
        let vectors: [_; 4] = array::from_fn(|index| u8x16::from_array(block.as_chunks().0[index]));
        let gather = |masks: [u8x16; 4]| {
            masks.iter().rev().fold(0, |bits, mask| bits << 16 | u64::from(mask.to_bitmask()))
        };
        let ascii = !gather(vectors);
        // Compressed and encrypted data is done with here.
        if ends::<16>(ascii) == 0 {
            return ascii;
        }
        let above = |bytes: u8x16, byte: u8| {
            bytes.cast_signed().simd_gt(i8x16::splat(byte.cast_signed())).cast_unsigned()
        };
        gather(vectors.map(|bytes| {
            let breaks = is(bytes, b'\n') | is(bytes, b'\r');
            match self {
                Self::Token => breaks | above(bytes, b',') | is(bytes, b'%') | is(bytes, b'+'),
                Self::Printable => breaks | above(bytes, b' ' - 1),
            }
        }))
    }

    #[inline(always)]
    fn members(self, bytes: u8x16) -> u8x16 {
        match self {
            Self::Token => {
                let letters = within(bytes | u8x16::splat(0x20), b'a', b'z');
                // `-`, `.`, `/`, the digits and `:`.
                let others = within(bytes, b'-', b':');
                b"%+=\\_~".iter().fold(letters | others, |all, one| all | is(bytes, *one))
            }
            Self::Printable => within(bytes, b' ', b'~'),
        }
    }
}

/// The bits at which `LENGTH` set bits in a row end. `LENGTH` is a power of two.
#[inline(always)]
fn ends<const LENGTH: usize>(bits: u64) -> u64 {
    (0..LENGTH.ilog2()).fold(bits, |ends, step| ends & ends << (1 << step))
}

fn runs<const LENGTH: usize>(
    text: &[u8],
    bits: impl Fn(&[u8; BLOCK]) -> u64,
    mut visit: impl FnMut(Range<usize>),
) {
    let (blocks, rest) = text.as_chunks::<BLOCK>();
    let mut last = [0; BLOCK];
    last[..rest.len()].copy_from_slice(rest);
    let (mut previous, mut start) = (0, None);
    for index in 0..=blocks.len() {
        let (current, at) = (bits(blocks.get(index).unwrap_or(&last)), index * BLOCK);
        let across = previous >> MAX_RUN | current << MAX_RUN;
        match (ends::<LENGTH>(current) | ends::<LENGTH>(across) >> MAX_RUN != 0, start) {
            (true, None) => start = Some(at.saturating_sub(LENGTH)),
            (false, Some(from)) => {
                visit(from..at);
                start = None;
            }
            _ => {}
        }
        previous = current;
    }
    if let Some(from) = start {
        visit(from..text.len());
    }
}

#[inline(always)]
fn within(bytes: u8x16, low: u8, high: u8) -> u8x16 {
    let offset = bytes - u8x16::splat(low);
    offset.min(u8x16::splat(high - low)).simd_eq(offset)
}

#[inline(always)]
fn is(bytes: u8x16, byte: u8) -> u8x16 {
    bytes.simd_eq(u8x16::splat(byte))
}
