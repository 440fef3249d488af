//! Names, rules and verdicts. No I/O and no clock: a table of cases can test all of it.

#![forbid(unsafe_code)]

mod body;
pub mod classify;
mod container;
mod domains;
mod explain;
mod fields;
pub mod head;
mod host;
mod index;
mod interface;
mod limits;
mod mcp;
mod names;
mod path;
mod pattern;
mod ports;
mod presets;
mod private;
mod question;
mod ranges;
mod refusal;
mod repository;
mod request;
mod rotation;
mod rule;
mod rules;
mod unit_name;
mod verdict;
pub mod verify_targets;

pub use body::ReadOnlyPost;
pub use container::{ContainerRules, MAX_OPENINGS, Service};
pub use domains::Domains;
pub use explain::{DryRun, DryRunRequest, dry_run};
pub use fields::{media_type, names_a_key, query_pairs};
pub use host::{Authority, Host, HostName};
pub use interface::InterfacePattern;
pub use limits::{Amount, Limit, Limits};
pub use mcp::{McpRule, McpServer};
pub use names::{HeaderName, HttpsUrl, ProjectId, SandboxName, Template, VariableName};
pub use pattern::{NamePattern, is_plain_name};
pub use presets::{PresetName, Presets, RuleEntry};
pub use private::{Openings, PrivateEntry, PrivateName};
pub use question::{Proposal, Topic, Wanted};
pub use ranges::{Cidr, DenyRanges, VettedAddr};
pub use refusal::{Reason, Refusal};
pub use repository::{Repository, RepositoryLimit};
pub use request::{Action, Class, CredentialId, Permit, Request};
pub use rotation::Rotation;
pub use rule::{HostPattern, Rule};
pub use rules::{CredentialScope, List, Mode, Rules, Tunnel};
pub use unit_name::UnitName;
pub use verdict::{Effect, Policy};

#[doc(hidden)]
pub use schemars;

/// Returns the one of `known` that `written` is most likely a slip for.
pub fn near_miss<'k>(written: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    let distance =
        |one: &str| strsim::damerau_levenshtein(&written.to_lowercase(), &one.to_lowercase());
    // Anything long is no slip, and would take long to compare.
    let candidates = known.into_iter().filter(|one| one.len().abs_diff(written.len()) <= 3);
    candidates.filter(|one| distance(one) <= one.len().div_ceil(4)).min_by_key(|one| distance(one))
}

/// Stores a type as the text that its `Display` writes and its `FromStr` checks.
#[macro_export]
macro_rules! serde_as_text {
    ($name:ty) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        $crate::deserialize_from_text!($name);
    };
}

/// The same, for one that is only read.
#[macro_export]
macro_rules! deserialize_from_text {
    ($name:ty) => {
        impl $crate::schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut $crate::schemars::SchemaGenerator) -> $crate::schemars::Schema {
                $crate::schemars::json_schema!({"type": "string"})
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Text;
                impl serde::de::Visitor<'_> for Text {
                    type Value = $name;
                    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                        f.write_str("text in quotes")
                    }
                    // An error raised here gets the position of this value, not of its list.
                    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<$name, E> {
                        text.parse().map_err(E::custom)
                    }
                }
                deserializer.deserialize_str(Text)
            }
        }
    };
}
