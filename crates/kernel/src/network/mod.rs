//! Network namespaces, links and routes.

mod namespace;
pub mod netlink;
pub mod routing;
mod shortcuts;
mod uplink;
mod veth;

pub use namespace::NetNs;
pub use shortcuts::Shortcuts;
pub use uplink::Uplink;
pub use veth::{VethPair, VethSpec};
