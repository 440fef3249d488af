//! Asks the approved resolvers, and nobody else.

use super::{Trouble, TroubleKind};
use crate::policy::HostName;
use hickory_proto::rr::{Name, RData, RecordType};
use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig},
    net::{NetError, runtime::TokioRuntimeProvider},
};
use std::{
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

/// Shorter than the five seconds after which a C library gives up, so that it hears SERVFAIL.
const TIME_LIMIT: Duration = Duration::from_secs(4);

pub struct Resolver(TokioResolver);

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
        let server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        let config = ResolverConfig::from_name_servers(resolvers.iter().map(server).collect());
        let mut builder =
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let options = builder.options_mut();
        options.use_hosts_file = ResolveHosts::Never;
        options.timeout = TIME_LIMIT / 2;
        options.attempts = 1;
        // All at once, so that one that is down costs no time.
        options.num_concurrent_reqs = resolvers.len();
        options.max_active_requests = 1024;
        Ok(Self(builder.build()?))
    }

    /// The query is built from these two values alone: nothing else of a worker's packet leaves.
    pub async fn lookup(&self, name: &HostName, kind: RecordType) -> Result<Answer, Trouble> {
        let labels = name.as_str().split('.').map(str::as_bytes);
        let name = Name::from_labels(labels).map_err(|error| TroubleKind::Dns.because(error))?;
        let lookup = tokio::time::timeout(TIME_LIMIT, self.0.lookup(name, kind));
        match lookup.await.unwrap_or(Err(NetError::Timeout)) {
            Ok(found) => {
                let records = found.answers().iter().filter(|record| record.record_type() == kind);
                let ttl =
                    found.valid_until().saturating_duration_since(Instant::now()).as_secs() as u32;
                Ok(Answer::Records {
                    data: records.map(|record| record.data.clone()).collect(),
                    ttl,
                })
            }
            Err(error) if error.is_nx_domain() => Ok(Answer::NoSuchName),
            Err(error) if error.is_no_records_found() => {
                Ok(Answer::Records { data: Vec::new(), ttl: 0 })
            }
            Err(NetError::Timeout) => {
                Err(TroubleKind::DnsTimeout.because("no resolver answered in time"))
            }
            Err(error) => Err(TroubleKind::Dns.because(error)),
        }
    }
}

impl Answer {
    pub fn addresses(&self) -> Vec<Ipv4Addr> {
        let Self::Records { data, .. } = self else { return Vec::new() };
        data.iter()
            .filter_map(|data| if let RData::A(a) = data { Some(a.0) } else { None })
            .collect()
    }
}
