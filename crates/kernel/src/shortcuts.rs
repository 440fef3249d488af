//! What can forward a link's packets before netfilter's hooks and the routing rules see them.

use crate::{capture, firewall, netlink::Link};
use anyhow::{Context, Result, bail};
use aya::programs::{SchedClassifier, TcAttachType};
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkMessage};
use rtnetlink::packet_route::{
    RouteNetlinkMessage,
    tc::{TcHandle, TcMessage},
};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use std::fmt;

/// The kinds of tc classifier and action that can send a packet elsewhere, as netlink spells them.
const FORWARDING_KINDS: [&[u8]; 2] = [b"bpf\0", b"mirred\0"];
/// Those of nftables' statements that can.
const FORWARDING_STATEMENTS: [&str; 2] = ["fwd", "dup"];

pub enum Shortcut {
    Xdp,
    /// A netkit link runs its programs as the worker sends.
    Netkit,
    TcFilter,
    TcProgram,
    /// By its family and name.
    Table(String),
}

/// For one look at the host's links. It lists the nftables tables once, and only if it is asked.
#[derive(Default)]
pub struct Shortcuts {
    /// Those that take a shortcut, each with the links at which it does.
    tables: Option<Vec<(String, Vec<String>)>>,
}

impl Shortcuts {
    pub fn at(&mut self, link: &Link) -> Result<Option<Shortcut>> {
        if self.tables.is_none() {
            let netdev = firewall::describe(&["ruleset", "netdev"])?;
            self.tables = Some(forwarding_tables(&netdev, &firewall::describe(&["flowtables"])?));
        }
        let mut tables = self.tables.iter().flatten();
        let is_this = |device: &String| {
            device
                .strip_suffix('*')
                .map_or(*device == link.name, |start| link.name.starts_with(start))
        };
        if let Some((table, _)) = tables.find(|(_, devices)| devices.iter().any(is_this)) {
            return Ok(Some(Shortcut::Table(table.clone())));
        }
        if link.has_xdp {
            return Ok(Some(Shortcut::Xdp));
        }
        if link.kind.as_deref() == Some("netkit") {
            return Ok(Some(Shortcut::Netkit));
        }
        let mut hooks = vec![(TcAttachType::Ingress, TcHandle::MIN_INGRESS)];
        // What a worker sends to a neighbour leaves by that one's port, unrouted.
        hooks.extend(link.controller.map(|_| (TcAttachType::Egress, TcHandle::MIN_EGRESS)));
        for (hook, minor) in hooks {
            // The query fails before Linux 6.6, which has no such programs.
            let found = SchedClassifier::query_tcx(&link.name, hook);
            if found.is_ok_and(|(_, all)| !all.iter().all(capture::is_own)) {
                return Ok(Some(Shortcut::TcProgram));
            }
            if has_forwarding_filter(link.index, minor).context("cannot list the tc filters")? {
                return Ok(Some(Shortcut::TcFilter));
            }
        }
        Ok(None)
    }
}

/// It searches the bytes, since a netlink library skips a filter of a kind that it cannot parse.
fn has_forwarding_filter(link: u32, minor: u16) -> Result<bool> {
    let mut filters = TcMessage::with_index(link as i32);
    filters.header.parent = TcHandle { major: TcHandle::INGRESS.major, minor };
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetTrafficFilter(filters));
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let mut buffer = vec![0; 64 << 10];
    request.serialize(&mut buffer);
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    net::send(&socket, &buffer[..request.buffer_len()], SendFlags::empty())?;
    loop {
        let (length, _) = net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = (u32::from_ne_bytes([a, b, c, d]) as usize).next_multiple_of(4);
            let (message, later) = rest.split_at(length.clamp(4, rest.len()));
            match u16::from_ne_bytes([e, f]) {
                NLMSG_DONE => return Ok(false),
                NLMSG_ERROR => bail!("the kernel refused"),
                _ if FORWARDING_KINDS
                    .iter()
                    .any(|kind| memchr::memmem::find(message, kind).is_some()) =>
                {
                    return Ok(true);
                }
                _ => rest = later,
            }
        }
    }
}

/// From nft's text, since the JSON of nft 1.0.6 does not name a chain's devices.
fn forwarding_tables(netdev: &str, flowtables: &str) -> Vec<(String, Vec<String>)> {
    let forwards =
        |table: &&str| table.split_whitespace().any(|word| FORWARDING_STATEMENTS.contains(&word));
    let tables = |text| str::split(text, "\n}").map(str::trim_start);
    let read = |table: &str| {
        let name = table.strip_prefix("table ")?.split_once(" {")?.0;
        let lists =
            table.split("device").skip(1).filter_map(|rest| match rest.strip_prefix("s = {") {
                Some(list) => Some(list.split_once('}')?.0),
                None => rest.strip_prefix(" \"")?.split('"').next(),
            });
        let devices =
            lists.flat_map(|list| list.split(',')).map(|one| one.trim().trim_matches('"'));
        Some((name.to_owned(), devices.map(String::from).collect()))
    };
    tables(netdev).filter(forwards).chain(tables(flowtables)).filter_map(read).collect()
}

impl fmt::Display for Shortcut {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Xdp => f.write_str("an XDP program"),
            Self::Netkit => f.write_str("netkit's programs"),
            Self::TcFilter => f.write_str("a tc filter"),
            Self::TcProgram => f.write_str("a tcx program"),
            Self::Table(name) => write!(f, "the nftables table `{}`", name.escape_debug()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_counts_at_its_devices_if_it_forwards_or_offloads() {
        let netdev = "table netdev drops {\n\tchain in {\n\t\ttype filter hook ingress device \"a\" priority filter;\n\t\tdrop\n\t}\n}\n\
            table netdev fast {\n\tchain one {\n\t\ttype filter hook ingress device \"b\" priority filter;\n\t\tfwd to \"x\"\n\t}\n\
            \tchain two {\n\t\ttype filter hook ingress devices = { c, \"d*\" } priority filter;\n\t}\n}\n";
        let flowtables = "table inet f {\n\tflowtable t {\n\t\thook ingress priority filter\n\t\tdevices = { e,\n\t\t\t    f }\n\t}\n}\n";
        let found = forwarding_tables(netdev, flowtables);
        let found: Vec<_> =
            found.iter().map(|(name, at)| format!("{name}: {}", at.join(" "))).collect();
        assert_eq!(found, ["netdev fast: b c d*", "inet f: e f"]);
    }
}
