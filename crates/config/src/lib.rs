//! The config file, policy files and policy flags, checked and merged.

#![forbid(unsafe_code)]

mod credential;
mod describe;
mod document;
mod edit;
mod file;
mod gateway;
mod host;
mod hosts_file;
mod job;
mod lists;
mod login_file;
mod model;
pub mod profile;
mod provenance;
mod saved_options;
mod saved_rule;
mod source;
mod spanned;

pub use credential::{AWS_KEY_ID, AWS_SECRET, AWS_SESSION, Credential, Scheme, Usage, providers};
pub use describe::schema;
pub use document::Document;
pub use edit::Draft;
pub use file::ProxyTarget;
pub use gateway::with_stored;
pub use host::{HostDns, RESOLV_CONF, SystemRoots};
pub use hosts_file::{HOSTS, HostsFile};
pub use job::GITHUB_API;
pub use lists::{PolicyFlags, check_tunnels};
pub use provenance::WrittenRule;
pub use saved_options::{Memory, Processes, SavedOptions, Timeout};
pub use saved_rule::PolicyFile;
pub use source::{
    Access, AppId, Bitwarden, ClientAuth, GithubApp, OAuth2, Service, SourceKind, Stored,
};

use self::{
    credential::Written, file::Listen, gateway::UnusableUrl, job::Publish, lists::expand_rules,
};
use crate::spanned::Spanned;
use anyhow::{Context, Result, anyhow, bail};
use egress_policy::{
    Authority, DenyRanges, Limits, Openings, Presets, PrivateEntry, Rotation, RuleEntry, Rules,
    VariableName,
};
use egress_sys::Environment;
use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::{Path, PathBuf},
};

pub const DEFAULT_PATH: &str = "/etc/egress/egress.toml";

/// The size of the kernel's table, less room for the built-in entries and the host's addresses.
const MAX_DENY_CIDRS: usize = 50_000;
/// Each may have a thread, and is searched for in every request.
const MAX_CREDENTIALS: usize = 1_000;

pub struct Config {
    pub ranges: DenyRanges,
    /// Empty for the host's own.
    pub resolvers: Vec<SocketAddr>,
    pub ca_files: Vec<Located<PathBuf>>,
    pub upstream: Option<Upstream>,
    /// The explicit proxy's address.
    pub listen: Option<SocketAddr>,
    pub metrics: Option<SocketAddr>,
    pub rotation: Rotation,
    pub limits: Limits,
    pub single_use: bool,
    /// Asks for the deletion of a single-use node.
    pub hook: Option<Located<Vec<String>>>,
    pub publish: Option<Publish>,
    pub credentials: Vec<Located<Credential>>,
    pub rules: Rules,
    pub presets: Presets,
    pub run: SavedOptions,
    /// The keys and base URLs in the environment that go unused, and why.
    pub notes: Vec<String>,
    /// The limits on the subscriptions that profiles find, by their credential's name.
    subscriptions: BTreeMap<VariableName, Written>,
    document: Document,
}

/// The site's own proxy.
pub struct Upstream {
    pub address: Authority,
    pub login: Option<Located<Stored>>,
    pub target: ProxyTarget,
}

/// A value with the `FILE:LINE:COLUMN` that set it, for errors that show only when it is used.
#[derive(Clone)]
pub struct Located<T> {
    pub value: T,
    pub place: String,
}

impl Located<Credential> {
    pub fn describe(&self) -> String {
        format!("{}: credential {}", self.place, self.value.name)
    }

    fn ignored_urls(&self) -> impl Iterator<Item = String> {
        self.value.ignored_urls.iter().map(|variable| {
            format!(
                "{}: ${variable} is ignored, since the key is not from the variable beside it; to send the key there, name that server in `hosts`",
                self.describe()
            )
        })
    }
}

impl Config {
    /// What stands in for a file where there is none: the providers whose keys `environment` holds.
    pub fn discover(environment: &Environment) -> Result<Self> {
        let mut config = Self::parse(&Document::default(), environment)?;
        let found = providers()
            .filter(|(_, names)| names.iter().any(|name| environment.is_set(name.as_str())));
        for (name, _) in found {
            match Credential::new(name.clone(), Written::default(), environment) {
                Ok(value) => {
                    config.credentials.push(Located { value, place: "the environment".into() })
                }
                // A shell that is set up for a local model must still be able to run other jobs.
                Err(error) if error.is::<UnusableUrl>() => {
                    config.notes.push(format!("{name} is left out: {error}"))
                }
                // It needs a config to name its hosts.
                Err(_) => {}
            }
        }
        Ok(config)
    }

