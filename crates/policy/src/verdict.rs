//! The verdict on a request, and on a name.

use crate::{
    Action, Class, CredentialId, Domains, Host, HostName, HostPattern, List, McpRule, Mode,
    NamePattern, Permit, Reason, Refusal, Request, Rule, Rules, Tunnel,
    index::Index,
    is_plain_name,
    path::{Case, Reading, needs_normalising},
    repository::RepositoryPaths,
    verify_targets,
};
use http::Method;
use std::{collections::BTreeSet, sync::OnceLock};

pub struct Policy {
    index: Index<Effect>,
    /// For each credential.
    limits: Vec<Option<RepositoryPaths>>,
    /// Those on which HTTP or TLS can be allowed.
    web_ports: BTreeSet<u16>,
    has_tunnels: bool,
    mode: Mode,
    mcp: Vec<McpRule>,
    /// Whether each credential may write.
    writes: Vec<bool>,
    /// Those that may be read, and those that may be written.
    domains: [OnceLock<Domains>; 2],
}

/// What a rule does, which goes by the list that it is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    Read,
    Write,
    Deny,
    Quiet,
    Mint(CredentialId),
    /// A position in [`Rules::mcp`].
    Mcp(usize),
    Tunnel(Tunnel),
    Credential {
        id: CredentialId,
        write: bool,
    },
    /// The key is added to the reads that another rule allows, and with `write` to such writes too.
    Login {
        id: CredentialId,
        write: bool,
    },
}

#[derive(PartialEq)]
enum Denied<'p> {
    ByRule(&'p (Rule, Effect)),
    Minting,
    Unlisted,
    NeedsHttps,
}

/// A verdict on one reading of a path, and the rule that settled it.
type Decided<'p> = (Result<Permit, Denied<'p>>, Option<&'p (Rule, Effect)>);

impl Effect {
    pub fn denies(self) -> bool {
        matches!(self, Self::Deny | Self::Quiet)
    }

    fn forbids(self) -> bool {
        self.denies() || matches!(self, Self::Mint(_))
    }

    fn allows(self) -> bool {
        !self.forbids() && !matches!(self, Self::Login { .. })
    }
}

