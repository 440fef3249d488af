//! A network namespace with no link to the outside.

use super::netlink::{self, LOOPBACK_INDEX, Link};
use anyhow::{Context, Result, bail};
use egress_common::Ipv4;
use egress_sys as sys;
use futures_util::StreamExt;
use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use nix::sched::{self, CloneFlags};
use rtnetlink::{
    Handle, LinkUnspec, RouteMessageBuilder,
    packet_route::{
        RouteNetlinkMessage,
        nsid::{NsidAttribute, NsidMessage},
        route::RouteType,
    },
};
use std::{
    collections::HashSet,
    fs::{self, File},
    net::{Ipv4Addr, Ipv6Addr},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

pub struct NetNs(OwnedFd);

impl NetNs {
    /// The dummy address of RFC 7600. `AI_ADDRCONFIG` finds nothing without a non-loopback address.
    pub const OWN_ADDRESS: Ipv4 = Ipv4([192, 0, 0, 8]);

    /// For a worker.
    pub fn create() -> Result<Self> {
        Self::create_with(|| {
            netlink::with(route_everything_to_loopback)
                .context("cannot set up the sandbox's network")
        })
    }

    /// With no address and no route.
    pub fn create_empty() -> Result<Self> {
        Self::create_with(|| Ok(()))
    }

    /// The one at a path such as `/proc/PID/ns/net`.
    pub fn open(path: impl AsRef<Path>) -> std::io::Result<Self> {
        Ok(Self(File::open(path)?.into()))
    }

    /// The one that has the other end of a veth.
    pub fn behind(veth: &Link) -> Result<Self> {
        let entries = |directory| {
            fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
        };
        let paths =
            entries("/run/netns").chain(entries("/proc").map(|process| process.join("ns/net")));
        let mut tried = HashSet::new();
        let is_new = |path: &PathBuf| path.metadata().is_ok_and(|found| tried.insert(found.ino()));
        let mut networks = paths.filter(is_new).filter_map(|path| Self::open(path).ok());
        networks
            .find(|network| network.id().is_ok_and(|id| Some(id) == veth.foreign_namespace))
            .context("its other end is in no namespace that has a name or a process")
    }

    /// The number by which the links of the calling thread's namespace refer to this one.
    pub(super) fn id(&self) -> Result<i32> {
        let mut question = NsidMessage::default();
        question.attributes.push(NsidAttribute::Fd(self.0.as_raw_fd() as u32));
        let mut request = NetlinkMessage::from(RouteNetlinkMessage::GetNsId(question));
        request.header.flags = NLM_F_REQUEST;
        netlink::with(async |mut netlink| {
            if let Some(NetlinkPayload::InnerMessage(RouteNetlinkMessage::NewNsId(answer))) =
                netlink.request(request)?.next().await.map(|reply| reply.payload)
                && let Some(NsidAttribute::Id(id)) = answer.attributes.first()
            {
                return Ok(*id);
            }
            bail!("the kernel does not tell which namespace its links lead to")
        })
    }

    fn create_with(set_up: impl FnOnce() -> Result<()> + Send) -> Result<Self> {
        sys::on_own_thread(|| {
            sched::unshare(CloneFlags::CLONE_NEWNET).context(
                "cannot make a network namespace (egress needs CONFIG_NET_NS, and real root: a container must be privileged)",
            )?;
            set_up()?;
            // Otherwise a ping socket fails before any hook sees it, and goes unrecorded.
            fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647")?;
            // No worker has the capability for this, not even as root of a user namespace.
            fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "4")?;
            Ok(Self::open("/proc/thread-self/ns/net")?)
        })
    }

    /// Sockets that `work` opens stay in this namespace.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        sys::on_own_thread(|| {
            sched::setns(self, CloneFlags::CLONE_NEWNET)?;
            work()
        })
    }
}

impl From<OwnedFd> for NetNs {
    fn from(namespace: OwnedFd) -> Self {
        Self(namespace)
    }
}

impl AsFd for NetNs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// With a route, a datagram gets as far as the packet hook, which refuses and records it.
async fn route_everything_to_loopback(netlink: Handle) -> Result<()> {
    let own = Ipv4Addr::from(NetNs::OWN_ADDRESS.0);
    netlink.link().set(LinkUnspec::new_with_index(LOOPBACK_INDEX).up().build()).execute().await?;
    netlink.address().add(LOOPBACK_INDEX, own.into(), 32).execute().await?;
    let route =
        RouteMessageBuilder::<Ipv4Addr>::new().output_interface(LOOPBACK_INDEX).pref_source(own);
    netlink.route().add(route.build()).execute().await?;
    let switch = Path::new("/proc/sys/net/ipv6/conf/lo/disable_ipv6");
    if switch.exists() {
        fs::write(switch, "0")?;
        // IPv6 turns any other kind of route through loopback into a rejection.
        let route = RouteMessageBuilder::<Ipv6Addr>::new()
            .output_interface(LOOPBACK_INDEX)
            .kind(RouteType::Local);
        netlink.route().add(route.build()).execute().await?;
    }
    Ok(())
}
