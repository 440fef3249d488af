//! The content codings, behind one call.

use crate::{Room, Share, Stop};
use brotli_decompressor::{BrotliDecompressStream, BrotliResult, BrotliState, StandardAlloc};
use bytes::{Buf, Bytes};
use flate2::{Decompress, FlushDecompress, Status};
use zstd::stream::raw::{self, DParameter, Operation};

const OUTPUT_BYTES: usize = 32 << 10;
/// 8 MiB, the most that RFC 9659 allows in HTTP.
const ZSTD_WINDOW_BITS: u32 = 23;
const DEFLATE_WINDOW_BITS: u8 = 15;
const BROTLI_WINDOW_BITS: u32 = 24;
/// A decoder's tables and buffers, besides its window.
const STATE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Brotli,
    Deflate,
    Gzip,
    Zstd,
}

pub struct Inflater {
    coding: Coding,
    /// From the first byte of a member or frame to its last.
    decoder: Option<Decoder>,
    has_ended_once: bool,
    output: Vec<u8>,
    /// The decoder may have more without further input.
    output_was_full: bool,
    inflated: usize,
    memory: Share,
}

enum Decoder {
    Brotli(Box<BrotliState<StandardAlloc, StandardAlloc, StandardAlloc>>),
    Flate(Decompress),
    Zstd(raw::Decoder<'static>),
}

struct Step {
    read: usize,
    written: usize,
    has_ended: bool,
}

impl Coding {
    /// By its name in `Content-Encoding`, in lower case.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "br" => Some(Self::Brotli),
            "deflate" => Some(Self::Deflate),
            "gzip" | "x-gzip" => Some(Self::Gzip),
            "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }

    /// `None` if `packed` is not valid, or its text is longer than `limit`.
    pub fn unpack(self, mut packed: Bytes, limit: usize) -> Option<Vec<u8>> {
        let (mut inflater, mut text) = (Inflater::new(self, &Room::new(usize::MAX)), Vec::new());
        while let Some(piece) = inflater.next(&mut packed).ok()? {
            (text.len() + piece.len() <= limit).then(|| text.extend_from_slice(&piece))?;
        }
        inflater.end().ok().map(|()| text)
    }

    fn window_bytes(self) -> usize {
        1 << match self {
            Self::Brotli => BROTLI_WINDOW_BITS,
            Self::Deflate | Self::Gzip => DEFLATE_WINDOW_BITS.into(),
            Self::Zstd => ZSTD_WINDOW_BITS,
        }
    }

    /// The coding of a file that starts with this byte, if it is a compressed one at all.
    pub(crate) fn suggested_by(first: u8) -> Option<Self> {
        match first {
            0x1f => Some(Self::Gzip),
            0x28 => Some(Self::Zstd),
            _ => None,
        }
    }
}

impl Inflater {
    pub fn new(coding: Coding, room: &Room) -> Self {
        Self {
            coding,
            decoder: None,
            has_ended_once: false,
            output: Vec::new(),
            output_was_full: false,
            inflated: 0,
            memory: room.share(),
        }
    }

    /// The next piece of plain text, or `None` once `input` is used up.
    pub fn next(&mut self, input: &mut Bytes) -> Result<Option<Bytes>, Stop> {
        while !input.is_empty() || self.output_was_full {
            let mut decoder = match self.decoder.take() {
                Some(decoder) => decoder,
                None => self.start(input[0]).ok_or(Stop::Corrupt)?,
            };
            self.output.resize(OUTPUT_BYTES, 0);
            let Step { read, written, has_ended } =
                decoder.run(input, &mut self.output).ok_or(Stop::Corrupt)?;
            if read + written == 0 && !has_ended && !input.is_empty() {
                return Err(Stop::Corrupt);
            }
            input.advance(read);
            // A window takes memory only as it fills.
            self.inflated = self.coding.window_bytes().min(self.inflated + written);
            self.memory.grow_to(STATE_BYTES + self.inflated)?;
            self.has_ended_once |= has_ended;
            self.output_was_full = written == OUTPUT_BYTES && !has_ended;
            self.decoder = (!has_ended).then_some(decoder);
            if written > 0 {
                return Ok(Some(Bytes::copy_from_slice(&self.output[..written])));
            }
        }
        Ok(None)
    }

    pub fn end(&self) -> Result<(), Stop> {
        if self.decoder.is_some() { Err(Stop::Corrupt) } else { Ok(()) }
    }

    fn start(&self, first: u8) -> Option<Decoder> {
        Some(match self.coding {
            Coding::Brotli | Coding::Deflate if self.has_ended_once => return None,
            Coding::Brotli => {
                let alloc = StandardAlloc::default;
                // Not strict, a header could ask for a window of 1 GiB.
                Decoder::Brotli(BrotliState::new_strict(alloc(), alloc(), alloc()).into())
            }
            // Some clients leave out the zlib header that the name calls for.
            Coding::Deflate => Decoder::Flate(Decompress::new(first & 0x8f == 0x08)),
            Coding::Gzip => Decoder::Flate(Decompress::new_gzip(DEFLATE_WINDOW_BITS)),
            Coding::Zstd => {
                let mut decoder = raw::Decoder::new().ok()?;
                decoder.set_parameter(DParameter::WindowLogMax(ZSTD_WINDOW_BITS)).ok()?;
                Decoder::Zstd(decoder)
            }
        })
    }
}

impl Decoder {
    fn run(&mut self, input: &[u8], output: &mut [u8]) -> Option<Step> {
        match self {
            Self::Brotli(state) => {
                let (mut read, mut written) = (0, 0);
                let result = BrotliDecompressStream(
                    &mut input.len(),
                    &mut read,
                    input,
                    &mut output.len(),
                    &mut written,
                    output,
                    &mut 0,
                    state,
                );
                let has_ended = matches!(result, BrotliResult::ResultSuccess);
                let has_failed = matches!(result, BrotliResult::ResultFailure);
                (!has_failed).then_some(Step { read, written, has_ended })
            }
            Self::Flate(state) => {
                let before = (state.total_in(), state.total_out());
                let status = state.decompress(input, output, FlushDecompress::None).ok()?;
                Some(Step {
                    read: (state.total_in() - before.0) as usize,
                    written: (state.total_out() - before.1) as usize,
                    has_ended: status == Status::StreamEnd,
                })
            }
            Self::Zstd(state) => {
                let status = state.run_on_buffers(input, output).ok()?;
                let (read, written) = (status.bytes_read, status.bytes_written);
                Some(Step { read, written, has_ended: status.remaining == 0 })
            }
        }
    }
}