impl Policy {
    pub fn new(rules: Rules) -> Self {
        let web_ports = rules.web_rules().filter_map(|rule| rule.port).chain([80, 443]).collect();
        let has_tunnels = rules.tunnels().next().is_some();
        let for_proof = verify_targets::ALLOWED
            .parse()
            .into_iter()
            .chain([Host::Ip(verify_targets::LINK_LOCAL.into())]);
        let mut lists = vec![
            (for_proof.map(Rule::for_host).collect(), Effect::Read),
            (rules.passthrough, Effect::Tunnel(Tunnel::Passthrough)),
            (rules.tcp, Effect::Tunnel(Tunnel::Tcp)),
            (rules.read, Effect::Read),
            (rules.write, Effect::Write),
            (rules.deny, Effect::Deny),
            (rules.quiet, Effect::Quiet),
        ];
        let servers = rules.mcp.iter().map(|rule| vec![rule.server.0.clone()]);
        lists.extend(servers.zip((0..).map(Effect::Mcp)));
        let writes = rules.credentials.iter().map(|scope| scope.write).collect();
        let mut limits = Vec::new();
        for (id, scope) in rules.credentials.into_iter().enumerate() {
            limits.push(scope.limit.as_ref().map(RepositoryPaths::new));
            lists.push((scope.minting_rules(), Effect::Mint(id)));
            let effect = if scope.follows_rules {
                Effect::Login { id, write: scope.write }
            } else {
                Effect::Credential { id, write: scope.write }
            };
            lists.push((scope.hosts, effect));
        }
        let mut index = Index::new();
        for (rules, effect) in lists {
            for rule in rules {
                index.insert(rule, effect);
            }
        }
        Self {
            index,
            limits,
            web_ports,
            has_tunnels,
            mode: rules.mode,
            mcp: rules.mcp,
            writes,
            domains: Default::default(),
        }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Returns the domains that may be read, or with [`List::Write`], written.
    pub fn domains(&self, list: List) -> &Domains {
        self.domains[usize::from(list != List::Read)]
            .get_or_init(|| Domains::new(self.index.iter(), list))
    }

    /// Returns the patterns of the MCP tools that may be called with `permit`.
    pub fn tools(&self, permit: &Permit) -> impl Iterator<Item = &NamePattern> {
        permit.mcp.iter().flat_map(|index| &self.mcp[*index].tools)
    }

    /// Decides on a call of an MCP tool, which `permit` has allowed as a request.
    pub fn decide_tool(&self, permit: &mut Permit, tool: &str) -> Result<(), Refusal> {
        let Some(first) = permit.mcp.first().map(|index| &self.mcp[*index]) else { return Ok(()) };
        if self.tools(permit).any(|pattern| pattern.matches(tool)) {
            return Ok(());
        }
        if self.mode != Mode::Learn {
            let tool = if is_plain_name(tool) { format!("\"{tool}\"") } else { "its name".into() };
            return Err(Reason::ToolNotAllowed.because(format!(
                "No rule allows this tool. To allow it, add {tool} to `tools` under [mcp.\"{}\"].",
                first.server
            )));
        }
        // A key that the rule lends to some tools must not come to call others.
        permit.withheld.extend(permit.credentials.extract_if(.., |id| !self.writes[*id]));
        permit.would_deny = Some(Reason::ToolNotAllowed);
        Ok(())
    }

    /// Whether any request to `name` could pass, and so whether a resolver may hear of it.
    pub fn lists(&self, name: &HostName) -> Result<(), Reason> {
        let entries = self.matching(&Host::Name(name.clone()), "");
        if let Some(entry) =
            entries.iter().find(|(rule, effect)| effect.denies() && rule.covers_whole_host())
        {
            return Err(denied_by(entry).reason);
        }
        let is_listed = entries.iter().any(|(_, effect)| effect.allows());
        is_listed.then_some(()).ok_or(Reason::HostNotListed)
    }

    /// Whether a rule that allows something has this very name, and no wildcard.
    pub fn names_exactly(&self, name: &HostName) -> bool {
        let entries = self.matching(&Host::Name(name.clone()), "");
        entries
            .iter()
            .any(|(rule, effect)| effect.allows() && matches!(rule.host, HostPattern::Exact(_)))
    }

    /// Whether connections to `name` must tell which name they are for, on some port.
    pub fn has_tcp_rule(&self, name: &HostName) -> bool {
        let entries = || self.matching(&Host::Name(name.clone()), "");
        self.has_tunnels
            && entries().iter().any(|(_, effect)| *effect == Effect::Tunnel(Tunnel::Tcp))
    }

    /// Such a flow is not read, even if a deny rule then refuses it.
    pub fn is_tunnel(&self, kind: Tunnel, host: &Host, port: u16) -> bool {
        self.has_tunnels
            && self
                .entries(host, port, "")
                .iter()
                .any(|(_, effect)| *effect == Effect::Tunnel(kind))
    }

    pub fn decide_tunnel(&self, kind: Tunnel, host: &Host, port: u16) -> Result<Permit, Refusal> {
        match self.rule_for_tunnel(kind, host, port) {
            Some(entry) if entry.1.denies() => Err(denied_by(entry)),
            Some(_) => Ok(Permit::unconditional()),
            None => {
                Err(Reason::HostNotListed.because(format!("No {kind} rule names {host}:{port}.")))
            }
        }
    }

    /// Decides on a `tcp` flow that a person has approved, as if a rule named it.
    pub fn decide_approved_tunnel(&self, host: &Host, port: u16) -> Result<Permit, Refusal> {
        // Nothing in it is read, so not even a rule for one path of that port could be enforced.
        let denies = |(rule, effect): &&(Rule, Effect)| {
            effect.denies() && (rule.is_bare() || rule.port.is_some())
        };
        let denial = self.entries(host, port, "").into_iter().find(denies);
        denial.map_or(Ok(Permit::unconditional()), |entry| Err(denied_by(entry)))
    }

    /// Returns the credentials that go to this host and port, on any path.
    pub(crate) fn credentials_at(&self, host: &Host, port: u16) -> BTreeSet<CredentialId> {
        let of = |(_, effect): &(Rule, Effect)| match *effect {
            Effect::Credential { id, .. } | Effect::Login { id, write: true } => Some(id),
            _ => None,
        };
        self.entries(host, port, "").into_iter().filter_map(of).collect()
    }

    pub fn rule_for_tunnel(&self, kind: Tunnel, host: &Host, port: u16) -> Option<&(Rule, Effect)> {
        let entries = self.entries(host, port, "");
        let denial = entries.iter().find(|(rule, effect)| effect.denies() && rule.is_bare());
        denial
            .or_else(|| entries.iter().find(|(_, effect)| *effect == Effect::Tunnel(kind)))
            .copied()
    }

    /// Whether some rule could allow HTTP or TLS on this port.
    pub fn is_web_port(&self, port: u16) -> bool {
        self.web_ports.contains(&port)
    }

    /// Refuses a connection that no request on it could change the fate of.
    pub fn check_web_port(&self, host: &Host, port: u16) -> Result<(), Refusal> {
        (self.mode != Mode::Enforce || self.is_web_port(port)).then_some(()).ok_or_else(|| {
            Reason::PortNotAllowed.because(format!(
                "No rule names {host}:{port}. To allow it, pass `--read {host}:{port}` for HTTP, \
                 or `--tcp {host}:{port}` for any protocol."
            ))
        })
    }

    pub fn learns(&self, host: &Host) -> bool {
        self.mode == Mode::Learn && !verify_targets::is_own_name(host)
    }

    pub fn asks_about(&self, host: &Host) -> bool {
        self.mode == Mode::Ask && !verify_targets::is_target(host)
    }

    fn matching(&self, host: &Host, path: &str) -> Vec<&(Rule, Effect)> {
        let mut entries = self.index.matching(host, path);
        if verify_targets::is_own_name(host) {
            entries.retain(|(rule, _)| rule.host == HostPattern::Exact(host.clone()));
        } else if host.is_localhost() {
            // Only a rule that names it with a port allows anything there.
            entries.retain(|(rule, effect)| {
                effect.forbids() || rule.host.is_localhost() && rule.port.is_some()
            });
        }
        // A quiet rule must not hide what another rule refuses.
        entries.sort_by_key(|(_, effect)| *effect == Effect::Quiet);
        entries
    }

    fn entries(&self, host: &Host, port: u16, path: &str) -> Vec<&(Rule, Effect)> {
        let mut entries = self.matching(host, path);
        // A deny rule without a port covers every port, so that naming one cannot get round it.
        entries.retain(|(rule, effect)| match rule.port {
            Some(own) => own == port,
            None => effect.forbids() || matches!(port, 80 | 443),
        });
        entries
    }

    pub fn decide(&self, request: &Request) -> Result<Permit, Refusal> {
        self.decide_with_rule(request).0
    }

    /// Decides on a request that a person has approved, as if a rule named it.
    pub fn decide_approved(&self, request: &Request) -> Result<Permit, Refusal> {
        self.decide_all_readings(request, true).0
    }

    /// Decides, and also returns the rule that settled it, if one did.
    pub fn decide_with_rule(
        &self,
        request: &Request,
    ) -> (Result<Permit, Refusal>, Option<&(Rule, Effect)>) {
        self.decide_all_readings(request, false)
    }

    fn decide_all_readings(
        &self,
        request: &Request,
        is_approved: bool,
    ) -> (Result<Permit, Refusal>, Option<&(Rule, Effect)>) {
        let mut entries = self.entries(request.host, request.port, request.path);
        entries.retain(|(_, effect)| !matches!(effect, Effect::Tunnel(_)));
        let path_matters = entries.iter().any(|(rule, effect)| match effect {
            Effect::Credential { id, .. } if self.limits[*id].is_some() => true,
            _ => rule.path.is_some(),
        });
        let raw = Reading::raw(if path_matters { request.path } else { "" });
        let (verdict, rule) = self.decide_reading(&entries, request, &raw, is_approved);
        if path_matters && needs_normalising(request.path) {
            let agrees = |reading| {
                self.decide_reading(&entries, request, &reading, is_approved).0.as_ref().ok()
                    == verdict.as_ref().ok()
            };
            if !Reading::normalised(request.path).all(agrees) {
                let refusal = Reason::AmbiguousPath.because(
                    "Origins read this path in more than one way, and the rules judge those \
                     differently. Send it without `..`, `//`, `;`, `\\` or needless escapes.",
                );
                return (Err(refusal), None);
            }
        }
        let has_key = entries
            .iter()
            .any(|(_, effect)| matches!(effect, Effect::Credential { .. } | Effect::Login { .. }));
        let is_named = is_approved
            || entries
                .iter()
                .any(|(rule, effect)| effect.allows() && rule.host != HostPattern::Any);
        let verdict = verdict.map(|permit| Permit { is_named, has_key, ..permit });
        (verdict.map_err(|denied| explain(denied, &entries, request)), rule)
    }

    fn decide_reading<'p>(
        &self,
        entries: &[&'p (Rule, Effect)],
        request: &Request,
        path: &Reading,
        is_approved: bool,
    ) -> Decided<'p> {
        let is_read = request.action.class.is_read();
        let (mut allowed_by, mut key_rule, mut permit) = (None, None, Permit::unconditional());
        for &entry @ (rule, effect) in entries {
            let covers =
                |case| rule.path.as_ref().is_none_or(|pattern| pattern.matches(path, case));
            // An `mcp` rule both limits a request and allows it.
            let limits = effect.forbids() || matches!(effect, Effect::Mcp(_));
            if !covers(if limits { Case::Ignore } else { Case::Exact }) {
                continue;
            }
            let method_matches =
                rule.method.as_ref().map_or(Some(true), |named| request.action.is(named));
            let allows = match *effect {
                Effect::Deny | Effect::Quiet if method_matches != Some(false) => {
                    return (Err(Denied::ByRule(entry)), Some(entry));
                }
                Effect::Mint(_) if method_matches != Some(false) => {
                    return (Err(Denied::Minting), Some(entry));
                }
                Effect::Deny | Effect::Quiet | Effect::Mint(_) | Effect::Tunnel(_) => false,
                Effect::Login { id, write } => {
                    permit.credentials.extend((is_read || write).then_some(id));
                    false
                }
                Effect::Mcp(index) => {
                    permit.mcp.push(index);
                    let Action { method, class } = request.action;
                    let is_used =
                        matches!(*method, Method::POST | Method::DELETE) && class == Class::Write;
                    (is_read || is_used) && covers(Case::Exact)
                }
                Effect::Read => is_read && method_matches == Some(true),
                Effect::Write => is_read || method_matches == Some(true),
                Effect::Credential { id, .. }
                    if self.limits[id]
                        .as_ref()
                        .is_some_and(|own| !own.cover(request.host, path)) =>
                {
                    permit.withheld.push(id);
                    is_read
                }
                Effect::Credential { id, write } => {
                    permit.credentials.push(id);
                    if write && !is_read {
                        permit.needs_one_of.push(id);
                        key_rule = Some(entry);
                    }
                    is_read
                }
            };
            allowed_by = allowed_by.or(allows.then_some(entry));
        }
        // A host with no port is readable on port 80 too, but its key goes only to 443.
        let may_inject = request.tls && request.port != 80;
        match (allowed_by, key_rule) {
            (Some(_), _) => permit.needs_one_of.clear(),
            (None, Some(_)) if !may_inject => return (Err(Denied::NeedsHttps), key_rule),
            (None, Some(_)) => {}
            (None, None) if is_approved => {}
            (None, None) if !self.learns(request.host) => return (Err(Denied::Unlisted), None),
            // A key that is only for reading must not come to write.
            (None, None) => {
                permit.withheld.append(&mut permit.credentials);
                permit.would_deny = Some(why_unlisted(entries, request));
            }
        }
        if !may_inject {
            permit.credentials.clear();
        }
        // Two of a credential's hosts may match at once; that must not make two readings differ.
        for ids in [&mut permit.credentials, &mut permit.needs_one_of, &mut permit.withheld] {
            ids.sort_unstable();
            ids.dedup();
        }
        (Ok(permit), allowed_by.or(key_rule))
    }
}

