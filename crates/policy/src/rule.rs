//! A rule: `[METHOD ]HOST[:PORT][/PATH]`.

use crate::{
    Action, Host, HostName, List,
    host::{HostError, split_port},
    path::{Case, PathError, PathPattern, Reading},
    serde_as_text,
};
use http::Method;
use std::{fmt, str::FromStr};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub method: Option<Method>,
    pub host: HostPattern,
    pub port: Option<u16>,
    pub(super) path: Option<PathPattern>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostPattern {
    Any,
    Subdomains(HostName),
    Exact(Host),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a rule: {cause}")]
pub struct RuleError {
    text: String,
    cause: Cause,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum Cause {
    #[error("leave out `{0}://`; a rule is [METHOD ]HOST[:PORT][/PATH]")]
    Url(String),
    #[error("it is [METHOD ]HOST[:PORT][/PATH], and each host needs a rule of its own")]
    Shape,
    #[error("`*` stands alone for any host, or as in `*.example.com` for subdomains")]
    Wildcard,
    #[error("port 53 always goes to the DNS responder")]
    DnsPort,
    #[error("a rule names one address, not a range; ranges go in `network.deny_cidrs`")]
    Range,
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Path(#[from] PathError),
}

impl HostPattern {
    /// Whether some host matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.covers(other) || other.covers(self)
    }

    /// Whether it matches every host that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Subdomains(domain), Self::Subdomains(name) | Self::Exact(Host::Name(name)))
                if name.is_under(domain.as_str()) =>
            {
                true
            }
            _ => self == other || self.is_localhost() && other.is_localhost(),
        }
    }

    pub fn is_localhost(&self) -> bool {
        matches!(self, Self::Exact(host) if host.is_localhost())
    }

    /// Whether it names `domain` or something beneath it.
    pub fn is_at(&self, domain: &str) -> bool {
        let (Self::Subdomains(name) | Self::Exact(Host::Name(name))) = self else { return false };
        name.as_str() == domain || name.is_under(domain)
    }
}

impl Rule {
    pub fn for_host(host: Host) -> Self {
        Self { method: None, host: HostPattern::Exact(host), port: None, path: None }
    }

    /// The rule for `list` that covers all of one destination.
    pub fn for_target(host: Host, port: u16, list: List) -> Self {
        let needs_port = list == List::Tcp || host.is_localhost() || !matches!(port, 80 | 443);
        Self { port: needs_port.then_some(port), ..Self::for_host(host) }
    }

    /// The same rule for other hosts.
    pub fn on(&self, host: HostPattern) -> Self {
        Self { host, ..self.clone() }
    }

    /// Whether it allows every read of `other`'s host and port.
    pub fn covers_reads_of(&self, other: &Self) -> bool {
        self.is_bare() && self.port == other.port && self.host.overlaps(&other.host)
    }

    /// Whether, as a `deny` rule, it leaves nothing that `other` could allow.
    pub fn shuts_out(&self, other: &Self) -> bool {
        self.is_bare()
            && self.host.covers(&other.host)
            && (self.port.is_none() || self.port == other.port)
    }

    /// Whether this rule can stand in a list of reads.
    pub fn can_be_read(&self) -> bool {
        self.method.as_ref().is_none_or(is_read_method)
    }

    /// Whether it speaks of whole connections: it has no method, and no path that leaves anything out.
    pub(super) fn is_bare(&self) -> bool {
        self.method.is_none() && self.has_every_path()
    }

    pub fn has_every_path(&self) -> bool {
        self.path.as_ref().is_none_or(PathPattern::matches_everything)
    }

    /// Returns the plain segments that its path starts with, in lower case.
    pub fn stem(&self) -> String {
        self.path.as_ref().map(PathPattern::stem).unwrap_or_default()
    }

