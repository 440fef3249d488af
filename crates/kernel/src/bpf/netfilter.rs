//! Drops what comes in at a sandbox's interface and is not vouched for, before the host can answer it.
//!
//! Unlike a routing rule, it can match the start of a name, and unlike a table, no flush removes it.
//! It needs Linux 6.4.

use super::{
    assembly::{self, Code, KEPT},
    btf::{self, Btf},
};
use anyhow::Result;
use egress_common::{InterfaceName, VOUCHED_FOR};
use std::{
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
};

/// From the kernel's `linux/bpf.h`.
const PROGRAM_TYPE: u32 = 32;
const ATTACH_TYPE: u32 = 45;
/// Just behind the chain that vouches. No two programs can share one, and the last agent's is still there.
const PRIORITIES: Range<i32> = -89..-80;

/// `patterns` is the map of the starts of the guarded interfaces' names.
pub fn guard(patterns: impl AsFd) -> Result<Vec<OwnedFd>> {
    let bytes = btf::read()?;
    let (btf, [packet, found, _]) = (Btf::new(&bytes)?, KEPT);
    let name_bytes = size_of::<InterfaceName>() as u32;
    let mut code = Code::default();
    code.take(packet, btf.field("bpf_nf_ctx", "skb")?);
    code.read(found, packet, btf.field("sk_buff", "mark")?, 4);
    code.pass_if_any(found, VOUCHED_FOR);
    code.read(found, packet, btf.field("sk_buff", "dev")?, 8);
    code.set_key(0, 8 * name_bytes);
    code.read_key(4, found, btf.field("net_device", "name")?, name_bytes);
    let pattern = code.look_up(patterns);
    code.pass_if_zero(pattern);
    let program = code.load(PROGRAM_TYPE, ATTACH_TYPE, 0)?;
    let attach = |family: libc::c_int| {
        let at = |priority: i32| {
            let details = [family, libc::NF_INET_PRE_ROUTING, priority, 0].map(|word| word as u32);
            assembly::link(&program, ATTACH_TYPE, details)
        };
        let is_taken = |link: &io::Result<OwnedFd>| {
            link.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
        };
        PRIORITIES.map(at).find(|link| !is_taken(link)).unwrap_or_else(|| at(PRIORITIES.end))
    };
    Ok([libc::NFPROTO_IPV4, libc::NFPROTO_IPV6]
        .into_iter()
        .map(attach)
        .collect::<Result<_, _>>()?)
}
