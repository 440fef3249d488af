//! Named lists of rules.

use crate::{Rule, serde_as_text};
use std::{collections::BTreeMap, fmt, str::FromStr};

/// What a list of rules holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuleEntry {
    Rule(Rule),
    Preset(PresetName),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PresetName(String);

pub struct Presets(BTreeMap<PresetName, Vec<Rule>>);

impl Presets {
    pub fn built_in() -> Self {
        Self(toml::from_str(include_str!("presets.toml")).expect("the built-in presets parse"))
    }

    pub fn is_built_in(entry: &RuleEntry) -> bool {
        matches!(entry, RuleEntry::Preset(name) if Self::built_in().0.contains_key(name))
    }

    pub fn define(&mut self, name: PresetName, rules: Vec<Rule>) -> Result<(), String> {
        if self.0.contains_key(&name) {
            return Err(format!("@{name} is built in; give this preset another name"));
        }
        self.0.insert(name, rules);
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&PresetName, &[Rule])> {
        self.0.iter().map(|(name, rules)| (name, rules.as_slice()))
    }

    pub fn expand<'a>(&'a self, entry: &'a RuleEntry) -> Result<&'a [Rule], String> {
        match entry {
            RuleEntry::Rule(rule) => Ok(std::slice::from_ref(rule)),
            RuleEntry::Preset(name) => self.0.get(name).map(Vec::as_slice).ok_or_else(|| {
                let known: Vec<_> = self.0.keys().map(|name| format!("@{name}")).collect();
                match crate::near_miss(&entry.to_string(), known.iter().map(String::as_str)) {
                    Some(meant) => format!("there is no preset @{name}; did you mean {meant}?"),
                    None => format!(
                        "there is no preset @{name}; use {} or define it under [presets]",
                        known.join(", ")
                    ),
                }
            }),
        }
    }
}

impl FromStr for PresetName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        if text.is_empty() || !text.chars().all(is_allowed) {
            return Err(format!(
                "{text:?} is not a preset's name: use letters, digits, `-` and `_`"
            ));
        }
        Ok(Self(text.to_ascii_lowercase()))
    }
}

impl FromStr for RuleEntry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_prefix('@') {
            Some(name) => name.parse().map(Self::Preset),
            None => text.parse::<Rule>().map(Self::Rule).map_err(|error| error.to_string()),
        }
    }
}

impl fmt::Display for PresetName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for RuleEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rule(rule) => rule.fmt(f),
            Self::Preset(name) => write!(f, "@{name}"),
        }
    }
}

serde_as_text!(PresetName);
serde_as_text!(RuleEntry);
