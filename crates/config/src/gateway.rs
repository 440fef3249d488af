//! The variables that point a provider's clients at another server, such as `OPENAI_BASE_URL`.
//!
//! A key that is exported beside one is that server's key, and must not go to the provider.

use crate::credential::{self, KeyHost};
use anyhow::{Result, anyhow, bail};
use egress_inspect::model::is_version;
use egress_policy::{HttpsUrl, Rule, VariableName};
use egress_sys::Environment;

/// Where LiteLLM, the most common gateway, answers a key with a new one.
const MINTING: [&str; 4] = [
    "POST */**/key/generate",
    "POST */**/key/**/regenerate",
    "POST */**/key/service-account/generate",
    "POST */**/user/new",
];

/// What a provider's base URLs mean for one credential.
#[derive(Default)]
pub(super) struct Gateways {
    /// These replace the credential's hosts, unless there are none.
    pub hosts: Vec<Rule>,
    /// The variables that the worker gets.
    pub passed: Vec<(VariableName, HttpsUrl)>,
    /// The variables that are set, and that the key does not follow.
    pub ignored: Vec<VariableName>,
}

/// A credential's hosts, and where they and its key come from.
pub(super) struct Terms<'a> {
    pub providers_hosts: &'a [Rule],
    pub written_hosts: Option<&'a [Rule]>,
    pub is_key_from_environment: bool,
}

/// A base URL that its key cannot be sent to.
#[derive(Debug, thiserror::Error)]
#[error("${variable} says where its key belongs, but {problem}")]
pub(super) struct UnusableUrl {
    variable: VariableName,
    problem: String,
}

impl Gateways {
    pub fn read(
        variables: &[VariableName],
        terms: &Terms,
        environment: &Environment,
    ) -> Result<Self> {
        let mut gateways = Self::default();
        for variable in variables.iter().filter(|one| environment.is_set(one.as_str())) {
            match gateways.add(variable, terms, environment) {
                Ok(()) => {}
                Err(_) if !terms.is_key_from_environment => gateways.ignored.push(variable.clone()),
                Err(problem) => {
                    bail!(UnusableUrl { variable: variable.clone(), problem: problem.to_string() })
                }
            }
        }
        Ok(gateways)
    }

    /// Endpoints that are refused besides the provider's own.
    pub fn minting(&self) -> Vec<Rule> {
        let rules = MINTING.iter().filter(|_| !self.hosts.is_empty());
        rules.map(|rule| rule.parse().expect("it is a rule")).collect()
    }

    fn add(
        &mut self,
        variable: &VariableName,
        terms: &Terms,
        environment: &Environment,
    ) -> Result<()> {
        let text = environment.get(variable.as_str()).unwrap_or_default().to_string_lossy();
        let url: HttpsUrl =
            text.parse().map_err(|error| anyhow!("{error}; change it, or unset it"))?;
        let beneath = rule_beneath(&url)?;
        let names_it = |rule: &&Rule| {
            rule.host.overlaps(&beneath.host) && rule.port.unwrap_or(443) == url.port()
        };
        let listed: Vec<_> =
            terms.written_hosts.unwrap_or(terms.providers_hosts).iter().filter(names_it).collect();
        if terms.providers_hosts.iter().any(|rule| names_it(&rule)) {
            // It only spells out the default, as GitHub's runners do for every job.
            self.passed.extend(listed.first().map(|_| (variable.clone(), url)));
            return Ok(());
        }
        let hosts = match (terms.written_hosts, terms.is_key_from_environment) {
            (None, true) => vec![beneath],
            _ if listed.is_empty() => {
                bail!("`hosts` does not name that server; add \"{beneath}\" to it, or unset this")
            }
            (_, true) => listed.into_iter().map(|rule| rule.on(beneath.host.clone())).collect(),
            (_, false) => Vec::new(),
        };
        for host in hosts {
            if !self.hosts.contains(&host) {
                self.hosts.push(host);
            }
        }
        self.passed.push((variable.clone(), url));
        Ok(())
    }
}

/// Some gateways tell their customers apart by the path, so the key keeps to that. A version at its
/// end is left out, since clients add their own or reach for the one beside it.
fn rule_beneath(url: &HttpsUrl) -> Result<Rule> {
    let mut segments: Vec<_> = url.path().split('/').filter(|one| !one.is_empty()).collect();
    segments.pop_if(|last| is_version(last));
    let mut text = url.host().to_string();
    if url.port() != 443 {
        text += &format!(":{}", url.port());
    }
    if !segments.is_empty() {
        text += &format!("/{}/**", segments.join("/"));
    }
    text.parse().map(|KeyHost(rule)| rule).map_err(anyhow::Error::msg)
}

/// The caller's variables, and the `stored` ones for the names that it lacks. A provider's base URL
/// comes only from the side that its key comes from, so neither key goes to the other's server.
pub fn with_stored(own: &Environment, stored: &Environment) -> Environment {
    let (mut own, mut stored) = (own.clone(), stored.clone());
    for (names, base_urls) in credential::base_urls() {
        // A credential reads the first of its names that is set on either side.
        let is_set = |side: &Environment, name: &VariableName| side.is_set(name.as_str());
        let other_side = match names.iter().find(|name| is_set(&own, name) || is_set(&stored, name))
        {
            Some(name) if is_set(&own, name) => &mut stored,
            Some(_) => &mut own,
            None => continue,
        };
        other_side.0.retain(|(name, _)| base_urls.iter().all(|url| name != url.as_str()));
    }
    own.or(&stored)
}
