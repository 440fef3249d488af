//! The packets that nftables has rejected at one sandbox's interfaces.
//!
//! Each sandbox has a log group and a socket of its own, so one that floods drowns only itself, and
//! the socket's count of drops says by how much.

use anyhow::Result;
use egress_common::Protocol;
use egress_sys::{self as sys, register_readable};
use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::{
    NetfilterMessage, NetfilterMessageInner,
    nflog::{PacketNla, ULogMessage},
};
use rustix::{
    io::Errno,
    net::{self, RecvFlags},
};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
};
use tokio::io::unix::AsyncFd;

const MAX_AT_ONCE: usize = 4096;

type Message = NetlinkMessage<NetfilterMessage>;

pub struct Rejections {
    socket: AsyncFd<OwnedFd>,
    drops: u32,
}

pub enum Rejected {
    Packet {
        from: IpAddr,
        to: SocketAddr,
        protocol: Protocol,
    },
    /// So many that found no room in the socket, or that were not IP.
    Unknown(u64),
}

impl Rejected {
    pub fn packets(&self) -> u64 {
        match self {
            Self::Packet { .. } => 1,
            Self::Unknown(packets) => *packets,
        }
    }
}

impl Rejections {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        let drops = sys::dropped_messages(&socket)?;
        Ok(Self { socket: register_readable(socket)?, drops })
    }

    pub async fn next(&mut self) -> io::Result<Vec<Rejected>> {
        // A worker can fill the socket as fast as this empties it.
        tokio::task::yield_now().await;
        self.socket.readable().await?.clear_ready();
        Ok(self.waiting())
    }

    /// A message that comes after this has begun makes the socket ready again.
    pub fn waiting(&mut self) -> Vec<Rejected> {
        let mut taken = Vec::new();
        while taken.len() < MAX_AT_ONCE {
            match receive(self.socket.get_ref()) {
                Ok(message) => taken.push(message.and_then(read).unwrap_or(Rejected::Unknown(1))),
                Err(Errno::NOBUFS) => {}
                Err(_) => break,
            }
        }
        let drops = sys::dropped_messages(self.socket.get_ref()).unwrap_or(self.drops);
        let new = drops.wrapping_sub(std::mem::replace(&mut self.drops, drops));
        taken.extend((new > 0).then_some(Rejected::Unknown(new.into())));
        taken
    }
}

fn receive(socket: &OwnedFd) -> Result<Option<NetlinkPayload<NetfilterMessage>>, Errno> {
    let mut bytes = [0; 1024];
    let (length, _) = net::recv(socket, &mut bytes, RecvFlags::empty())?;
    Ok(Message::deserialize(&bytes[..length]).ok().map(|message| message.payload))
}

fn read(message: NetlinkPayload<NetfilterMessage>) -> Option<Rejected> {
    let NetlinkPayload::InnerMessage(NetfilterMessage {
        inner: NetfilterMessageInner::ULog(ULogMessage::Packet(fields)),
        ..
    }) = message
    else {
        return None;
    };
    let packet = fields.iter().find_map(|field| match field {
        PacketNla::Payload(bytes) => LaxSlicedPacket::from_ip(bytes).ok(),
        _ => None,
    })?;
    let (from, to, number): (IpAddr, IpAddr, _) = match packet.net? {
        LaxNetSlice::Ipv4(ip) => {
            (ip.header().source().into(), ip.header().destination().into(), ip.payload().ip_number)
        }
        LaxNetSlice::Ipv6(ip) => {
            (ip.header().source().into(), ip.header().destination().into(), ip.payload().ip_number)
        }
        LaxNetSlice::Arp(_) => return None,
    };
    let port = match packet.transport {
        Some(TransportSlice::Tcp(tcp)) => tcp.destination_port(),
        Some(TransportSlice::Udp(udp)) => udp.destination_port(),
        _ => 0,
    };
    let protocol = Protocol::from_number(number.0.into());
    Some(Rejected::Packet { from, to: (to, port).into(), protocol })
}
