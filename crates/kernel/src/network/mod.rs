//! Network namespaces, links and routes.

mod namespace;
pub mod netlink;
pub mod routing;
mod uplink;
mod veth;

pub use namespace::NetNs;
pub use uplink::Uplink;
pub use veth::{VethPair, VethSpec};
