//! What egress asks of the kernel: eBPF, cgroups, namespaces, nftables, routing and seccomp.

mod bpf;
mod cgroup;
pub mod firewall;
mod listeners;
mod maps;
pub mod netlink;
mod network;
mod pins;
mod ruleset;
pub mod seccomp;

pub use bpf::{Links, Programs};
pub use cgroup::{Cgroup, Hierarchy};
pub use listeners::{Listeners, Way, listen_on};
pub use maps::{Denials, OriginMap, ProxyMaps, SyntheticMap};
pub use network::Network;
pub use pins::Pins;
