//! The files as they are written.

use super::{VariableName, credential};
use crate::policy::{Cidr, Entry, HostName, PresetName, serde_as_text};
use serde::Deserialize;
use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};
use toml::Spanned;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub http: Http,
    pub presets: BTreeMap<Spanned<PresetName>, Vec<Spanned<Entry>>>,
    pub network: Network,
    pub dns: Dns,
    pub upstream: Upstream,
    pub credentials: BTreeMap<Spanned<VariableName>, credential::Written>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub http: Http,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Http {
    pub read: Vec<Spanned<Entry>>,
    pub write: Vec<Spanned<Entry>>,
    pub deny: Vec<Spanned<Entry>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Network {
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

impl fmt::Display for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(Resolver);
