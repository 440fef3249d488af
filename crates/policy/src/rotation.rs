//! How much of the audit log is kept.

use crate::limits::from_one_to;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

const MAX_MIB: u32 = 1 << 20;

/// How the audit log is rotated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct Rotation {
    /// The size of one file.
    #[serde(deserialize_with = "at_most::<MAX_MIB, _>")]
    #[schemars(range(min = 1, max = MAX_MIB))]
    pub max_mib: u32,
    /// How many files are kept besides the current one.
    #[serde(deserialize_with = "at_most::<{ Rotation::MAX_KEPT }, _>")]
    #[schemars(range(min = 1, max = Rotation::MAX_KEPT))]
    pub keep: u32,
}

impl Rotation {
    pub const DEFAULT: Self = Self { max_mib: 64, keep: 7 };
    pub const MAX_KEPT: u32 = 100;
}

impl Default for Rotation {
    fn default() -> Self {
        Self::DEFAULT
    }
}

fn at_most<'de, const MAX: u32, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    from_one_to::<MAX, D>(deserializer).map(u32::from)
}
