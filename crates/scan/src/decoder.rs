//! The decompression libraries, behind one call.

use crate::Coding;
use brotli_decompressor::{BrotliDecompressStream, BrotliResult, BrotliState, StandardAlloc};
use flate2::{Decompress, FlushDecompress};
use lzma_rust2::XzStream;
use zstd::zstd_safe::{DCtx, DParameter, InBuffer, OutBuffer, zstd_sys::ZSTD_ErrorCode};

/// The most that any decoder takes. The window costs memory only as it fills.
const ZSTD_WINDOW_BITS: u32 = 31;
/// An xz decoder takes all of its window at once. `xz -9` needs half of this.
const XZ_MEMORY_KIB: u32 = 128 << 10;
/// zstd returns its error codes negated.
const ZSTD_NO_MEMORY: usize =
    (ZSTD_ErrorCode::ZSTD_error_memory_allocation as usize).wrapping_neg();
const DEFLATE_WINDOW_BITS: u8 = 15;
const BROTLI_WINDOW_BYTES: usize = 16 << 20;
/// A decoder's tables and buffers, besides its window.
const STATE_BYTES: usize = 256 << 10;
const BZIP2_BYTES: usize = 4 << 20;

/// Up to the entry's name (APPNOTE.TXT, section 4.3.7).
const ZIP_HEADER_BYTES: usize = 30;
const ZIP_DEFLATED: usize = 8;

pub enum Decoder {
    Brotli(Box<BrotliState<StandardAlloc, StandardAlloc, StandardAlloc>>),
    Bzip2(bzip2::Decompress),
    Flate(Decompress),
    Xz(Box<XzStream>),
    /// What has come so far of an entry's header. The rest is for `Flate`.
    ZipHeader(Vec<u8>),
    Zstd {
        context: DCtx<'static>,
        /// The bytes up to the end of the block that it is reading.
        wanted: usize,
    },
}

/// A step that fails may have written text all the same, as when only a checksum is wrong.
pub struct Step {
    pub read: usize,
    pub written: usize,
    pub progress: Progress,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    Open,
    Ended,
    Failed,
    /// It is valid, and others could read it, so it must not pass for damaged.
    WindowTooLarge,
}

impl Decoder {
    /// `None` for a coding that cannot be read as a stream.
    pub fn new(coding: Coding, first: u8) -> Option<Self> {
        Some(match coding {
            Coding::Brotli => {
                let alloc = StandardAlloc::default;
                // Not strict, a header could ask for a window of 1 GiB.
                Self::Brotli(BrotliState::new_strict(alloc(), alloc(), alloc()).into())
            }
            Coding::Bzip2 => Self::Bzip2(bzip2::Decompress::new(false)),
            // Some clients leave out the zlib header that the name calls for.
            Coding::Deflate => Self::Flate(Decompress::new(first & 0x8f == 0x08)),
            Coding::Gzip => Self::Flate(Decompress::new_gzip(DEFLATE_WINDOW_BITS)),
            Coding::Snappy => return None,
            Coding::Xz => Self::Xz(XzStream::new_mem_limit(false, XZ_MEMORY_KIB).into()),
            Coding::ZipEntry => Self::ZipHeader(Vec::new()),
            Coding::Zstd => {
                let mut context = DCtx::try_create()?;
                context.set_parameter(DParameter::WindowLogMax(ZSTD_WINDOW_BITS)).ok()?;
                Self::Zstd { context, wanted: 1 }
            }
        })
    }

    /// The memory that it takes once it has written this much. A window takes it only as it fills.
    pub fn memory(&self, written: usize) -> usize {
        STATE_BYTES
            + match self {
                Self::Brotli(_) => written.min(BROTLI_WINDOW_BYTES),
                Self::Bzip2(_) => BZIP2_BYTES,
                Self::Flate(_) | Self::ZipHeader(_) => 0,
                Self::Xz(stream) => {
                    written.min((stream.memory_usage().unwrap_or(0) as usize) << 10)
                }
                Self::Zstd { context, .. } => written.min(context.sizeof()),
            }
    }

