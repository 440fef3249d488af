//! A connection from a worker: finds out what it speaks, and serves it.

pub mod connection;
mod h1_framing;
mod hello;
mod http1;
pub mod oversize;
mod tunnel;
