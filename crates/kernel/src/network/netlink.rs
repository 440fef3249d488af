//! Links, and word of changes to the network.

use anyhow::Result;
use egress_sys as sys;
use futures_util::TryStreamExt;
use rtnetlink::{
    Handle,
    packet_route::link::{
        LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp, XdpAttached,
    },
};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType, netlink};
use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

pub(crate) const LOOPBACK_INDEX: u32 = 1;

pub struct Link {
    pub index: u32,
    pub name: String,
    /// Such as `veth`; `None` for loopback and for hardware.
    pub kind: Option<String>,
    pub is_loopback: bool,
    pub has_carrier: bool,
    pub mtu: u32,
    pub hardware_address: Vec<u8>,
    /// The index of its bridge.
    pub controller: Option<u32>,
    /// The index of its other end or its parent, if that is in another namespace.
    pub foreign_peer: Option<u32>,
    /// The ID that this namespace has for that other one.
    pub foreign_namespace: Option<i32>,
    /// The index of its other end or its parent, if that is in this namespace.
    pub local_peer: Option<u32>,
    pub has_xdp: bool,
}

/// Reads as readable when something has changed.
pub struct Changes(OwnedFd);

/// Runs `work` with a connection to the calling thread's network namespace.
pub(crate) fn with<T>(work: impl AsyncFnOnce(Handle) -> Result<T>) -> Result<T> {
    sys::runtime()?.block_on(async {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        work(handle).await
    })
}

pub fn links() -> Result<Vec<Link>> {
    with(async |netlink| {
        Ok(netlink.link().get().execute().map_ok(Link::from).try_collect().await?)
    })
}

/// Returns the link with this index, if there is one.
pub fn link(index: u32) -> Result<Option<Link>> {
    with(async |netlink| match netlink.link().get().match_index(index).execute().try_next().await {
        Err(rtnetlink::Error::NetlinkError(error)) if error.raw_code() == -libc::ENODEV => Ok(None),
        found => Ok(found?.map(Link::from)),
    })
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let is_loopback = message.header.link_layer_type == LinkLayerType::Loopback;
        let mut link = Self {
            index: message.header.index,
            name: String::new(),
            kind: None,
            is_loopback,
            has_carrier: message.header.flags.contains(LinkFlags::LowerUp),
            mtu: 0,
            hardware_address: Vec::new(),
            controller: None,
            foreign_peer: None,
            foreign_namespace: None,
            local_peer: None,
            has_xdp: false,
        };
        let is_foreign = message
            .attributes
            .iter()
            .any(|attribute| matches!(attribute, LinkAttribute::LinkNetNsId(_)));
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Address(address) => link.hardware_address = address,
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::LinkNetNsId(id) => link.foreign_namespace = Some(id),
                LinkAttribute::Link(index) if is_foreign => link.foreign_peer = Some(index),
                LinkAttribute::Link(index) => link.local_peer = Some(index),
                LinkAttribute::Xdp(xdp) => {
                    link.has_xdp = xdp.iter().any(
                        |one| matches!(one, LinkXdp::Attached(how) if *how != XdpAttached::None),
                    );
                }
                LinkAttribute::LinkInfo(infos) => {
                    link.kind = infos.iter().find_map(|info| {
                        if let LinkInfo::Kind(kind) = info { Some(kind.to_string()) } else { None }
                    });
                }
                _ => {}
            }
        }
        link
    }
}

impl Changes {
    /// To links, addresses and routing rules.
    pub fn of_network() -> io::Result<Self> {
        Self::subscribe(
            None,
            &[
                libc::RTNLGRP_LINK,
                libc::RTNLGRP_IPV4_IFADDR,
                libc::RTNLGRP_IPV4_RULE,
                libc::RTNLGRP_IPV6_RULE,
            ],
        )
    }

    pub fn of_nftables() -> io::Result<Self> {
        Self::subscribe(Some(netlink::NETFILTER), &[libc::NFNLGRP_NFTABLES as u32])
    }

    /// Takes what has come, and tells whether any of it may be about `subject`.
    pub fn take(&self, subject: &[u8]) -> bool {
        let (mut message, mut is_relevant) = (vec![0; 16 << 10], false);
        loop {
            match net::recv(&self.0, &mut message[..], RecvFlags::DONTWAIT) {
                Ok((length, _)) => {
                    is_relevant |= memchr::memmem::find(&message[..length], subject).is_some()
                }
                Err(rustix::io::Errno::NOBUFS) => is_relevant = true,
                Err(_) => return is_relevant,
            }
        }
    }

    fn subscribe(protocol: Option<Protocol>, groups: &[u32]) -> io::Result<Self> {
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            protocol,
        )?;
        net::bind(
            &socket,
            &netlink::SocketAddrNetlink::new(0, groups.iter().map(|group| 1 << (group - 1)).sum()),
        )?;
        Ok(Self(socket))
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
