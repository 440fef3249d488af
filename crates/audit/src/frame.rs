//! What the proxy commits for one decision: a line for the log and an addition to one row of
//! counters, in one piece so that the two always agree.

use crate::Counts;
use std::num::NonZeroU64;

/// Either text may be empty.
pub struct Frame<'a> {
    pub standing: Standing,
    /// It replaces the provisional frame that has the same one.
    pub ticket: Option<Ticket>,
    pub counts: Counts,
    /// The sandbox's name, a space and a [`Flow`].
    pub row: &'a [u8],
    pub line: &'a [u8],
    /// The whole frame.
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, PartialEq, strum::FromRepr)]
#[repr(u8)]
pub enum Standing {
    /// Its repeats are merged.
    Denied,
    /// What was let through is never merged, even if only learning allowed it.
    Passed,
    /// It is logged and counted only if a kill prevents the frame that would have replaced it.
    Provisional,
}

/// Ties together the frames of one request. Those of a journal count up from 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(NonZeroU64);

impl Ticket {
    /// From here on they are the supervisor's own, for the repeats of denials.
    pub(super) const FIRST_OWN: Self = Self::after(1 << 63);
    /// The last of all. Its frame has the totals that are being written to the counters.
    pub(super) const TOTALS: Self = Self(NonZeroU64::MAX);

    /// The one that follows `issued` others.
    pub(super) const fn after(issued: u64) -> Self {
        Self(NonZeroU64::MIN.saturating_add(issued))
    }

    pub(super) fn plus(self, steps: usize) -> Self {
        Self(self.0.saturating_add(steps as u64))
    }
}

impl<'a> Frame<'a> {
    pub(super) fn write(
        out: &mut Vec<u8>,
        standing: Standing,
        ticket: Option<Ticket>,
        counts: Counts,
        row: impl FnOnce(&mut Vec<u8>),
        line: impl FnOnce(&mut Vec<u8>),
    ) {
        out.push(standing as u8);
        out.extend_from_slice(&ticket.map_or(0, |ticket| ticket.0.get()).to_le_bytes());
        out.extend_from_slice(counts.to_bytes().as_flattened());
        write_sized(out, row);
        write_sized(out, line);
    }

    /// One that counts nothing.
    pub(super) fn write_line(
        out: &mut Vec<u8>,
        standing: Standing,
        ticket: Option<Ticket>,
        line: &[u8],
    ) {
        let line = |out: &mut Vec<u8>| out.extend_from_slice(line);
        Self::write(out, standing, ticket, Counts::default(), |_| {}, line);
    }

    /// It stops at the first that is not whole.
    pub fn all_in(mut frames: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (standing, rest) = frames.split_first()?;
            let (ticket, rest) = rest.split_first_chunk()?;
            let (counts, rest) = rest.split_first_chunk()?;
            let (row, rest) = split_sized(rest)?;
            let (line, rest) = split_sized(rest)?;
            let bytes;
            (bytes, frames) = frames.split_at(frames.len() - rest.len());
            Some(Self {
                standing: Standing::from_repr(*standing)?,
                ticket: NonZeroU64::new(u64::from_le_bytes(*ticket)).map(Ticket),
                counts: Counts::from_bytes(counts),
                row,
                line,
                bytes,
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
