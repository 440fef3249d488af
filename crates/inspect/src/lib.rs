//! Reads what a worker says to a model's provider or to an MCP server, and what they answer. No I/O.
//!
//! What is particular to a provider is in the files of `data/`.

#![forbid(unsafe_code)]

mod edit;
mod json;
pub mod mcp;
pub mod model;
mod prose;

/// Returns a worker's text for an explanation if it is plainly a name, and else `otherwise`.
fn quote(name: &str, otherwise: &str) -> String {
    if egress_policy::is_plain_name(name) { format!("`{name}`") } else { otherwise.into() }
}
