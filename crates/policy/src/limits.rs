//! What one sandbox may take of the proxy, so that it can neither starve another nor grow it.

use crate::{Reason, Refusal};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error};
use std::{num::NonZeroU32, time::Duration};
use strum::IntoStaticStr;

const MAX_AMOUNT: u32 = 1_000_000;
const DEFAULT_NODE_MEMORY_MIB: usize = 4096;

/// What each sandbox may take of the proxy.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Limits {
    /// Open connections.
    pub connections: Amount,
    /// Open requests and tunnels.
    pub requests: Amount,
    /// What the proxy buffers for the sandbox.
    pub memory_mib: Amount,
    /// What it buffers for all sandboxes together. The default is 4096, or twice `memory_mib` if that is more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_memory_mib: Option<Amount>,
    /// Queries that reach the resolvers.
    pub lookups_per_second: Amount,
    /// Certificates for new hosts.
    pub certificates_per_second: Amount,
    /// The time for a TLS handshake.
    pub handshake_seconds: Amount,
    /// The time for which a connection with no open request is kept.
    pub idle_seconds: Amount,
    /// The time for which a request waits for a person's answer.
    pub ask_seconds: Amount,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Amount(
    #[serde(deserialize_with = "from_one_to::<MAX_AMOUNT, _>")]
    #[schemars(range(max = MAX_AMOUNT))]
    NonZeroU32,
);

/// One that was reached. Those that the config can set have the names of their keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Limit {
    Connections,
    Requests,
    MemoryMib,
    NodeMemoryMib,
    LookupsPerSecond,
    CertificatesPerSecond,
    HandshakeSeconds,
    ClientHello,
    Descriptors,
    Head,
    Names,
    Resets,
    Unpacking,
}

impl Default for Limits {
    fn default() -> Self {
        let amount = |number| Amount(NonZeroU32::new(number).unwrap_or(NonZeroU32::MIN));
        Self {
            // With a second descriptor towards the origin, they are some 16,000 files.
            connections: amount(8192),
            requests: amount(16_384),
            // A transfer that has backed up holds 1 to 3 MiB.
            memory_mib: amount(1024),
            node_memory_mib: None,
            // Half of what AWS's resolver takes from a whole machine.
            lookups_per_second: amount(500),
            certificates_per_second: amount(200),
            handshake_seconds: amount(30),
            // Longer than clients keep theirs, so that it is they who close.
            idle_seconds: amount(900),
            ask_seconds: amount(60),
        }
    }
}

impl Limits {
    pub fn memory_bytes(&self) -> usize {
        self.memory_mib.count() << 20
    }

    /// A sandbox gets half of what the others leave, so by default one alone can reach its own limit.
    pub fn node_memory_bytes(&self) -> usize {
        let default = (2 * self.memory_mib.count()).max(DEFAULT_NODE_MEMORY_MIB);
        self.node_memory_mib.map_or(default, Amount::count) << 20
    }
}

impl Amount {
    pub fn count(self) -> usize {
        self.0.get() as usize
    }

    pub fn seconds(self) -> Duration {
        Duration::from_secs(self.0.get().into())
    }

    pub fn get(self) -> NonZeroU32 {
        self.0
    }
}

impl Limit {
    pub fn refusal(self) -> Refusal {
        let key: &str = self.into();
        let or_raise = |advice: &str| format!("{advice}, or raise `limits.{key}` in the config.");
        let explanation = match self {
            Self::Requests => or_raise("Too many requests are open. Finish some"),
            Self::MemoryMib => or_raise("Too much is waiting to be read. Finish some transfers"),
            Self::NodeMemoryMib => {
                or_raise("Too much is waiting to be read on this node. Finish some transfers")
            }
            Self::LookupsPerSecond => or_raise("Too many queries went to the resolvers. Slow down"),
            Self::Descriptors => {
                "The proxy is short of file descriptors. Close some connections, or raise the \
                 limit on open files that egress starts with."
                    .into()
            }
            Self::Head => "The request's head is too long.".into(),
            Self::Unpacking => {
                "Too many bodies are being unpacked or read whole. Finish some, or raise \
                 `limits.memory_mib` in the config."
                    .into()
            }
            // These end a connection or a query, which has no room for a sentence.
            _ => format!("The limit `{key}` was reached."),
        };
        Refusal { reason: Reason::LimitReached, limit: Some(self), explanation }
    }
}

pub(crate) fn from_one_to<'de, const MAX: u32, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<NonZeroU32, D::Error> {
    let number =
        u32::try_from(i64::deserialize(deserializer)?).ok().filter(|number| *number <= MAX);
    number
        .and_then(NonZeroU32::new)
        .ok_or_else(|| D::Error::custom(format!("expected a number from 1 to {MAX}")))
}
