//! Asks the approved resolvers, and nobody else.

use crate::{UpstreamError, UpstreamErrorKind};
use egress_policy::HostName;
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig},
    lookup::Lookup,
    net::{NetError, runtime::TokioRuntimeProvider},
};
use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

/// Shorter than the five seconds after which a C library gives up, so that it hears SERVFAIL.
const TIME_LIMIT: Duration = Duration::from_secs(4);

/// Like the C library, it turns to a later resolver only when an earlier one has failed: the first
/// may know names that the others do not, and that they should not hear of.
pub struct Resolver(Vec<TokioResolver>);

pub enum Answer {
    /// With aliases followed. There may be none.
    Records {
        data: Vec<RData>,
        ttl: u32,
    },
    NoSuchName,
}

impl Resolver {
    pub fn new(resolvers: &[SocketAddr]) -> anyhow::Result<Self> {
        let one = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            for connection in &mut server.connections {
                connection.port = address.port();
            }
            let config = ResolverConfig::from_name_servers(vec![server]);
            let mut builder =
                TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
            let options = builder.options_mut();
            options.use_hosts_file = ResolveHosts::Never;
            options.timeout = TIME_LIMIT;
            options.attempts = 0;
            options.cache_size = 2048;
            options.max_active_requests = 1024;
            builder.build()
        };
        Ok(Self(resolvers.iter().map(one).collect::<Result<_, _>>()?))
    }

    /// The query is built from these two values alone: nothing else of a worker's packet leaves.
    pub async fn lookup(&self, name: &HostName, kind: RecordType) -> Result<Answer, UpstreamError> {
        let labels = name.as_str().split('.').map(str::as_bytes);
        let name =
            Name::from_labels(labels).map_err(|error| UpstreamErrorKind::Dns.because(error))?;
        let mut outcome = Err(UpstreamErrorKind::Dns.because("there is no resolver"));
        for resolver in &self.0 {
            let lookup = tokio::time::timeout(
                TIME_LIMIT / self.0.len() as u32,
                resolver.lookup(name.clone(), kind),
            );
            outcome = Answer::from_lookup(lookup.await.unwrap_or(Err(NetError::Timeout)), kind);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

impl Answer {
    pub fn with_addresses(addresses: &[Ipv4Addr], ttl: u32) -> Self {
        Self::Records { data: addresses.iter().map(|ip| RData::A((*ip).into())).collect(), ttl }
    }

    pub fn addresses(&self) -> Vec<Ipv4Addr> {
        let Self::Records { data, .. } = self else { return Vec::new() };
        data.iter()
            .filter_map(|data| if let RData::A(a) = data { Some(a.0) } else { None })
            .collect()
    }

    fn from_lookup(
        lookup: Result<Lookup, NetError>,
        kind: RecordType,
    ) -> Result<Self, UpstreamError> {
        match lookup {
            Ok(found) => {
                let records = found.answers().iter().filter(|record| record.record_type() == kind);
                let ttl =
                    found.valid_until().saturating_duration_since(Instant::now()).as_secs() as u32;
                Ok(Self::Records { data: records.map(|record| record.data.clone()).collect(), ttl })
            }
            Err(error) if error.is_nx_domain() => Ok(Self::NoSuchName),
            Err(error) if error.is_no_records_found() => {
                Ok(Self::Records { data: Vec::new(), ttl: 0 })
            }
            Err(NetError::Timeout) => {
                Err(UpstreamErrorKind::DnsTimeout.because("no resolver answered in time"))
            }
            Err(error) => Err(UpstreamErrorKind::Dns.because(error)),
        }
    }
}
