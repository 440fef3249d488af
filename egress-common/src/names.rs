//! How the programs know a cgroup or an interface by its name, which outlasts its ID.

use crate::Sandbox;

/// The bit of the packet mark by which the nftables table vouches for a packet.
///
/// Kubernetes and Calico leave it alone. Cilium keeps the index of an IPsec key in `0xf000`.
pub const VOUCHED_FOR: u32 = 0x1000;

/// How many levels of the cgroup hierarchy the programs look through.
pub const CGROUP_LEVELS: u32 = 32;

/// One step down the cgroup hierarchy. Its value is the number of the cgroup that it leads to.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CgroupName {
    /// The number of its parent, which is 0 for [`Naming::top`].
    pub parent: u64,
    /// Padded with at least two zeros, so that a longer name that was cut short never matches.
    pub name: [u8; 256],
}

/// How many names are noted of a cgroup's path, from its end. Runtimes nest less within a container.
pub const NOTED_ANCESTORS: u32 = 4;

/// A cgroup that a worker has made a socket in, or one above that.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AncestorKey {
    /// As in [`crate::Process::cgroup`].
    pub cgroup: u32,
    /// How many levels above that cgroup it is.
    pub height: u32,
}

/// Padded with zeros. It has room for the longest that containerd makes.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AncestorName(pub [u8; 160]);

/// A path that belongs to a sandbox, whichever cgroup is there.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NamedCgroup {
    pub sandbox: Sandbox,
    /// The ID of the one cgroup of that path that has the programs attached to itself, or 0.
    pub attached: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Naming {
    /// The ID of the cgroup at which paths start.
    pub top: u64,
    /// The cookie of the host's network namespace.
    pub namespace: u64,
    /// It goes up with each change of the names, which outdates what sockets remember of them.
    pub generation: u64,
    pub offsets: Offsets,
}

/// Where the running kernel has the fields that lead to a name. No helper gives one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Offsets {
    pub socket_cgroup: u32,
    pub cgroup_level: u32,
    pub cgroup_ancestors: u32,
    pub cgroup_node: u32,
    pub node_id: u32,
    pub node_name: u32,
    pub packet_device: u32,
    pub device_name: u32,
    pub device_network: u32,
    pub network_cookie: u32,
}

/// Padded with zeros.
pub type InterfaceName = [u8; 16];
