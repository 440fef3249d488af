//! The verdict on a request, and on a name.

use super::{
    Host, HostName, HostPattern, List, Mode, Reason, Refusal, Rule, Rules, Tunnel,
    index::Index,
    path::{Case, Reading, needs_normalising},
    proof,
    repository::RepositoryPaths,
    rule::is_read_method,
};
use http::Method;
use std::collections::BTreeSet;

/// A position in [`Rules::credentials`].
pub type CredentialId = usize;

pub struct Policy {
    index: Index<Effect>,
    /// For each credential.
    limits: Vec<Option<RepositoryPaths>>,
    /// Those on which HTTP or TLS can be allowed.
    web_ports: BTreeSet<u16>,
    has_tunnels: bool,
    mode: Mode,
}

/// What a rule does, which goes by the list that it is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    Read,
    Write,
    Deny,
    Mint(CredentialId),
    Tunnel(Tunnel),
    Credential { id: CredentialId, write: bool },
}

pub struct Request<'a> {
    pub host: &'a Host,
    pub port: u16,
    pub tls: bool,
    pub action: Action<'a>,
    pub path: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Action<'a> {
    pub method: &'a Method,
    pub class: Class,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Read,
    /// A POST that only reads, such as git's fetch.
    Inquiry,
    Write,
    /// A request with a method override. The origin may take it for any method.
    Disguised,
}

/// Proof that policy allows a request, and the terms on which it does.
#[derive(Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Permit {
    /// The credentials whose placeholders may be swapped.
    pub credentials: Vec<CredentialId>,
    /// If there are any, the request must carry the placeholder of one of these and no other key.
    pub needs_one_of: Vec<CredentialId>,
    /// Those that are kept to another repository. The request goes without their placeholders.
    pub withheld: Vec<CredentialId>,
    /// Whether a rule names the host, and it is not just one of `*`.
    pub is_named: bool,
    /// Whether a key goes to this host, on this path or another.
    pub has_key: bool,
    /// Why it would be refused, if the sandbox were not learning.
    pub would_deny: Option<Reason>,
}

#[derive(PartialEq)]
enum Denied<'p> {
    ByRule(&'p Rule),
    Minting,
    Unlisted,
    NeedsHttps,
}

/// A verdict on one reading of a path, and the rule that settled it.
type Judged<'p> = (Result<Permit, Denied<'p>>, Option<&'p (Rule, Effect)>);

impl Class {
    /// `has_payload` is whether the request has a body or asks for an upgrade.
    pub fn of(method: &Method, has_payload: bool, has_override: bool) -> Self {
        match (has_override, is_read_method(method) && !has_payload) {
            (true, _) => Self::Disguised,
            (false, true) => Self::Read,
            (false, false) => Self::Write,
        }
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Read | Self::Inquiry)
    }

    pub fn list(self) -> List {
        if self.is_read() { List::Read } else { List::Write }
    }
}

impl Action<'_> {
    /// Whether a rule for `named` covers this; `None` if only the origin knows. GET covers HEAD and
    /// inquiries.
    fn is(self, named: &Method) -> Option<bool> {
        let same = |other: &Method| other.as_str().eq_ignore_ascii_case(self.method.as_str());
        let is_like_get = same(&Method::HEAD) || self.class == Class::Inquiry;
        (self.class != Class::Disguised)
            .then(|| same(named) || *named == Method::GET && is_like_get)
    }
}

impl Effect {
    fn forbids(self) -> bool {
        matches!(self, Self::Deny | Self::Mint(_))
    }
}