    /// Whether, after this step and with its output drained, it has shown all that its input says.
    pub fn has_caught_up(&self, step: &Step) -> bool {
        match self {
            Self::Brotli(_) | Self::Flate(_) | Self::ZipHeader(_) => true,
            Self::Bzip2(_) | Self::Xz(_) => false,
            // It writes only at the end of a block, and is never given more than that.
            Self::Zstd { .. } => step.written > 0,
        }
    }

    pub fn run(&mut self, input: &[u8], output: &mut [u8]) -> Step {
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
                let progress = match result {
                    BrotliResult::ResultSuccess => Progress::Ended,
                    BrotliResult::ResultFailure => Progress::Failed,
                    _ => Progress::Open,
                };
                Step { read, written, progress }
            }
            Self::Bzip2(state) => {
                let before = [state.total_in(), state.total_out()];
                let status = state.decompress(input, output).ok();
                let has_ended = status.map(|status| status == bzip2::Status::StreamEnd);
                Step::between(before, [state.total_in(), state.total_out()], has_ended)
            }
            Self::Flate(state) => {
                let before = [state.total_in(), state.total_out()];
                let status = state.decompress(input, output, FlushDecompress::None).ok();
                let has_ended = status.map(|status| status == flate2::Status::StreamEnd);
                Step::between(before, [state.total_in(), state.total_out()], has_ended)
            }
            Self::Xz(state) => {
                let before = [state.total_in(), state.total_out()];
                let result = state.process(input, output, lzma_rust2::Action::Run).ok();
                let has_ended = result.map(|done| done.status == lzma_rust2::Status::StreamEnd);
                let step = Step::between(before, [state.total_in(), state.total_out()], has_ended);
                step.unless_too_large(state.memory_usage() > Some(XZ_MEMORY_KIB))
            }
            Self::ZipHeader(header) => {
                let read = input.len().min(zip_header_length(header) - header.len());
                header.extend_from_slice(&input[..read]);
                let is_stored =
                    header.len() >= ZIP_HEADER_BYTES && zip_field(header, 8) != ZIP_DEFLATED;
                if header.len() == zip_header_length(header) {
                    *self = Self::Flate(Decompress::new(false));
                }
                let progress = if is_stored { Progress::Failed } else { Progress::Open };
                Step { read, written: 0, progress }
            }
            Self::Zstd { context, wanted } => {
                let mut input = InBuffer::around(&input[..input.len().min(*wanted)]);
                let mut output = OutBuffer::around(output);
                let hint = context.decompress_stream(&mut output, &mut input);
                *wanted = hint.unwrap_or(0);
                let after = [input.pos() as u64, output.pos() as u64];
                let step = Step::between([0, 0], after, hint.ok().map(|hint| hint == 0));
                step.unless_too_large(hint == Err(ZSTD_NO_MEMORY))
            }
        }
    }
}

impl Step {
    /// From the bytes read and written so far. `has_ended` is `None` after a failure.
    fn between(before: [u64; 2], after: [u64; 2], has_ended: Option<bool>) -> Self {
        let [read, written] = [0, 1].map(|index| (after[index] - before[index]) as usize);
        let progress = match has_ended {
            Some(false) => Progress::Open,
            Some(true) => Progress::Ended,
            None => Progress::Failed,
        };
        Self { read, written, progress }
    }

    fn unless_too_large(self, is_too_large: bool) -> Self {
        if is_too_large { Self { progress: Progress::WindowTooLarge, ..self } } else { self }
    }
}

/// With the name and the extra field, once it is known how long they are.
fn zip_header_length(header: &[u8]) -> usize {
    match header.len() {
        ..ZIP_HEADER_BYTES => ZIP_HEADER_BYTES,
        _ => ZIP_HEADER_BYTES + zip_field(header, 26) + zip_field(header, 28),
    }
}

fn zip_field(header: &[u8], at: usize) -> usize {
    u16::from_le_bytes([header[at], header[at + 1]]).into()
}
