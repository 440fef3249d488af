//! Limits how often a sandbox may do something.

use egress_policy::Amount;
use governor::{DefaultDirectRateLimiter, Quota};
use std::num::NonZeroU32;

/// A rate may be saved up for this long.
const BURST_SECONDS: NonZeroU32 = NonZeroU32::new(4).unwrap();

pub struct RateLimit(DefaultDirectRateLimiter);

impl RateLimit {
    pub fn per_second(amount: Amount) -> Self {
        let burst = amount.get().saturating_mul(BURST_SECONDS);
        Self(DefaultDirectRateLimiter::direct(Quota::per_second(amount.get()).allow_burst(burst)))
    }

    /// Returns whether one more is allowed now, and if so counts it.
    pub fn admits(&self) -> bool {
        self.0.check().is_ok()
    }
}
