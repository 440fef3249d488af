//! The programs on the host's end of a container's veth. They need Linux 6.6.
//!
//! Nothing of the container's reaches the host's network but TCP to a listed service, and its side
//! of a connection that came from outside. All else goes to the hub or nowhere.

use crate::{
    Refused,
    frame::{self, Arp, ETH_P_ARP, ETH_P_IP, ETH_P_IPV6, Packet, Socket},
    maps::{self, Maps},
    names,
};
use aya_ebpf::{
    bindings::BPF_F_INGRESS,
    helpers::generated::{bpf_redirect, bpf_redirect_peer, bpf_skb_cgroup_id},
    programs::TcContext,
};
use egress_common::{
    Captured, ClientKey, Endpoint, HUB_INDEX, HardwareAddress, HubService, Ip, Ipv4, Opening,
    Process, Protocol, Reason, Role, Sandbox, Verdict, decide, hub_address, port_at_hub_address,
    sandbox_at_hub_port,
};

/// From the kernel's `enum tcx_action_base`.
const NEXT: i32 = -1;
pub const DROP: i32 = 2;

/// Marks an ARP reply of our own. A mark does not cross a veth, so no container can set it.
const OWN_REPLY: u32 = 0x6567_7273;

/// A connection that was made to a container.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Inbound {
    interface: u32,
    client: Ipv4,
    client_port: u16,
    port: u16,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Client {
    hardware_address: HardwareAddress,
    /// Not zero if it is the host itself, such as a kubelet with its probes.
    is_host: u8,
    /// Not zero once either side has ended the connection.
    is_closing: u8,
}

#[inline(always)]
pub fn from_container(ctx: &TcContext) -> Result<i32, Refused> {
    let container = container_at(ctx)?;
    let sandbox = &Sandbox::new(container.sandbox, Role::Alone, 0, container.address);
    match frame::kind(ctx) {
        Some(ETH_P_IP) => steer(ctx, container, sandbox),
        // SAFETY: the kernel passes a valid context.
        Some(ETH_P_ARP) if unsafe { (*ctx.skb.skb).mark } == OWN_REPLY => {
            ctx.set_mark(0);
            Ok(NEXT)
        }
        // Its neighbours would hear a request, so each is answered here.
        Some(ETH_P_ARP) => {
            let request = Arp::request(ctx).filter(|arp| !arp.asks_for(container.address));
            request.ok_or(Refused)?.answer(ctx, container.router)?;
            // SAFETY: the helper takes only numbers.
            Ok(unsafe { bpf_redirect(container.interface, 0) } as i32)
        }
        Some(ETH_P_IPV6) => {
            let (protocol, ip, port) = frame::ipv6_destination(ctx).ok_or(Refused)?;
            let to = Endpoint { ip, port: port.into() };
            Err(maps::refuse(sandbox, protocol, to, sender(ctx), Reason::Ipv6))
        }
        _ => Err(Refused),
    }
}

#[inline(always)]
pub fn to_container(ctx: &TcContext) -> Result<i32, Refused> {
    let container = container_at(ctx)?;
    match frame::kind(ctx) {
        Some(ETH_P_IP) => admit(ctx, container).map(|()| NEXT),
        Some(ETH_P_ARP) => {
            let Some(request) = Arp::request(ctx) else { return Ok(NEXT) };
            if !request.asks_for(container.address) {
                return Err(Refused);
            }
            request.answer(ctx, container.hardware_address)?;
            ctx.set_mark(OWN_REPLY);
            // SAFETY: the helper takes only numbers.
            Ok(unsafe { bpf_redirect(container.interface, BPF_F_INGRESS.into()) } as i32)
        }
        _ => Err(Refused),
    }
}

#[inline(always)]
pub fn from_hub(ctx: &TcContext) -> Result<i32, Refused> {
    if frame::kind(ctx) != Some(ETH_P_IP) {
        return Err(Refused);
    }
    let packet = Packet::read(ctx)?;
    let container = maps::captured(&maps::BY_SANDBOX, sandbox_at_hub_port(packet.from.port))?;
    let server =
        Socket { address: packet.to.address, port: port_at_hub_address(packet.from.address) };
    packet.rewrite(ctx, server, Socket { address: container.address, ..packet.to })?;
    frame::address(ctx, container.router, container.hardware_address)?;
    deliver(ctx, container.interface)
}

#[inline(always)]
fn steer(ctx: &TcContext, container: &Captured, sandbox: &Sandbox) -> Result<i32, Refused> {
    let packet = Packet::read(ctx)?;
    if packet.from.address != container.address {
        return Err(Refused);
    }
    if let Some(next_hop) = way_round(container, &packet) {
        // With a packet socket it could address the frame to any neighbour.
        return frame::address(ctx, container.hardware_address, next_hop).map(|()| NEXT);
    }
    let to = Endpoint { ip: Ip::mapped(packet.to.address), port: packet.to.port.into() };
    let opens_flow = packet.is_syn || packet.protocol != Protocol::Tcp;
    let process = if opens_flow { sender(ctx) } else { Process::default() };
    let service = match decide(sandbox, packet.protocol, &to, &Maps) {
        Verdict::Proxy => HubService::Proxy,
        Verdict::Dns => HubService::Dns,
        Verdict::Local | Verdict::HostPort => return Err(Refused),
        Verdict::Refuse(reason) => {
            if opens_flow {
                maps::refuse(sandbox, packet.protocol, to, process, reason);
            }
            if packet.protocol != Protocol::Tcp {
                return Err(Refused);
            }
            HubService::Closed
        }
    };
    let client = Socket { address: packet.to.address, ..packet.from };
    if opens_flow {
        let key =
            ClientKey { sandbox: sandbox.id, address: client.address, port: client.port.into() };
        // Without it the flow is served all the same.
        let _ = maps::ASKERS.insert(key, process, 0);
    }
    let listener = Socket { address: hub_address(packet.to.port), port: service.port(sandbox.id) };
    packet.rewrite(ctx, client, listener)?;
    deliver(ctx, HUB_INDEX)
}

