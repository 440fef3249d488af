//! The name of a systemd service.

use crate::serde_as_text;
use std::{fmt, str::FromStr};

/// A systemd service, with its suffix.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnitName(String);

impl FromStr for UnitName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.strip_suffix(".service").unwrap_or(text);
        let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| {
                c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '@' | ':' | '\\')
            });
        let is_other_kind = [".slice", ".scope", ".socket", ".target", ".timer", ".mount"]
            .iter()
            .any(|kind| text.ends_with(kind));
        match name {
            "egress" | "egress-seal" => Err("this is the agent's own unit"),
            _ if is_name && !is_other_kind => Ok(Self(format!("{name}.service"))),
            _ => Err("expected the name of a service; for a slice or a scope, use --cgroup"),
        }
    }
}

impl fmt::Display for UnitName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(UnitName);
