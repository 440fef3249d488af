//! The routing rules beneath nftables. Of what comes in at a sandbox's interface they pass only what
//! our table has vouched for, so with the table gone they pass nothing.
//!
//! They drop in silence. An error would quote the packet to its source, which a worker can forge.

use super::netlink::{self, LOOPBACK_INDEX};
use crate::nftables::firewall::GATEWAYS;
use anyhow::Result;
use egress_common::VOUCHED_FOR;
use futures_util::TryStreamExt;
use rtnetlink::{
    Handle, IpVersion, RouteMessageBuilder,
    packet_route::{
        AddressFamily as Family,
        route::{RouteProtocol, RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
};
use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::Path,
};

const LOCAL_TABLE: u8 = 255;
/// The kernel's own rule for local addresses has this one too.
const GUARDED_PRIORITY: u32 = 0;
const OTHER_PRIORITY: u32 = 1;
const UNKNOWN_PRIORITY: u32 = 2;
const END_PRIORITY: u32 = 3;

/// Each applies only to a packet that is not vouched for. They are added in this order and removed
/// in the opposite one, so that the host's own interfaces never meet those for unknown ones.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Rule {
    /// Does nothing. The host's own rules come next.
    End,
    /// Drops what comes in at this interface, even for the host.
    SandboxInterfaces(String),
    /// What version 0.1.0 had for that. It is only ever removed.
    Outdated(String),
    /// Skips to the end for this interface.
    Other(String),
    /// Keeps the host reachable at an unknown interface, even if its own rule for that has been moved.
    Local,
    /// Drops what any other would forward, from this half of all addresses. The kernel's own
    /// look-ups that name no interface name no source either, and so pass.
    Unknown { is_upper_half: bool },
}

/// Has nothing pass from `guarded` unless it is vouched for. While there is any rule, the gateway
/// addresses are local.
///
/// A rule cannot match the start of a name. So where a pattern ends in `*`, the caller lists all
/// `others`, and nothing is forwarded from an interface that is in neither list either.
pub fn guard(guarded: &BTreeSet<String>, others: Option<&BTreeSet<String>>) -> Result<()> {
    let mut wanted: BTreeSet<_> = guarded.iter().cloned().map(Rule::SandboxInterfaces).collect();
    if let Some(others) = others {
        wanted.extend(others.iter().cloned().map(Rule::Other).chain([Rule::End, Rule::Local]));
        wanted.extend([false, true].map(|is_upper_half| Rule::Unknown { is_upper_half }));
    }
    netlink::with(async |netlink| {
        set_rules(&netlink, IpVersion::V4, &wanted).await?;
        if Path::new("/proc/sys/net/ipv6").exists() {
            set_rules(&netlink, IpVersion::V6, &wanted).await?;
        }
        let route = RouteMessageBuilder::<Ipv4Addr>::new()
            .destination_prefix(GATEWAYS.network(), GATEWAYS.prefix_len())
            .output_interface(LOOPBACK_INDEX)
            .table_id(LOCAL_TABLE.into())
            .kind(RouteType::Local)
            .scope(RouteScope::Host)
            .build();
        if wanted.is_empty() {
            // It fails if there is none.
            let _ = netlink.route().del(route).execute().await;
        } else {
            netlink.route().add(route).replace().execute().await?;
        }
        Ok(())
    })
}

async fn set_rules(netlink: &Handle, version: IpVersion, wanted: &BTreeSet<Rule>) -> Result<()> {
    let family = if version == IpVersion::V4 { Family::Inet } else { Family::Inet6 };
    let mut rules = list(netlink, &version).await?;
    let present: BTreeMap<_, _> =
        rules.iter().filter_map(|message| Some((Rule::read(message)?, message.clone()))).collect();
    for rule in wanted.iter().filter(|rule| !present.contains_key(rule)) {
        add(netlink, rule.message(family)).await?;
        // That is its place among those of its priority, and only their order matters below.
        rules.push(rule.message(family));
    }
    go_ahead_of_local_rule(netlink, &rules).await?;
    for (_, message) in present.into_iter().rev().filter(|(rule, _)| !wanted.contains(rule)) {
        netlink.rule().del(message).execute().await?;
    }
    Ok(())
}

