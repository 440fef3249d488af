//! What a person can be asked to allow, and the narrowest rule that would do so.

use crate::{Action, Class, CredentialId, Host, List, Policy, Reason, Request, Rule, Tunnel};
use http::Method;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// A longer path would make a rule that nobody reads.
const MAX_PATH_BYTES: usize = 200;
const MAX_METHOD_BYTES: usize = 32;

/// A request or a flow that no rule allows yet.
#[derive(Clone, PartialEq)]
pub enum Wanted {
    Request { host: Host, port: u16, tls: bool, method: Method, class: Class, path: String },
    Flow { host: Host, port: u16 },
}

/// What like requests have in common: the list that they need, and their host and port. They share
/// one question, and one rejection.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Topic {
    pub list: List,
    pub destination: Rule,
}

pub struct Proposal {
    pub topic: Topic,
    pub rule: Rule,
    /// The credentials that the rule would let write.
    pub writers: BTreeSet<CredentialId>,
}

impl Wanted {
    pub fn destination(&self) -> (&Host, u16) {
        let (Self::Request { host, port, .. } | Self::Flow { host, port }) = self;
        (host, *port)
    }

    fn request(&self) -> Option<Request<'_>> {
        let Self::Request { host, port, tls, method, class, path } = self else { return None };
        Some(Request {
            host,
            port: *port,
            tls: *tls,
            action: Action { method, class: *class },
            path,
        })
    }
}

impl Policy {
    pub fn allows(&self, wanted: &Wanted) -> bool {
        self.refusal_of(wanted).is_none()
    }

    /// Returns `None` unless the sandbox asks, and a rule is all that `wanted` lacks.
    pub fn propose(&self, wanted: &Wanted) -> Option<Proposal> {
        let ((host, port), request) = (wanted.destination(), wanted.request());
        let reason = self
            .refusal_of(wanted)
            .filter(|reason| reason.wants_a_rule() && self.asks_about(host))?;
        match &request {
            Some(request) => self.decide_approved(request),
            None => self.decide_approved_tunnel(host, port),
        }
        .ok()?;
        if request
            .as_ref()
            .is_some_and(|request| request.action.method.as_str().len() > MAX_METHOD_BYTES)
        {
            return None;
        }
        let list = request.as_ref().map_or(List::Tcp, |request| request.action.class.list());
        // Such as one for port 0.
        let destination: Rule =
            Rule::for_target(host.clone(), port, list).to_string().parse().ok()?;
        // A host that is new is wanted for many reads. One that has rules for paths is meant to have them.
        let rule = match request.filter(|_| list == List::Write || reason == Reason::PathNotListed)
        {
            Some(request) => narrowed(&destination, &request),
            None => destination.clone(),
        };
        let writers =
            if list == List::Write { self.credentials_at(host, port) } else { BTreeSet::new() };
        Some(Proposal { topic: Topic { list, destination }, rule, writers })
    }

    fn refusal_of(&self, wanted: &Wanted) -> Option<Reason> {
        let (host, port) = wanted.destination();
        let verdict = match wanted.request() {
            Some(request) => self.decide(&request),
            None => self.decide_tunnel(Tunnel::Tcp, host, port),
        };
        verdict.err().map(|refusal| refusal.reason)
    }
}

/// Adds the path, and for a write the method, as far as a rule can name them.
fn narrowed(destination: &Rule, &Request { host, action, path, .. }: &Request) -> Rule {
    let method = if action.class == Class::Write { action.method.as_str() } else { "" };
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~@:+=,%".contains(&byte);
    let named = Some(path.trim_end_matches('/'))
        .filter(|path| path.len() <= MAX_PATH_BYTES && path.bytes().all(is_plain));
    let named = named.unwrap_or_default();
    [(method, named), (method, ""), ("", named)]
        .into_iter()
        .filter_map(|(method, path)| format!("{method} {destination}{path}").parse::<Rule>().ok())
        .find(|rule| rule.names(host, action, path))
        .unwrap_or_else(|| destination.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CredentialScope, Mode, Rules};

    fn rules() -> Rules {
        let parse = |rules: &[&str]| rules.iter().map(|rule| rule.parse().unwrap()).collect();
        Rules {
            mode: Mode::Ask,
            read: parse(&["open.example", "part.example/docs/**"]),
            deny: parse(&["bad.example", "new.example/admin/**", "db.example:5432/x"]),
            credentials: vec![CredentialScope {
                hosts: parse(&["api.example"]),
                ..Default::default()
            }],
            ..Rules::default()
        }
    }

    fn wanted(line: &str) -> Wanted {
        let (method, url) = line.split_once(' ').unwrap();
        let (authority, path) = url.split_at(url.find('/').unwrap_or(url.len()));
        let crate::Authority { host, port } = authority.parse().unwrap();
        let (port, method) = (port.unwrap_or(443), method.parse::<Method>().unwrap());
        let class = Class::of(&method, false, method == "OVERRIDE");
        match path {
            "" => Wanted::Flow { host, port },
            _ => Wanted::Request { host, port, tls: true, method, class, path: path.into() },
        }
    }

    #[test]
    fn the_proposed_rule_is_narrow_and_allows_what_was_wanted() {
        for (line, expected) in [
            ("GET new.example/a/b", "read new.example"),
            ("GET new.example:8443/", "read new.example:8443"),
            ("GET part.example/src/a.rs", "read part.example/src/a.rs"),
            ("POST open.example/v1/builds/", "write POST open.example/v1/builds"),
            ("POST open.example/", "write POST open.example"),
            ("POST open.example/*", "write POST open.example"),
            ("POST open.example/a/../b", "write POST open.example"),
            ("POST open.example/a\"b", "write POST open.example"),
            ("X1 open.example/a", "write open.example/a"),
            ("OVERRIDE open.example/a", "write open.example/a"),
            ("TCP db.example:6379", "tcp db.example:6379"),
        ] {
            let (mut rules, wanted) = (rules(), wanted(line));
            let Proposal { topic, rule, .. } = Policy::new(rules.clone()).propose(&wanted).unwrap();
            assert_eq!(format!("{} {rule}", topic.list), expected);
            match topic.list {
                List::Read => rules.read.push(rule),
                List::Write => rules.write.push(rule),
                _ => rules.tcp.push(rule),
            }
            assert!(Policy::new(rules).allows(&wanted), "{line}");
        }
    }

    #[test]
    fn nothing_is_proposed_for_what_is_allowed_or_denied() {
        for line in [
            "GET open.example/",
            "GET bad.example/",
            "GET new.example/admin/x",
            "GET new.example/x/../admin/y",
            "TCP bad.example:22",
            &format!("{} new.example/", "M".repeat(33)),
            "TCP db.example:5432",
        ] {
            assert!(Policy::new(rules()).propose(&wanted(line)).is_none(), "{line}");
        }
        let enforcing = Policy::new(Rules { mode: Mode::Enforce, ..rules() });
        assert!(enforcing.propose(&wanted("GET new.example/")).is_none());
    }

    #[test]
    fn a_write_to_a_credentials_host_names_that_credential() {
        let writers = |line| Policy::new(rules()).propose(&wanted(line)).unwrap().writers;
        assert_eq!(writers("POST api.example/x"), [0].into());
        assert_eq!(writers("POST open.example/x"), [].into());
    }
}
