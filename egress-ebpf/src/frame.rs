//! Reads and rewrites the Ethernet frames that a tc program sees.

use crate::Refused;
use aya_ebpf::{
    bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR},
    programs::TcContext,
};
use egress_common::{HardwareAddress, Ip, Ipv4, Protocol};

pub const ETH_P_IP: u16 = 0x0800;
pub const ETH_P_ARP: u16 = 0x0806;
pub const ETH_P_IPV6: u16 = 0x86dd;

const NETWORK: usize = 14;
const TRANSPORT: usize = NETWORK + 20;
const PACKET_HOST: u32 = 0;
const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const ACK: u8 = 0x10;
const ICMP_UNREACHABLE: u8 = 3;
const ICMPV6: u8 = 58;
/// For Ethernet and IPv4, with the operation.
const ARP_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
const ARP_REPLY: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 2];

#[repr(C)]
pub struct Ipv4Header {
    pub version_and_length: u8,
    _before_fragment: [u8; 5],
    fragment: [u8; 2],
    _time_to_live: u8,
    pub protocol: u8,
    _checksum: [u8; 2],
    pub source: Ipv4,
    pub destination: Ipv4,
}

#[repr(C)]
pub struct Arp {
    kind: [u8; 8],
    sender: HardwareAddress,
    sender_address: [u8; 4],
    target: HardwareAddress,
    target_address: [u8; 4],
}

#[derive(Clone, Copy)]
pub struct Socket {
    pub address: Ipv4,
    pub port: u16,
}

/// A whole IPv4 packet with no options.
pub struct Packet {
    pub protocol: Protocol,
    pub from: Socket,
    pub to: Socket,
    /// It is a TCP segment that asks for a connection.
    pub is_syn: bool,
    /// It is one that ends a connection.
    pub is_last: bool,
}

/// `None` for a frame with a VLAN tag, which leads to another link.
#[inline(always)]
pub fn kind(ctx: &TcContext) -> Option<u16> {
    // SAFETY: the kernel passes a valid context.
    let frame = unsafe { &*ctx.skb.skb };
    (frame.vlan_present == 0).then_some(u16::from_be(frame.protocol as u16))
}

#[inline(always)]
pub fn sender(ctx: &TcContext) -> Result<HardwareAddress, Refused> {
    ctx.load(size_of::<HardwareAddress>()).or(Err(Refused))
}

#[inline(always)]
pub fn address(ctx: &TcContext, from: HardwareAddress, to: HardwareAddress) -> Result<(), Refused> {
    ctx.store(0, &[to, from], 0).or(Err(Refused))
}

/// Has whoever gets the frame take it for its own, whatever it was addressed to when it came in.
#[inline(always)]
pub fn claim(ctx: &TcContext) -> Result<(), Refused> {
    ctx.change_type(PACKET_HOST).or(Err(Refused))
}

#[inline(always)]
pub fn is_unreachable_error(ctx: &TcContext, packet: &Packet) -> bool {
    packet.protocol == Protocol::Icmp && ctx.load::<u8>(TRANSPORT) == Ok(ICMP_UNREACHABLE)
}

/// The protocol and the destination of an IPv6 packet, unless it is the link's own housekeeping.
#[inline(always)]
pub fn ipv6_destination(ctx: &TcContext) -> Option<(Protocol, Ip, u16)> {
    let (next_header, ip): (u8, Ip) = (ctx.load(NETWORK + 6).ok()?, ctx.load(NETWORK + 24).ok()?);
    let protocol = Protocol::from_number(next_header.into());
    let port = match protocol {
        Protocol::Tcp | Protocol::Udp => u16::from_be(ctx.load(NETWORK + 42).ok()?),
        _ => 0,
    };
    let is_multicast = ip.0[0].to_ne_bytes()[0] == 0xff;
    (next_header != ICMPV6 && !is_multicast).then_some((protocol, ip, port))
}

