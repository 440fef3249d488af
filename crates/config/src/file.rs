//! The files as they are written. The schema and `egress config show` are derived from these types,
//! and their comments are the schema's descriptions.

use crate::{SavedOptions, Stored, credential, job, spanned::Spanned};
use egress_policy::{
    Authority, Cidr, Limits, McpServer, Mode, NamePattern, PresetName, PrivateName, Rotation,
    RuleEntry, VariableName, serde_as_text,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    fmt,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

/// The config of egress. Every key is optional.
#[serde_with::skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(title = "egress.toml")]
pub struct Config {
    /// What becomes of a request that only lacks a rule: it is refused, allowed and recorded, or held for a person.
    pub mode: Mode,
    /// The node takes one job, ever.
    pub single_use: bool,
    /// What happens at the end of a job.
    pub teardown: job::WrittenTeardown,
    /// What `egress publish push` uses. No sandbox is offered it.
    pub publish: Option<job::WrittenPublish>,
    /// A rule is `[METHOD ]HOST[:PORT][/PATH]` or `@preset`.
    pub http: Http,
    /// Remote MCP servers, each as `HOST[:PORT][/PATH]`, and the tools that may be called.
    pub mcp: McpTable,
    /// Named lists of rules.
    pub presets: BTreeMap<Spanned<PresetName>, Vec<Spanned<RuleEntry>>>,
    /// Address ranges, and flows that are not HTTP.
    pub network: Network,
    /// Name resolution.
    pub dns: Dns,
    /// Connections to origins.
    pub upstream: Upstream,
    /// The explicit proxy.
    pub proxy: Proxy,
    /// Prometheus metrics and a health check.
    pub metrics: Metrics,
    pub audit: Rotation,
    pub limits: Limits,
    pub run: SavedOptions,
    /// Each credential, by the variable that holds its placeholder.
    pub credentials: BTreeMap<Spanned<VariableName>, credential::Written>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub http: Http,
    pub network: PolicyNetwork,
    pub mcp: McpTable,
    pub run: SavedOptions,
}

/// A sandbox's own credentials. It is read only to see that it has no other key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    #[serde(default, rename = "credentials")]
    _credentials: serde::de::IgnoredAny,
}

/// The lists of the config, a policy file or a profile, whose other keys are checked elsewhere.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Lists {
    pub http: Http,
    pub network: Network,
    pub mcp: McpTable,
}

pub type McpTable = BTreeMap<Spanned<McpServer>, Mcp>;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `tools`, under a header like [mcp.\"tools.example.com/mcp\"]"
)]
pub struct Mcp {
    /// The names of the tools, in which `*` stands for any text.
    pub tools: Vec<NamePattern>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct PolicyNetwork {
    pub tcp: Vec<Spanned<RuleEntry>>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Http {
    /// Where reads may go.
    pub read: Vec<Spanned<RuleEntry>>,
    /// Where any request may go.
    pub write: Vec<Spanned<RuleEntry>>,
    /// These beat every other rule.
    pub deny: Vec<Spanned<RuleEntry>>,
    /// These refuse like `deny`, and are left out of a run's summary.
    pub quiet: Vec<Spanned<RuleEntry>>,
    /// Hosts whose TLS is checked by name and never decrypted. This is a write grant.
    pub passthrough: Vec<Spanned<RuleEntry>>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Network {
    /// Each `HOST:PORT` to which any protocol may go. This is a write grant.
    pub tcp: Vec<Spanned<RuleEntry>>,
    /// What may lead into denied ranges, each with its ranges: a name, `*.DOMAIN` or an address.
    pub private: BTreeMap<PrivateName, Vec<Spanned<Cidr>>>,
    /// The ranges that are denied besides the built-in ones.
    pub deny_cidrs: Vec<Spanned<Cidr>>,
    /// Deny metadata, private ranges and the host's own addresses.
    pub builtin_deny_cidrs: bool,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            tcp: Vec::new(),
            private: BTreeMap::new(),
            deny_cidrs: Vec::new(),
            builtin_deny_cidrs: true,
        }
    }
}

#[serde_with::skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Dns {
    /// Each `ADDRESS[:PORT]`, asked in order. By default they are the host's own.
    #[schemars(length(min = 1))]
    pub resolvers: Option<Spanned<Vec<Resolver>>>,
}

#[serde_with::skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Upstream {
    /// PEM files of roots to trust besides the system's.
    pub ca_files: Vec<Spanned<PathBuf>>,
    /// The site's own proxy, as `http://HOST:PORT`.
    pub proxy: Option<ProxyUrl>,
    /// Where its `USER:PASSWORD` is.
    pub proxy_login: Option<Spanned<Stored>>,
    pub proxy_target: ProxyTarget,
}

#[serde_with::skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Proxy {
    /// `ADDRESS:PORT`. By default it is off.
    pub listen: Option<Spanned<Listen>>,
}

#[serde_with::skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Metrics {
    /// `ADDRESS:PORT`. By default it is off.
    pub listen: Option<Listen>,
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

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(Listen);

impl fmt::Display for ProxyUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "http://{}", self.0)
    }
}

serde_as_text!(ProxyUrl);

impl fmt::Display for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(Resolver);

/// What the upstream proxy is told to connect to.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProxyTarget {
    /// The one that was checked against the denied ranges.
    #[default]
    Address,
    /// It resolves the name again, and may get another address than the one that was checked.
    Name,
}
