//! What egress asks of the kernel: eBPF, cgroups, namespaces, mounts, nftables, routing, seccomp and Landlock.

mod bpf;
mod btf;
mod cable;
mod cgroup;
mod containers;
mod denials;
pub mod firewall;
pub mod jail;
mod listeners;
mod maps;
pub mod mount;
mod names;
pub mod netlink;
mod network;
mod pins;
mod rejections;
pub mod routing;
mod ruleset;
pub mod seccomp;
mod shortcuts;
mod socket_requests;

pub use bpf::{Links, Programs};
pub use cable::{Cable, Plan};
pub use cgroup::{Cgroup, Hierarchy};
pub use denials::Denials;
pub use listeners::{Listeners, Way, listen_on};
pub use maps::{Callers, Issued, ProxyMaps, SharedMaps, SyntheticMap};
pub use names::Names;
pub use network::Network;
pub use pins::Pins;
pub use rejections::{Rejected, Rejections};
pub use ruleset::SYNTHETIC;
pub use shortcuts::Shortcuts;
pub use socket_requests::{RefusedSocket, SocketRequests};
