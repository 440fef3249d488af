//! The one way out: resolves a name, checks the address, and connects to that very address.

use crate::{
    Alpn, Answer, BufferedTcp, Descriptors, Held, RateLimit, Resolver, Stream, UpstreamError,
    UpstreamErrorKind, tls::TlsClient, upstream_proxy::tunnel,
};
use egress_config::ProxyTarget;
use egress_ipc::{Route, UpstreamProxy};
use egress_policy::{
    DenyRanges, Host, HostName, Limit, Limits, Openings, Policy, Refusal, VettedAddr,
};
use egress_sys::{self as sys, Account, own_addresses};
use futures_util::FutureExt;
use hickory_proto::rr::RecordType;
use rustix::net::sockopt;
use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::net::TcpStream;

/// For all of a host's addresses together.
const CONNECT_TIME: Duration = Duration::from_secs(10);
const MAX_ADDRESSES_TRIED: usize = 4;

/// Listing the host's addresses costs more than a connection does, so the list is kept this long.
const OWN_ADDRESSES_TIME: Duration = Duration::from_millis(100);

/// A peer may be silent for any length of time, so only TCP can tell that it has gone.
const KEEPALIVE_TIME: Duration = Duration::from_secs(60);

pub struct Dialler {
    pub ranges: Arc<DenyRanges>,
    resolvers: Vec<SocketAddr>,
    resolver: Resolver,
    tls: TlsClient,
    proxy: Option<UpstreamProxy>,
    own: Arc<Mutex<Option<Listed>>>,
    /// The addresses that the host's own file gives to names.
    pub hosts: Arc<BTreeMap<HostName, Vec<Ipv4Addr>>>,
    /// `None` for egress's own requests.
    allowance: Option<Allowance>,
}

/// The host's addresses, and when they were listed.
type Listed = (Instant, Arc<[Ipv4Addr]>);

struct Allowance {
    descriptors: Arc<Descriptors>,
    lookups: RateLimit,
    policy: Arc<Policy>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub host: Host,
    pub port: u16,
    /// `None` for plain HTTP.
    pub tls: Option<Alpn>,
    /// The name that the certificate must have, if the client knows the host by a shorter one.
    pub short_name: Option<Host>,
}

/// Has the last word on each address, just before the first packet goes there. The ranges may have
/// been reloaded since the dial began.
pub trait Approval: Fn(VettedAddr) -> Result<(), Refusal> {}

impl<F: Fn(VettedAddr) -> Result<(), Refusal>> Approval for F {}

/// What a socket may be connected to. There is no way to dial a bare address.
#[derive(Clone, Copy)]
enum Peer {
    Origin(VettedAddr),
    /// The operator named it, so it may be in a denied range.
    UpstreamProxy(SocketAddr),
}

/// Why a request got no answer from its origin.
#[derive(Debug)]
pub enum ForwardError {
    Refused(Refusal),
    Upstream(UpstreamError),
}

impl Dialler {
    pub fn new(
        Route { resolvers, roots, proxy }: Route,
        ranges: DenyRanges,
    ) -> anyhow::Result<Self> {
        let (resolver, tls) = (Resolver::new(&resolvers)?, TlsClient::trusting(&roots)?);
        let (ranges, own) = (ranges.into(), Arc::default());
        Ok(Self {
            ranges,
            resolvers,
            resolver,
            tls,
            proxy,
            own,
            hosts: Arc::default(),
            allowance: None,
        })
    }

    /// It has a cache of its own, which no other sandbox can empty or learn from.
    pub fn for_sandbox(
        &self,
        limits: &Limits,
        descriptors: Arc<Descriptors>,
        policy: Arc<Policy>,
        private: Openings,
    ) -> anyhow::Result<Self> {
        let lookups = RateLimit::per_second(limits.lookups_per_second);
        Ok(Self {
            ranges: DenyRanges { private, ..(*self.ranges).clone() }.into(),
            hosts: self.hosts.clone(),
            resolvers: self.resolvers.clone(),
            resolver: Resolver::new(&self.resolvers)?,
            tls: self.tls.clone(),
            proxy: self.proxy.clone(),
            own: self.own.clone(),
            allowance: Some(Allowance { descriptors, lookups, policy }),
        })
    }

    /// For a socket that the sandbox is about to cause.
    pub fn descriptor(&self) -> Result<Option<Held>, Limit> {
        self.allowance.as_ref().map(|allowance| allowance.descriptors.take()).transpose()
    }

