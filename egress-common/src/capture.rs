//! How a container's packets are carried to the proxy, and back.
//!
//! The listeners are in a network namespace of the agent's, the hub. A packet from the container's
//! port `s` to `D:d` enters the hub as one from `D:s`, with `d` in its destination address and the
//! sandbox in its destination port. So either form gives the other, and no table has to be kept.

use crate::{Ipv4, MAX_SANDBOX_ID};

/// The index of the host's end of the hub's veth. The programs of an earlier agent know it too.
pub const HUB_INDEX: u32 = 0x6567_7273;

/// The hub has all of 240.0.0.0/16, which is reserved.
pub const HUB_PREFIX_BITS: u8 = 16;

/// What a packet meets in the hub. Each has one port for each sandbox, from this number on.
#[repr(u16)]
#[derive(Clone, Copy)]
pub enum HubService {
    Proxy = 0x4000,
    Dns = 0x4400,
    /// Nothing listens, so the client gets a reset at once.
    Closed = 0x4800,
}

pub type HardwareAddress = [u8; 6];

/// A container whose veth has the programs.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Captured {
    pub sandbox: u32,
    /// The index of the host's end of its veth.
    pub interface: u32,
    pub address: Ipv4,
    pub hardware_address: HardwareAddress,
    /// Where the host takes packets to route them: its end of the veth, or the bridge.
    pub router: HardwareAddress,
}

/// TCP that goes round the proxy: to this address and port, or with no address to the container's own port.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Opening {
    pub interface: u32,
    pub address: [u8; 4],
    pub port: u32,
}

impl HubService {
    #[inline(always)]
    pub const fn port(self, sandbox: u32) -> u16 {
        self as u16 | sandbox as u16
    }
}

#[inline(always)]
pub const fn sandbox_at_hub_port(port: u16) -> u32 {
    port as u32 & MAX_SANDBOX_ID
}

/// Returns the address in the hub that stands for a destination port.
#[inline(always)]
pub const fn hub_address(port: u16) -> Ipv4 {
    let [high, low] = port.to_be_bytes();
    Ipv4([240, 0, high, low])
}

#[inline(always)]
pub const fn port_at_hub_address(address: Ipv4) -> u16 {
    u16::from_be_bytes([address.0[2], address.0[3]])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sandbox_and_port_can_be_read_back_from_the_hub() {
        for service in [HubService::Proxy, HubService::Dns, HubService::Closed] {
            assert!((1..=MAX_SANDBOX_ID).all(|id| sandbox_at_hub_port(service.port(id)) == id));
        }
        assert!(HubService::Proxy.port(MAX_SANDBOX_ID) < HubService::Dns.port(0));
        assert!((0..=u16::MAX).all(|port| port_at_hub_address(hub_address(port)) == port));
    }
}
