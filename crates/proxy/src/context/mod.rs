//! What is known of each open connection and request, and how that goes on record.

mod connection;
mod request;
mod shard;

pub use connection::Downstream;
pub use request::{RequestContext, Side, Subject};
pub use shard::Shard;
