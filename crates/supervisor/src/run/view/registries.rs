//! Makes the logins in the user's settings into credentials, which the job never has.

use super::settings::Login;
use anyhow::{Error, Result};
use egress_config::{Config, Credential, Located, PolicyFlags};
use egress_ipc::Secret;
use egress_policy::{Host, List, Mode, Rule, VariableName};
use egress_sys::Environment;

/// Adds to `config` those whose registry the policy lets the job read, and their secrets to
/// `environment`. Returns whether there were any, and why others are of no use.
pub fn add(
    logins: &[Login],
    flags: &PolicyFlags,
    config: &mut Config,
    environment: &mut Environment,
) -> Result<(bool, Vec<String>)> {
    if logins.is_empty() || !flags.credentials.is_empty() {
        return Ok((false, Vec::new()));
    }
    let (rules, before) = (config.rules_for(flags)?, config.credentials.len());
    let mut notes = Vec::new();
    for (index, login) in logins.iter().enumerate() {
        let Login { registry, place, .. } = login;
        let host = registry.host_str().and_then(|host| host.parse::<Host>().ok());
        let Some(mut rule) = host
            .zip(registry.port_or_known_default())
            .map(|(host, port)| Rule::for_target(host, port, List::Read))
        else {
            continue;
        };
        let overlaps = |other: &Rule| {
            other.host.overlaps(&rule.host) && other.port.unwrap_or(443) == rule.port.unwrap_or(443)
        };
        let is_readable =
            rules.mode != Mode::Enforce || rules.read.iter().chain(&rules.write).any(overlaps);
        let has_own_key =
            config.credentials[..before].iter().any(|one| one.value.hosts.iter().any(overlaps));
        let is_neighbour = |other: &&Login| other.registry.authority() == registry.authority();
        let is_repeat = logins[..index]
            .iter()
            .filter(is_neighbour)
            .any(|other| other.registry.path() == registry.path());
        if !is_readable
            || has_own_key
            || is_repeat
            || rules.tunnels().any(|(_, tunnel)| overlaps(tunnel))
        {
            continue;
        }
        // Files are often served from another path than their index, so only a shared host needs one.
        if logins.iter().filter(is_neighbour).any(|other| other.secret != login.secret) {
            let path = registry.path().trim_end_matches('/').trim_end_matches("/simple");
            rule = format!("{rule}{path}/**").parse().unwrap_or(rule);
        }
        let name = format!(
            "REGISTRY_{}_{}",
            index + 1,
            registry.authority().to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_")
        );
        let credential = || {
            anyhow::ensure!(registry.scheme() == "https", "a key goes only over HTTPS");
            Secret::new(&login.secret)?;
            let name: VariableName = name.parse().map_err(Error::msg)?;
            Credential::for_registry(
                name,
                rule,
                login.header.parse().map_err(Error::msg)?,
                login.template.parse().map_err(Error::msg)?,
                login.is_for_writes,
            )
        };
        match credential() {
            Ok(value) => {
                environment.0.insert(0, (name.into(), login.secret.as_str().into()));
                config.credentials.push(Located { value, place: place.clone() });
            }
            Err(error) => notes.push(format!(
                "{place}: the login for {} is not used: {error}",
                registry.host_str().unwrap_or_default()
            )),
        }
    }
    Ok((config.credentials.len() > before, notes))
}
