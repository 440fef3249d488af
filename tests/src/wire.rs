//! Every IP packet that reaches the world, whether or not anything listens for it.

use crate::Lab;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, eth, sockopt};
use std::{net::IpAddr, os::fd::OwnedFd};

pub struct Wire(OwnedFd);

#[derive(Debug, PartialEq, Eq)]
pub struct Packet {
    pub protocol: u8,
    pub to: IpAddr,
}

impl Wire {
    pub fn tap(lab: &Lab) -> Self {
        let open = || {
            net::socket_with(
                AddressFamily::PACKET,
                SocketType::DGRAM,
                SocketFlags::CLOEXEC,
                Some(eth::ALL),
            )
        };
        let socket = lab.world.enter(open).unwrap();
        sockopt::set_socket_recv_buffer_size_force(&socket, 32 << 20).unwrap();
        Self(socket)
    }

    /// What the node has sent since the last call, but for IPv6's own housekeeping.
    pub fn packets(&self) -> Vec<Packet> {
        let (mut packets, mut buffer) = (Vec::new(), [0; 64]);
        while net::recv(&self.0, &mut buffer, RecvFlags::DONTWAIT).is_ok() {
            let v4 = |at: usize| IpAddr::from(<[u8; 4]>::try_from(&buffer[at..at + 4]).unwrap());
            let v6 = |at: usize| IpAddr::from(<[u8; 16]>::try_from(&buffer[at..at + 16]).unwrap());
            let is_neighbour_discovery = buffer[6] == 58 && buffer[40] >= 130;
            packets.extend(match buffer[0] >> 4 {
                4 if v4(16) != crate::address::NODE => {
                    Some(Packet { protocol: buffer[9], to: v4(16) })
                }
                6 if v6(24) == crate::address::ORIGIN_V6 && !is_neighbour_discovery => {
                    Some(Packet { protocol: buffer[6], to: v6(24) })
                }
                _ => None,
            });
        }
        packets
    }
}
