//! Reads the bodies of requests to models and to MCP servers, and of their answers. The decisions
//! are in `egress-inspect`.

mod answer;
mod body;
mod events;
mod form;
pub mod mcp;
mod meter;
mod model;
mod session;

pub use answer::{Tap, Tapped};
pub use meter::LISTENING_TIME;
pub use model::ModelCall;
pub use session::Session;