impl Policy {
    pub fn new(rules: Rules) -> Self {
        let web = [&rules.read, &rules.write, &rules.passthrough].into_iter().flatten();
        let web_ports = web.filter_map(|rule| rule.port).chain([80, 443]).collect();
        let has_tunnels = rules.tunnels().next().is_some();
        let for_proof =
            proof::ALLOWED.parse().into_iter().chain([Host::Ip(proof::LINK_LOCAL.into())]);
        let mut lists = vec![
            (for_proof.map(Rule::for_host).collect(), Effect::Read),
            (rules.passthrough, Effect::Tunnel(Tunnel::Passthrough)),
            (rules.tcp, Effect::Tunnel(Tunnel::Tcp)),
            (rules.read, Effect::Read),
            (rules.write, Effect::Write),
            (rules.deny, Effect::Deny),
        ];
        let mut limits = Vec::new();
        for (id, scope) in rules.credentials.into_iter().enumerate() {
            limits.push(scope.limit.as_ref().map(RepositoryPaths::new));
            lists.push((scope.minting_rules(), Effect::Mint(id)));
            lists.push((scope.hosts, Effect::Credential { id, write: scope.write }));
        }
        let mut index = Index::new();
        for (rules, effect) in lists {
            for rule in rules {
                index.insert(rule, effect);
            }
        }
        Self { index, limits, web_ports, has_tunnels, mode: rules.mode }
    }

