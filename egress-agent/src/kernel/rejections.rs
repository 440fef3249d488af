//! The packets that nftables has rejected at one sandbox's interfaces.
//!
//! Each sandbox has a log group and a socket of its own, so one that floods drowns only itself, and
//! the socket's count of drops says by how much.

use crate::sys;
use anyhow::{Context, Result, bail};
use egress_common::Protocol;
use etherparse::{LaxNetSlice, LaxSlicedPacket, TransportSlice};
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::{
    NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    nflog::{ConfigCmd, ConfigMode, ConfigNla, PacketNla, ULogMessage, config_request},
};
use rustix::{
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, sockopt},
};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
};
use tokio::io::{Interest, unix::AsyncFd};

/// Far from the small numbers that people give to ulogd.
const FIRST_GROUP: u16 = 0xe400;
/// Enough for the longest IPv4 and TCP headers.
const PACKET_BYTES: u32 = 120;
const QUEUE_BYTES: usize = 1 << 20;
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

pub(super) fn group(sandbox: u32) -> u16 {
    FIRST_GROUP + sandbox as u16
}

/// Only root can open it. Without root's rights, its holder can do nothing but read.
pub(super) fn subscribe(sandbox: u32) -> Result<OwnedFd> {
    let subscribe = || {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            flags,
            Some(netlink::NETFILTER),
        )?;
        sockopt::set_socket_recv_buffer_size_force(&socket, QUEUE_BYTES)?;
        // One packet a message, so that a drop is one packet.
        let settings = vec![
            ConfigCmd::Bind.into(),
            ConfigMode::new_packet(PACKET_BYTES).into(),
            ConfigNla::QThresh(1),
        ];
        let request = config_request(NetfilterProtoFamily::IPv4, group(sandbox), settings);
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        net::send(&socket, &bytes, SendFlags::empty())?;
        match receive(&socket)? {
            Some(NetlinkPayload::Error(error)) if error.code.is_some() => bail!(error.to_io()),
            _ => Ok(socket),
        }
    };
    subscribe().with_context(|| {
        format!(
            "cannot listen to the netfilter log group {}; it must be free, and the kernel needs nfnetlink_log",
            group(sandbox)
        )
    })
}

impl Rejections {
    #[expect(unsafe_code, reason = "tokio cannot tell that this owns its descriptor")]
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        let drops = sys::dropped_messages(&socket)?;
        // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
        let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) };
        Ok(Self { socket: socket.map_err(io::Error::from)?, drops })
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
