//! The contents of a file of JSON or TOML.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::path::Path;

/// A table keeps its order, which some programs give a meaning.
#[serde_with::serde_as]
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Setting {
    Text(String),
    List(Vec<Setting>),
    Table(#[serde_as(as = "serde_with::Map<_, _>")] Vec<(String, Setting)>),
    /// A number, a switch or null.
    Plain(serde_json::Value),
}

impl Default for Setting {
    fn default() -> Self {
        Self::Table(Vec::new())
    }
}

impl Setting {
    /// JSON may have comments. A parser's own message could quote a secret, so none is passed on.
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        if is_toml(path) {
            return toml::from_str(text).ok().context("it is not valid TOML; mend it");
        }
        let parsed = serde_json::from_str(text).ok().or_else(|| json5::from_str(text).ok());
        parsed.context("it is not valid JSON; mend it")
    }

    pub fn to_text(&self, path: &Path) -> Result<String> {
        Ok(if is_toml(path) { toml::to_string(self)? } else { serde_json::to_string_pretty(self)? })
    }

    pub fn get(&self, field: &str) -> Option<&Self> {
        field.split('.').try_fold(self, |parent, key| match parent {
            Self::Table(table) => table.iter().find(|(own, _)| own == key).map(|(_, value)| value),
            _ => None,
        })
    }

    /// `None` for an empty text too.
    pub fn text(&self, field: &str) -> Option<&str> {
        match self.get(field)? {
            Self::Text(text) if !text.is_empty() => Some(text),
            _ => None,
        }
    }

    /// Whether it is `wanted`, or a list with it.
    pub fn holds(&self, wanted: &str) -> bool {
        match self {
            Self::Text(text) => text == wanted,
            Self::List(list) => list.iter().any(|one| one.holds(wanted)),
            _ => false,
        }
    }

    pub fn set(&mut self, field: &str, value: Self) {
        self.merge(
            field.rsplit('.').fold(value, |inner, key| Self::Table(vec![(key.into(), inner)])),
        );
    }

    /// Tables are merged key by key, and any other value is replaced.
    pub fn merge(&mut self, other: Self) {
        match (self, other) {
            (Self::Table(table), Self::Table(added)) => {
                for (key, value) in added {
                    match table.iter_mut().find(|(own, _)| *own == key) {
                        Some((_, own)) => own.merge(value),
                        None => table.push((key, value)),
                    }
                }
            }
            (own, other) => *own = other,
        }
    }

    pub fn map_texts(&self, change: &impl Fn(&str) -> String) -> Self {
        match self {
            Self::Text(text) => Self::Text(change(text)),
            Self::List(list) => Self::List(list.iter().map(|one| one.map_texts(change)).collect()),
            Self::Table(table) => Self::Table(
                table.iter().map(|(key, value)| (key.clone(), value.map_texts(change))).collect(),
            ),
            Self::Plain(_) => self.clone(),
        }
    }
}

fn is_toml(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "toml")
}
