//! Why something was refused, as a code for programs and a sentence for people.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    AmbiguousPath,
    BadRequest,
    CaRejected,
    CredentialLeak,
    CredentialRequired,
    CredentialUnavailable,
    DeniedAddress,
    DeniedByRule,
    DnsOverHttps,
    HostMismatch,
    HostNotListed,
    Ipv6NotAllowed,
    LimitReached,
    PathNotListed,
    PortNotAllowed,
    ProtocolNotAllowed,
    ProxyTokenRequired,
    SearchDomain,
    TokenMinting,
    UnreadableBody,
    WriteNotAllowed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    /// What was refused, and what would allow it. Holds none of the worker's text but a parsed host.
    pub explanation: String,
}

impl Reason {
    pub fn code(self) -> &'static str {
        match self {
            Self::AmbiguousPath => "ambiguous-path",
            Self::BadRequest => "bad-request",
            Self::CaRejected => "ca-rejected",
            Self::CredentialLeak => "credential-leak",
            Self::CredentialRequired => "credential-required",
            Self::CredentialUnavailable => "credential-unavailable",
            Self::DeniedAddress => "denied-address",
            Self::DeniedByRule => "denied-by-rule",
            Self::DnsOverHttps => "dns-over-https",
            Self::HostMismatch => "host-mismatch",
            Self::HostNotListed => "host-not-listed",
            Self::Ipv6NotAllowed => "ipv6-not-allowed",
            Self::LimitReached => "limit-reached",
            Self::PathNotListed => "path-not-listed",
            Self::PortNotAllowed => "port-not-allowed",
            Self::ProtocolNotAllowed => "protocol-not-allowed",
            Self::ProxyTokenRequired => "proxy-token-required",
            Self::SearchDomain => "search-domain",
            Self::TokenMinting => "token-minting",
            Self::UnreadableBody => "unreadable-body",
            Self::WriteNotAllowed => "write-not-allowed",
        }
    }

    pub fn because(self, explanation: impl Into<String>) -> Refusal {
        Refusal { reason: self, explanation: explanation.into() }
    }
}

impl From<egress_common::Reason> for Reason {
    fn from(reason: egress_common::Reason) -> Self {
        match reason {
            egress_common::Reason::Address => Self::DeniedAddress,
            egress_common::Reason::Ipv6 => Self::Ipv6NotAllowed,
            egress_common::Reason::Port => Self::PortNotAllowed,
            egress_common::Reason::Protocol => Self::ProtocolNotAllowed,
        }
    }
}