/// A new rule goes behind the others of its priority, and none is more urgent than that of the rule
/// for local addresses. So that one is added again behind ours, and then removed from its old place.
async fn go_ahead_of_local_rule(netlink: &Handle, rules: &[RuleMessage]) -> Result<()> {
    let is_guard =
        |rule: &RuleMessage| matches!(Rule::read(rule), Some(Rule::SandboxInterfaces(_)));
    let is_local = |rule: &&RuleMessage| {
        rule.header.table == LOCAL_TABLE && priority_of(rule) == GUARDED_PRIORITY
    };
    let (ahead, behind) = rules.split_at(rules.iter().rposition(is_guard).unwrap_or(0));
    for local in ahead.iter().filter(is_local) {
        // The kernel leaves this priority out of a listing, and would choose another for a new rule.
        let mut explicit = local.clone();
        explicit.attributes.push(RuleAttribute::Priority(GUARDED_PRIORITY));
        // An agent may have been killed between these two steps.
        if !behind.contains(local) {
            add(netlink, explicit.clone()).await?;
        }
        netlink.rule().del(explicit).execute().await?;
    }
    Ok(())
}

async fn list(netlink: &Handle, version: &IpVersion) -> Result<Vec<RuleMessage>> {
    Ok(netlink.rule().get(version.clone()).execute().try_collect().await?)
}

/// Even if there is one like it.
async fn add(netlink: &Handle, rule: RuleMessage) -> Result<()> {
    let mut request = netlink.rule().add().v4().replace();
    *request.message_mut() = rule;
    Ok(request.execute().await?)
}

fn priority_of(rule: &RuleMessage) -> u32 {
    let stated = rule.attributes.iter().find_map(|attribute| match attribute {
        RuleAttribute::Priority(priority) => Some(*priority),
        _ => None,
    });
    stated.unwrap_or(0)
}

impl Rule {
    fn message(&self, family: Family) -> RuleMessage {
        use RuleAttribute::{FwMark, FwMask, Goto, Iifname, Priority, Protocol, Source};
        let mut message = RuleMessage::default();
        let (action, priority, attributes) = match self {
            Self::End => (RuleAction::Nop, END_PRIORITY, vec![]),
            Self::SandboxInterfaces(name) | Self::Outdated(name) => {
                (RuleAction::Blackhole, GUARDED_PRIORITY, vec![Iifname(name.clone())])
            }
            Self::Other(name) => {
                (RuleAction::Goto, OTHER_PRIORITY, vec![Iifname(name.clone()), Goto(END_PRIORITY)])
            }
            Self::Local => {
                message.header.table = LOCAL_TABLE;
                (RuleAction::ToTable, UNKNOWN_PRIORITY, vec![])
            }
            Self::Unknown { is_upper_half } => {
                message.header.src_len = 1;
                let start = match family {
                    Family::Inet => Ipv4Addr::from_bits(u32::from(*is_upper_half) << 31).into(),
                    _ => Ipv6Addr::from_bits(u128::from(*is_upper_half) << 127).into(),
                };
                (RuleAction::Blackhole, UNKNOWN_PRIORITY, vec![Source(start)])
            }
        };
        (message.header.family, message.header.action) = (family, action);
        message.attributes = attributes;
        message.attributes.extend([Priority(priority), FwMark(0), FwMask(VOUCHED_FOR)]);
        // systemd-networkd removes the rules of everyone but the kernel.
        message.attributes.push(Protocol(RouteProtocol::Kernel));
        message
    }

    /// `None` for a rule that is not ours.
    fn read(message: &RuleMessage) -> Option<Self> {
        let (mut interface, mut source) = (None, None::<IpAddr>);
        for attribute in &message.attributes {
            match attribute {
                RuleAttribute::Iifname(name) => interface = Some(name.clone()),
                RuleAttribute::Source(address) => source = Some(*address),
                _ => {}
            }
        }
        let rule = match (message.header.action, priority_of(message)) {
            (RuleAction::Nop, END_PRIORITY) => Self::End,
            (RuleAction::Blackhole, GUARDED_PRIORITY) => Self::SandboxInterfaces(interface?),
            (RuleAction::Prohibit, OTHER_PRIORITY) => Self::Outdated(interface?),
            (RuleAction::Goto, OTHER_PRIORITY) => Self::Other(interface?),
            (RuleAction::ToTable, UNKNOWN_PRIORITY) => Self::Local,
            (RuleAction::Blackhole, UNKNOWN_PRIORITY) => {
                Self::Unknown { is_upper_half: !source?.is_unspecified() }
            }
            _ => return None,
        };
        message.attributes.contains(&RuleAttribute::FwMask(VOUCHED_FOR)).then_some(rule)
    }
}