    /// Whether it covers a request, however the origin reads the path.
    pub fn names(&self, host: &Host, action: Action, path: &str) -> bool {
        let covers = |reading: Reading| {
            self.path.as_ref().is_none_or(|own| own.matches(&reading, Case::Exact))
        };
        self.host.overlaps(&HostPattern::Exact(host.clone()))
            && self.method.as_ref().is_none_or(|named| action.is(named) == Some(true))
            && covers(Reading::raw(path))
            && Reading::normalised(path).all(covers)
    }

    pub(super) fn covers_whole_host(&self) -> bool {
        self.is_bare() && self.port.is_none()
    }

    fn parse(text: &str) -> Result<Self, Cause> {
        let (method, target) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [target] => (None, target),
            [method, target] if method.bytes().all(|b| b.is_ascii_alphabetic() || b == b'-') => {
                (Some(method.to_ascii_uppercase().parse().or(Err(Cause::Shape))?), target)
            }
            _ => return Err(Cause::Shape),
        };
        if let Some((scheme, _)) = target.split_once("://") {
            return Err(Cause::Url(scheme.escape_debug().to_string()));
        }
        let (authority, path) =
            target.split_once('/').map_or((target, None), |(a, p)| (a, Some(p)));
        let (host, port) = split_port(authority)?;
        let host = match host.strip_prefix("*.") {
            _ if host == "*" => HostPattern::Any,
            _ if host.contains(',') => return Err(Cause::Shape),
            Some(domain) if !domain.contains('*') => HostPattern::Subdomains(domain.parse()?),
            _ if host.contains('*') || host.starts_with('.') => return Err(Cause::Wildcard),
            _ => HostPattern::Exact(host.parse()?),
        };
        // Read as an address and a path, `10.0.0.0/8` in a deny list would deny next to nothing.
        if matches!(host, HostPattern::Exact(Host::Ip(_))) && target.parse::<ipnet::IpNet>().is_ok()
        {
            return Err(Cause::Range);
        }
        if port == Some(53) {
            return Err(Cause::DnsPort);
        }
        Ok(Self { method, host, port, path: path.map(str::parse).transpose()? })
    }
}

pub(super) fn is_read_method(method: &Method) -> bool {
    matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS)
}

impl FromStr for Rule {
    type Err = RuleError;

    fn from_str(text: &str) -> Result<Self, RuleError> {
        Self::parse(text)
            .map_err(|cause| RuleError { text: text.chars().take(200).collect(), cause })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Any => f.write_str("*"),
            Self::Subdomains(domain) => write!(f, "*.{domain}"),
            Self::Exact(host) => host.fmt(f),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.method.iter().try_for_each(|method| write!(f, "{method} "))?;
        self.host.fmt(f)?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))?;
        self.path.iter().try_for_each(|path| path.fmt(f))
    }
}

serde_as_text!(Rule);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_prints_in_the_form_that_parses_to_it() {
        for (text, printed) in [
            ("*", "*"),
            ("*:8443", "*:8443"),
            (
                " post  CI.Example.com.:8443/v1/*/Builds/** ",
                "POST ci.example.com:8443/v1/*/Builds/**",
            ),
            ("*.Example.com", "*.example.com"),
            ("[2001:db8::1]:80/a", "[2001:db8::1]:80/a"),
        ] {
            let rule: Rule = text.parse().unwrap();
            assert_eq!(rule.to_string(), printed);
            assert_eq!(printed.parse(), Ok(rule));
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("https://example.com/", "leave out `https://`"),
            ("example.com/", "cannot end with `/`"),
            ("example.com/a/../b", "`..`"),
            ("example.com/*.tgz", "whole segments"),
            ("example.com/a?b=1", "query"),
            ("*example.com", "`*` stands alone"),
            (".example.com", "`*.example.com`"),
            ("a.*.example.com", "`*` stands alone"),
            ("a.example b.example", "a rule of its own"),
            ("a.example,b.example", "a rule of its own"),
            ("10.0.0.0/8", "deny_cidrs"),
            ("example.com:53", "DNS"),
            ("", "[METHOD ]HOST"),
        ] {
            let error = text.parse::<Rule>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
