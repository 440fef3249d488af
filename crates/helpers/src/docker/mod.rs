//! What stands between a worker and a Docker daemon: the API filter, and the `runc` wrapper.
//!
//! The daemon matches JSON keys in any case and also reads form bodies, so no request is passed on.
//! Each is taken apart, checked against a list of what is known, and built anew.

mod facts;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod judge;
mod networks;
mod reporter;
mod routes;
mod schema;
mod server;
mod shape;
mod storage;

pub use server::main;
