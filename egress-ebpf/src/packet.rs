//! The packet hook, which sees every packet that a socket of the sandbox sends.

use crate::{
    Refused,
    frame::{ETH_P_IP, ETH_P_IPV6, Ipv4Header},
    loopback,
    maps::{self, Maps},
};
use aya_ebpf::{bindings::BPF_TCP_SYN_SENT, programs::SkBuffContext};
use aya_log_ebpf::debug;
use egress_common::{
    ClientKey, DNS_PORT, Endpoint, Ip, Ipv4, Note, Origin, PROXY_PORT, Process, Protocol, Reason,
    Sandbox, Verdict, decide,
};

#[repr(C)]
struct Ipv6Header {
    _before_next_header: [u8; 6],
    next_header: u8,
    _hop_limit: u8,
    source: Ip,
    destination: Ip,
}

struct Packet {
    protocol: Protocol,
    from: Endpoint,
    to: Endpoint,
}

#[inline(always)]
pub fn check(ctx: &SkBuffContext) -> Result<(), Refused> {
    // SAFETY: the kernel passes a valid context, whose socket is null or valid.
    let socket = unsafe { (*ctx.skb.skb).__bindgen_anon_2.sk.as_mut() }.ok_or(Refused)?;
    let Some(sandbox) = maps::sandbox(socket) else { return Ok(()) };
    let note = maps::note(socket);
    if note.as_ref().is_some_and(|note| note.exempt != 0) {
        return Ok(());
    }
    let packet = parse(ctx)?;
    let is_syn = packet.protocol == Protocol::Tcp && socket.state == BPF_TCP_SYN_SENT;
    let opens_flow = is_syn || packet.protocol == Protocol::Udp;
    if packet.to.ip.ipv4().is_some_and(|ip| sandbox.slot_of(ip).is_some()) {
        // A server of the host's that listens on every address is at this one too.
        return match packet.to.port as u16 {
            PROXY_PORT if is_syn => {
                publish_origin(ctx, sandbox, note.ok_or(Refused)?, &packet.from)
            }
            PROXY_PORT
                if packet.protocol == Protocol::Tcp
                    && let Some(note) = note =>
            {
                if note.is_handed_over == 0 {
                    let is_done = loopback::hand_over(ctx, &packet.from, &packet.to, origin(note));
                    note.is_handed_over = is_done.into();
                }
                Ok(())
            }
            DNS_PORT if opens_flow && let Some(note) = note => {
                // Without it the query is answered all the same.
                let _ = maps::ASKERS.insert(client(sandbox, &packet.from), note.process, 0);
                Ok(())
            }
            PROXY_PORT | DNS_PORT => Ok(()),
            _ => Err(Refused),
        };
    }
    let reason = match decide(sandbox, packet.protocol, &packet.to, &Maps) {
        // A connection to a port of the host's has been redirected. This is a client's port with the same number.
        Verdict::Local | Verdict::HostPort
            if opens_flow
                && loopback::is_anothers(
                    ctx,
                    sandbox,
                    packet.protocol,
                    &packet.from,
                    &packet.to,
                ) =>
        {
            Reason::Address
        }
        Verdict::Local | Verdict::HostPort => return Ok(()),
        Verdict::Refuse(reason) => reason,
        Verdict::Dns | Verdict::Proxy => {
            debug!(ctx, "a packet to port {} passed no socket hook", packet.to.port);
            Reason::Protocol
        }
    };
    let process = note.map_or(Process::default(), |note| note.process);
    Err(maps::refuse(sandbox, packet.protocol, packet.to, process, reason))
}

/// A SYN is the first moment at which the source port is known, and the proxy has yet to accept.
#[inline(always)]
fn publish_origin(
    ctx: &SkBuffContext,
    sandbox: &Sandbox,
    note: &mut Note,
    from: &Endpoint,
) -> Result<(), Refused> {
    debug!(ctx, "redirected {:i}:{}", u32::from_be_bytes(note.asked[0].0), note.asked_port);
    // A socket can be connected again.
    note.is_handed_over = 0;
    maps::ORIGINS.insert(client(sandbox, from), origin(note), 0).or(Err(Refused))
}

#[inline(always)]
fn origin(note: &Note) -> Origin {
    let destination = Endpoint { ip: Ip::mapped(note.asked[0]), port: note.asked_port.into() };
    Origin { destination, process: note.process }
}

#[inline(always)]
fn client(sandbox: &Sandbox, from: &Endpoint) -> ClientKey {
    ClientKey { sandbox: sandbox.id, address: Ipv4::from_word(from.ip.0[3]), port: from.port }
}

#[inline(always)]
fn parse(ctx: &SkBuffContext) -> Result<Packet, Refused> {
    let (number, source, ip, header_length) = match u16::from_be(ctx.skb.protocol() as u16) {
        ETH_P_IP => {
            let header: Ipv4Header = ctx.load(0).or(Err(Refused))?;
            let length = usize::from(header.version_and_length & 0x0f) * 4;
            (header.protocol, Ip::mapped(header.source), Ip::mapped(header.destination), length)
        }
        ETH_P_IPV6 => {
            let header: Ipv6Header = ctx.load(0).or(Err(Refused))?;
            // In a real IPv6 packet, a mapped address must not pass for the IPv4 one.
            if header.destination.ipv4().is_some() {
                return Err(Refused);
            }
            (header.next_header, header.source, header.destination, size_of::<Ipv6Header>())
        }
        _ => return Err(Refused),
    };
    let protocol = Protocol::from_number(number.into());
    let [source_port, port] = match protocol {
        Protocol::Tcp | Protocol::Udp => ctx.load::<[u16; 2]>(header_length).or(Err(Refused))?,
        _ => [0, 0],
    }
    .map(|port| u32::from(u16::from_be(port)));
    Ok(Packet {
        protocol,
        from: Endpoint { ip: source, port: source_port },
        to: Endpoint { ip, port },
    })
}
