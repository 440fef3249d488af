//! Requests that are made with a model's key. `request.rs` has the checks in order.

mod api;
mod budget;
mod fetch;
mod fields;
mod leftovers;
mod outline;
mod request;
mod terms;
mod tools;
mod usage;

pub use api::{ApiName, Cost, Endpoint, is_version};
pub use fetch::Fetch;
pub use fields::is_upload;
pub use request::{Inspected, Inspector, Rejected};
pub use terms::{Endpoints, ModelTerms};
pub use usage::{Message, Progress, Tokens, usage_in_headers};

#[cfg(test)]
mod tests;
