//! Turns a policy, and what it refers to, into the terms of a sandbox. No I/O.

use super::cluster::{Cluster, Custom, Key, Variables};
use crate::{
    assignment::{self, KEYS_DIRECTORY},
    resources::{CredentialSpec, ListedService, PolicySpec},
};
use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use egress_api::SandboxSpec;
use egress_config::{Config, Credential, Document, check_tunnels};
use egress_ipc::{Fetched, Issued, trust};
use egress_policy::{Host, HostName, HostPattern, MAX_OPENINGS, Mode, Rule, Service};
use egress_sys::Environment;
use kube::core::{Selector, SelectorExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddrV4,
    num::NonZeroU16,
    time::SystemTime,
};

const MAX_CREDENTIALS: usize = 64;
/// The kernel's table of 16,384 is shared by a node's pods, and none of them may fill it.
const MAX_PORTS: usize = 64;

pub struct Terms {
    pub spec: SandboxSpec,
    /// By the names of their files.
    pub keys: BTreeMap<String, String>,
    /// Why the policy opens nothing.
    pub fault: Option<String>,
    /// Why each Service or credential that it names is left out.
    pub left_out: Vec<String>,
}

/// An EgressCredential that can be used.
pub struct Offer {
    credential: Credential,
    namespaces: Selector,
    /// Its table in a config.
    text: String,
    file: String,
    key: String,
}

impl Terms {
    pub fn of(policy @ (namespace, name): &Key, cluster: &Cluster) -> Self {
        let closed = assignment::closed(seed(namespace, cluster), Some(cluster.domain.clone()));
        let empty = |spec| Self { spec, keys: BTreeMap::new(), fault: None, left_out: Vec::new() };
        let mut terms = empty(closed.clone());
        let found = cluster
            .policies
            .get(policy)
            .with_context(|| format!("there is no EgressPolicy {name:?}"));
        match found.and_then(|found| terms.open(parse(found)?, namespace, cluster)) {
            Ok(()) => terms,
            Err(error) => Self { fault: Some(format!("{error:#}")), ..empty(closed) },
        }
    }

    fn open(&mut self, policy: PolicySpec, namespace: &str, cluster: &Cluster) -> Result<()> {
        ensure!(
            policy.credentials.len() <= MAX_CREDENTIALS && policy.services.len() <= MAX_OPENINGS,
            "at most {MAX_CREDENTIALS} credentials and {MAX_OPENINGS} Services fit; name fewer"
        );
        let mut credentials = BTreeMap::new();
        for name in &policy.credentials {
            match Offer::to(namespace, name, cluster) {
                Ok(Offer { text, file, key, .. }) => {
                    credentials.insert(name, text);
                    self.keys.insert(file, key);
                }
                Err(error) => self.left_out.push(format!("credential {name}: {error:#}")),
            }
        }
        for listed in &policy.services {
            match services(listed, namespace, cluster) {
                Ok(services) => self.spec.services.extend(services),
                Err(error) => self.left_out.push(format!("Service {}: {error:#}", listed.name)),
            }
        }
        let lists = json!({"http": policy.http, "network": {"tcp": policy.tcp}, "mcp": policy.mcp});
        let spec = &mut self.spec;
        spec.policy = Some(to_toml(&lists)?);
        spec.own_credentials = Some(credentials.into_values().collect());
        [spec.enforce, spec.learn, spec.ask] =
            [Mode::Enforce, Mode::Learn, Mode::Ask].map(|mode| policy.mode == Some(mode));
        (spec.ingress, spec.repo, spec.max_tokens) =
            (policy.ingress.ports, policy.repo, policy.max_tokens);
        check(spec, &cluster.config).map_err(|error| {
            let texts = [("policy", &spec.policy), ("own_credentials", &spec.own_credentials)];
            texts.into_iter().fold(error, |error, (name, text)| {
                quote(error, name, text.as_deref().unwrap_or_default())
            })
        })
    }
}

impl Offer {
    pub fn new(found: &Custom, cluster: &Cluster) -> Result<Self> {
        let CredentialSpec { env, secret_ref, namespace_selector, mut others } = parse(found)?;
        ensure!(!others.contains_key("source"), "its key comes from `secretRef`; remove `source`");
        let (name, field) = (secret_ref.name, secret_ref.key);
        let secret = cluster.secrets.get(&(cluster.own_namespace.clone(), name.clone()));
        let secret = secret.with_context(|| {
            format!("there is no Secret {name} in the namespace {}", cluster.own_namespace)
        })?;
        let key = secret
            .data
            .get(&field)
            .with_context(|| format!("the Secret {name} has no key {field}"))?;
        let key = String::from_utf8(key.clone())
            .map_err(|_| anyhow!("the Secret {name} does not hold text"))?;
        Fetched::parse(&key, SystemTime::UNIX_EPOCH)
            .with_context(|| format!("cannot use the Secret {name}"))?;

        let file = format!("{}.{field}", secret.version);
        others.insert("source".into(), json!({"file": format!("{KEYS_DIRECTORY}/{file}")}));
        let text = to_toml(&json!({"credentials": {env.as_str(): others}}))?;
        let config =
            Config::parse(&Document::new("spec".into(), text.clone()), &Environment::default());
        let credential = config.map_err(|error| quote(error, "spec", &text))?.credentials.pop();
        Ok(Self {
            credential: credential.context("it is not a credential that a pod can use")?.value,
            namespaces: namespace_selector.try_into().context("namespaceSelector")?,
            text,
            file,
            key,
        })
    }

