//! The address of a socket call, the same for both families.
//!
//! Every access is volatile: the verifier accepts only word-sized accesses at fixed offsets of the
//! context, and the optimiser would otherwise merge them.

use aya_ebpf::programs::SockAddrContext;
use egress_common::{Endpoint, Ip, Ipv4};

#[derive(Clone, Copy)]
pub enum Family {
    V4,
    V6,
}

#[inline(always)]
pub fn read(ctx: &SockAddrContext, family: Family) -> Endpoint {
    let call = ctx.sock_addr;
    // SAFETY: the kernel passes a valid context, and each hook names its own family.
    unsafe {
        let word = |index: usize| (&raw const (*call).user_ip6[index]).read_volatile();
        let ip = match family {
            Family::V4 => {
                Ip::mapped(Ipv4::from_word((&raw const (*call).user_ip4).read_volatile()))
            }
            Family::V6 => Ip([word(0), word(1), word(2), word(3)]),
        };
        let port = u16::from_be((&raw const (*call).user_port).read_volatile() as u16);
        Endpoint { ip, port: port.into() }
    }
}

/// Replaces an IPv4 address, or `::1`, by another. On an IPv6 socket that one is in mapped form.
#[inline(always)]
pub fn replace(ctx: &SockAddrContext, family: Family, ip: Ipv4, port: u16) {
    let call = ctx.sock_addr;
    // SAFETY: as in `read`.
    unsafe {
        match family {
            Family::V4 => (&raw mut (*call).user_ip4).write_volatile(ip.word()),
            Family::V6 => {
                (&raw mut (*call).user_ip6[2]).write_volatile(Ip::mapped(ip).0[2]);
                (&raw mut (*call).user_ip6[3]).write_volatile(ip.word());
            }
        }
        (&raw mut (*call).user_port).write_volatile(port.to_be().into());
    }
}
