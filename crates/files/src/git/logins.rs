//! The logins in a repository's settings, as a clone with a token or a CI's checkout leaves them.

use super::config::{self, Changes, Settings};
use anyhow::Result;

/// A user's name without a password is a token if it is this long.
const MIN_TOKEN_BYTES: usize = 20;

/// What takes them out of `settings`.
pub fn removals(settings: &Settings) -> Changes {
    let mut changes = Changes::new();
    for (key, values) in settings {
        let is_header = key.starts_with("http.") && key.ends_with(".extraheader");
        let is_helper = key.starts_with("credential.")
            && values.iter().any(|value| value.contains("password="));
        let clean: Vec<_> =
            values.iter().map(|value| without_login(value).unwrap_or(value.clone())).collect();
        match without_login(key) {
            _ if is_header || is_helper => changes.extend([(key.clone(), Vec::new())]),
            Some(renamed) => changes.extend([(key.clone(), Vec::new()), (renamed, clean)]),
            None if clean != *values => changes.extend([(key.clone(), clean)]),
            None => {}
        }
    }
    changes
}

pub fn without(settings: &Settings) -> Settings {
    let changed: Settings = settings.clone().into_iter().chain(removals(settings)).collect();
    changed.into_iter().filter(|(_, values)| !values.is_empty()).collect()
}

/// The text of a config without them. `None` if it has none.
pub fn take_out(text: &[u8]) -> Result<Option<Vec<u8>>> {
    let changes = removals(&config::parse(text).unwrap_or_default());
    (!changes.is_empty()).then(|| config::apply(text, &changes)).transpose()
}

/// `None` if `text` has no HTTP URL with a secret before its host.
pub fn without_login(text: &str) -> Option<String> {
    let (start, rest) = text.split_once("://")?;
    let authority = rest.split('/').next()?;
    // People do not always escape a `/` in a password.
    let is_cut = authority
        .rsplit_once(':')
        .is_some_and(|(_, last)| !last.ends_with(']') && last.parse::<u16>().is_err());
    let (login, _) = authority.rsplit_once('@').or(rest.split_once('@').filter(|_| is_cut))?;
    let is_secret = login.contains(':') || login.len() >= MIN_TOKEN_BYTES;
    (is_secret && (start.ends_with("http") || start.ends_with("https")))
        .then(|| format!("{start}://{}", &rest[login.len() + 1..]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn tokens_are_taken_out_and_names_stay() {
        let text = r#"[remote "a"]
url = https://x:SECRET@git.example/a
[remote "b"]
url = https://ann@git.example/b
pushurl = ssh://git@git.example:22/b
[url "https://SECRETSECRETSECRETSECRET@git.example/"]
insteadOf = git@git.example:
[http "https://git.example/"]
extraheader = AUTHORIZATION: basic SECRET
[credential]
helper = "!echo password=SECRET"
"#;
        let clean = String::from_utf8(super::take_out(text.as_bytes()).unwrap().unwrap()).unwrap();
        assert!(!clean.contains("SECRET"), "{clean}");
        for kept in [
            "https://git.example/a",
            "https://ann@",
            "ssh://git@",
            r#"[url "https://git.example/"]"#,
        ] {
            assert!(clean.contains(kept), "{kept} in {clean}");
        }
        assert!(super::take_out(clean.as_bytes()).unwrap().is_none());
    }
}
