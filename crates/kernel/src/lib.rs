//! What egress asks of the kernel: eBPF, cgroups, namespaces, mounts, nftables, routing, seccomp and Landlock.

mod bpf;
mod cgroup;
mod controllers;
pub mod fanotify;
pub mod mount;
mod network;
mod nftables;
pub mod notifications;
mod privilege_drop;
mod pty;
pub mod seccomp;
mod shortcuts;
mod user_namespace;

pub use self::nftables::{firewall, log_group};
pub use bpf::{Hub, Links, Names, Pins, Programs, UnixSockets, capture};
pub use cgroup::Cgroup;
pub use controllers::{Controller, Resource};
pub use network::{NetNs, Uplink, VethPair, VethSpec, netlink, routing};
pub use privilege_drop::{PrivilegeDrop, SUBORDINATE_IDS, UserMode};
pub use pty::Pty;
pub use shortcuts::Shortcuts;
pub use user_namespace::{MountInNamespace, user_namespace};