    /// Looks a name up as the host would: in its own file first, and in its search domains too.
    /// `before_asking` is called only if a query is about to leave, and can prevent that.
    pub async fn lookup(
        &self,
        name: &HostName,
        kind: RecordType,
        before_asking: impl Fn() -> Result<(), ForwardError>,
    ) -> Result<Answer, ForwardError> {
        if let Some(addresses) = self.hosts.get(name).filter(|_| kind == RecordType::A) {
            return Ok(Answer::with_addresses(addresses, 0));
        }
        // Under a wildcard the client does its own search, so that each full name meets the rules.
        let search = &self.ranges.private.search[..];
        let is_named = !search.is_empty()
            && self.allowance.as_ref().is_some_and(|own| own.policy.names_exactly(name));
        let mut candidates = Vec::from_iter(
            search.iter().filter(|_| is_named).filter_map(|domain| name.within(domain)),
        );
        candidates.insert(if name.is_single_label() { candidates.len() } else { 0 }, name.clone());
        for candidate in candidates {
            if let found @ Answer::Records { .. } =
                self.ask(&candidate, kind, &before_asking).await?
            {
                return Ok(found);
            }
        }
        Ok(Answer::NoSuchName)
    }

    async fn ask(
        &self,
        name: &HostName,
        kind: RecordType,
        before_asking: impl FnOnce() -> Result<(), ForwardError>,
    ) -> Result<Answer, ForwardError> {
        let mut lookup = pin!(self.resolver.lookup(name, kind));
        // What the cache has is ready at once. For the rest, no packet has left by then.
        if let Some(cached) = lookup.as_mut().now_or_never() {
            return Ok(cached?);
        }
        if self.allowance.as_ref().is_some_and(|allowance| !allowance.lookups.admits()) {
            return Err(Limit::LookupsPerSecond.into());
        }
        if Account::of_this_thread().is_nearly_spent() {
            return Err(crate::memory_limit(Account::of_this_thread()).into());
        }
        // A query that goes unanswered is sent up to twice more, each time from a new socket.
        let _sockets = [self.descriptor()?, self.descriptor()?, self.descriptor()?];
        before_asking()?;
        Ok(lookup.await?)
    }

    pub fn has_proxy_login(&self) -> bool {
        self.proxy.as_ref().is_some_and(|proxy| proxy.login.is_some())
    }

    /// For egress's own requests.
    pub async fn dial(&self, target: &Target) -> Result<Stream, ForwardError> {
        self.dial_approved(target, &|_| Ok(())).await
    }

    pub async fn dial_approved(
        &self,
        target: &Target,
        approve: &impl Approval,
    ) -> Result<Stream, ForwardError> {
        let socket = self.open(target, true, approve).await?;
        match target.tls {
            Some(alpn) => Ok(self
                .tls
                .connect(target.short_name.as_ref().unwrap_or(&target.host), alpn, socket)
                .await?),
            None => Ok(Stream::Plain(socket)),
        }
    }

    /// The same for requests. Most proxies tunnel only to port 443, so where one is trusted with
    /// names, it is returned too, and plain requests must be addressed to it.
    pub async fn dial_for_http(
        &self,
        target: &Target,
        approve: &impl Approval,
    ) -> Result<(Stream, Option<&UpstreamProxy>), ForwardError> {
        let Some(proxy) = self
            .proxy
            .as_ref()
            .filter(|proxy| proxy.target == ProxyTarget::Name && target.tls.is_none())
        else {
            return Ok((self.dial_approved(target, approve).await?, None));
        };
        let stream = Stream::Plain(self.open(target, false, approve).await?);
        let proxy = stream.is_relayed().then_some(proxy);
        Ok((stream, proxy))
    }

