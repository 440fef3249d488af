//! Decides what a job gets of a setting, whatever its file's format.

use super::{Login, Reader, parse_toml};
use anyhow::Result;
use egress_policy::names_a_key;
use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;
use zeroize::Zeroizing;

/// A shorter part is the name of an account.
const GEMFURY_TOKEN_BYTES: usize = 20;

impl Reader<'_> {
    /// `text` without the user and password of any URL in it, or a token in its path.
    pub fn without_logins(&mut self, text: &str) -> String {
        let mut clean = String::new();
        for word in text.split_inclusive(|c: char| c.is_whitespace() || c == '|' || c == ',') {
            let Some((start, rest)) = word
                .split_once("://")
                .filter(|(start, _)| start.ends_with("http") || start.ends_with("https"))
            else {
                clean += word;
                continue;
            };
            // People do not escape what a password has, so all before the last `@` of a host is taken for one.
            let login_end = rest.match_indices('@').map(|(at, _)| at).rfind(|at| {
                !rest[..*at].contains('/')
                    || rest[..*at].split('/').next().is_some_and(has_password)
            });
            let (login, public) = login_end.map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
            let scheme = if start.ends_with('s') { "https" } else { "http" };
            let (public, in_path) = without_token(public);
            let registry = format!("{scheme}://{}", public.trim_end_matches([',', '|']));
            let (user, password) = in_path.or(login.split_once(':')).unwrap_or((login, ""));
            let [user, password] = [user, password].map(|part| {
                Zeroizing::new(percent_decode_str(part).decode_utf8_lossy().into_owned())
            });
            self.log_in(&registry, Login::basic(&user, &password));
            self.registries.extend(Url::parse(registry.trim()));
            clean += &format!("{start}://{public}");
        }
        clean
    }

    /// What the job gets of one setting. `is_listed` says that its text is known to be no secret.
    pub fn pass(&mut self, key: &str, value: &str, is_listed: bool) -> Option<String> {
        let is_plain = matches!(&*value.to_lowercase(), "true" | "false" | "yes" | "no")
            || value.len() < 8 && value.parse::<f64>().is_ok();
        if names_a_key(key)
            || key.ends_with("AuthIdent")
            || key.ends_with("username")
            || key.ends_with("email")
        {
            return None;
        }
        if !is_listed && !is_plain {
            self.found.left_out.entry(self.place.clone()).or_default().insert(key.into());
            return None;
        }
        Some(self.without_logins(value))
    }

    /// Keeps of a document what passes. A text is listed if one of the keys above it is in `listed`.
    pub fn filter(
        &mut self,
        key: &str,
        value: Value,
        listed: &[&str],
        is_listed: bool,
    ) -> Option<Value> {
        let is_listed = is_listed || listed.contains(&key);
        match value {
            Value::Object(table) => {
                let kept = table.into_iter().filter_map(|(key, value)| {
                    Some((key.clone(), self.filter(&key, value, listed, is_listed)?))
                });
                Some(Value::Object(kept.collect()))
                    .filter(|kept| kept.as_object().is_some_and(|kept| !kept.is_empty()))
            }
            Value::Array(items) => {
                let kept: Vec<_> = items
                    .into_iter()
                    .filter_map(|item| self.filter(key, item, listed, is_listed))
                    .collect();
                (is_listed || !kept.is_empty()).then_some(kept.into())
            }
            Value::String(text) => self.pass(key, &text, is_listed).map(Into::into),
            Value::Null => None,
            plain => self.pass(key, &plain.to_string(), is_listed).map(|_| plain),
        }
    }

    /// `log_in` sees the whole document first, and may add to it.
    pub fn toml(
        &mut self,
        text: &str,
        listed: &[&str],
        log_in: impl FnOnce(&mut Self, &mut Value),
    ) -> Result<String> {
        let mut document = parse_toml(text)?;
        log_in(self, &mut document);
        Ok(self
            .filter("", document, listed, false)
            .map(|kept| toml::to_string(&kept))
            .transpose()?
            .unwrap_or_default())
    }
}

/// These registries take a token as the first part of the path, and the same token as a login.
/// `address` is a URL without its scheme. Returns the one for the login, and the user and password.
fn without_token(address: &str) -> (String, Option<(&str, &str)>) {
    let parts: Vec<_> = address.splitn(3, '/').collect();
    let has_account = |rest: &str| rest.starts_with(|c: char| c.is_ascii_alphanumeric());
    match parts[..] {
        [host @ "dl.cloudsmith.io", token, rest] if !matches!(token, "basic" | "public") => {
            (format!("{host}/basic/{rest}"), Some(("token", token)))
        }
        [host, token, rest]
            if host.ends_with(".fury.io")
                && token.len() >= GEMFURY_TOKEN_BYTES
                && has_account(rest) =>
        {
            (format!("{host}/{rest}"), Some((token, "")))
        }
        _ => (address.into(), None),
    }
}

/// As opposed to a port.
fn has_password(authority: &str) -> bool {
    authority.rsplit_once(':').is_some_and(|(_, last)| {
        !last.contains('@') && !last.ends_with(']') && last.parse::<u16>().is_err()
    })
}
