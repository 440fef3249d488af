//! Names of models and tools, and patterns for them.

use crate::serde_as_text;
use std::{fmt, str::FromStr};
use wildmatch::WildMatchPattern;

const MAX_BYTES: usize = 256;

/// A name in which `*` stands for any text.
#[derive(Clone, Debug, PartialEq)]
pub struct NamePattern(WildMatchPattern<'*', '\0'>);

/// Whether `name` holds nothing that a terminal, a shell, TOML or Markdown in backticks would act on.
pub fn is_plain_name(name: &str) -> bool {
    (1..=MAX_BYTES).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:/@+".contains(&byte))
}

impl NamePattern {
    pub fn new(text: &str) -> Self {
        Self(WildMatchPattern::new(text))
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.matches(name)
    }
}

impl FromStr for NamePattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" => Err("a name cannot be empty; remove it, or write \"*\" for any"),
            text if text.len() > MAX_BYTES => Err("a name has at most 256 bytes"),
            text if text.contains(|one: char| one.is_control() || one == ',') => {
                Err("each name needs quotes of its own, as in [\"get_*\", \"search\"]")
            }
            text => Ok(Self::new(text)),
        }
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(NamePattern);
