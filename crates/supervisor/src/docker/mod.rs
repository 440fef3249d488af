//! The Docker filter's process, and the stand-in for `runc`.

pub mod filter;
pub mod runc;
