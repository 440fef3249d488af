//! The kinds of compression that can be read, and the marks that their files start with.

use aho_corasick::{AhoCorasick, MatchKind};
use std::sync::LazyLock;

const MAGIC: [(&[u8], Coding); 5] = [
    (b"BZh", Coding::Bzip2),
    (b"\x1f\x8b\x08", Coding::Gzip),
    (b"\xfd7zXZ\0", Coding::Xz),
    (b"PK\x03\x04", Coding::ZipEntry),
    (b"\x28\xb5\x2f\xfd", Coding::Zstd),
];
/// One less than the longest of those.
const OVERLAP: usize = 5;

static SEARCHER: LazyLock<AhoCorasick> = LazyLock::new(|| {
    let mut builder = AhoCorasick::builder();
    let searcher = builder.match_kind(MatchKind::LeftmostFirst).build(MAGIC.map(|one| one.0));
    searcher.expect("a few short patterns fit")
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coding {
    Brotli,
    Bzip2,
    Deflate,
    Gzip,
    /// One block, as Prometheus sends it, or the framed format, as gRPC libraries do.
    Snappy,
    Xz,
    /// One deflated file of a zip archive, from its local header on.
    ZipEntry,
    Zstd,
}

/// Finds compressed files wherever they start in a stream, as in a form or a tar archive.
#[derive(Default)]
pub struct FileFinder {
    /// The last bytes that it has seen.
    tail: [u8; OVERLAP],
}

pub struct FileStart {
    pub coding: Coding,
    pub magic: &'static [u8],
    /// Where in the piece the magic ends. It may have begun in an earlier one.
    pub end: usize,
}

impl Coding {
    /// By its name in `Content-Encoding`, in lower case.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "br" => Some(Self::Brotli),
            "deflate" => Some(Self::Deflate),
            "gzip" | "x-gzip" => Some(Self::Gzip),
            "snappy" => Some(Self::Snappy),
            "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Whether a further member, which continues the text of the last, could start with this byte.
    pub(crate) fn continues_with(self, first: u8) -> bool {
        matches!(
            (self, first),
            (Self::Bzip2, b'B') | (Self::Gzip, 0x1f) | (Self::Xz, 0xfd)
                // A frame of data, or one that is to be skipped.
                | (Self::Zstd, 0x28 | 0x50..=0x5f)
        )
    }
}

impl FileFinder {
    pub fn find(&mut self, piece: &[u8]) -> Option<FileStart> {
        let head = &piece[..piece.len().min(OVERLAP)];
        let mut seam = [0; 2 * OVERLAP];
        seam[..OVERLAP].copy_from_slice(&std::mem::take(&mut self.tail));
        seam[OVERLAP..][..head.len()].copy_from_slice(head);
        let seam = &seam[..OVERLAP + head.len()];
        let found = match SEARCHER.find(seam) {
            Some(found) => Some((found.pattern(), found.end().saturating_sub(OVERLAP))),
            None => SEARCHER.find(piece).map(|found| (found.pattern(), found.end())),
        };
        let Some((pattern, end)) = found else {
            self.tail = *piece.last_chunk().or(seam.last_chunk())?;
            return None;
        };
        let (magic, coding) = MAGIC[pattern.as_usize()];
        Some(FileStart { coding, magic, end })
    }
}
