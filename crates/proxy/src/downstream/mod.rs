//! A connection from a worker: finds out what it speaks, and serves it.

mod connection;
pub mod explicit;
mod h1_stream;
pub mod h2_refusals;
mod hello;
mod http1;
mod http2;
mod tunnel;

pub use connection::{Arrival, Server};
