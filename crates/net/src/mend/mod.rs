//! Real clients and servers send things that hyper does not take. These rewrite such a message to
//! its plain form before hyper reads it, and leave every other byte where it is.
//!
//! hyper alone decides what a message says. All checks come after it, and each message is framed
//! anew, so a mistake here cannot get anything past them.

mod chunks;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod hpack;
mod http2;
mod lines;
mod requests;
mod responses;
mod stream;
mod target;
#[cfg(test)]
mod tests;

pub use http2::Http2Requests;
pub use lines::MAX_HEADERS;
pub use requests::Requests;
pub use responses::{MAX_RESPONSE_HEAD_BYTES, NextResponse, Responses, TRANSFER_CODING};
pub use stream::Mended;

/// Follows the messages that come in on one connection, with no I/O.
pub trait Mender {
    /// Decides on the start of `input`, which is not empty.
    fn step(&mut self, input: &[u8]) -> Step;

    /// Called before each write. Returns true if a new message starts with the next byte that is read.
    fn starts_anew(&mut self) -> bool {
        false
    }
}

#[derive(Debug, PartialEq)]
pub enum Step {
    /// This many bytes go on as they are. They need not have come yet.
    Pass(u64),
    /// This many are replaced.
    Replace(usize, Vec<u8>),
    /// It needs to see more.
    Wait,
}

impl Step {
    /// Leaves all that follows to hyper.
    const REST: Self = Self::Pass(u64::MAX);
}
