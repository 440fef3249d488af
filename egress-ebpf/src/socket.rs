//! The socket hooks.

use crate::{
    Refused,
    address::{self, Family},
    loopback,
    maps::{self, Maps},
    names,
};
use aya_ebpf::{
    EbpfContext,
    bindings::bpf_sock,
    helpers::{
        bpf_get_current_comm, bpf_get_current_pid_tgid,
        generated::{bpf_get_current_cgroup_id, bpf_get_netns_cookie},
    },
    programs::{SockAddrContext, SockContext},
};
use egress_common::{
    DNS_PORT, DNS_SLOTS, Endpoint, Ipv4, Note, PORT_RELAY, PROXY_PORT, Process, Protocol, Reason,
    Role, Sandbox, Verdict, decide,
};

const SOCK_RAW: u32 = 3;
const IPPROTO_MPTCP: u32 = 262;

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    Connect,
    Send,
}

/// Admits only the kinds of socket that the other hooks understand.
#[inline(always)]
pub fn create(ctx: &SockContext) -> Result<(), Refused> {
    let Some(sandbox) = maps::sandbox(ctx.sock) else { return Ok(()) };
    if tag(ctx, ctx.sock, sandbox)? {
        return Ok(());
    }
    // Without them, the proxy asks the process itself.
    let _ = names::note_ancestors(ctx.sock);
    // SAFETY: the kernel passes a valid context.
    let (kind, number) = unsafe { ((*ctx.sock).type_, (*ctx.sock).protocol) };
    let protocol = if kind == SOCK_RAW { Protocol::Raw } else { Protocol::from_number(number) };
    match protocol {
        Protocol::Tcp | Protocol::Udp => Ok(()),
        // A ping socket's sends pass no socket hook, so this is the one chance to note its owner.
        Protocol::Icmp => note_caller(ctx.sock).map(drop),
        // The iptables command talks to the kernel through one. The packet hook still sees it.
        Protocol::Raw if sandbox.has_role(Role::Daemon) => Ok(()),
        // Go tries this for every listener and then uses TCP. No flow was stopped.
        _ if number == IPPROTO_MPTCP => Err(Refused),
        _ => Err(maps::refuse(sandbox, protocol, Endpoint::default(), caller(), Reason::Protocol)),
    }
}

/// Sends a `connect` or an addressed `sendmsg` to the sandbox's listeners, or refuses it.
#[inline(always)]
pub fn steer(ctx: &SockAddrContext, family: Family, call: Call) -> Result<(), Refused> {
    let Some(sandbox) = maps::sandbox(socket(ctx)) else { return Ok(()) };
    if is_exempt(ctx) {
        return Ok(());
    }
    let to = address::read(ctx, family);
    // A connected dual-stack socket shows each send here, with the address it was redirected to.
    let is_for_listener = to.ip.ipv4().is_some_and(|ip| sandbox.slot_of(ip).is_some());
    if call == Call::Send && is_for_listener && to.port == DNS_PORT.into() {
        return Ok(());
    }
    // SAFETY: the kernel passes a valid context.
    let protocol = Protocol::from_number(unsafe { (*ctx.sock_addr).protocol });
    let port = match decide(sandbox, protocol, &to, &Maps) {
        Verdict::Local
            if protocol == Protocol::Tcp
                && loopback::is_anothers(ctx, sandbox, protocol, &Endpoint::default(), &to) =>
        {
            return Err(maps::refuse(sandbox, protocol, to, caller(), Reason::Address));
        }
        Verdict::Local => return Ok(()),
        Verdict::Dns => DNS_PORT,
        Verdict::Proxy | Verdict::HostPort => PROXY_PORT,
        // Resolvers connect datagram sockets just to sort addresses. The packet hook refuses a send.
        Verdict::Refuse(_) if call == Call::Connect && protocol != Protocol::Tcp => {
            return note_caller(socket(ctx)).map(drop);
        }
        Verdict::Refuse(reason) => {
            return Err(maps::refuse(sandbox, protocol, to, caller(), reason));
        }
    };
    // The only IPv6 address that comes this far is that of `localhost`.
    let asked =
        to.ip.ipv4().filter(|ip| ip.word() != 0 || port == DNS_PORT).unwrap_or(Ipv4::LOCALHOST);
    let note = note_caller(socket(ctx))?;
    let slot = if protocol == Protocol::Tcp { 0 } else { slot_for(note, asked) };
    note.asked[slot % DNS_SLOTS] = asked;
    note.asked_port = to.port as u16;
    address::replace(ctx, family, sandbox.listener(slot), port);
    Ok(())
}

