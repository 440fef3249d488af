//! A policy as a list of domains, for the filters of providers' tools. In those, a domain covers all
//! that is beneath it, and there are no paths, ports or methods.

use crate::{Effect, Host, HostName, HostPattern, List, Rule, verify_targets};
use http::Method;
use std::collections::BTreeSet;

#[derive(Default)]
pub struct Domains {
    allows_any: bool,
    allowed: BTreeSet<HostName>,
    /// Those that some `deny` rule names, even for one path.
    denied: BTreeSet<HostName>,
    above_denied: BTreeSet<String>,
    /// A `deny` rule has `*` for its host.
    denies_anywhere: bool,
    denies_address: bool,
}

impl Domains {
    /// Those that may be read, or with [`List::Write`], written.
    pub(super) fn new<'r>(rules: impl Iterator<Item = &'r (Rule, Effect)>, list: List) -> Self {
        let (mut domains, mut limited) = (Self::default(), Vec::new());
        for (rule, effect) in rules {
            let name = match &rule.host {
                HostPattern::Subdomains(name) | HostPattern::Exact(Host::Name(name)) => Some(name),
                HostPattern::Any | HostPattern::Exact(Host::Ip(_)) => None,
            };
            let is_any = rule.host == HostPattern::Any;
            let covers_get = rule.method.as_ref().is_none_or(|method| *method == Method::GET);
            let allows = match (effect, list) {
                (Effect::Read, List::Read) => covers_get,
                (Effect::Write, _) => list == List::Read || rule.method.is_none(),
                _ => false,
            };
            if matches!(effect, Effect::Mcp(_)) && list != List::Read {
                limited.push(&rule.host);
            } else if effect.denies() && (covers_get || list != List::Read) {
                domains.denies_anywhere |= is_any;
                domains.denies_address |= !is_any && name.is_none();
                domains.denied.extend(name.cloned());
                domains
                    .above_denied
                    .extend(name.into_iter().flat_map(HostName::parents).map(Into::into));
            } else if allows && rule.has_every_path() && matches!(rule.port, None | Some(443)) {
                domains.allows_any |= is_any;
                let is_own =
                    |name: &&HostName| verify_targets::is_own_name(&Host::Name((*name).clone()));
                // Anyone can have a name beneath a public suffix, such as that of a bucket.
                let is_shared = |name: &HostName| {
                    matches!(rule.host, HostPattern::Exact(_))
                        && psl::domain_str(&format!("any.{name}"))
                            .is_none_or(|own| own.starts_with("any."))
                };
                domains
                    .allowed
                    .extend(name.filter(|name| !is_own(name) && !is_shared(name)).cloned());
            }
        }
        // Hosted code could call any tool of a server that an `mcp` rule limits.
        domains.allowed.retain(|name| {
            let reach = [
                HostPattern::Exact(Host::Name(name.clone())),
                HostPattern::Subdomains(name.clone()),
            ];
            !limited.iter().any(|server| reach.iter().any(|own| own.overlaps(server)))
        });
        domains.allows_any &= limited.is_empty();
        domains
    }

    /// Whether a rule has `*`.
    pub fn allows_any(&self) -> bool {
        self.allows_any
    }

    pub fn denies_none(&self) -> bool {
        self.denied().is_some_and(BTreeSet::is_empty)
    }

    /// Returns `None` if domains cannot say all that is denied.
    pub fn denied(&self) -> Option<&BTreeSet<HostName>> {
        Some(&self.denied).filter(|_| !self.denies_anywhere && !self.denies_address)
    }

    /// Returns those that rules name, and that no `deny` rule touches.
    pub fn allowed(&self) -> impl Iterator<Item = &HostName> {
        self.allowed.iter().filter(|name| !self.touches_denied(name))
    }

    /// Whether `name` is one of [`Self::allowed`], or beneath one.
    pub fn covers(&self, name: &HostName) -> bool {
        (self.allows_any || has_self_or_parent(&self.allowed, name)) && !self.touches_denied(name)
    }

    pub fn touches_denied(&self, name: &HostName) -> bool {
        self.denies_anywhere
            || has_self_or_parent(&self.denied, name)
            || self.above_denied.contains(name.as_str())
    }
}

fn has_self_or_parent(domains: &BTreeSet<HostName>, name: &HostName) -> bool {
    domains.contains(name) || name.parents().any(|parent| domains.contains(parent))
}
