//! A request as policy sees it, and what it is permitted.

use crate::{Host, List, Reason, rule::is_read_method};
use http::Method;

/// A position in [`Rules::credentials`].
pub type CredentialId = usize;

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
    ReadOnlyPost,
    Write,
    /// A request with a method override. The origin may take it for any method.
    MethodOverride,
}

/// Proof that policy allows a request, and the terms on which it does. Only [`crate::Policy`] makes one.
#[derive(Debug, PartialEq, Eq)]
pub struct Permit {
    pub(crate) credentials: Vec<CredentialId>,
    pub(crate) needs_one_of: Vec<CredentialId>,
    pub(crate) withheld: Vec<CredentialId>,
    /// The positions in [`Rules::mcp`] of the rules that limit it.
    pub(crate) mcp: Vec<usize>,
    /// Whether a rule names the host, and it is not just one of `*`.
    pub(crate) is_named: bool,
    pub(crate) has_key: bool,
    pub(crate) would_deny: Option<Reason>,
}

impl Permit {
    pub(crate) fn unconditional() -> Self {
        Self {
            credentials: Vec::new(),
            needs_one_of: Vec::new(),
            withheld: Vec::new(),
            mcp: Vec::new(),
            is_named: false,
            has_key: false,
            would_deny: None,
        }
    }

    /// The credentials whose placeholders may be swapped.
    pub fn credentials(&self) -> &[CredentialId] {
        &self.credentials
    }

    /// If there are any, the request must carry the placeholder of one of these and no other key.
    pub fn needs_one_of(&self) -> &[CredentialId] {
        &self.needs_one_of
    }

    /// The credentials that are kept to another repository. The request goes without their placeholders.
    pub fn withheld(&self) -> &[CredentialId] {
        &self.withheld
    }

    /// Whether it must speak MCP, and call only the tools that [`crate::Policy::decide_tool`] allows.
    pub fn is_for_mcp(&self) -> bool {
        !self.mcp.is_empty()
    }

    /// Whether a key goes to this host, on this path or another.
    pub fn has_key(&self) -> bool {
        self.has_key
    }

    /// Why the request would be refused, if the sandbox were not learning.
    pub fn would_deny(&self) -> Option<Reason> {
        self.would_deny
    }
}

impl Class {
    /// `has_payload` is whether the request has a body or asks for an upgrade.
    pub fn of(method: &Method, has_payload: bool, has_override: bool) -> Self {
        match (has_override, is_read_method(method) && !has_payload) {
            (true, _) => Self::MethodOverride,
            (false, true) => Self::Read,
            (false, false) => Self::Write,
        }
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Read | Self::ReadOnlyPost)
    }

    pub fn list(self) -> List {
        if self.is_read() { List::Read } else { List::Write }
    }
}

impl Action<'_> {
    /// Whether a rule for `named` covers this; `None` if only the origin knows. GET covers HEAD and
    /// read-only POSTs.
    pub(super) fn is(self, named: &Method) -> Option<bool> {
        let same = |other: &Method| other.as_str().eq_ignore_ascii_case(self.method.as_str());
        let is_like_get = same(&Method::HEAD) || self.class == Class::ReadOnlyPost;
        (self.class != Class::MethodOverride)
            .then(|| same(named) || *named == Method::GET && is_like_get)
    }
}
