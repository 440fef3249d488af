//! How this host is set up: its addresses, resolvers and roots.

use anyhow::{Context, Result};
use egress_policy::HostName;
use egress_sys as sys;
use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

pub const RESOLV_CONF: &str = "/etc/resolv.conf";

/// Where Debian, Fedora up to 43, later ones and SUSE keep theirs. Alpine and Arch follow Debian.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/ca-bundle.pem",
];

pub struct HostDns {
    pub resolvers: Vec<SocketAddr>,
    pub search: Vec<HostName>,
    /// The host's file without the resolvers that a worker could not reach, the IPv6 ones.
    pub for_worker: String,
}

#[derive(Default)]
pub struct SystemRoots {
    pub path: Option<PathBuf>,
    pub pem: String,
}

impl HostDns {
    /// The host's resolvers, unless the config has `stated` any.
    pub fn unless(self, stated: &[SocketAddr]) -> Vec<SocketAddr> {
        if stated.is_empty() { self.resolvers } else { stated.into() }
    }

    pub fn read() -> Result<Self> {
        let text = sys::if_found(fs::read(RESOLV_CONF));
        let text = text.with_context(|| format!("cannot read {RESOLV_CONF}"))?.unwrap_or_default();
        // Like the C library, this passes over lines that it cannot read.
        let (mut file, _) = resolv_conf::Config::parse_with_errors(&text);
        let resolvers =
            file.get_nameservers_or_local().into_iter().map(|ip| (IpAddr::from(ip), 53).into());
        let resolvers = resolvers.collect();
        let mut search: Vec<_> = file.get_last_search_or_domain().cloned().collect();
        if search.is_empty() {
            // The C library then searches the domain of the host's name.
            let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
            search.extend(host.split_once('.').map(|(_, domain)| domain.to_owned()));
        }
        file.nameservers.retain(|ip| IpAddr::from(ip).is_ipv4());
        let search = search.iter().filter_map(|domain| domain.parse().ok()).collect();
        Ok(Self { resolvers, search, for_worker: file.to_string() })
    }
}

impl SystemRoots {
    pub fn read() -> Result<Self> {
        let Some(path) = BUNDLES.iter().map(Path::new).find(|path| path.exists()) else {
            return Ok(Self::default());
        };
        let pem = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: Some(path.into()), pem: String::from_utf8_lossy(&pem).into() })
    }
}
