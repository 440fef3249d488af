//! Finds the `:path` in a block of HTTP/2 headers (RFC 7541, section 6). Nothing else is decoded.

use httlib_huffman::DecoderSpeed;
use std::{borrow::Cow, ops::Range};

/// The static table has `:path` at these places, and the dynamic one starts after it.
const PATH_NAMES: [usize; 2] = [4, 5];
const FIRST_DYNAMIC: usize = 62;

pub enum Entry<'b> {
    /// A header from the dynamic table, by how many were added after it.
    Remembered {
        age: usize,
    },
    /// A `:path` that is spelt out, and where its value is in the block.
    Path {
        value: Text<'b>,
        place: Range<usize>,
        is_added: bool,
    },
    Other {
        is_added: bool,
    },
}

pub struct Text<'b> {
    bytes: &'b [u8],
    is_huffman: bool,
}

pub struct Block<'b> {
    bytes: &'b [u8],
    at: usize,
}

impl<'b> Block<'b> {
    pub fn new(bytes: &'b [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    fn byte(&mut self) -> Option<u8> {
        self.at += 1;
        self.bytes.get(self.at - 1).copied()
    }

    fn integer(&mut self, bits: u32) -> Option<usize> {
        let most = (1 << bits) - 1;
        let mut value = usize::from(self.byte()?) & most;
        if value < most {
            return Some(value);
        }
        for shift in [0, 7, 14, 21] {
            let byte = self.byte()?;
            value += usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    fn text(&mut self) -> Option<Text<'b>> {
        let is_huffman = *self.bytes.get(self.at)? >= 0x80;
        let length = self.integer(7)?;
        self.at += length;
        Some(Text { bytes: self.bytes.get(self.at - length..self.at)?, is_huffman })
    }

    fn literal(&mut self, is_added: bool) -> Option<Entry<'b>> {
        let is_path = match self.integer(if is_added { 6 } else { 4 })? {
            0 => Some(self.text()?)
                .filter(|name| name.bytes.len() <= 5)
                .is_some_and(|name| name.decode().as_deref() == Some(b":path")),
            index => PATH_NAMES.contains(&index),
        };
        let (start, value) = (self.at, self.text()?);
        let place = start..self.at;
        Some(if is_path {
            Entry::Path { value, place, is_added }
        } else {
            Entry::Other { is_added }
        })
    }
}

/// It ends early in a block that is not valid.
impl<'b> Iterator for Block<'b> {
    type Item = Entry<'b>;

    fn next(&mut self) -> Option<Entry<'b>> {
        let other = Entry::Other { is_added: false };
        match *self.bytes.get(self.at)? {
            0x80.. => {
                let age = self.integer(7)?.checked_sub(FIRST_DYNAMIC);
                Some(age.map_or(other, |age| Entry::Remembered { age }))
            }
            0x40.. => self.literal(true),
            0x20.. => self.integer(5).map(|_| other),
            _ => self.literal(false),
        }
    }
}

impl Text<'_> {
    pub fn decode(&self) -> Option<Cow<'_, [u8]>> {
        if !self.is_huffman {
            return Some(self.bytes.into());
        }
        let mut plain = Vec::with_capacity(2 * self.bytes.len());
        httlib_huffman::decode(self.bytes, &mut plain, DecoderSpeed::FourBits).ok()?;
        Some(plain.into())
    }
}

/// Appends a header that no table keeps.
pub fn write_header(name: &str, value: &str, block: &mut Vec<u8>) {
    block.push(0);
    write_text(name, block);
    write_text(value, block);
}

pub fn write_text(text: &str, block: &mut Vec<u8>) {
    block.push(text.len().min(0x7f) as u8);
    if let Some(mut rest) = text.len().checked_sub(0x7f) {
        while rest >= 0x80 {
            block.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        block.push(rest as u8);
    }
    block.extend(text.as_bytes());
}
