//! Network namespaces, links and routes.

mod hub;
mod namespace;
pub mod netlink;
pub mod routing;
mod shortcuts;
mod uplink;
mod veth;

pub use hub::Hub;
pub use namespace::NetNs;
pub use shortcuts::Shortcuts;
pub use uplink::Uplink;
pub use veth::{VethPair, VethSpec};