    /// `environment` is asked which of a credential's names is set, and for a provider's endpoint.
    pub fn parse(document: &Document, environment: &Environment) -> Result<Self> {
        let file: self::file::Config = document.parse()?;
        let mut presets = Presets::built_in();
        for (name, entries) in file.presets {
            let rules = entries.into_iter().map(|entry| match entry.get_ref() {
                RuleEntry::Rule(rule) => Ok(rule.clone()),
                RuleEntry::Preset(_) => {
                    Err(document.error(&entry, "a preset holds rules, not presets"))
                }
            });
            (presets.define(name.get_ref().clone(), rules.collect::<Result<_>>()?))
                .map_err(|error| document.error(&name, error))?;
        }
        let network = file.network;
        if let Some(extra) = network.deny_cidrs.get(MAX_DENY_CIDRS) {
            return Err(
                document.error(extra, format!("at most {MAX_DENY_CIDRS} ranges fit; merge some"))
            );
        }
        if let Some(none) = file.dns.resolvers.as_ref().filter(|list| list.get_ref().is_empty()) {
            return Err(
                document.error(none, "name a resolver, or remove the key to use the host's")
            );
        }
        if let Some(extra) = file.credentials.keys().nth(MAX_CREDENTIALS) {
            return Err(document
                .error(extra, format!("at most {MAX_CREDENTIALS} credentials fit; remove some")));
        }
        let directory = document.path().parent().unwrap_or(Path::new("."));
        let mut credentials: Vec<Located<Credential>> = Vec::new();
        let mut subscriptions = BTreeMap::new();
        for (name, written) in file.credentials {
            let fail = |error| {
                document.error(&name, format_args!("credential {}: {error}", name.get_ref()))
            };
            if let Some(login) = profile::Login::limited_by(name.get_ref(), &written) {
                login.credential_with(Some(&written), None, environment).map_err(fail)?;
                subscriptions.insert(name.into_inner(), written);
                continue;
            }
            let mut value =
                Credential::new(name.get_ref().clone(), written, environment).map_err(fail)?;
            let shares_a_name = |other: &&Located<Credential>| {
                other.value.names().any(|name| value.names().any(|own| own == name))
            };
            if let Some(other) = credentials.iter().find(shares_a_name) {
                return Err(fail(anyhow!(
                    "it and {} are names of one credential; remove one, or set `aliases = []` in both",
                    other.value.name
                )));
            }
            value.source.anchor(directory);
            credentials.push(Located { value, place: document.place(name.span().start) });
        }
        let ca_file = |path: Spanned<PathBuf>| Located {
            value: directory.join(path.get_ref()),
            place: document.place(path.span().start),
        };
        let login = file.upstream.proxy_login.map(|login| {
            let (place, mut value) = (document.place(login.span().start), login.into_inner());
            value.anchor(directory);
            Located { value, place }
        });
        if let (None, Some(login)) = (&file.upstream.proxy, &login) {
            bail!("{}: `proxy_login` needs `proxy`; add it, or remove this", login.place);
        }
        let is_everywhere =
            |listen: &&Spanned<Listen>| listen.get_ref().0.ip().to_canonical().is_unspecified();
        if let Some(listen) = file.proxy.listen.as_ref().filter(is_everywhere) {
            return Err(
                document.error(listen, "this would listen on every network; name one address")
            );
        }
        let metrics = file.metrics.listen.map(|address| address.0);
        let mut private = Openings::default();
        for (name, range) in network
            .private
            .iter()
            .flat_map(|(name, ranges)| ranges.iter().map(move |range| (name, range)))
        {
            private.entries.push(
                PrivateEntry::new(name.clone(), *range.get_ref())
                    .map_err(|error| document.error(range, error))?,
            );
        }
        let rules = Rules {
            mode: file.mode,
            ..expand_rules(document, &file.http, &network.tcp, &file.mcp, &presets)?
        };
        check_tunnels(&rules, credentials.iter().map(|one| &one.value))
            .with_context(|| document.path().display().to_string())?;
        let config = Self {
            upstream: (file.upstream.proxy).map(|url| Upstream {
                address: url.0,
                login,
                target: file.upstream.proxy_target,
            }),
            listen: file.proxy.listen.map(|address| address.into_inner().0),
            metrics,
            single_use: file.single_use,
            hook: file.teardown.hook(file.single_use, document, directory)?,
            publish: file
                .publish
                .map(|written| written.check(&credentials, document, directory))
                .transpose()?,
            rotation: file.audit,
            limits: file.limits,
            ranges: DenyRanges {
                built_in: network.builtin_deny_cidrs,
                added: network.deny_cidrs.into_iter().map(Spanned::into_inner).collect(),
                private,
                metrics_port: metrics.map(|address| address.port()),
            },
            resolvers: file
                .dns
                .resolvers
                .into_iter()
                .flat_map(Spanned::into_inner)
                .map(|r| r.0)
                .collect(),
            ca_files: file.upstream.ca_files.into_iter().map(ca_file).collect(),
            notes: credentials.iter().flat_map(Located::ignored_urls).collect(),
            credentials,
            rules,
            presets,
            run: file.run,
            subscriptions,
            document: document.clone(),
        };
        config.check_applicable(&PolicyFlags::default()).map(|()| config)
    }

    /// Those for workers, and the one for publishing.
    pub fn all_credentials(&self) -> impl Iterator<Item = &Located<Credential>> {
        self.credentials.iter().chain(self.publish.iter().map(|publish| &publish.credential))
    }

    /// Every secret that it refers to.
    pub fn stored(&self) -> Vec<Stored> {
        let sources = self.all_credentials().flat_map(|one| one.value.source.stored());
        sources.chain(self.proxy_login().map(|login| login.value.clone())).collect()
    }

    pub fn proxy_login(&self) -> Option<&Located<Stored>> {
        self.upstream.as_ref()?.login.as_ref()
    }

    /// The host's variables that it reads, or might.
    pub fn variables(&self) -> BTreeSet<VariableName> {
        let login = self.proxy_login().and_then(|login| login.value.variable());
        self.all_credentials().flat_map(|one| one.value.variables()).chain(login.cloned()).collect()
    }
}

#[cfg(test)]
mod tests;
