//! Network namespaces, links and routes.

mod namespace;
pub mod netlink;
pub mod routing;
mod shortcuts;
mod veth;

pub use namespace::Network;
pub use shortcuts::Shortcuts;
pub use veth::{Cable, Plan};
