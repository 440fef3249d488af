//! One HTTP request, from its head to the end of its response. `exchange.rs` has the steps in order.

mod admission;
mod deep_range;
mod exchange;
mod links;
pub mod local_response;
mod model;
mod response;
mod response_body;
mod searches;
mod signing;
mod websocket;

pub use exchange::Handler;
pub use response_body::ResponseBody;
pub use searches::Searches;

#[cfg(test)]
mod tests;
