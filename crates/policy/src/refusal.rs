//! Why something was refused, as a code for programs and a sentence for people.

use crate::Limit;
use strum::{EnumString, IntoStaticStr, VariantArray};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    AmbiguousPath,
    BadRequest,
    BudgetExhausted,
    CaRejected,
    CredentialLeak,
    CredentialRequired,
    CredentialUnavailable,
    DeniedAddress,
    DeniedByRule,
    DeniedQuietly,
    DnsOverHttps,
    DockerNotAllowed,
    EndpointNotAllowed,
    HostMismatch,
    HostNotListed,
    Ipv6NotAllowed,
    LimitReached,
    LoginRequired,
    MethodNotAllowed,
    ModelNotAllowed,
    Overflow,
    PathNotListed,
    PortNotAllowed,
    ProtocolNotAllowed,
    ProviderFetch,
    ProxyTokenRequired,
    SearchDomain,
    TokenMinting,
    ToolNotAllowed,
    UnreadableBody,
    WriteNotAllowed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub reason: Reason,
    /// Which, if the reason is that one was reached.
    pub limit: Option<Limit>,
    /// What was refused, and what would allow it. Holds none of the worker's text but a parsed host.
    pub explanation: String,
}

impl Reason {
    pub fn code(self) -> &'static str {
        self.into()
    }

    /// Whether a rule in one of the allow lists would lift it.
    pub fn wants_a_rule(self) -> bool {
        matches!(
            self,
            Self::HostNotListed
                | Self::PathNotListed
                | Self::PortNotAllowed
                | Self::ToolNotAllowed
                | Self::WriteNotAllowed
        )
    }

    pub fn because(self, explanation: impl Into<String>) -> Refusal {
        Refusal { reason: self, limit: None, explanation: explanation.into() }
    }
}

impl From<egress_common::Reason> for Reason {
    fn from(reason: egress_common::Reason) -> Self {
        match reason {
            egress_common::Reason::Address => Self::DeniedAddress,
            egress_common::Reason::Ipv6 => Self::Ipv6NotAllowed,
            egress_common::Reason::Overflow => Self::Overflow,
            egress_common::Reason::Port => Self::PortNotAllowed,
            egress_common::Reason::Protocol => Self::ProtocolNotAllowed,
        }
    }
}