impl Packet {
    /// Options can route a packet elsewhere, and a fragment can hide its ports, so both are refused.
    #[inline(always)]
    pub fn read(ctx: &TcContext) -> Result<Self, Refused> {
        let header: Ipv4Header = ctx.load(NETWORK).or(Err(Refused))?;
        if header.version_and_length != 0x45 || u16::from_be_bytes(header.fragment) & 0x3fff != 0 {
            return Err(Refused);
        }
        let protocol = Protocol::from_number(header.protocol.into());
        let [source_port, port]: [u16; 2] = match protocol {
            Protocol::Tcp | Protocol::Udp => ctx.load(TRANSPORT).or(Err(Refused))?,
            _ => [0, 0],
        };
        let flags: u8 =
            if protocol == Protocol::Tcp { ctx.load(TRANSPORT + 13).or(Err(Refused))? } else { 0 };
        Ok(Self {
            protocol,
            from: Socket { address: header.source, port: u16::from_be(source_port) },
            to: Socket { address: header.destination, port: u16::from_be(port) },
            is_syn: flags & (SYN | ACK) == SYN,
            is_last: flags & (FIN | RST) != 0,
        })
    }

    /// Only for TCP and UDP.
    #[inline(always)]
    pub fn rewrite(&self, ctx: &TcContext, from: Socket, to: Socket) -> Result<(), Refused> {
        let (checksum, flags) = match self.protocol {
            Protocol::Tcp => (TRANSPORT + 16, 0),
            Protocol::Udp => (TRANSPORT + 6, u64::from(BPF_F_MARK_MANGLED_0)),
            _ => return Err(Refused),
        };
        replace(ctx, (checksum, flags), 0, self.from, from)
            .and_then(|()| replace(ctx, (checksum, flags), 1, self.to, to))
            .or(Err(Refused))
    }
}

/// `side` is 0 for the source and 1 for the destination.
#[inline(always)]
fn replace(
    ctx: &TcContext,
    (checksum, flags): (usize, u64),
    side: usize,
    old: Socket,
    new: Socket,
) -> Result<(), i64> {
    let (old_address, new_address) = (old.address.word().into(), new.address.word().into());
    ctx.l4_csum_replace(
        checksum,
        old_address,
        new_address,
        flags | u64::from(BPF_F_PSEUDO_HDR) | 4,
    )?;
    ctx.l4_csum_replace(checksum, old.port.to_be().into(), new.port.to_be().into(), flags | 2)?;
    ctx.l3_csum_replace(NETWORK + 10, old_address, new_address, 4)?;
    ctx.store(NETWORK + 12 + 4 * side, &new.address, 0)?;
    ctx.store(TRANSPORT + 2 * side, &new.port.to_be(), 0)
}

impl Arp {
    /// `None` for anything but a request.
    #[inline(always)]
    pub fn request(ctx: &TcContext) -> Option<Self> {
        let [sender, target] = [NETWORK + 8, NETWORK + 18];
        let arp = Self {
            kind: ctx.load(NETWORK).ok()?,
            sender: ctx.load(sender).ok()?,
            sender_address: ctx.load(sender + 6).ok()?,
            target: [0; 6],
            target_address: ctx.load(target + 6).ok()?,
        };
        (u64::from_ne_bytes(arp.kind) == u64::from_ne_bytes(ARP_REQUEST)).then_some(arp)
    }

    #[inline(always)]
    pub fn asks_for(&self, address: Ipv4) -> bool {
        Ipv4(self.target_address) == address
    }

    /// Turns the frame into the reply that the address is at `owner`.
    #[inline(always)]
    pub fn answer(&self, ctx: &TcContext, owner: HardwareAddress) -> Result<(), Refused> {
        let reply = Self {
            kind: ARP_REPLY,
            sender: owner,
            sender_address: self.target_address,
            target: self.sender,
            target_address: self.sender_address,
        };
        ctx.store(NETWORK, &reply, 0).or(Err(Refused))?;
        address(ctx, owner, self.sender)
    }
}
