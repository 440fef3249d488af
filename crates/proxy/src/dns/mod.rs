//! The DNS responder that every query of a sandbox reaches.

mod plan;
mod responder;
mod server;

pub use responder::Responder;
pub use server::{serve_tcp, serve_udp};
