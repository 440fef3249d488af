//! The programs that confine a sandbox. Those for cgroups use only what Linux 6.1 has.
//!
//! The socket hooks redirect or refuse, so that a client learns its fate at once. The packet hook
//! backs them: whatever they missed, no packet leaves for anywhere but the sandbox itself.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]
#![cfg_attr(target_arch = "bpf", feature(core_intrinsics), expect(internal_features))]

mod address;
mod capture;
mod frame;
mod interface;
mod loopback;
mod maps;
mod names;
mod packet;
mod socket;

use address::Family::{V4, V6};
use aya_ebpf::{
    macros::{cgroup_skb, cgroup_sock, cgroup_sock_addr, classifier},
    programs::{SkBuffContext, SockAddrContext, SockContext, TcContext},
};

/// The call fails with `EPERM`, or the packet is dropped.
struct Refused;

#[inline(always)]
fn action(outcome: Result<(), Refused>) -> i32 {
    match outcome {
        Ok(()) => 1,
        Err(Refused) => 0,
    }
}

#[cgroup_skb(egress)]
fn packet_egress(ctx: SkBuffContext) -> i32 {
    action(packet::check(&ctx))
}

#[cgroup_sock(sock_create)]
fn sock_create(ctx: SockContext) -> i32 {
    action(socket::create(&ctx))
}

#[cgroup_sock_addr(connect4)]
fn connect4(ctx: SockAddrContext) -> i32 {
    action(socket::steer(&ctx, V4, socket::Call::Connect))
}

#[cgroup_sock_addr(connect6)]
fn connect6(ctx: SockAddrContext) -> i32 {
    action(socket::steer(&ctx, V6, socket::Call::Connect))
}

#[cgroup_sock_addr(sendmsg4)]
fn sendmsg4(ctx: SockAddrContext) -> i32 {
    action(socket::steer(&ctx, V4, socket::Call::Send))
}

#[cgroup_sock_addr(sendmsg6)]
fn sendmsg6(ctx: SockAddrContext) -> i32 {
    action(socket::steer(&ctx, V6, socket::Call::Send))
}

#[cgroup_sock_addr(recvmsg4)]
fn recvmsg4(ctx: SockAddrContext) -> i32 {
    socket::show_asked_address(&ctx, V4);
    1
}

#[cgroup_sock_addr(recvmsg6)]
fn recvmsg6(ctx: SockAddrContext) -> i32 {
    socket::show_asked_address(&ctx, V6);
    1
}

#[cgroup_sock_addr(getpeername4)]
fn getpeername4(ctx: SockAddrContext) -> i32 {
    socket::show_asked_address(&ctx, V4);
    1
}

#[cgroup_sock_addr(getpeername6)]
fn getpeername6(ctx: SockAddrContext) -> i32 {
    socket::show_asked_address(&ctx, V6);
    1
}

#[cgroup_sock_addr(bind4)]
fn bind4(ctx: SockAddrContext) -> i32 {
    action(socket::bind(&ctx, V4))
}

#[cgroup_sock_addr(bind6)]
fn bind6(ctx: SockAddrContext) -> i32 {
    action(socket::bind(&ctx, V6))
}

#[cgroup_sock_addr(getsockname4)]
fn getsockname4(ctx: SockAddrContext) -> i32 {
    socket::adopt(&ctx);
    1
}

#[cgroup_sock_addr(getsockname6)]
fn getsockname6(ctx: SockAddrContext) -> i32 {
    socket::adopt(&ctx);
    1
}

#[cgroup_skb(ingress)]
fn host_ingress(ctx: SkBuffContext) -> i32 {
    action(interface::check(&ctx))
}

// The kernel keeps these names, and by them a later agent finds the programs on a link.

#[classifier]
fn egress_from(ctx: TcContext) -> i32 {
    capture::from_container(&ctx).unwrap_or(capture::DROP)
}

#[classifier]
fn egress_to(ctx: TcContext) -> i32 {
    capture::to_container(&ctx).unwrap_or(capture::DROP)
}

#[classifier]
fn egress_hub(ctx: TcContext) -> i32 {
    capture::from_hub(&ctx).unwrap_or(capture::DROP)
}

#[classifier]
fn egress_hold(_: TcContext) -> i32 {
    capture::DROP
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach this loop.
    loop {}
}

/// A host build exists so that workspace-wide commands such as clippy cover this crate too.
#[cfg(not(target_arch = "bpf"))]
fn main() {}
