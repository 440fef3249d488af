//! Keeps secrets out of what a worker sends, and out of what it is sent.

mod body;
mod head;
pub mod range;

pub use body::{BodyScanner, Broken, poll_piece, poll_through};
pub use head::{
    accept_only_readable, find_in_head, format, leak, marks_its_events, mask_head, refusal, unpack,
};
