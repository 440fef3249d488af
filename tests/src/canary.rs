//! The secret that the tests give to egress. The lab looks for it in all that any command prints,
//! and in the audit log that each test leaves.

use egress_scan::Scanner;
use std::sync::LazyLock;

pub const CANARY: &str = "real-key-canary/7Qx2Lm9Vb4Tz8Kd3Wn6Hs5+Jc1";

/// Either half will do, so that a part of it shows too.
static HALVES: LazyLock<Scanner> =
    LazyLock::new(|| Scanner::new(<[_; 2]>::from(CANARY.split_at(20))));

#[track_caller]
pub fn assert_absent(text: &[u8]) {
    assert!(!HALVES.finds(text), "the canary is in {}", String::from_utf8_lossy(text));
}