/// While no proxy runs, a worker must not take its place.
#[inline(always)]
pub fn bind(ctx: &SockAddrContext, family: Family) -> Result<(), Refused> {
    let port = address::read(ctx, family).port as u16;
    let is_reserved = port == PROXY_PORT || port == DNS_PORT;
    if is_reserved && maps::sandbox(socket(ctx)).is_some() && !is_exempt(ctx) {
        return Err(Refused);
    }
    Ok(())
}

/// Tags a socket that is older than the programs. The supervisor calls `getsockname` to have that
/// done, and learns from a tag that stays missing that the socket belongs to another cgroup.
#[inline(always)]
pub fn adopt(ctx: &SockAddrContext) {
    if let Some(sandbox) = maps::sandbox(socket(ctx))
        && maps::note(socket(ctx)).is_none()
    {
        // Without a tag it is treated as strictly as can be.
        let _ = tag(ctx, socket(ctx), sandbox);
    }
}

/// Notes whose the socket is, and returns whether it is exempt.
///
/// A nested namespace, such as a container's, has a loopback of its own and none of our listeners.
/// What leaves it is caught further on, at the process that relays it or at the host's end of its veth.
#[inline(always)]
fn tag(ctx: &impl EbpfContext, socket: *mut bpf_sock, sandbox: &Sandbox) -> Result<bool, Refused> {
    // SAFETY: the kernel passes a valid context.
    let is_nested = unsafe { bpf_get_netns_cookie(ctx.as_ptr()) } != sandbox.namespace;
    if sandbox.has_role(Role::Alone) && !is_nested {
        return Ok(false);
    }
    let note = note_caller(socket)?;
    const RELAY: u128 = {
        let mut name = [0; 16];
        name.split_at_mut(PORT_RELAY.len()).0.copy_from_slice(PORT_RELAY.as_bytes());
        u128::from_ne_bytes(name)
    };
    let is_port_relay =
        sandbox.has_role(Role::Daemon) && u128::from_ne_bytes(note.process.name) == RELAY;
    (note.sandbox, note.exempt) = (sandbox.id, (is_nested || is_port_relay).into());
    Ok(is_nested || is_port_relay)
}

#[inline(always)]
fn is_exempt(ctx: &SockAddrContext) -> bool {
    maps::note(socket(ctx)).is_some_and(|note| note.exempt != 0)
}

/// Undoes a redirect in what `getpeername` or `recvmsg` reports.
#[inline(always)]
pub fn show_asked_address(ctx: &SockAddrContext, family: Family) {
    if let Some(sandbox) = maps::sandbox(socket(ctx))
        && let Some(peer) = address::read(ctx, family).ip.ipv4()
        && let Some(slot) = sandbox.slot_of(peer)
        && let Some(note) = maps::note(socket(ctx))
        && note.asked_port != 0
    {
        address::replace(ctx, family, note.asked[slot], note.asked_port);
    }
}

/// The slot that this socket already uses for `resolver`, or else the one taken longest ago.
#[inline(always)]
fn slot_for(note: &mut Note, resolver: Ipv4) -> usize {
    (note.asked.iter().position(|asked| *asked == resolver)).unwrap_or_else(|| {
        let slot = note.next_slot;
        note.next_slot = slot.wrapping_add(1);
        slot.into()
    })
}

#[inline(always)]
fn socket(ctx: &SockAddrContext) -> *mut bpf_sock {
    // SAFETY: the kernel passes a valid context, and this union has no other member.
    unsafe { (*ctx.sock_addr).__bindgen_anon_1.sk }
}

#[inline(always)]
fn note_caller(socket: *mut bpf_sock) -> Result<&'static mut Note, Refused> {
    let note = maps::note_or_new(socket).ok_or(Refused)?;
    note.process = caller();
    Ok(note)
}

#[inline(always)]
fn caller() -> Process {
    Process {
        pid: (bpf_get_current_pid_tgid() >> 32) as u32,
        // SAFETY: it takes no argument.
        cgroup: unsafe { bpf_get_current_cgroup_id() } as u32,
        name: bpf_get_current_comm().unwrap_or_default(),
    }
}
