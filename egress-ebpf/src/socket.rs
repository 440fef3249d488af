//! The socket hooks.

use crate::{
    Refused,
    address::{self, Family},
    maps::{self, Maps, Note},
};
use aya_ebpf::{
    bindings::bpf_sock,
    helpers::{bpf_get_current_comm, bpf_get_current_pid_tgid},
    programs::{SockAddrContext, SockContext},
};
use aya_log_ebpf::debug;
use egress_common::{DNS_SLOTS, Endpoint, Ipv4, Process, Protocol, Reason, Verdict, decide};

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
    let sandbox = maps::sandbox()?;
    // SAFETY: the kernel passes a valid context.
    let (kind, number) = unsafe { ((*ctx.sock).type_, (*ctx.sock).protocol) };
    let protocol = if kind == SOCK_RAW { Protocol::Raw } else { Protocol::from_number(number) };
    match protocol {
        Protocol::Tcp | Protocol::Udp => Ok(()),
        // A ping socket's sends pass no socket hook, so this is the one chance to note its owner.
        Protocol::Icmp => note_caller(ctx.sock).map(drop),
        // Go tries this for every listener and then uses TCP. No flow was stopped.
        _ if number == IPPROTO_MPTCP => Err(Refused),
        _ => Err(maps::refuse(sandbox, protocol, Endpoint::default(), caller(), Reason::Protocol)),
    }
}

/// Sends a `connect` or an addressed `sendmsg` to the sandbox's listeners, or refuses it.
#[inline(always)]
pub fn steer(ctx: &SockAddrContext, family: Family, call: Call) -> Result<(), Refused> {
    let sandbox = maps::sandbox()?;
    let to = address::read(ctx, family);
    // A connected dual-stack socket shows each send here, with the address it was redirected to.
    let is_for_listener = to.ip.ipv4().is_some_and(|ip| sandbox.slot_of(ip).is_some());
    if call == Call::Send && is_for_listener && to.port == sandbox.dns_port.into() {
        return Ok(());
    }
    // SAFETY: the kernel passes a valid context.
    let protocol = Protocol::from_number(unsafe { (*ctx.sock_addr).protocol });
    let port = match decide(sandbox, protocol, &to, &Maps) {
        Verdict::Local => return Ok(()),
        Verdict::Dns => sandbox.dns_port,
        Verdict::Proxy => sandbox.proxy_port,
        // Resolvers connect datagram sockets just to sort addresses. The packet hook refuses a send.
        Verdict::Refuse(_) if call == Call::Connect && protocol != Protocol::Tcp => {
            return note_caller(socket(ctx)).map(drop);
        }
        Verdict::Refuse(reason) => {
            return Err(maps::refuse(sandbox, protocol, to, caller(), reason));
        }
    };
    let asked = to.ip.ipv4().ok_or(Refused)?;
    let note = note_caller(socket(ctx))?;
    let slot = if protocol == Protocol::Tcp { 0 } else { slot_for(note, asked) };
    note.asked[slot % DNS_SLOTS] = asked;
    note.asked_port = to.port as u16;
    address::replace(ctx, family, sandbox.listener(slot), port);
    debug!(ctx, "redirected {:i}:{}", u32::from_be_bytes(asked.0), to.port);
    Ok(())
}

/// Undoes a redirect in what `getpeername` or `recvmsg` reports.
#[inline(always)]
pub fn show_asked_address(ctx: &SockAddrContext, family: Family) {
    if let Ok(sandbox) = maps::sandbox()
        && let Some(peer) = address::read(ctx, family).ip.ipv4()
        && let Some(slot) = sandbox.slot_of(peer)
        && let Some(note) = maps::note(socket(ctx))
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
        name: bpf_get_current_comm().unwrap_or_default(),
    }
}
