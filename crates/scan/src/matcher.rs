//! Searches for many patterns at once by hashing a wide window of the text every few bytes.
//!
//! The usual automata and vector searches slow down where a text has a pattern's first bytes, so a
//! worker could time its way to a secret a byte at a time. Here nothing happens until a whole
//! window matches, under a hash whose keys the worker does not know. The windows lie at the end of
//! each pattern, since keys start with well-known text.

use crate::encodings::Pattern;
use foldhash::HashMap;
use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
};
use subtle::ConstantTimeEq;

/// Makes letters lower case. It merges some other bytes too, which the final comparison tells apart.
const FOLD_CASE: u64 = u64::from_ne_bytes([0x20; 8]);
/// So that one window in this many passes the filter by chance.
const BITS_FOR_EACH_WINDOW: usize = 128;

/// A window's width, and the distance between windows. A pattern needs both less one byte.
const SHAPES: [(usize, usize); 4] = [(20, 12), (16, 4), (16, 1), (8, 1)];

pub struct Matcher {
    shape: (usize, usize),
    keys: [u64; 2],
    filter: Vec<u64>,
    /// By hash: the pattern, and how far into it the window starts.
    windows: HashMap<u64, Vec<(usize, usize)>>,
    patterns: Vec<Pattern>,
}

impl Matcher {
    /// Each pattern goes to the fastest shape that it is long enough for.
    pub fn all(mut patterns: Vec<Pattern>) -> Vec<Self> {
        let matcher = |shape @ (width, stride): (usize, usize)| {
            let fits = |pattern: &mut Pattern| pattern.len() >= width + stride - 1;
            let own: Vec<_> = patterns.extract_if(.., fits).collect();
            (!own.is_empty()).then(|| Self::new(shape, own))
        };
        SHAPES.into_iter().filter_map(matcher).collect()
    }

    pub fn find(&self, text: &[u8], found: &mut Vec<Range<usize>>) {
        match self.shape {
            shape if shape == SHAPES[0] => self.sweep::<0>(text, found),
            shape if shape == SHAPES[1] => self.sweep::<1>(text, found),
            shape if shape == SHAPES[2] => self.sweep::<2>(text, found),
            _ => self.sweep::<3>(text, found),
        }
    }

    fn new(shape @ (width, stride): (usize, usize), patterns: Vec<Pattern>) -> Self {
        let random = RandomState::new();
        let keys = [0, 1].map(|index| random.hash_one(index));
        let bits = (patterns.len() * stride * BITS_FOR_EACH_WINDOW).next_power_of_two();
        let (mut filter, mut windows) = (vec![0; bits / 64], HashMap::<_, Vec<_>>::default());
        for (index, pattern) in patterns.iter().enumerate() {
            for offset in (0..=pattern.len() - width).rev().take(stride) {
                let hash = hash(&pattern[offset..][..width], &keys);
                let (word, bit) = place(hash, &filter);
                filter[word] |= bit;
                windows.entry(hash).or_default().push((index, offset));
            }
        }
        Self { shape, keys, filter, windows, patterns }
    }

    fn sweep<const SHAPE: usize>(&self, text: &[u8], found: &mut Vec<Range<usize>>) {
        let (keys, filter, mut rest) = (self.keys, &self.filter[..], text);
        let (width, stride) = SHAPES[SHAPE];
        assert!(!filter.is_empty(), "this spares the loop a bounds check");
        while let Some(window) = rest.get(..width) {
            let hash = hash(window, &keys);
            let (word, bit) = place(hash, filter);
            if filter[word] & bit != 0 {
                self.compare(text, text.len() - rest.len(), hash, found);
            }
            rest = &rest[stride..];
        }
    }

    #[cold]
    fn compare(&self, text: &[u8], at: usize, hash: u64, found: &mut Vec<Range<usize>>) {
        for (index, offset) in self.windows.get(&hash).into_iter().flatten() {
            let pattern = &self.patterns[*index];
            let Some(start) = at.checked_sub(*offset) else { continue };
            let Some(candidate) = text.get(start..start + pattern.len()) else { continue };
            // It reads to the end, wherever the first difference is.
            let pairs = candidate.iter().zip(pattern.iter());
            let difference = pairs.fold(0, |all, (a, b)| all | (a.to_ascii_lowercase() ^ b));
            if difference.ct_eq(&0).into() {
                found.push(start..start + pattern.len());
            }
        }
    }
}

#[inline(always)]
fn hash(window: &[u8], keys: &[u64; 2]) -> u64 {
    let word = |at: usize| {
        let word = window.get(at..).and_then(<[u8]>::first_chunk);
        word.map_or(0, |word| u64::from_ne_bytes(*word) | FOLD_CASE)
    };
    // Turned by half a byte, the last word fills in the bits that ASCII leaves unused in the first.
    let outer = word(0) ^ word(12).rotate_left(4);
    let product = u128::from(outer ^ keys[0]) * u128::from(word(8) ^ keys[1]);
    product as u64 ^ (product >> 64) as u64
}

#[inline(always)]
fn place(hash: u64, filter: &[u64]) -> (usize, u64) {
    ((hash >> 32) as usize & (filter.len() - 1), 1 << (hash % 64))
}
