//! The kinds of name that the config and the command line take.

use crate::{Authority, Host, serde_as_text};
use http::header;
use std::{fmt, str::FromStr};

/// The name of an environment variable, and so of a credential.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct VariableName(String);

/// Safe as a file name and in a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SandboxName(String);

/// A header that can carry a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeaderName(pub http::HeaderName);

/// A header's value, with `{key}` where the key goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(String);

/// The ID of a Bitwarden project.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProjectId(String);

/// With no user, query or fragment, and nothing that a shell would act on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpsUrl(String, Authority);

impl VariableName {
    pub fn known(name: &'static str) -> Self {
        Self(name.into())
    }
}

impl Template {
    pub const KEY: &str = "{key}";
}

impl HttpsUrl {
    pub fn host(&self) -> &Host {
        &self.1.host
    }

    pub fn port(&self) -> u16 {
        self.1.port.unwrap_or(443)
    }

    /// Without its first slash.
    pub fn path(&self) -> &str {
        self.0.splitn(4, '/').nth(3).unwrap_or_default()
    }
}

impl Ord for HeaderName {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.as_str().cmp(other.as_str())
    }
}

impl PartialOrd for HeaderName {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for Template {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_valid = text.matches(Self::KEY).count() == 1
            && text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        (is_valid.then(|| Self(text.trim().into())))
            .ok_or("expected one line with `{key}` where the key goes, as in \"Bearer {key}\"")
    }
}

impl FromStr for ProjectId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let is_valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        is_valid
            .then(|| Self(text.into()))
            .ok_or("expected a project's ID, as `bws project list` shows it")
    }
}

impl FromStr for HttpsUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let rest =
            text.strip_prefix("https://").ok_or("expected a URL that starts with https://")?;
        if !rest.chars().all(|c| c.is_ascii_alphanumeric() || "-._/:%".contains(c)) {
            return Err("expected just a host and a path, with no user, query or space".into());
        }
        let authority = rest.split('/').next().unwrap_or_default().parse();
        Ok(Self(text.into(), authority.map_err(|error| format!("{error}"))?))
    }
}

impl FromStr for VariableName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_valid = text.starts_with(|c: char| !c.is_ascii_digit())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        // The text is left out of the error, since it may be the key in place of its name.
        (is_valid.then(|| Self(text.into())))
            .ok_or("expected the name of an environment variable: letters, digits and `_`")
    }
}

impl FromStr for SandboxName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_valid = text.len() <= 64
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'));
        (is_valid.then(|| Self(text.into())))
            .ok_or("a name is up to 64 letters, digits, `-`, `_` and `.`, and starts with a letter or digit")
    }
}

impl FromStr for HeaderName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name =
            text.trim().parse().map_err(|_| "expected just the name of a header".to_owned())?;
        if [header::HOST, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::CONNECTION]
            .contains(&name)
        {
            return Err(format!("`{name}` cannot carry a key; name the header that the API reads"));
        }
        Ok(Self(name))
    }
}

macro_rules! name {
    ($($name:ty),*) => {$(
        impl $name {
            pub fn as_str(&self) -> &str {
                self.0.as_str()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }

        serde_as_text!($name);
    )*};
}

name!(VariableName, SandboxName, HeaderName, Template, ProjectId, HttpsUrl);
