//! Snappy, which is read only once all of it has come: a block can refer back to any of its text.

use crate::{Reservation, Stop};
use std::io::{Cursor, Read};

const STREAM_IDENTIFIER: &[u8] = b"\xff\x06\0\0sNaPpY";
/// Three bytes can stand for 64, and none for more.
const MAX_RATIO: usize = 22;

pub enum Snappy {
    Gathering(Vec<u8>),
    Reading(Box<dyn Read + Send>),
}

impl Snappy {
    /// Takes all of `input`, and returns how much text it has written.
    pub fn run(
        &mut self,
        input: &[u8],
        is_last: bool,
        output: &mut [u8],
        memory: &mut Reservation,
    ) -> Result<usize, Stop> {
        if let Self::Gathering(packed) = self {
            // Whoever waits to pass it on has a copy too.
            let held = 2 * (packed.len() + input.len());
            memory.grow_to(held)?;
            packed.extend_from_slice(input);
            if !is_last {
                return Ok(0);
            }
            let packed = std::mem::take(packed);
            *self = Self::Reading(if packed.starts_with(STREAM_IDENTIFIER) {
                Box::new(snap::read::FrameDecoder::new(Cursor::new(packed)))
            } else {
                let length = snap::raw::decompress_len(&packed).ok();
                let length = length.filter(|length| *length <= MAX_RATIO * packed.len());
                memory.grow_to(held + length.ok_or(Stop::Corrupt)?)?;
                let text = snap::raw::Decoder::new().decompress_vec(&packed);
                Box::new(Cursor::new(text.or(Err(Stop::Corrupt))?))
            });
        }
        let Self::Reading(text) = self else { return Ok(0) };
        text.read(output).or(Err(Stop::Corrupt))
    }
}
