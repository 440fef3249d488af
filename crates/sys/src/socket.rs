//! Root's own sockets, and the socket options that rustix does not have.

#![expect(unsafe_code, reason = "they take the system call itself")]

use anyhow::{Result, anyhow};
use std::{
    io,
    net::Ipv4Addr,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::net::UnixListener,
    },
    path::Path,
    time::Duration,
};

const SO_MEMINFO: libc::c_int = 55;
const SO_PEERGROUPS: libc::c_int = 59;
const SO_NETNS_COOKIE: libc::c_int = 71;
const SO_PEERPIDFD: libc::c_int = 77;

/// The cookie of the network namespace that the socket is in.
pub fn namespace_cookie(socket: impl AsFd) -> io::Result<u64> {
    option(socket, SO_NETNS_COOKIE).map(u64::from_ne_bytes)
}

/// Whether the process that connected had this group, other than 0, among its first 1,024 supplementary ones.
pub fn peer_has_group(socket: impl AsFd, gid: u32) -> bool {
    let groups = option::<4096>(socket, SO_PEERGROUPS);
    gid != 0 && groups.is_ok_and(|groups| groups.as_chunks().0.contains(&gid.to_ne_bytes()))
}

/// Whether the process that connected has ended, so that its ID may be another's by now. A kernel before 6.5 cannot tell.
pub fn peer_has_ended(socket: impl AsFd) -> bool {
    match option(socket, SO_PEERPIDFD) {
        Ok(number) => {
            // SAFETY: the kernel has just opened this descriptor for the caller.
            let process = unsafe { OwnedFd::from_raw_fd(RawFd::from_ne_bytes(number)) };
            !crate::wait_readable([process.as_fd()], Some(Duration::ZERO))
                .is_ok_and(|[has_ended]| !has_ended)
        }
        Err(error) => error.raw_os_error() != Some(libc::ENOPROTOOPT),
    }
}

/// How many have ever found its queue full. The count wraps.
pub fn dropped_messages(socket: impl AsFd) -> io::Result<u32> {
    // It is the ninth of the words.
    let [.., a, b, c, d] = option::<36>(socket, SO_MEMINFO)?;
    Ok(u32::from_ne_bytes([a, b, c, d]))
}

/// It reads as readable only once it has this many bytes, or has ended.
pub fn set_low_water(socket: impl AsFd, bytes: usize) -> io::Result<()> {
    let value = bytes as libc::c_int;
    // SAFETY: the kernel reads only that one integer.
    let result = unsafe {
        libc::setsockopt(
            socket.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_RCVLOWAT,
            (&raw const value).cast(),
            size_of_val(&value) as libc::socklen_t,
        )
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}

fn option<const BYTES: usize>(socket: impl AsFd, name: libc::c_int) -> io::Result<[u8; BYTES]> {
    let (mut value, mut size) = ([0; BYTES], BYTES as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes.
    let result = unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            name,
            value.as_mut_ptr().cast(),
            &raw mut size,
        )
    };
    Ok(nix::errno::Errno::result(result).map(|_| value)?)
}

/// The caller holds a lock on the name, so a socket that is there is a dead process's.
pub fn listen_for_root(path: &Path) -> Result<UnixListener> {
    use rustix::{fs::Mode, net};
    let _ = std::fs::remove_file(path);
    let listen = || {
        let socket = net::socket_with(
            net::AddressFamily::UNIX,
            net::SocketType::STREAM,
            net::SocketFlags::CLOEXEC,
            None,
        )?;
        // The file gets this mode from its first instant.
        rustix::fs::fchmod(&socket, Mode::from_raw_mode(0o600))?;
        net::bind(&socket, &net::SocketAddrUnix::new(path)?)?;
        net::listen(&socket, 4096).map(|()| socket.into())
    };
    listen().map_err(|error| anyhow!("cannot listen on {}: {error}", path.display()))
}

pub fn own_addresses() -> io::Result<Vec<Ipv4Addr>> {
    let interfaces = nix::ifaddrs::getifaddrs()?;
    Ok(interfaces.filter_map(|interface| Some(interface.address?.as_sockaddr_in()?.ip())).collect())
}
