//! What a source answers: a key, or JSON with a key and its expiry.

use crate::{AwsIdentity, Secret, Value};
use anyhow::{Context, Result, ensure};
use egress_sys::SecretText;
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

const MAX_WORDS_SHOWN: usize = 40;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fetched {
    pub value: Value,
    /// When the source wants to be asked again, if sooner than the expiry suggests.
    pub refresh_in: Option<Duration>,
    /// What a credential service knows the value by.
    pub lease: Option<SecretText>,
    /// The one that replaces OAuth's last.
    pub refresh_token: Option<Secret>,
    /// What OpenID Connect says of the user.
    pub id_token: Option<Secret>,
}

/// The other names are those of OAuth, GitHub, Google's and Azure's tools, and AWS's `credential_process`.
#[derive(Deserialize)]
struct Document {
    #[serde(
        alias = "token",
        alias = "access_token",
        alias = "accessToken",
        alias = "SecretAccessKey"
    )]
    value: Option<SecretText>,
    #[serde(alias = "expiry", alias = "token_expiry", alias = "Expiration")]
    expires_at: Option<Number>,
    expires_on: Option<Number>,
    expires_in: Option<Number>,
    refresh_in: Option<Number>,
    lease: Option<SecretText>,
    refresh_token: Option<SecretText>,
    id_token: Option<SecretText>,
    #[serde(rename = "AccessKeyId")]
    key_id: Option<Secret>,
    #[serde(rename = "SessionToken")]
    session_token: Option<SecretText>,
}

/// Seconds, which some servers put in quotes, or a time in RFC 3339.
#[derive(Deserialize)]
#[serde(untagged)]
enum Number {
    Plain(f64),
    Text(String),
}

impl Fetched {
    pub fn lasting(value: Value) -> Self {
        Self { value, refresh_in: None, lease: None, refresh_token: None, id_token: None }
    }

    pub fn parse(text: &str, now: SystemTime) -> Result<Self> {
        match text.trim_start_matches('\u{feff}').trim() {
            json if json.starts_with('{') => Self::parse_json(json.as_bytes(), now),
            key => Ok(Self::lasting(Value::lasting(Secret::new(key)?))),
        }
    }

    pub fn parse_json(json: &[u8], now: SystemTime) -> Result<Self> {
        const SHAPE: &str = r#"expected JSON like {"value": "KEY", "expires_in": 3600}"#;
        // The parser's own message could quote the key.
        let document: Document = serde_json::from_slice(json).ok().context(SHAPE)?;
        let secret = document.value.context(SHAPE)?.try_into()?;
        let expires = match (document.expires_in, document.expires_at.or(document.expires_on)) {
            (Some(life), _) => Some(life.duration().and_then(|life| now.checked_add(life))),
            (None, Some(time)) => Some(time.time()),
            (None, None) => None,
        };
        let expires = expires.map(|time| {
            time.context("its expiry is neither seconds nor a time like 2030-01-31T12:00:00Z")
        });
        let optional = |text: Option<SecretText>| text.and_then(|text| text.try_into().ok());
        let session_token = optional(document.session_token);
        let aws = document.key_id.map(|key_id| AwsIdentity { key_id, session_token });
        let value = Value { secret, aws, expires: expires.transpose()? };
        ensure!(
            value.is_valid(|| now),
            "it has expired already; renew it, or check this host's clock"
        );
        Ok(Self {
            value,
            refresh_in: document.refresh_in.and_then(|time| time.duration()),
            lease: document.lease,
            refresh_token: optional(document.refresh_token),
            id_token: optional(document.id_token),
        })
    }
}

impl Number {
    fn duration(&self) -> Option<Duration> {
        let seconds = match self {
            Self::Plain(seconds) => *seconds,
            Self::Text(text) => text.parse().ok()?,
        };
        Duration::try_from_secs_f64(seconds.max(0.0)).ok()
    }

    fn time(&self) -> Option<SystemTime> {
        match (self.duration(), self) {
            (Some(since), _) => SystemTime::UNIX_EPOCH.checked_add(since),
            (None, Self::Text(text)) => text.parse::<jiff::Timestamp>().ok()?.try_into().ok(),
            (None, Self::Plain(_)) => None,
        }
    }
}

/// A source's own complaint, with only its ordinary words and small numbers. Anything else could be
/// a key that egress has not seen yet. `known` are those that it has.
pub fn plain_words<'a>(text: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let is_plain = |word: &str| {
        let core = word.trim_matches(|c: char| c.is_ascii_punctuation());
        let is_part = |part: &str| {
            let mut letters = part.bytes();
            part.len() <= 14
                && letters.next().is_none_or(|first| first.is_ascii_alphabetic())
                && letters.all(|byte| byte.is_ascii_lowercase() || byte == b'\'')
        };
        let is_short = core.len() <= 5 && core.bytes().all(|byte| byte.is_ascii_alphanumeric());
        // OAuth's error codes are two words.
        (is_short || core.splitn(2, '_').all(is_part))
            && word.len() <= core.len() + 3
            && !known.clone().any(|secret| word.contains(secret))
    };
    let mut words: Vec<_> =
        text.split_whitespace().map(|word| if is_plain(word) { word } else { "…" }).collect();
    words.dedup();
    words.truncate(MAX_WORDS_SHOWN);
    words.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_answers_of_common_tools_are_read() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
        for (text, life) in [
            ("\u{feff}the-key\r\n", None),
            (r#"{"value": "the-key"}"#, None),
            (r#"{"value": "the-key", "expires_at": "2027-01-15T09:01:00+01:00"}"#, Some(60)),
            (
                r#"{"access_token": "the-key", "expires_in": "3599", "expires_on": "1", "token_type": "Bearer"}"#,
                Some(3599),
            ),
            (
                r#"{"accessToken": "the-key", "expiresOn": "2027-01-15 08:00:05.0", "expires_on": 1800000005}"#,
                Some(5),
            ),
            (
                r#"{"Version": 1, "AccessKeyId": "A", "SecretAccessKey": "the-key", "SessionToken": "", "Expiration": "2027-01-15T09:00:00Z"}"#,
                Some(3600),
            ),
        ] {
            let Value { secret, expires, .. } = Fetched::parse(text, now).unwrap().value;
            assert_eq!(
                (secret.expose(), expires),
                ("the-key", life.map(|life| now + Duration::from_secs(life))),
                "{text}"
            );
        }
        for (text, cause) in [
            ("", "empty"),
            ("a warning\ncanary", "several lines"),
            (r#"{"key": "canary"}"#, "expected JSON like"),
            (r#"{"value": ["canary"]}"#, "expected JSON like"),
            (r#"{"value": "canary", "expires_at": "tomorrow"}"#, "neither"),
            (r#"{"value": "canary", "expires_in": 1e300}"#, "neither"),
            (r#"{"value": "canary", "expires_in": 0}"#, "expired already"),
        ] {
            let error = Fetched::parse(text, now).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("canary"), "{text}: {error}");
        }
    }

    #[test]
    fn a_complaint_keeps_its_sense_and_loses_whatever_could_be_a_key() {
        let text = "Error: [403 Forbidden] invalid_grant\n+ echo sk-abc-def x7Kq9Zp2 hunter \u{1b}[2J AbCdEfGh isn't valid.";
        assert_eq!(
            plain_words(text, ["hunter"].into_iter()),
            "Error: [403 Forbidden] invalid_grant + echo … isn't valid."
        );
    }
}
