//! One HTTP request, from its head to the end of its response.

mod deep_range;
pub mod exchange;
pub mod local_response;
mod response;
mod searches;
mod websocket;

pub use searches::Searches;
