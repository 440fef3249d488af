//! When a source is asked again.

use egress_ipc::Fetched;
use std::time::{Duration, SystemTime};

/// For a value that states no expiry.
pub const DEFAULT_INTERVAL: Duration = Duration::from_secs(300);
/// A tool that caches gives the same expiry until the very end.
const MIN_WAIT: Duration = Duration::from_millis(250);
const MAX_RETRY_WAIT: Duration = Duration::from_secs(30);

/// A quarter of a value's life is left for retries.
pub fn after_success(fetched: &Fetched, interval: Option<Duration>, now: SystemTime) -> Duration {
    let life = fetched.value.expires.map(|expires| expires.duration_since(now).unwrap_or_default());
    let waits = [life.map(|life| life / 4 * 3), fetched.refresh_in, interval];
    waits.into_iter().flatten().min().unwrap_or(DEFAULT_INTERVAL).max(MIN_WAIT)
}

/// `failures` counts from 1.
pub fn after_failure(failures: u32) -> Duration {
    MIN_WAIT.saturating_mul(2u32.saturating_pow(failures)).min(MAX_RETRY_WAIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_earliest_reason_to_ask_again_counts() {
        let now = SystemTime::now();
        for (fields, interval, seconds) in [
            ("", None, 300),
            ("", Some(7200), 7200),
            (r#", "expires_in": 3600"#, None, 2700),
            (r#", "expires_in": 3600"#, Some(60), 60),
            (r#", "expires_in": 3600, "refresh_in": 10"#, Some(60), 10),
        ] {
            let fetched = Fetched::parse(&format!(r#"{{"value": "key"{fields}}}"#), now).unwrap();
            assert_eq!(
                after_success(&fetched, interval.map(Duration::from_secs), now).as_secs(),
                seconds,
                "{fields}"
            );
        }
        assert_eq!(
            [1, 3, 7, u32::MAX].map(|failures| after_failure(failures).as_millis()),
            [500, 2000, 30_000, 30_000]
        );
    }
}
