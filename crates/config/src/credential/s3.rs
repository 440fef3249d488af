//! The other name under which an S3 bucket is known.

use egress_policy::Rule;

/// SDKs presign for the global host, whatever the region. A bucket's name is the same in all
/// regions, so this opens no other bucket. `None` unless `rule` is for one bucket in one region.
pub(super) fn at_global_host(rule: &Rule) -> Option<Rule> {
    let text = rule.to_string();
    let (start, rest) = text.split_once(".amazonaws.com")?;
    let labels: Vec<_> = start.split('.').filter(|label| *label != "dualstack").collect();
    let is_region = |label: &str| {
        label.split('-').count() == 3 && label.ends_with(|c: char| c.is_ascii_digit())
    };
    let bucket = match &labels[..] {
        [bucket @ .., "s3", region] if is_region(region) => bucket,
        [bucket @ .., last] if last.strip_prefix("s3-").is_some_and(is_region) => bucket,
        _ => return None,
    };
    let names_one = match bucket {
        [] => !rule.stem().is_empty(),
        _ => !bucket.contains(&"*"),
    };
    let is_whole_host = rest.is_empty() || rest.starts_with('/');
    let global = format!("{}.amazonaws.com{rest}", [bucket, &["s3"]].concat().join("."));
    global.parse().ok().filter(|_| names_one && is_whole_host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_buckets_rule_reaches_the_global_host() {
        for (regional, global) in [
            ("b.s3.eu-west-1.amazonaws.com", Some("b.s3.amazonaws.com")),
            ("a.b.s3.dualstack.us-east-1.amazonaws.com/c/**", Some("a.b.s3.amazonaws.com/c/**")),
            ("b.s3-us-west-2.amazonaws.com", Some("b.s3.amazonaws.com")),
            ("s3.eu-west-1.amazonaws.com/b/**", Some("s3.amazonaws.com/b/**")),
            ("s3.eu-west-1.amazonaws.com", None),
            ("s3.eu-west-1.amazonaws.com/*/key", None),
            ("*.s3.eu-west-1.amazonaws.com", None),
            ("b.s3.amazonaws.com", None),
            // These partitions have their own buckets.
            ("b.s3.us-gov-west-1.amazonaws.com", None),
            ("b.s3.cn-north-1.amazonaws.com.cn", None),
            ("sqs.eu-west-1.amazonaws.com", None),
        ] {
            let found = at_global_host(&regional.parse().unwrap()).map(|rule| rule.to_string());
            assert_eq!(found.as_deref(), global, "{regional}");
        }
    }
}
