//! The jailed processes, other than the proxy, that read what a worker or the network sends.

#![forbid(unsafe_code)]

pub mod api;
pub mod docker;
pub mod fetcher;
pub mod probe;
pub mod publish;
pub mod relay;
