//! What counters are kept by, and the counters.

use egress_policy::{self as policy, Host, List, Reason, verify_targets};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::{fmt, ops, str::FromStr};
use strum::{EnumString, IntoStaticStr, VariantArray};

/// The host of a row that stands for all destinations past the limit.
const OTHER: &str = "other";
const MAX_FIELD_BYTES: usize = 256;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    EnumString,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    Deny,
    WouldDeny,
    #[default]
    Allow,
}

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
#[strum(serialize_all = "lowercase")]
pub enum Protocol {
    Https,
    Http,
    /// Passthrough.
    Tls,
    Tcp,
    Udp,
    Icmp,
    Raw,
    Other,
    Docker,
    Dns,
}

/// As text, it is its fields with a space between them, and `-` for what is missing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow<H = String> {
    pub host: Option<H>,
    pub protocol: Protocol,
    pub port: Option<u16>,
    pub verdict: Verdict,
    pub reason: Option<Reason>,
    pub list: Option<List>,
    /// Only the flows that have this count tokens.
    pub inference: Option<Inference<H>>,
}

/// What sets apart the requests that were made to a model.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Inference<H = String> {
    /// A budget goes by this.
    pub credential: H,
    /// The names of the provider's tools, with commas between them.
    pub removed_tools: Option<H>,
    pub narrowed_tools: Option<H>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub connections: u64,
    pub requests: u64,
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub tokens_in: u64,
    pub tokens_out: u64,
}

impl<H: AsRef<str>> Flow<H> {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let mut digits = itoa::Buffer::new();
        let fields = [
            Some(self.verdict.into()),
            self.reason.map(Reason::code),
            Some(self.protocol.into()),
            self.list.map(Into::into),
            self.port.map(|port| digits.format(port)),
            self.host.as_ref().map(H::as_ref),
        ];
        let of_model = self.inference.iter().flat_map(|own| {
            [Some(&own.credential), own.removed_tools.as_ref(), own.narrowed_tools.as_ref()]
        });
        for field in fields.into_iter().chain(of_model.map(|field| field.map(H::as_ref))) {
            out.extend_from_slice(field.unwrap_or("-").as_bytes());
            out.push(b' ');
        }
        out.pop();
    }
}

impl Flow {
    /// The row that takes its counts when it can have none of its own. What is harmless stays so.
    pub(super) fn as_other(&self) -> Self {
        let host = if self.is_proof() { verify_targets::UNLISTED } else { OTHER };
        Self {
            host: Some(host.into()),
            port: self.port.filter(|_| self.is_quic()),
            list: None,
            inference: self.inference.as_ref().map(|own| Inference {
                credential: own.credential.clone(),
                removed_tools: None,
                narrowed_tools: None,
            }),
            ..*self
        }
    }

    /// Whether `egress flows` shows both as one row. Such flows are next to each other when sorted.
    pub fn shares_row_with(&self, other: &Self) -> bool {
        let rest = |flow: &Self| (flow.protocol, flow.port, flow.verdict, flow.reason);
        rest(self) == rest(other) && self.host == other.host
    }

    /// Whether clients try this of their own accord, and carry on when it fails.
    pub fn is_harmless(&self) -> bool {
        use Reason::{Ipv6NotAllowed, LoginRequired, MethodNotAllowed, SearchDomain};
        matches!(
            self.reason,
            Some(SearchDomain | Ipv6NotAllowed | LoginRequired | MethodNotAllowed)
        ) || self.is_quic()
    }

    fn is_quic(&self) -> bool {
        (self.protocol, self.port, self.reason)
            == (Protocol::Udp, Some(443), Some(Reason::ProtocolNotAllowed))
    }

    /// Whether `egress verify` made it.
    pub fn is_proof(&self) -> bool {
        self.parsed_host().as_ref().is_some_and(verify_targets::is_target)
    }

    pub fn parsed_host(&self) -> Option<Host> {
        self.host.as_ref().filter(|host| *host != OTHER || self.port.is_some())?.parse().ok()
    }

    /// `HOST[:PORT]`, or `-` for a socket that was refused before it had one.
    pub fn destination(&self) -> String {
        let host = self.host.as_deref().unwrap_or("-");
        match self.port.filter(|_| self.protocol != Protocol::Dns) {
            Some(port) => format!("{host}:{port}"),
            None => host.into(),
        }
    }
}

/// A host that passes holds nothing that a terminal, a shell or Markdown in backticks would act on.
impl FromStr for Flow {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        fn optional<T: FromStr>(field: &str) -> Option<Option<T>> {
            if field == "-" { Some(None) } else { field.parse().ok().map(Some) }
        }
        let mut fields = text.split(' ');
        let mut read = || {
            let (verdict, reason) = (fields.next()?.parse().ok()?, optional(fields.next()?)?);
            let (protocol, list) = (fields.next()?.parse().ok()?, optional(fields.next()?)?);
            let port = optional(fields.next()?)?;
            let text = |field: &str| {
                let is_inert =
                    |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:[],".contains(&byte);
                optional(field)
                    .filter(|_| field.bytes().all(is_inert) && field.len() <= MAX_FIELD_BYTES)
            };
            let host = text(fields.next()?)?;
            let inference = match fields.next() {
                Some(credential) => Some(Inference {
                    credential: text(credential)??,
                    removed_tools: text(fields.next()?)?,
                    narrowed_tools: text(fields.next()?)?,
                }),
                None => None,
            };
            let flow = Self { host, protocol, port, verdict, reason, list, inference };
            fields.next().is_none().then_some(flow)
        };
        read().ok_or("not a flow")
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut text = Vec::new();
        self.write(&mut text);
        f.write_str(&String::from_utf8_lossy(&text))
    }
}

policy::serde_as_text!(Flow);

impl Counts {
    pub(super) const BYTES: usize = 48;
    pub const NAMES: [&str; 6] =
        ["connections", "requests", "bytes_out", "bytes_in", "tokens_in", "tokens_out"];

    pub fn values(self) -> [u64; 6] {
        [
            self.connections,
            self.requests,
            self.bytes_out,
            self.bytes_in,
            self.tokens_in,
            self.tokens_out,
        ]
    }

    pub fn tokens(self) -> u64 {
        self.tokens_in.saturating_add(self.tokens_out)
    }

    /// Requests where there are any, and else connections or datagrams.
    pub fn attempts(self) -> u64 {
        self.requests.max(self.connections)
    }

    pub(super) fn to_bytes(self) -> [[u8; 8]; 6] {
        self.values().map(u64::to_le_bytes)
    }

    pub(super) fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        Self::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
    }

    fn from_fn(value: impl FnMut(usize) -> u64) -> Self {
        let [connections, requests, bytes_out, bytes_in, tokens_in, tokens_out] =
            std::array::from_fn(value);
        Self { connections, requests, bytes_out, bytes_in, tokens_in, tokens_out }
    }
}

impl ops::AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        *self = Self::from_fn(|index| self.values()[index].saturating_add(more.values()[index]));
    }
}

impl ops::Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self::from_fn(|index| self.values()[index].saturating_sub(earlier.values()[index]))
    }
}

impl From<egress_common::Protocol> for Protocol {
    fn from(protocol: egress_common::Protocol) -> Self {
        match protocol {
            egress_common::Protocol::Tcp => Self::Tcp,
            egress_common::Protocol::Udp => Self::Udp,
            egress_common::Protocol::Icmp => Self::Icmp,
            egress_common::Protocol::Raw => Self::Raw,
            egress_common::Protocol::Other => Self::Other,
        }
    }
}
