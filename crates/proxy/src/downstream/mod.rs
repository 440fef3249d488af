//! A connection from a worker: finds out what it speaks, and serves it.

mod connection;
pub mod explicit;
mod h1_stream;
mod hello;
mod http1;
mod http2;
pub mod oversize;
mod tunnel;

pub use connection::{Arrival, Server};