    /// Whether any request to `name` could pass, and so whether a resolver may hear of it.
    pub fn lists(&self, name: &HostName) -> Result<(), Reason> {
        let entries = self.matching(&Host::Name(name.clone()), "");
        if entries.iter().any(|(rule, effect)| *effect == Effect::Deny && rule.covers_whole_host())
        {
            return Err(Reason::DeniedByRule);
        }
        let is_listed = entries.iter().any(|(_, effect)| !effect.forbids());
        is_listed.then_some(()).ok_or(Reason::HostNotListed)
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

    pub fn decide_tunnel(&self, kind: Tunnel, host: &Host, port: u16) -> Result<(), Refusal> {
        match self.rule_for_tunnel(kind, host, port) {
            Some((rule, Effect::Deny)) => Err(denied_by(rule)),
            Some(_) => Ok(()),
            None => {
                Err(Reason::HostNotListed.because(format!("No {kind} rule names {host}:{port}.")))
            }
        }
    }

    pub fn rule_for_tunnel(&self, kind: Tunnel, host: &Host, port: u16) -> Option<&(Rule, Effect)> {
        let entries = self.entries(host, port, "");
        let denial =
            entries.iter().find(|(rule, effect)| *effect == Effect::Deny && rule.is_bare());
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
        (self.mode == Mode::Learn || self.is_web_port(port)).then_some(()).ok_or_else(|| {
            Reason::PortNotAllowed.because(format!(
                "No rule names {host}:{port}. To allow it, pass `--read {host}:{port}` for HTTP, \
                 or `--tcp {host}:{port}` for any protocol."
            ))
        })
    }

    pub fn learns(&self, host: &Host) -> bool {
        self.mode == Mode::Learn && !proof::is_own_name(host)
    }

    fn matching(&self, host: &Host, path: &str) -> Vec<&(Rule, Effect)> {
        let mut entries = self.index.matching(host, path);
        if proof::is_own_name(host) {
            entries.retain(|(rule, _)| rule.host == HostPattern::Exact(host.clone()));
        }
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

    /// With the rule that settled it, if one did.
    pub fn decide_with_rule(
        &self,
        request: &Request,
    ) -> (Result<Permit, Refusal>, Option<&(Rule, Effect)>) {
        let mut entries = self.entries(request.host, request.port, request.path);
        entries.retain(|(_, effect)| !matches!(effect, Effect::Tunnel(_)));
        let path_matters = entries.iter().any(|(rule, effect)| match effect {
            Effect::Credential { id, .. } if self.limits[*id].is_some() => true,
            _ => rule.path.is_some(),
        });
        let raw = Reading::raw(if path_matters { request.path } else { "" });
        let (verdict, rule) = self.judge(&entries, request, &raw);
        if path_matters && needs_normalising(request.path) {
            let agrees = |reading| {
                self.judge(&entries, request, &reading).0.as_ref().ok() == verdict.as_ref().ok()
            };
            if !Reading::normalised(request.path).all(agrees) {
                let refusal = Reason::AmbiguousPath.because(
                    "Origins read this path in more than one way, and the rules judge those \
                     differently. Send it without `..`, `//`, `;`, `\\` or needless escapes.",
                );
                return (Err(refusal), None);
            }
        }
        let has_key = entries.iter().any(|(_, effect)| matches!(effect, Effect::Credential { .. }));
        let is_named =
            entries.iter().any(|(rule, effect)| !effect.forbids() && rule.host != HostPattern::Any);
        let verdict = verdict.map(|permit| Permit { is_named, has_key, ..permit });
        (verdict.map_err(|denied| explain(denied, &entries, request)), rule)
    }

    fn judge<'p>(
        &self,
        entries: &[&'p (Rule, Effect)],
        request: &Request,
        path: &Reading,
    ) -> Judged<'p> {
        let is_read = request.action.class.is_read();
        let (mut allowed_by, mut key_rule, mut permit) = (None, None, Permit::default());
        for &entry @ (rule, effect) in entries {
            let case = if effect.forbids() { Case::Ignore } else { Case::Exact };
            if !rule.path.as_ref().is_none_or(|pattern| pattern.matches(path, case)) {
                continue;
            }
            let method_matches =
                rule.method.as_ref().map_or(Some(true), |named| request.action.is(named));
            let allows = match *effect {
                Effect::Deny if method_matches != Some(false) => {
                    return (Err(Denied::ByRule(rule)), Some(entry));
                }
                Effect::Mint(_) if method_matches != Some(false) => {
                    return (Err(Denied::Minting), Some(entry));
                }
                Effect::Deny | Effect::Mint(_) | Effect::Tunnel(_) => false,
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
        let may_inject = request.tls && request.port == 443;
        match (allowed_by, key_rule) {
            (Some(_), _) => permit.needs_one_of.clear(),
            (None, Some(_)) if !may_inject => return (Err(Denied::NeedsHttps), key_rule),
            (None, Some(_)) => {}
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
    match entries.iter().any(|(_, effect)| !effect.forbids()) {
        false => Reason::HostNotListed,
        true if request.action.class.is_read() => Reason::PathNotListed,
        true => Reason::WriteNotAllowed,
    }
}

fn denied_by(rule: &Rule) -> Refusal {
    Reason::DeniedByRule.because(format!(
        "The rule \"{rule}\" in `http.deny` covers this, and no other rule beats it."
    ))
}

fn explain(denied: Denied, entries: &[&(Rule, Effect)], request: &Request) -> Refusal {
    let list: &str = request.action.class.list().into();
    let target = Rule::for_target(request.host.clone(), request.port, List::Read);
    let fix =
        format!("To allow it, pass `--{list} {target}` or add \"{target}\" to `http.{list}`.");
    match denied {
        Denied::ByRule(rule) => denied_by(rule),
        Denied::Minting => Reason::TokenMinting.because(
            "This endpoint would turn the managed key into another that the worker could keep. \
             No rule allows it; call it outside the sandbox.",
        ),
        Denied::NeedsHttps => Reason::CredentialRequired.because(format!(
            "{target} is writable only with its credential, which goes only over HTTPS to port 443. {fix}"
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
mod tests {
    use super::{Reason::*, *};
    use crate::policy::{CredentialScope, RepositoryLimit};

    fn policy() -> Policy {
        policy_in(Mode::Enforce)
    }

    fn policy_in(mode: Mode) -> Policy {
        let rules = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        Policy::new(Rules {
            mode,
            read: rules(&[
                "docs.example",
                "*.cdn.example",
                "files.example/public/**",
                "alt.example:8443",
                "GET get.example",
            ]),
            write: rules(&["open.example", "POST ci.example/builds/**", "bad.cdn.example:8443"]),
            deny: rules(&["bad.cdn.example", "open.example/admin/**", "DELETE open.example"]),
            passthrough: rules(&["*.cdn.example:444", "pinned.example"]),
            tcp: rules(&["db.example:5432", "203.0.113.9:22"]),
            credentials: vec![
                CredentialScope {
                    hosts: rules(&["api.example"]),
                    write: true,
                    refuse: rules(&["POST */keys"]),
                    limit: None,
                },
                CredentialScope { hosts: rules(&["open.example/v1/**"]), ..Default::default() },
                CredentialScope {
                    hosts: rules(&["hub.example", "api.hub.example"]),
                    write: true,
                    refuse: Vec::new(),
                    limit: Some(RepositoryLimit {
                        repository: "Acme/app".parse().unwrap(),
                        allows_graphql: false,
                    }),
                },
            ],
        })
    }

    fn decide(line: &str) -> Result<(Vec<usize>, Vec<usize>), Reason> {
        decide_in(Mode::Enforce, line).map(|permit| (permit.credentials, permit.needs_one_of))
    }

    fn decide_in(mode: Mode, line: &str) -> Result<Permit, Reason> {
        let (method, url) = line.split_once(' ').unwrap();
        let (scheme, rest) = url.split_once("://").unwrap();
        let (authority, path) = rest.split_at(rest.find('/').unwrap());
        let crate::policy::Authority { host, port } = authority.parse().unwrap();
        let (tls, disguised) = (scheme == "https", method == "?");
        let method = method.parse().unwrap_or(Method::POST);
        let action = Action { method: &method, class: Class::of(&method, false, disguised) };
        let port = port.unwrap_or(if tls { 443 } else { 80 });
        let verdict = policy_in(mode).decide(&Request { host: &host, port, tls, action, path });
        verdict.map_err(|refusal| refusal.reason)
    }

    #[test]
    fn learning_lifts_only_the_lack_of_a_rule_and_lends_no_key_to_it() {
        for (line, expected) in [
            ("GET https://docs.example/", Ok(None)),
            ("GET https://new.example:8000/", Ok(Some(HostNotListed))),
            ("GET https://files.example/secret", Ok(Some(PathNotListed))),
            ("POST https://docs.example/", Ok(Some(WriteNotAllowed))),
            ("POST https://hub.example/other/app", Ok(Some(WriteNotAllowed))),
            ("GET https://bad.cdn.example/", Err(DeniedByRule)),
            ("GET https://open.example//admin", Err(AmbiguousPath)),
            ("POST https://api.example/keys", Err(TokenMinting)),
            ("POST http://api.example/", Err(CredentialRequired)),
        ] {
            let permit = decide_in(Mode::Learn, line);
            assert!(permit.iter().all(|permit| permit.credentials.is_empty()), "{line}");
            assert_eq!(permit.map(|permit| permit.would_deny), expected, "{line}");
        }
        assert_eq!(decide_in(Mode::Learn, "POST https://api.example/").unwrap().needs_one_of, [0]);
    }

    #[test]
    fn requests_follow_the_lists() {
        for (line, expected) in [
            ("GET https://docs.example/", None),
            ("OPTIONS http://docs.example/", None),
            ("POST https://docs.example/", Some(WriteNotAllowed)),
            ("get https://docs.example/", Some(WriteNotAllowed)),
            ("? https://docs.example/", Some(WriteNotAllowed)),
            ("GET https://docs.example:8443/", Some(HostNotListed)),
            ("GET https://www.docs.example/", Some(HostNotListed)),
            ("GET https://alt.example:8443/", None),
            ("GET https://alt.example/", Some(HostNotListed)),
            ("GET https://a.b.cdn.example/", None),
            ("GET https://cdn.example/", Some(HostNotListed)),
            ("GET https://evilcdn.example/", Some(HostNotListed)),
            ("GET https://bad.cdn.example/", Some(DeniedByRule)),
            ("GET https://bad.cdn.example:8443/", Some(DeniedByRule)),
            ("HEAD https://get.example/", None),
            ("OPTIONS https://get.example/", Some(PathNotListed)),
            ("GET https://files.example/secret", Some(PathNotListed)),
            ("POST https://ci.example/builds/7", None),
            ("GET https://ci.example/builds/7", None),
            ("PUT https://ci.example/builds/7", Some(WriteNotAllowed)),
            ("? https://ci.example/builds/7", Some(WriteNotAllowed)),
            ("PUT https://open.example/a", None),
            ("GET https://open.example/ADMIN/a", Some(DeniedByRule)),
            ("delete https://open.example/a", Some(DeniedByRule)),
            ("? https://open.example/a", Some(DeniedByRule)),
        ] {
            assert_eq!(decide(line).err(), expected, "{line}");
        }
    }

    #[test]
    fn a_path_that_origins_could_read_across_a_rule_is_refused() {
        for path in [
            "files.example/public/../secret",
            "files.example/public/%2e%2E/secret",
            "files.example/public/..%2fsecret",
            "files.example/public/%252e%252e/secret",
            "files.example/public/..;x/secret",
            "files.example/public/..%5csecret",
            "files.example/public//../secret",
            "files.example/secret/../public/a",
            "open.example//admin",
            "open.example/%61dmin",
            "open.example/admin;x/a",
            "open.example/a%2fb/%2e%2e/admin",
            "open.example/v1/../other",
        ] {
            assert_eq!(decide(&format!("GET https://{path}")), Err(AmbiguousPath), "{path}");
        }
        for path in [
            "files.example/public/@scope%2fname",
            "files.example/public/a/../b",
            "docs.example/../a",
        ] {
            assert!(decide(&format!("GET https://{path}")).is_ok(), "{path}");
        }
    }

    #[test]
    fn a_credential_applies_only_to_its_hosts_over_https() {
        assert_eq!(decide("GET https://api.example/"), Ok((vec![0], vec![])));
        assert_eq!(decide("POST https://api.example/"), Ok((vec![0], vec![0])));
        assert_eq!(decide("GET http://api.example/"), Ok((vec![], vec![])));
        assert_eq!(decide("GET http://api.example:443/"), Ok((vec![], vec![])));
        assert_eq!(decide("GET https://api.example:80/"), Ok((vec![], vec![])));
        assert_eq!(decide("POST http://api.example/"), Err(CredentialRequired));
        assert_eq!(decide("POST https://open.example/v1/a"), Ok((vec![1], vec![])));
        assert_eq!(decide("POST https://open.example/v2/a"), Ok((vec![], vec![])));
    }

    #[test]
    fn an_endpoint_that_mints_keys_is_refused_however_it_is_spelt() {
        for line in [
            "POST https://api.example/keys",
            "POST https://api.example/KEYS/",
            "? https://api.example/keys",
        ] {
            assert_eq!(decide(line), Err(TokenMinting), "{line}");
        }
        assert_eq!(decide("POST https://api.example/a/../%6beys"), Err(AmbiguousPath));
        assert!(decide("GET https://api.example/keys").is_ok());
        assert!(decide("POST https://open.example/keys").is_ok());
    }

    #[test]
    fn a_token_that_is_kept_to_a_repository_goes_only_to_its_paths() {
        for path in [
            "hub.example/acme/App.git/info/refs",
            "hub.example/Acme/app",
            "api.hub.example/repos/acme/app/pulls",
        ] {
            assert_eq!(decide(&format!("GET https://{path}")), Ok((vec![2], vec![])), "{path}");
        }
        for path in [
            "hub.example/acme/app2",
            "hub.example/repos/acme/app",
            "api.hub.example/acme/app",
            "api.hub.example/graphql",
        ] {
            assert_eq!(decide(&format!("GET https://{path}")), Ok((vec![], vec![])), "{path}");
            assert_eq!(decide(&format!("POST https://{path}")), Err(WriteNotAllowed), "{path}");
        }
        assert_eq!(
            decide("GET https://api.hub.example/repos/acme/app/../other"),
            Err(AmbiguousPath)
        );
    }

    #[test]
    fn a_tunnel_is_for_its_own_host_and_port_and_allows_no_request() {
        for (kind, host, port, expected) in [
            (Tunnel::Tcp, "db.example", 5432, Ok(())),
            (Tunnel::Tcp, "db.example", 22, Err(HostNotListed)),
            (Tunnel::Tcp, "203.0.113.9", 22, Ok(())),
            (Tunnel::Tcp, "pinned.example", 443, Err(HostNotListed)),
            (Tunnel::Passthrough, "pinned.example", 443, Ok(())),
            (Tunnel::Passthrough, "bad.cdn.example", 444, Err(DeniedByRule)),
        ] {
            let verdict = policy().decide_tunnel(kind, &host.parse().unwrap(), port);
            assert_eq!(verdict.map_err(|refusal| refusal.reason), expected, "{host}:{port}");
        }
        assert_eq!(decide("GET http://pinned.example/"), Err(HostNotListed));
    }

    #[test]
    fn only_names_that_a_request_could_reach_are_listed() {
        let lists = |name: &str| policy().lists(&name.parse().unwrap());
        assert_eq!(lists("api.example"), Ok(()));
        assert_eq!(lists("open.example"), Ok(()));
        assert_eq!(lists("bad.cdn.example"), Err(DeniedByRule));
        assert_eq!(lists("data.docs.example"), Err(HostNotListed));
    }
}