/// Returns the next hop of a packet that is left to the host's own network.
#[inline(always)]
fn way_round(container: &Captured, packet: &Packet) -> Option<HardwareAddress> {
    if packet.protocol != Protocol::Tcp {
        return None;
    }
    if is_service(container, packet.to) {
        return Some(container.router);
    }
    let connection = inbound(container, packet.to, packet.from.port);
    let client = client_of(container, connection).filter(|_| !packet.is_syn)?;
    if packet.is_last {
        note_end(connection, client);
    }
    Some(client.hardware_address)
}

#[inline(always)]
fn admit(ctx: &TcContext, container: &Captured) -> Result<(), Refused> {
    let packet = Packet::read(ctx)?;
    // Path MTU discovery needs these.
    if frame::is_unreachable_error(ctx, &packet) {
        return Ok(());
    }
    if packet.protocol != Protocol::Tcp || packet.to.address != container.address {
        return Err(Refused);
    }
    let connection = inbound(container, packet.from, packet.to.port);
    if !packet.is_syn {
        if is_service(container, packet.from) {
            return Ok(());
        }
        let client = client_of(container, connection).ok_or(Refused)?;
        if packet.is_last {
            note_end(connection, client);
        } else if client.is_closing == 0 && maps::INBOUND.get_ptr(connection).is_none() {
            let _ = maps::INBOUND.insert(connection, client, 0);
        }
        return Ok(());
    }
    // SAFETY: the kernel passes a valid context.
    let is_host = unsafe { (*ctx.skb.skb).ingress_ifindex } == 0;
    if !is_host && !is_listed_port(container, packet.to.port) {
        return Err(Refused);
    }
    let client =
        Client { hardware_address: frame::sender(ctx)?, is_host: is_host.into(), is_closing: 0 };
    let _ = maps::INBOUND.remove(connection);
    maps::TRANSIENT.insert(connection, client, 0).or(Err(Refused))
}

/// Who has made this connection, unless its port has been closed since.
#[inline(always)]
fn client_of(container: &Captured, connection: Inbound) -> Option<Client> {
    // SAFETY: the value is copied at once.
    let client =
        *unsafe { maps::INBOUND.get(connection).or_else(|| maps::TRANSIENT.get(connection)) }?;
    (client.is_host != 0 || is_listed_port(container, connection.port)).then_some(client)
}

#[inline(always)]
fn note_end(connection: Inbound, client: Client) {
    if maps::TRANSIENT.insert(connection, Client { is_closing: 1, ..client }, 0).is_ok() {
        let _ = maps::INBOUND.remove(connection);
    }
}

#[inline(always)]
fn inbound(container: &Captured, peer: Socket, port: u16) -> Inbound {
    Inbound { interface: container.interface, client: peer.address, client_port: peer.port, port }
}

#[inline(always)]
fn is_service(container: &Captured, peer: Socket) -> bool {
    peer.address.word() != 0 && is_open(container, peer.address.0, peer.port)
}

#[inline(always)]
fn is_listed_port(container: &Captured, port: u16) -> bool {
    is_open(container, [0; 4], port)
}

#[inline(always)]
fn is_open(container: &Captured, address: [u8; 4], port: u16) -> bool {
    let opening = Opening { interface: container.interface, address, port: port.into() };
    maps::OPENINGS.get_ptr(opening).is_some()
}

#[inline(always)]
fn container_at(ctx: &TcContext) -> Result<&'static Captured, Refused> {
    // SAFETY: the kernel passes a valid context.
    maps::captured(&maps::BY_INTERFACE, unsafe { (*ctx.skb.skb).ifindex })
}

/// Hands the packet to the other end of a veth, past everything else on the host.
#[inline(always)]
fn deliver(ctx: &TcContext, interface: u32) -> Result<i32, Refused> {
    frame::claim(ctx)?;
    // SAFETY: the helper takes only numbers.
    Ok(unsafe { bpf_redirect_peer(interface, 0) } as i32)
}

/// A packet keeps its socket across a veth, which tells its cgroup but not its process.
#[inline(always)]
fn sender(ctx: &TcContext) -> Process {
    // SAFETY: the kernel passes a valid context.
    let (cgroup, socket) =
        unsafe { (bpf_skb_cgroup_id(ctx.skb.skb), (*ctx.skb.skb).__bindgen_anon_2.sk) };
    if cgroup != 0 {
        names::note_ancestors(socket);
    }
    Process { cgroup: cgroup as u32, ..Process::default() }
}
