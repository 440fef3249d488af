//! Which interfaces a sandbox has.

use crate::serde_as_text;
use std::{fmt, str::FromStr};

/// The name of an interface, or the start of one followed by `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InterfacePattern(String);

impl InterfacePattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn exact(&self) -> Option<&str> {
        (!self.0.ends_with('*')).then_some(&self.0)
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.strip_suffix('*').map_or(name == self.0, |start| name.starts_with(start))
    }
}

impl FromStr for InterfacePattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let start = text.strip_suffix('*').unwrap_or(text);
        let is_name = (1..=15).contains(&start.len())
            && start.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'));
        match Self(text.into()) {
            _ if !is_name => {
                Err("expected an interface's name of up to 15 characters, which may end in `*`")
            }
            pattern if pattern.matches("lo") => Err(
                "this covers the host's loopback; use --cgroup for processes on the host's network",
            ),
            pattern => Ok(pattern),
        }
    }
}

impl fmt::Display for InterfacePattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(InterfacePattern);
