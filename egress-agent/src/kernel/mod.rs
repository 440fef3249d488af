//! What egress asks of the kernel: eBPF, cgroups, namespaces and seccomp.

mod bpf;
mod cgroup;
mod maps;
mod network;
pub mod seccomp;

pub use bpf::Programs;
pub use cgroup::Cgroup;
pub use maps::{Denials, OriginMap, ProxyMaps, SyntheticMap};
pub use network::{Listeners, Network};
