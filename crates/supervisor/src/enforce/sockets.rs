//! The sockets that a cgroup's processes hold, some of which are older than the programs.

use anyhow::Result;
use egress_common::{PORT_RELAY, Role};
use egress_kernel::{Cgroup, Programs};
use egress_sys as sys;
use rustix::{
    net::{self, AddressFamily, Shutdown, SocketType, sockopt},
    process::{self, Pid, PidfdFlags, PidfdGetfdFlags},
};
use std::{
    collections::HashSet,
    fs,
    net::SocketAddr,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

/// Has the programs tag each socket as the sandbox's own. With `cut`, it also resets each TCP
/// connection of the host's network whose other end is not one of these sockets.
pub fn adopt(
    cgroup: &Path,
    role: Role,
    programs: &mut Programs,
    namespace: u64,
    cut: bool,
) -> Result<()> {
    let canonical = |address| {
        SocketAddr::try_from(address)
            .ok()
            .map(|address| (address.ip().to_canonical(), address.port()))
    };
    let mut connections = Vec::new();
    let sockets = Cgroup::processes(cgroup).into_iter().flat_map(|process| {
        let is_relay = role == Role::Daemon
            && fs::read_to_string(format!("/proc/{process}/comm"))
                .is_ok_and(|name| name.trim_end() == PORT_RELAY);
        network_sockets(process).map(move |socket| (socket, is_relay))
    });
    for (socket, is_relay) in sockets {
        if is_relay {
            programs.exempt(socket.as_fd())?;
        }
        let is_tcp = sockopt::socket_type(&socket) == Ok(SocketType::STREAM);
        if programs.covers(socket.as_fd())?
            && cut
            && is_tcp
            && sys::namespace_cookie(&socket)? == namespace
        {
            let ends = net::getsockname(&socket)
                .ok()
                .and_then(canonical)
                .zip(net::getpeername(&socket).ok().flatten().and_then(canonical));
            connections.extend(ends.map(|ends| (ends, socket)));
        }
    }
    let own: HashSet<_> = connections.iter().map(|(ends, _)| *ends).collect();
    let outward = connections.iter().filter(|((near, far), _)| !own.contains(&(*far, *near)));
    // One that was made since the attach is the proxy's, which its note shows.
    for (_, socket) in outward.filter(|(_, socket)| !programs.is_accounted_for(socket.as_fd())) {
        // The first call wakes whoever waits on it. Either fails only if it has closed meanwhile.
        let _ = net::shutdown(socket, Shutdown::Read).and_then(|()| net::connect_unspec(socket));
    }
    Ok(())
}

/// Whether the process holds a socket of the host's network that no program of ours sees.
pub fn holds_uncovered(process: u32, programs: &mut Programs, namespace: u64) -> bool {
    let mut on_host = network_sockets(process)
        .filter(|socket| sys::namespace_cookie(socket).is_ok_and(|own| own == namespace));
    on_host.any(|socket| !programs.covers(socket.as_fd()).unwrap_or(false))
}

/// Whether the process holds a socket of the network namespace that has this cookie.
pub fn holds_one_in(process: u32, namespace: u64) -> bool {
    network_sockets(process)
        .any(|socket| sys::namespace_cookie(socket).is_ok_and(|own| own == namespace))
}

/// Copies of them, one at a time. A process that ends meanwhile has none.
fn network_sockets(process: u32) -> impl Iterator<Item = OwnedFd> {
    let pidfd = Pid::from_raw(process as i32)
        .and_then(|pid| process::pidfd_open(pid, PidfdFlags::empty()).ok());
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    let sockets = descriptors.filter(|entry| {
        fs::read_link(entry.path())
            .is_ok_and(|target| target.as_os_str().as_bytes().starts_with(b"socket:"))
    });
    let copies = sockets.filter_map(move |entry| {
        process::pidfd_getfd(
            pidfd.as_ref()?,
            entry.file_name().to_str()?.parse().ok()?,
            PidfdGetfdFlags::empty(),
        )
        .ok()
    });
    let families = [AddressFamily::INET, AddressFamily::INET6, AddressFamily::PACKET];
    copies.filter(move |socket| {
        sockopt::socket_domain(socket).is_ok_and(|family| families.contains(&family))
    })
}
