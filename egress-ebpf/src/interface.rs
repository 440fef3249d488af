//! Keeps the host's ports closed to a sandbox's interfaces, even with nftables flushed.
//!
//! It runs when the kernel looks for the socket that a new flow belongs to, which is after NAT.

use crate::{Refused, maps};
use aya_ebpf::programs::SkLookupContext;
use egress_common::{DNS_PORT, PROXY_PORT, gateway};

const AF_INET: u32 = 2;

#[inline(always)]
pub fn check(ctx: &SkLookupContext) -> Result<(), Refused> {
    // SAFETY: the kernel passes a valid context.
    let flow = unsafe { &*ctx.lookup };
    let Some(sandbox) = maps::INTERFACES.get_ptr(flow.ingress_ifindex) else { return Ok(()) };
    // SAFETY: a map's value stays readable for the whole run of a program.
    let gateway = gateway(unsafe { *sandbox });
    let is_listener = flow.local_port == PROXY_PORT.into() || flow.local_port == DNS_PORT.into();
    // The host's flows to its own address on an interface count as coming in there. From outside,
    // a packet with such a source is dropped before it gets here.
    let is_hosts_own = flow.remote_ip4 == flow.local_ip4;
    if flow.family == AF_INET && (is_hosts_own || flow.local_ip4 == gateway.word() && is_listener) {
        Ok(())
    } else {
        Err(Refused)
    }
}
