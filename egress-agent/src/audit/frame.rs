//! What the proxy commits for one decision: a line for the log and an addition to one row of
//! counters, in one piece so that the two always agree.

use super::{Counts, Verdict};

/// Either text may be empty.
pub struct Frame<'a> {
    /// What was let through is never merged, even if only learning allowed it.
    pub is_allowed: bool,
    pub counts: Counts,
    /// The sandbox's name, a space and a [`super::Flow`].
    pub row: &'a [u8],
    pub line: &'a [u8],
}

impl<'a> Frame<'a> {
    pub(super) fn write(
        out: &mut Vec<u8>,
        verdict: Verdict,
        counts: Counts,
        row: impl FnOnce(&mut Vec<u8>),
        line: impl FnOnce(&mut Vec<u8>),
    ) {
        out.push((verdict != Verdict::Deny).into());
        out.extend_from_slice(counts.to_bytes().as_flattened());
        write_sized(out, row);
        write_sized(out, line);
    }

    /// It stops at the first that is not whole.
    pub fn all_in(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (is_allowed, rest) = bytes.split_first()?;
            let (counts, rest) = rest.split_first_chunk()?;
            let (row, rest) = split_sized(rest)?;
            let line;
            (line, bytes) = split_sized(rest)?;
            Some(Self {
                is_allowed: *is_allowed != 0,
                counts: Counts::from_bytes(counts),
                row,
                line,
            })
        })
    }
}

pub(super) fn write_sized(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len() + size_of::<u32>();
    out.resize(start, 0);
    write(out);
    let length = (out.len() - start) as u32;
    out[start - size_of::<u32>()..start].copy_from_slice(&length.to_le_bytes());
}

pub(super) fn split_sized(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    rest.split_at_checked(u32::from_le_bytes(*length) as usize)
}
