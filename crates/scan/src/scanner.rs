//! Finds the secrets in one piece of text.

use crate::{alphabet::Alphabet, encodings, escapes::Escape, matcher::Matcher};
use std::ops::Range;

/// A shorter one would turn up in ordinary text, and could be guessed by asking.
pub const MIN_SECRET_BYTES: usize = 8;

/// As in a URL within JSON.
const MAX_NESTED_ESCAPES: usize = 2;
/// Hex with each digit as `\u00XX` is twelve times as long as the secret.
const MAX_GROWTH: usize = 12;
/// The reach is a multiple of this, so that it tells little of the longest secret's length.
const REACH_STEP: usize = 512;

/// It ignores letter case, and sees a secret raw, in hex and in Base64, each under escapes too.
pub struct Scanner {
    sieves: Vec<Matcher>,
    pub(crate) alphabet: Alphabet,
    pub(crate) shortest: usize,
    /// The longest match that a stream is held back for.
    pub(crate) reach: usize,
}

impl Scanner {
    /// Secrets are printable ASCII. Those under [`MIN_SECRET_BYTES`] are left out.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let mut secrets: Vec<_> = secrets.into_iter().map(str::as_bytes).collect();
        secrets.retain(|secret| secret.len() >= MIN_SECRET_BYTES);
        secrets.sort_unstable();
        secrets.dedup();
        let lengths = || secrets.iter().map(|secret| secret.len());
        Self {
            sieves: Matcher::all(
                secrets.iter().flat_map(|secret| encodings::patterns(secret)).collect(),
            ),
            alphabet: Alphabet::of(secrets.iter().copied()),
            shortest: lengths().min().unwrap_or(usize::MAX),
            reach: (lengths().max().unwrap_or(0) * MAX_GROWTH + REACH_STEP / 4)
                .next_multiple_of(REACH_STEP),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sieves.is_empty()
    }

    /// No match that a stream is held back for is longer.
    pub fn reach(&self) -> usize {
        self.reach
    }

    pub fn finds(&self, text: &[u8]) -> bool {
        !self.matches(text).is_empty()
    }

    /// A host name has room for only 63 characters between dots, so this looks across them too.
    pub fn finds_in_name(&self, name: &str) -> bool {
        name.len() >= self.shortest
            && (self.finds(name.as_bytes()) || self.finds(name.replace('.', "").as_bytes()))
    }

    /// Overwrites each with `*`, and tells whether there was any.
    pub fn mask(&self, text: &mut [u8]) -> bool {
        let matches = self.matches(text);
        for found in &matches {
            text[found.clone()].fill(b'*');
        }
        !matches.is_empty()
    }

    /// In order, and with none overlapping another.
    pub fn matches(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut all = Vec::new();
        if text.len() < self.shortest {
            return all;
        }
        self.alphabet.regions(text, self.shortest, |region| {
            let found = self.search(&text[region.clone()], MAX_NESTED_ESCAPES);
            all.extend(
                found.into_iter().map(|one| region.start + one.start..region.start + one.end),
            );
        });
        all.sort_unstable_by_key(|found| found.start);
        all.dedup_by(|next, kept| {
            let overlaps = next.start < kept.end;
            if overlaps {
                kept.end = kept.end.max(next.end);
            }
            overlaps
        });
        all
    }

    /// Each escape gets a reading of its own: undone together, one could swallow a byte of the other's.
    fn search(&self, text: &[u8], depth: usize) -> Vec<Range<usize>> {
        let mut found = Escape::LineBreak
            .search_under(text, |plain| self.sift(plain))
            .unwrap_or_else(|| self.sift(text));
        let escapes: &[_] = match (depth, self.alphabet) {
            (0, _) => &[],
            (_, Alphabet::Token) => &[Escape::Percent, Escape::Backslash],
            (_, Alphabet::Printable) => &[Escape::Percent, Escape::Backslash, Escape::Form],
        };
        for escape in escapes {
            let inner = escape.search_under(text, |plain| self.search(plain, depth - 1));
            found.extend(inner.into_iter().flatten());
        }
        found
    }

    fn sift(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        for matcher in &self.sieves {
            matcher.find(text, &mut found);
        }
        found
    }
}
