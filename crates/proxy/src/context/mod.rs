//! What is known of each open connection and request, and how that goes on record.

mod connection;
mod model_notes;
mod record;
mod request;
mod shard;

pub use connection::Downstream;
pub use model_notes::ModelNotes;
pub use request::{RequestContext, Side, Subject};
pub use shard::Shard;
