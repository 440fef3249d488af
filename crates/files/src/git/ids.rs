//! The names of git's objects.

use aws_lc_rs::digest;
use egress_sys as sys;
use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Hash {
    Sha1,
    Sha256,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectId {
    bytes: [u8; 32],
    length: usize,
}

impl Hash {
    pub fn bytes(self) -> usize {
        self.algorithm().output_len()
    }

    pub fn algorithm(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 => &digest::SHA256,
        }
    }

    /// The name that git gives a file with these contents.
    pub fn of_blob(self, text: &[u8]) -> Option<ObjectId> {
        let mut sum = digest::Context::new(self.algorithm());
        sum.update(format!("blob {}\0", text.len()).as_bytes());
        sum.update(text);
        ObjectId::from_bytes(sum.finish().as_ref())
    }

    /// What a log has for a ref that did not exist.
    pub fn zero(self) -> ObjectId {
        ObjectId { bytes: [0; 32], length: self.bytes() }
    }
}

impl ObjectId {
    pub fn from_bytes(given: &[u8]) -> Option<Self> {
        let mut bytes = [0; 32];
        bytes.get_mut(..given.len())?.copy_from_slice(given);
        matches!(given.len(), 20 | 32).then_some(Self { bytes, length: given.len() })
    }

    pub fn from_hex(text: &[u8]) -> Option<Self> {
        let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
        let (pairs, []) = text.as_chunks() else { return None };
        let bytes =
            pairs.iter().take(33).map(|[high, low]| Some(digit(*high)? << 4 | digit(*low)?));
        Self::from_bytes(&bytes.collect::<Option<Vec<_>>>()?)
    }

    /// Every word of `text` that is one, but for zero.
    pub fn all_in(text: &[u8]) -> impl Iterator<Item = Self> {
        let words = text.split(u8::is_ascii_whitespace);
        words.filter_map(Self::from_hex).filter(|id| id.bytes != [0; 32])
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&sys::hex(self.as_bytes()))
    }
}