    async fn open(
        &self,
        target: &Target,
        tunnels: bool,
        approve: &impl Approval,
    ) -> Result<BufferedTcp, ForwardError> {
        let addresses = self.vetted(target).await?;
        let is_public =
            !target.host.is_localhost() && !DenyRanges::is_inner(addresses[0].socket_addr().ip());
        let Some(proxy) = self.proxy.as_ref().filter(|_| is_public) else {
            return self.connect(addresses.into_iter().map(Peer::Origin).collect(), approve).await;
        };
        let mut failure = UpstreamErrorKind::Unreachable.because("it has no address");
        for checked in addresses {
            approve(checked)?;
            let mut socket = self.reach(proxy).await.map_err(|failure| match failure {
                ForwardError::Upstream(UpstreamError { kind, cause }) => {
                    kind.because(format_args!("the upstream proxy: {cause}")).into()
                }
                refused => refused,
            })?;
            socket.relayed_to = Some(checked.socket_addr());
            match if tunnels {
                tunnel(proxy, &mut socket, &target.host, checked).await
            } else {
                Ok(())
            } {
                Ok(()) => return Ok(socket),
                Err(error) => failure = error,
            }
        }
        Err(failure.into())
    }

    async fn reach(&self, proxy: &UpstreamProxy) -> Result<BufferedTcp, ForwardError> {
        let port = proxy.address.port.unwrap_or(80);
        let addresses =
            self.resolve(&proxy.address.host).await?.into_iter().take(MAX_ADDRESSES_TRIED);
        let peers = addresses.map(|ip| Peer::UpstreamProxy((ip, port).into()));
        self.connect(peers.collect(), &|_| Ok(())).await
    }

    /// Tries each of `peers` in turn.
    async fn connect(
        &self,
        peers: Vec<Peer>,
        approve: &impl Approval,
    ) -> Result<BufferedTcp, ForwardError> {
        let counted = self.descriptor()?;
        let time_for_each = CONNECT_TIME / peers.len().max(1) as u32;
        let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
        for peer in peers {
            let address = match peer {
                Peer::Origin(vetted) => {
                    approve(vetted)?;
                    vetted.socket_addr()
                }
                Peer::UpstreamProxy(address) => address,
            };
            match tokio::time::timeout(time_for_each, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => {
                    keep_alive(&stream)?;
                    let mut socket = BufferedTcp::new(stream)?;
                    socket.counted = counted;
                    return Ok(socket);
                }
                Ok(Err(error)) => failure = error,
                Err(_) => failure = io::ErrorKind::TimedOut.into(),
            }
        }
        Err(failure.into())
    }

    async fn resolve(&self, host: &Host) -> Result<Vec<IpAddr>, ForwardError> {
        match host {
            // A service may listen on either.
            _ if host.is_localhost() => {
                Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
            }
            Host::Ip(ip) => Ok(vec![*ip]),
            Host::Name(name) => match self.lookup(name, RecordType::A, || Ok(())).await? {
                Answer::NoSuchName => {
                    Err(UpstreamErrorKind::Dns.because("the name does not exist").into())
                }
                answer => Ok(answer.addresses().into_iter().map(IpAddr::V4).collect()),
            },
        }
    }

    pub fn own_addresses(&self) -> io::Result<Arc<[Ipv4Addr]>> {
        let mut own = sys::lock(&self.own);
        match &*own {
            Some((listed, addresses)) if listed.elapsed() < OWN_ADDRESSES_TIME => {
                Ok(addresses.clone())
            }
            _ => Ok(own.insert((Instant::now(), own_addresses()?.into())).1.clone()),
        }
    }

    async fn vetted(&self, target: &Target) -> Result<Vec<VettedAddr>, ForwardError> {
        let resolved = self.resolve(&target.host).await?;
        let own = self.own_addresses()?;
        let (mut vetted, mut failure) =
            (Vec::new(), UpstreamErrorKind::Dns.because("it has no IPv4 address").into());
        for ip in resolved {
            match self.ranges.vet(&target.host, (ip, target.port).into(), &own) {
                Ok(address) => vetted.push(address),
                Err(refusal) => failure = refusal.into(),
            }
        }
        vetted.truncate(MAX_ADDRESSES_TRIED);
        if vetted.is_empty() { Err(failure) } else { Ok(vetted) }
    }
}

pub fn keep_alive(socket: impl std::os::fd::AsFd) -> io::Result<()> {
    sockopt::set_socket_keepalive(&socket, true)?;
    Ok(sockopt::set_tcp_keepidle(&socket, KEEPALIVE_TIME)?)
}

impl From<Refusal> for ForwardError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Limit> for ForwardError {
    fn from(limit: Limit) -> Self {
        Self::Refused(limit.refusal())
    }
}

impl<T: Into<UpstreamError>> From<T> for ForwardError {
    fn from(error: T) -> Self {
        Self::Upstream(error.into())
    }
}
