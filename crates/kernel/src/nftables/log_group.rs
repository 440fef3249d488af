//! The netfilter log group to which nftables reports what it rejects for one sandbox.

use anyhow::{Context, Result, bail};
use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use netlink_packet_netfilter::{
    NetfilterMessage, NetfilterProtoFamily,
    nflog::{ConfigCmd, ConfigMode, ConfigNla, config_request},
};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, sockopt,
};
use std::os::fd::OwnedFd;

/// Far from the small numbers that people give to ulogd.
const FIRST_GROUP: u16 = 0xe400;

/// Enough for the longest IPv4 and TCP headers.
const PACKET_BYTES: u32 = 120;

const QUEUE_BYTES: usize = 1 << 20;

pub fn group(sandbox: u32) -> u16 {
    FIRST_GROUP + sandbox as u16
}

/// Only root can open it. Without root's rights, its holder can do nothing but read.
pub fn subscribe(sandbox: u32) -> Result<OwnedFd> {
    let subscribe = || {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            flags,
            Some(netlink::NETFILTER),
        )?;
        sockopt::set_socket_recv_buffer_size_force(&socket, QUEUE_BYTES)?;
        // One packet a message, so that a drop is one packet.
        let settings = vec![
            ConfigCmd::Bind.into(),
            ConfigMode::new_packet(PACKET_BYTES).into(),
            ConfigNla::QThresh(1),
        ];
        let request = config_request(NetfilterProtoFamily::IPv4, group(sandbox), settings);
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        net::send(&socket, &bytes, SendFlags::empty())?;
        let mut answer = [0; 1024];
        let (length, _) = net::recv(&socket, &mut answer, RecvFlags::empty())?;
        let answer = NetlinkMessage::<NetfilterMessage>::deserialize(&answer[..length]);
        match answer.ok().map(|answer| answer.payload) {
            Some(NetlinkPayload::Error(error)) if error.code.is_some() => bail!(error.to_io()),
            _ => Ok(socket),
        }
    };
    subscribe().with_context(|| {
        format!(
            "cannot listen to the netfilter log group {}; it must be free, and the kernel needs nfnetlink_log",
            group(sandbox)
        )
    })
}
