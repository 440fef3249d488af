//! The one way out: resolves a name, checks the address, and connects to that very address.

use super::{Alpn, Answer, Resolver, Stream, TlsClient, Trouble, TroubleKind, Wire, own_addresses};
use crate::{
    policy::{DenyRanges, Host, Refusal, VettedAddr},
    sys,
};
use hickory_proto::rr::RecordType;
use rustix::net::sockopt;
use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::net::TcpStream;

/// For all of a host's addresses together.
const CONNECT_TIME: Duration = Duration::from_secs(10);
const MAX_ADDRESSES_TRIED: usize = 4;

/// Listing the host's addresses costs more than a connection does, so the list is kept this long.
const OWN_ADDRESSES_TIME: Duration = Duration::from_millis(100);

/// An origin may be silent for any length of time, so only TCP can tell that it has gone.
const KEEPALIVE_TIME: Duration = Duration::from_secs(60);

pub struct Dialler {
    pub resolver: Resolver,
    pub ranges: DenyRanges,
    tls: TlsClient,
    own: Mutex<Option<(Instant, Arc<[Ipv4Addr]>)>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub host: Host,
    pub port: u16,
    /// `None` for plain HTTP.
    pub tls: Option<Alpn>,
}

/// Why a request got no answer from its origin.
#[derive(Debug)]
pub enum Failure {
    Refused(Refusal),
    Trouble(Trouble),
}

impl Dialler {
    pub fn new(resolver: Resolver, ranges: DenyRanges, tls: TlsClient) -> Self {
        Self { resolver, ranges, tls, own: Mutex::default() }
    }

    pub async fn dial(&self, target: &Target) -> Result<Stream, Failure> {
        let addresses = self.vetted(target).await?;
        let wire = Wire::new(connect(&addresses).await?)?;
        match target.tls {
            Some(alpn) => Ok(self.tls.connect(&target.host, alpn, wire).await?),
            None => Ok(Stream::Plain(wire)),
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

    async fn vetted(&self, target: &Target) -> Result<Vec<VettedAddr>, Failure> {
        let resolved = match &target.host {
            Host::Ip(ip) => vec![*ip],
            Host::Name(name) => match self.resolver.lookup(name, RecordType::A).await? {
                Answer::NoSuchName => {
                    return Err(TroubleKind::Dns.because("the name does not exist").into());
                }
                answer => answer.addresses().into_iter().map(IpAddr::V4).collect(),
            },
        };
        let own = self.own_addresses()?;
        let (mut vetted, mut failure) =
            (Vec::new(), TroubleKind::Dns.because("it has no IPv4 address").into());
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

async fn connect(addresses: &[VettedAddr]) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        let attempt = tokio::time::timeout(
            CONNECT_TIME / addresses.len() as u32,
            TcpStream::connect(address.get()),
        );
        match attempt.await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
            Ok(stream) => {
                sockopt::set_socket_keepalive(&stream, true)?;
                sockopt::set_tcp_keepidle(&stream, KEEPALIVE_TIME)?;
                return Ok(stream);
            }
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl<T: Into<Trouble>> From<T> for Failure {
    fn from(trouble: T) -> Self {
        Self::Trouble(trouble.into())
    }
}
