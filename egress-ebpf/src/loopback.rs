//! Finds the socket at the other end of a flow on loopback.

use crate::maps;
use aya_ebpf::{
    EbpfContext,
    bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_LISTEN, bpf_sock},
    helpers::generated::{bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release},
};
use core::ptr;
use egress_common::{Endpoint, Ip, Ipv4, Origin, Protocol, Role, Sandbox};

/// The kernel's `bpf_sock_tuple`, for either family.
#[repr(C)]
struct Tuple<Address> {
    source: Address,
    destination: Address,
    ports: [u16; 2],
}

/// Whether a socket that is not the sandbox's would get this flow. If none would, the kernel refuses it.
#[inline(always)]
pub fn is_anothers(
    ctx: &impl EbpfContext,
    sandbox: &Sandbox,
    protocol: Protocol,
    from: &Endpoint,
    to: &Endpoint,
) -> bool {
    if sandbox.has_role(Role::Alone) {
        return false;
    }
    let ports = [(from.port as u16).to_be(), (to.port as u16).to_be()];
    let is_anothers = |socket| maps::note(socket).is_none_or(|note| note.sandbox != sandbox.id);
    // The caller knows `to` for loopback, which the unspecified address stands for.
    match to.ip.ipv4() {
        Some(ip) => {
            let destination = if ip.word() == 0 { Ipv4::LOCALHOST } else { ip };
            let source = Ipv4::from_word(from.ip.0[3]);
            look_up(ctx, protocol, Tuple { source, destination, ports }, is_anothers)
        }
        None => {
            let destination = Ip([0, 0, 0, 1u32.to_be()]);
            look_up(ctx, protocol, Tuple { source: from.ip, destination, ports }, is_anothers)
        }
    }
}

/// Stores `origin` on the proxy's end of a connection. False while the handshake has not made one.
#[inline(always)]
pub fn hand_over(ctx: &impl EbpfContext, from: &Endpoint, to: &Endpoint, origin: Origin) -> bool {
    let tuple = Tuple {
        source: Ipv4::from_word(from.ip.0[3]),
        destination: Ipv4::from_word(to.ip.0[3]),
        ports: [(from.port as u16).to_be(), (to.port as u16).to_be()],
    };
    look_up(ctx, Protocol::Tcp, tuple, |socket| {
        // SAFETY: the socket is valid until it is released.
        let is_connected = unsafe { (*socket).state } != BPF_TCP_LISTEN;
        is_connected && maps::ACCEPTED.get_or_new(socket).map(|stored| *stored = origin).is_some()
    })
}

/// What `test` says of the socket that would get this flow, or false if none would.
#[inline(always)]
fn look_up<Address>(
    ctx: &impl EbpfContext,
    protocol: Protocol,
    mut tuple: Tuple<Address>,
    test: impl FnOnce(*mut bpf_sock) -> bool,
) -> bool {
    let (size, here) = (size_of_val(&tuple) as u32, BPF_F_CURRENT_NETNS as u64);
    let tuple = ptr::from_mut(&mut tuple).cast();
    // SAFETY: the tuple has the size given, and a socket that is found is released.
    unsafe {
        let socket = match protocol {
            Protocol::Tcp => bpf_sk_lookup_tcp(ctx.as_ptr(), tuple, size, here, 0),
            Protocol::Udp => bpf_sk_lookup_udp(ctx.as_ptr(), tuple, size, here, 0),
            _ => return false,
        };
        if socket.is_null() {
            return false;
        }
        let outcome = test(socket);
        bpf_sk_release(socket.cast());
        outcome
    }
}
