//! Keeps the host's sockets closed to a sandbox's interfaces, even with nftables flushed.
//!
//! It runs when a packet reaches a socket. That covers what the routing rules cannot: a broadcast
//! to all, and an interface that is too new for the agent to have seen it.

use crate::{Refused, maps, names};
use aya_ebpf::{btf_maps::lpm_trie::Key, programs::SkBuffContext};
use egress_common::VOUCHED_FOR;

const LOOPBACK_INDEX: u32 = 1;

#[inline(always)]
pub fn check(ctx: &SkBuffContext) -> Result<(), Refused> {
    // SAFETY: the kernel passes a valid context.
    let packet = unsafe { &*ctx.skb.skb };
    if packet.mark & VOUCHED_FOR != 0 || packet.ifindex == LOOPBACK_INDEX {
        return Ok(());
    }
    match names::interface_of(ctx.skb.skb) {
        Some(name) if maps::PATTERNS.get(&Key::new(128, name)).is_some() => Err(Refused),
        _ => Ok(()),
    }
}