    fn to(namespace: &str, name: &str, cluster: &Cluster) -> Result<Self> {
        let found = cluster
            .credentials
            .get(&(String::new(), name.into()))
            .context("there is no such EgressCredential")?;
        // Its status is the admin's to read.
        let offer = Self::new(found, cluster)
            .map_err(|_| anyhow!("it is not ready; its status says why"))?;
        ensure!(
            offer.is_for(namespace, cluster),
            "its namespaceSelector does not match this namespace"
        );
        Ok(offer)
    }

    fn is_for(&self, namespace: &str, cluster: &Cluster) -> bool {
        cluster.namespace(namespace).is_some_and(|found| self.namespaces.matches(&found.labels))
    }
}

/// Returns the variables of a namespace's pods. They cover every key that it may use, so that a running pod can change its policy.
pub fn variables(namespace: &str, offers: &[Offer], cluster: &Cluster) -> Variables {
    let seed = seed(namespace, cluster).unwrap_or_default();
    let offers = offers.iter().filter(|offer| offer.is_for(namespace, cluster));
    let issued = Vec::from_iter(
        offers.map(|offer| Issued::new(&offer.credential, Default::default(), &seed)),
    );
    let mut variables = trust::variables(&issued);
    // A JVM reads this too. The usual variable would replace that of the pod's image.
    variables.insert("_JAVA_OPTIONS".into(), trust::JAVA_OPTIONS.1.into());
    variables
}

/// A placeholder is no secret: it works only in a sandbox that has been given its key.
fn seed(namespace: &str, cluster: &Cluster) -> Option<String> {
    Some(cluster.namespace(namespace).map_or(namespace, |found| &found.uid).into())
}

fn services(
    listed: &ListedService,
    own_namespace: &str,
    cluster: &Cluster,
) -> Result<Vec<Service>> {
    let namespace = listed.namespace.as_ref().map_or(own_namespace, HostName::as_str);
    let key = (namespace.into(), listed.name.to_string());
    // The cluster's DNS or a proxy in it would lead round the admin's denies.
    ensure!(
        namespace == own_namespace || cluster.shared_services.contains(&key),
        "it is in another namespace; have the admin add {namespace}/{} to the chart's `sharedServices`",
        listed.name
    );
    let found = cluster.services.get(&key);
    let found = found.with_context(|| format!("there is none in the namespace {namespace}"))?;
    let ip = found.address.context("it has no IPv4 cluster address")?;
    let name: HostName = format!("{}.{namespace}.svc.{}", listed.name, cluster.domain).parse()?;
    let ports =
        listed.ports.as_ref().map(|ports| ports.iter().copied().map(NonZeroU16::get).collect());
    let host = HostPattern::Exact(Host::Name(name.clone()));
    let open = |port: u16| {
        ensure!(found.tcp_ports.contains(&port), "it has no TCP port {port}");
        let denies =
            |rule: &Rule| rule.host.covers(&host) && rule.port.is_none_or(|own| own == port);
        let is_denied = cluster.admin_ranges.denies(ip.into(), &[])
            || cluster.config.rules.denying().any(denies);
        ensure!(!is_denied, "the cluster's config denies it");
        Ok(Service { name: Some(name.clone()), address: SocketAddrV4::new(ip, port) })
    };
    let ports = ports.unwrap_or_else(|| found.tcp_ports.clone());
    ensure!(ports.len() <= MAX_OPENINGS, "it has too many ports; name those to use in `ports`");
    ports.into_iter().map(open).collect()
}

/// Fails where a node's agent would.
fn check(spec: &SandboxSpec, config: &Config) -> Result<()> {
    let flags = spec.policy_flags();
    let rules = config.rules_for(&flags)?;
    if let Some(rule) = rules.allowing().find(|rule| rule.host.is_localhost()) {
        bail!(
            "the rule \"{rule}\" can never apply, since a pod's `localhost` is its own; remove it"
        );
    }
    let ports = BTreeSet::from_iter(rules.named_ports());
    ensure!(ports.len() <= MAX_PORTS, "the rules name over {MAX_PORTS} ports; name fewer");
    check_tunnels(&rules, config.credentials_for(&flags)?.iter().map(|one| &one.value))?;
    config.check_applicable(&flags)
}

fn parse<T: DeserializeOwned>(resource: &Custom) -> Result<T> {
    serde_path_to_error::deserialize(&resource.spec).map_err(|error| anyhow!("{error}"))
}

fn to_toml(value: &Value) -> Result<String> {
    toml::to_string_pretty(value)
        .map_err(|_| anyhow!("a value is empty; give it one, or remove its key"))
}

/// Nobody has seen the TOML that an error points into, so the line itself takes the place of its number.
fn quote(error: Error, file: &str, text: &str) -> Error {
    let message = format!("{error:#}");
    let quoted = || {
        let (line, rest) = message.strip_prefix(file)?.strip_prefix(':')?.split_once(':')?;
        let line = text.lines().nth(line.parse::<usize>().ok()?.checked_sub(1)?)?;
        Some(anyhow!("{:.200}: {}", line.trim().trim_end_matches(','), rest.split_once(": ")?.1))
    };
    quoted().unwrap_or(error)
}
