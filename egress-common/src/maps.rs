//! The keys and values of the eBPF maps. None has padding: the kernel hashes every byte of a key.

use crate::{Endpoint, Ipv4};

/// How many resolvers one UDP socket can have queries open to. musl asks all of its three at once.
///
/// Each slot is a listening address of its own, so a reply's source tells which one was asked.
pub const DNS_SLOTS: usize = 4;

/// Every sandbox listens on these, at addresses of its own. They are privileged and unassigned, so
/// while no proxy runs, nothing else answers there.
pub const PROXY_PORT: u16 = 2;
pub const DNS_PORT: u16 = 3;

/// Among a sandbox's ports, it stands for all of them.
pub const ANY_PORT: u16 = 0;
/// Added to one of a sandbox's ports, it makes that a port of the host's loopback.
pub const ON_HOST: u32 = 1 << 16;

/// IDs start at 1. Each has a gateway address in 198.19.252.0/22.
pub const MAX_SANDBOX_ID: u32 = 1023;

/// Where the traffic of a sandbox's interfaces is sent.
#[inline(always)]
pub const fn gateway(sandbox: u32) -> Ipv4 {
    Ipv4((u32::from_be_bytes([198, 19, 252, 0]) + sandbox).to_be_bytes())
}

/// Docker's helper that joins a published port to its container, and nothing else.
pub const PORT_RELAY: &str = "docker-proxy";

/// What a cgroup's processes are to their sandbox.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Workers with a network namespace to themselves.
    Alone = 0,
    /// Workers on the host's network, whose loopback holds the servers of others too.
    OnHost = 1,
    /// A Docker daemon, which is trusted but fetches what workers tell it to.
    Daemon = 2,
}

/// Where one sandbox's traffic goes. Stored on each cgroup that the programs are attached to.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sandbox {
    /// The cookie of the network namespace that the listeners are in.
    pub namespace: u64,
    /// Zero where user space has stored none. The programs there go by the names of cgroups.
    pub id: u32,
    /// The one address besides loopback that is the worker's own, or 0.0.0.0.
    pub own_address: Ipv4,
    /// The first of [`DNS_SLOTS`] loopback addresses, aligned to that number.
    listeners: Ipv4,
    role: u32,
}

impl Sandbox {
    pub const fn new(id: u32, role: Role, namespace: u64, own_address: Ipv4) -> Self {
        let listeners =
            Ipv4((u32::from_be_bytes([127, 77, 0, 0]) + id * DNS_SLOTS as u32).to_be_bytes());
        Self { namespace, id, own_address, listeners, role: role as u32 }
    }

    #[inline(always)]
    pub const fn has_role(&self, role: Role) -> bool {
        self.role == role as u32
    }

    #[inline(always)]
    pub const fn listener(&self, slot: usize) -> Ipv4 {
        let [a, b, c, d] = self.listeners.0;
        Ipv4([a, b, c, d | (slot % DNS_SLOTS) as u8])
    }

    /// The slot of `ip`, if it is one of this sandbox's listening addresses.
    #[inline(always)]
    pub fn slot_of(&self, ip: Ipv4) -> Option<usize> {
        let slot = usize::from(ip.0[3]) % DNS_SLOTS;
        (self.listener(slot) == ip).then_some(slot)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct AddressKey {
    pub sandbox: u32,
    pub address: Ipv4,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortKey {
    pub sandbox: u32,
    pub port: u32,
}

/// The worker's end of a redirected connection, which is the peer that the proxy accepts.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct ClientKey {
    pub sandbox: u32,
    pub address: Ipv4,
    pub port: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Process {
    /// As the host numbers it; zero where the kernel could not tell.
    pub pid: u32,
    /// The low half of its cgroup's ID.
    pub cgroup: u32,
    /// Padded with zeros. The worker chooses it.
    pub name: [u8; 16],
}

/// What the programs remember about a socket.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Note {
    /// The sandbox that it belongs to.
    pub sandbox: u32,
    /// Not zero if the programs leave it alone.
    pub exempt: u32,
    /// The packet hook may run on behalf of no process at all, so it cannot ask.
    pub process: Process,
    /// The address that the worker asked for, by the slot that it was sent to. TCP uses slot 0.
    pub asked: [Ipv4; DNS_SLOTS],
    pub asked_port: u16,
    pub next_slot: u16,
    /// Not zero once the proxy's end of its connection has the [`Origin`].
    pub is_handed_over: u32,
}

/// What a redirected connection was meant for, and who opened it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub destination: Endpoint,
    pub process: Process,
}

/// The host name behind a synthetic address, padded with zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct StoredName(pub [u8; 256]);

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Denial {
    pub sandbox: u32,
    pub destination: Endpoint,
    pub process: Process,
    /// A [`crate::Protocol`].
    pub protocol: u16,
    /// A [`crate::Reason`].
    pub reason: u16,
}

#[cfg(feature = "user")]
#[expect(unsafe_code, reason = "aya copies map entries as bytes")]
mod plain_data {
    use super::*;

    macro_rules! plain_data {
        ($($name:ty = $size:literal),*) => {$(
            const _: () = assert!(size_of::<$name>() == $size);
            // SAFETY: integers only, and the size above is the sum of the fields: no padding.
            unsafe impl aya::Pod for $name {}
        )*};
    }

    plain_data!(
        Ipv4 = 4,
        Sandbox = 24,
        AddressKey = 8,
        PortKey = 8,
        ClientKey = 12,
        Origin = 44,
        StoredName = 256,
        Denial = 52,
        Note = 56,
        Process = 24,
        crate::AncestorKey = 8,
        crate::AncestorName = 160,
        crate::Captured = 24,
        crate::Opening = 12,
        crate::CgroupName = 264,
        crate::NamedCgroup = 32,
        crate::Naming = 64
    );

    impl Denial {
        /// Reads an entry of the ring buffer. Returns `None` if it has another length.
        pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
            let bytes: &[u8; size_of::<Self>()] = bytes.try_into().ok()?;
            // SAFETY: the length is checked, and a `Denial` is integers only, so any bytes are one.
            Some(unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() })
        }
    }
}
