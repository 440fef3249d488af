//! The keys and values of the eBPF maps. None has padding: the kernel hashes every byte of a key.

use crate::{Endpoint, Ipv4};

/// How many resolvers one UDP socket can have queries open to. musl asks all of its three at once.
///
/// Each slot is a listening address of its own, so a reply's source tells which one was asked.
pub const DNS_SLOTS: usize = 4;

/// Where one sandbox's traffic goes. Stored on the cgroup that the programs are attached to.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Sandbox {
    /// Zero until user space has filled in the rest; the programs refuse everything until then.
    pub id: u32,
    /// The first of [`DNS_SLOTS`] loopback addresses, aligned to that number.
    pub listeners: Ipv4,
    /// The one address besides loopback that is the worker's own.
    pub own_address: Ipv4,
    pub proxy_port: u16,
    pub dns_port: u16,
}

impl Sandbox {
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
#[derive(Clone, Copy, Debug)]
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
#[derive(Clone, Copy, Debug, Default)]
pub struct Process {
    /// As the host numbers it; zero where the kernel could not tell.
    pub pid: u32,
    /// Padded with zeros. The worker chooses it.
    pub name: [u8; 16],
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
#[derive(Clone, Copy, Debug)]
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
        Sandbox = 16,
        AddressKey = 8,
        PortKey = 8,
        ClientKey = 12,
        Origin = 40,
        StoredName = 256,
        Denial = 48
    );
}
