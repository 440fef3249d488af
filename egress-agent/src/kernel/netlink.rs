//! Links and routing rules, and word of changes to them.

use super::firewall::{GATEWAYS, MAY_BE_ROUTED};
use anyhow::Result;
use futures_util::TryStreamExt;
use rtnetlink::{
    Handle, IpVersion, RouteMessageBuilder,
    packet_route::{
        AddressFamily as Family,
        link::{LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage},
        route::{RouteProtocol, RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType, netlink};
use std::{
    collections::BTreeSet,
    io,
    net::Ipv4Addr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

pub(super) const LOOPBACK_INDEX: u32 = 1;
const LOCAL_TABLE: u32 = 255;
/// Right after the rule for local addresses.
const RULE_PRIORITY: u32 = 1;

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
}

/// Reads as readable when something has changed.
pub struct Changes(OwnedFd);

/// Runs `work` with a connection to the calling thread's network namespace.
pub(super) fn with<T>(work: impl AsyncFnOnce(Handle) -> Result<T>) -> Result<T> {
    crate::sys::runtime()?.block_on(async {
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

/// Makes these the interfaces from which nothing is routed unless our nftables table has marked it.
/// With the table gone, nothing is. While there is any, the gateway addresses are local.
pub fn prohibit_forwarding(interfaces: &BTreeSet<String>, has_gateways: bool) -> Result<()> {
    with(async |netlink| {
        let has_ipv6 = Path::new("/proc/sys/net/ipv6").exists();
        let families = [(IpVersion::V4, Family::Inet), (IpVersion::V6, Family::Inet6)];
        for (version, family) in families.into_iter().take(1 + usize::from(has_ipv6)) {
            let rules: Vec<_> = netlink.rule().get(version).execute().try_collect().await?;
            let present: BTreeSet<_> = rules.iter().filter_map(our_interface).cloned().collect();
            for interface in interfaces.difference(&present) {
                let add =
                    netlink.rule().add().input_interface(interface.clone()).priority(RULE_PRIORITY);
                let mut add = add.action(RuleAction::Prohibit).table_id(0).v4();
                let rule = add.message_mut();
                rule.header.family = family;
                rule.attributes
                    .extend([RuleAttribute::FwMark(0), RuleAttribute::FwMask(MAY_BE_ROUTED)]);
                // systemd-networkd removes the rules of everyone but the kernel.
                rule.attributes.push(RuleAttribute::Protocol(RouteProtocol::Kernel));
                add.execute().await?;
            }
            for rule in rules
                .into_iter()
                .filter(|rule| our_interface(rule).is_some_and(|name| !interfaces.contains(name)))
            {
                netlink.rule().del(rule).execute().await?;
            }
        }
        let route = RouteMessageBuilder::<Ipv4Addr>::new()
            .destination_prefix(GATEWAYS.network(), GATEWAYS.prefix_len());
        let route = route
            .output_interface(LOOPBACK_INDEX)
            .table_id(LOCAL_TABLE)
            .kind(RouteType::Local)
            .scope(RouteScope::Host)
            .build();
        match has_gateways {
            true => netlink.route().add(route).replace().execute().await?,
            // It fails if there is none.
            false => _ = netlink.route().del(route).execute().await,
        }
        Ok(())
    })
}

fn our_interface(rule: &RuleMessage) -> Option<&String> {
    let ours = [RuleAttribute::Priority(RULE_PRIORITY), RuleAttribute::FwMask(MAY_BE_ROUTED)];
    let is_ours = rule.header.action == RuleAction::Prohibit
        && ours.iter().all(|attribute| rule.attributes.contains(attribute));
    rule.attributes.iter().find_map(|attribute| match attribute {
        RuleAttribute::Iifname(name) if is_ours => Some(name),
        _ => None,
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
                LinkAttribute::Link(index) if is_foreign => link.foreign_peer = Some(index),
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
