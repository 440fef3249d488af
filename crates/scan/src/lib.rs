//! Finds secrets in streams, however they are encoded, split or compressed. No I/O and no clock.
//!
//! A [`Scanner`] searches one piece of text. A [`Filter`] takes a stream through it, and holds back
//! whatever could still turn out to be part of a secret.
//!
//! Neither may tell a worker how close a guess was. So what is held back follows from the stream's
//! own bytes, and no work depends on a secret until a long stretch of it has matched.

#![forbid(unsafe_code)]

mod alphabet;
mod coding;
mod decoder;
mod encodings;
mod escapes;
mod filter;
mod framed;
mod framing;
mod inflate;
mod matcher;
mod memory_budget;
mod message_filter;
mod packed;
mod scanner;
mod snappy;
mod unpacker;
mod window;

pub use coding::Coding;
pub use filter::{Content, Filter, Format};
pub use framing::Framing;
pub use inflate::Inflater;
pub use memory_budget::{MemoryBudget, Reservation};
pub use scanner::{MIN_SECRET_BYTES, Scanner};
pub use unpacker::{Unpacked, Unpacker};

/// What a filter does about a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnMatch {
    Stop,
    /// Overwrite it with `*`. Where it lies in bytes that pass on compressed, the filter stops.
    Mask,
}

/// Why a stream may not go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stop {
    #[error("it holds a secret")]
    Secret,
    #[error("it is not valid in the compression that it names")]
    Corrupt,
    #[error("it breaks the framing that it names, or uses an extension of it")]
    Framing,
    #[error("it needs too large a window to be unpacked")]
    WindowTooLarge,
    #[error("too many other bodies are being unpacked or read whole")]
    NoRoom,
}

type Pieces = std::collections::VecDeque<bytes::Bytes>;
