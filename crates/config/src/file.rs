//! The files as they are written.

use crate::{Stored, credential, job};
use egress_policy::{
    Authority, Cidr, HostName, Limits, Mode, PresetName, RuleEntry, VariableName,
    deserialize_from_text,
};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};
use toml::Spanned;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub mode: Mode,
    pub single_use: bool,
    pub teardown: job::WrittenTeardown,
    pub publish: Option<job::WrittenPublish>,
    pub http: Http,
    pub presets: BTreeMap<Spanned<PresetName>, Vec<Spanned<RuleEntry>>>,
    pub network: Network,
    pub dns: Dns,
    pub upstream: Upstream,
    pub proxy: Proxy,
    pub metrics: Metrics,
    pub audit: Audit,
    pub limits: Limits,
    pub credentials: BTreeMap<Spanned<VariableName>, credential::Written>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub http: Http,
    pub network: PolicyNetwork,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct PolicyNetwork {
    pub tcp: Vec<Spanned<RuleEntry>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Http {
    pub read: Vec<Spanned<RuleEntry>>,
    pub write: Vec<Spanned<RuleEntry>>,
    pub deny: Vec<Spanned<RuleEntry>>,
    pub passthrough: Vec<Spanned<RuleEntry>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Network {
    pub tcp: Vec<Spanned<RuleEntry>>,
    pub private: BTreeMap<HostName, Vec<Cidr>>,
    pub deny_cidrs: Vec<Spanned<Cidr>>,
    pub builtin_deny_cidrs: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Dns {
    pub resolvers: Option<Spanned<Vec<Resolver>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Upstream {
    pub ca_files: Vec<Spanned<PathBuf>>,
    pub proxy: Option<ProxyUrl>,
    pub proxy_login: Option<Spanned<Stored>>,
    pub proxy_target: ProxyTarget,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Proxy {
    pub listen: Option<Spanned<Listen>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Metrics {
    pub listen: Option<Listen>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Audit {
    pub max_mib: Option<Spanned<i64>>,
    pub keep: Option<Spanned<i64>>,
}

/// `http://HOST[:PORT]`.
pub struct ProxyUrl(pub Authority);

/// An address and a port.
pub struct Listen(pub SocketAddr);

impl FromStr for ProxyUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rest = text
            .trim()
            .strip_prefix("http://")
            .ok_or("expected a URL like http://proxy.example.com:3128")?;
        if rest.contains('@') {
            return Err("take the user and password out of the URL, and name a file with them in `proxy_login`".into());
        }
        rest.trim_end_matches('/').parse().map(Self).map_err(|error| format!("{error}"))
    }
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().parse::<SocketAddr>() {
            Ok(address) if address.port() != 0 => Ok(Self(address)),
            _ => Err("expected an address and a port, like 172.17.0.1:9090"),
        }
    }
}

/// `ADDRESS[:PORT]`.
pub struct Resolver(pub SocketAddr);

impl FromStr for Resolver {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        (text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| (ip, 53).into())).map(Self))
            .map_err(|_| format!("{text:?} is not an address like 203.0.113.53"))
    }
}

deserialize_from_text!(Listen);
deserialize_from_text!(ProxyUrl);
deserialize_from_text!(Resolver);

/// What the upstream proxy is told to connect to.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyTarget {
    /// The one that was checked against the denied ranges.
    #[default]
    Address,
    /// It resolves the name again, and may get another address than the one that was checked.
    Name,
}
