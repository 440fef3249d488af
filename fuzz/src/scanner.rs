//! The filter that streams pass.

use bytes::Bytes;
use egress_scan::{Coding, Content, Filter, Format, Framing, MemoryBudget, OnMatch, Scanner};
use std::sync::LazyLock;

const SECRET: &str = "sk-Fuzz0123456789/secret+value";

static SCANNER: LazyLock<Scanner> = LazyLock::new(|| Scanner::new([SECRET]));

/// The first bytes choose the framing, the coding and the size of the pieces.
pub fn scanner(input: &[u8]) {
    let Some(([framing, content, size], stream)) = input.split_first_chunk() else { return };
    let codings = [Coding::Gzip, Coding::Deflate, Coding::Brotli, Coding::Zstd, Coding::Snappy]
        .map(Content::Coded);
    let contents = [&[Content::Plain, Content::Unstated], &codings[..]].concat();
    let framings = [
        Framing::AwsChunks,
        Framing::AwsEvents,
        Framing::Grpc(Some(Coding::Gzip)),
        Framing::WebSocket,
    ];
    let format = Format {
        framing: framings.get(usize::from(framing % 5)).copied(),
        content: contents[usize::from(*content) % contents.len()],
    };
    let size = usize::from(*size) + 1;
    if let (passed, true) = filter(format, OnMatch::Stop, stream, size) {
        assert!(passed == stream, "a clean stream was changed");
    }
    if let (masked, true) = filter(format, OnMatch::Mask, stream, size) {
        assert_eq!(masked.len(), stream.len());
    }

    // Whatever stands around a secret, none of it gets through.
    let (before, after) = stream.split_at(stream.len() / 2);
    let leak = [before, SECRET.as_bytes(), after].concat();
    let plain = Format { framing: None, content: Content::Unstated };
    let (passed, has_ended) = filter(plain, OnMatch::Stop, &leak, size);
    assert!(!has_ended && passed.len() <= before.len());
}

/// What came out, and whether that was all.
fn filter(format: Format, on_match: OnMatch, stream: &[u8], size: usize) -> (Vec<u8>, bool) {
    let (mut filter, mut passed) =
        (Filter::new(format, on_match, &MemoryBudget::new(64 << 20)), Vec::new());
    for chunk in stream.chunks(size).chain([&[][..]]) {
        filter.feed(Bytes::copy_from_slice(chunk), chunk.is_empty());
        while let Some(piece) = filter.next(&SCANNER).transpose() {
            let Ok(piece) = piece else { return (passed, false) };
            passed.extend(piece);
        }
    }
    assert!(filter.has_ended());
    (passed, true)
}
