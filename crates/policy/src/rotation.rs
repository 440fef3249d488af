//! How much of the audit log is kept.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub max_mib: u32,
    /// Besides the current file.
    pub keep: u32,
}

impl Rotation {
    pub const DEFAULT: Self = Self { max_mib: 64, keep: 7 };
    pub const MAX_KEPT: u32 = 100;
}
