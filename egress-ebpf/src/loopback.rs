//! Tells a worker's own loopback servers from the host's and from other sandboxes'.

use crate::maps;
use aya_ebpf::{
    EbpfContext,
    bindings::BPF_F_CURRENT_NETNS,
    helpers::generated::{bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release},
};
use core::ptr;
use egress_common::{Endpoint, Ip, Ipv4, Protocol, Role, Sandbox};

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
    // The caller knows `to` for loopback, which the unspecified address stands for.
    match to.ip.ipv4() {
        Some(ip) => {
            let destination = if ip.word() == 0 { Ipv4([127, 0, 0, 1]) } else { ip };
            look_up(
                ctx,
                sandbox,
                protocol,
                Tuple { source: Ipv4::from_word(from.ip.0[3]), destination, ports },
            )
        }
        None => look_up(
            ctx,
            sandbox,
            protocol,
            Tuple { source: from.ip, destination: Ip([0, 0, 0, 1u32.to_be()]), ports },
        ),
    }
}

#[inline(always)]
fn look_up<Address>(
    ctx: &impl EbpfContext,
    sandbox: &Sandbox,
    protocol: Protocol,
    mut tuple: Tuple<Address>,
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
        let is_own = maps::note(socket).is_some_and(|note| note.sandbox == sandbox.id);
        bpf_sk_release(socket.cast());
        !is_own
    }
}