fn why_unlisted(entries: &[&(Rule, Effect)], request: &Request) -> Reason {
    match entries.iter().any(|(_, effect)| effect.allows()) {
        false => Reason::HostNotListed,
        true if request.action.class.is_read() => Reason::PathNotListed,
        true => Reason::WriteNotAllowed,
    }
}

fn denied_by((rule, effect): &(Rule, Effect)) -> Refusal {
    let (reason, list) = match effect {
        Effect::Quiet => (Reason::DeniedQuietly, "quiet"),
        _ => (Reason::DeniedByRule, "deny"),
    };
    reason.because(format!(
        "The rule \"{rule}\" in `http.{list}` covers this, and no other rule beats it."
    ))
}

fn explain(denied: Denied, entries: &[&(Rule, Effect)], request: &Request) -> Refusal {
    let list: &str = request.action.class.list().into();
    let target = Rule::for_target(request.host.clone(), request.port, List::Read);
    let fix =
        format!("To allow it, pass `--{list} {target}` or add \"{target}\" to `http.{list}`.");
    match denied {
        Denied::ByRule(entry) => denied_by(entry),
        Denied::Minting => Reason::TokenMinting.because(
            "This endpoint would turn the managed key into another that the worker could keep. \
             No rule allows it; call it outside the sandbox.",
        ),
        Denied::NeedsHttps => Reason::CredentialRequired.because(format!(
            "{target} is writable only with its credential, which goes only over HTTPS. {fix}"
        )),
        Denied::Unlisted => {
            let reason = why_unlisted(entries, request);
            reason.because(match reason {
                Reason::HostNotListed => format!("No rule names {target}. {fix}"),
                Reason::PathNotListed => {
                    format!("The rules for {target} do not cover this method and path. {fix}")
                }
                _ => format!(
                    "No rule allows this write to {target}. Reads are GET, HEAD and OPTIONS with no body, \
                     upgrade or method override, and the POSTs with which git, npm and GitHub read. {fix}"
                ),
            })
        }
    }
}

#[cfg(test)]
mod tests;
