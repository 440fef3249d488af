//! Profiles: what one program needs in order to work in a run.
//!
//! A path starts with `~` or a variable such as `$XDG_CONFIG_HOME`. A field is the keys that lead to a
//! value, with dots between them.

mod scrub;
mod setting;

pub use crate::login_file::{LoginFile, Renewal};
pub use setting::Setting;

use crate::{
    Config, Credential, Document, SavedOptions, SourceKind, credential::Written, file, providers,
    source::Source,
};
use anyhow::Result;
use egress_policy::{NamePattern, VariableName};
use egress_sys::Environment;
use serde::Deserialize;
use std::collections::BTreeMap;
use toml::{Table, Value};

const BUILT_IN: [(&str, &str); 4] = [
    ("claude", include_str!("claude.toml")),
    ("codex", include_str!("codex.toml")),
    ("gemini", include_str!("gemini.toml")),
    ("opencode", include_str!("opencode.toml")),
];

/// A policy file with more keys.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    // The node reads these three from the document, as it does any other rules.
    #[serde(rename = "http")]
    _http: file::Http,
    #[serde(rename = "network")]
    _network: file::PolicyNetwork,
    #[serde(rename = "mcp")]
    _mcp: file::McpTable,
    pub run: SavedOptions,
    /// What to do if there is no login.
    pub how_to_log_in: Option<String>,
    /// Files and directories that the job gets as they are. Its changes stay its own.
    pub share: Vec<String>,
    /// For each usual path, where the host has it if a variable is set.
    pub moved: BTreeMap<String, String>,
    pub settings: Vec<SettingsFile>,
    pub login: Vec<Login>,
}

/// A file of JSON or TOML, which the job gets without its secrets.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SettingsFile {
    pub path: String,
    /// The only fields that are copied.
    only: Option<Vec<NamePattern>>,
    /// Fields that are not copied.
    #[serde(default)]
    drop: Vec<NamePattern>,
    /// Fields that may look like secrets, and are none.
    #[serde(default)]
    keep: Vec<NamePattern>,
    /// Fields that hold a JWT, of which only the claims are copied.
    #[serde(default)]
    unsigned: Vec<NamePattern>,
    /// The field whose keys are projects' paths. Only those of the job's project are copied.
    projects: Option<String>,
    /// This is merged in, and the file is made for it if the host has none.
    pub set: Option<Setting>,
}

/// One way in which the program can be logged in.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    /// The credential's name.
    pub name: VariableName,
    /// Of each group, the first login that the user has is used.
    #[serde(default)]
    pub group: String,
    /// The first of these that holds a key counts.
    pub from: Vec<KeyPlace>,
    pub skip_if: Option<Condition>,
    pub renewal: Option<Renewal>,
    #[serde(default)]
    credential: Written,
    /// Each `NAME=VALUE`, in which `{placeholder}` is filled in.
    #[serde(default)]
    pub env: Vec<String>,
    #[serde(default)]
    pub unset: Vec<VariableName>,
    /// In their `set`, `{placeholder}` and `{placeholder_end}` are filled in.
    #[serde(default)]
    pub settings: Vec<SettingsFile>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected { env = \"NAME\" } or { file = \"PATH\", field = \"KEY\" }"
)]
pub enum KeyPlace {
    Variable { env: VariableName },
    File { file: String, field: String },
}

/// It is met if the field is one of `holds`, or is a list with one. There, `{key_end}` is filled in.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Condition {
    pub file: String,
    pub field: String,
    pub holds: Vec<String>,
}

impl Profile {
    pub fn parse(document: &Document) -> Result<Self> {
        document.parse()
    }

    pub fn built_in(name: &str) -> Option<Document> {
        let (_, text) = BUILT_IN.iter().find(|(own, _)| *own == name)?;
        Some(Document::new(format!("the profile {name}").into(), (*text).into()))
    }

    pub fn built_in_names() -> [&'static str; 4] {
        BUILT_IN.map(|(name, _)| name)
    }
}

impl Login {
    /// Returns the built-in subscription that the config sets limits for with `written`, if that is what it does.
    pub(super) fn limited_by(name: &VariableName, written: &Written) -> Option<Self> {
        let is_providers = providers().any(|(_, names)| names.contains(name));
        if is_providers
            || Table::try_from(written).ok()?.keys().any(|key| key == "hosts" || key == "source")
        {
            return None;
        }
        let profiles = BUILT_IN.iter().filter_map(|(_, text)| toml::from_str::<Profile>(text).ok());
        profiles.flat_map(|profile| profile.login).find(|login| login.name == *name)
    }

    /// Without a `file`, its key is in the variable of its name.
    pub fn credential(
        &self,
        file: Option<LoginFile>,
        config: &Config,
        environment: &Environment,
    ) -> Result<Credential> {
        self.credential_with(config.subscriptions.get(&self.name), file, environment)
    }

    /// The lists of `added` add to the login's own, and its other keys replace them.
    pub(super) fn credential_with(
        &self,
        added: Option<&Written>,
        file: Option<LoginFile>,
        environment: &Environment,
    ) -> Result<Credential> {
        let mut written = Table::try_from(&self.credential)?;
        for (key, value) in added.map(Table::try_from).transpose()?.unwrap_or_default() {
            match (written.get_mut(&key), value) {
                (Some(Value::Array(own)), Value::Array(more)) => own.extend(more),
                (Some(Value::Table(own)), Value::Table(more)) => own.extend(more),
                (_, value) => drop(written.insert(key, value)),
            }
        }
        let mut credential = Credential::new(self.name.clone(), written.try_into()?, environment)?;
        credential.source = Source::env(self.name.clone());
        if let Some(file) = file {
            credential.source.kind = SourceKind::Login(file.into());
        }
        Ok(credential)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PolicyFlags;

    #[test]
    fn each_built_in_login_buys_only_inference_and_each_rule_is_valid() {
        let none = Environment::default();
        for name in Profile::built_in_names() {
            let document = Profile::built_in(name).unwrap();
            for login in Profile::parse(&document).unwrap().login {
                let model = login.credential_with(None, None, &none).unwrap().model.unwrap();
                assert!(model.endpoints != egress_inspect::model::Endpoints::All, "{name}");
            }
            let flags = PolicyFlags { added: vec![document], ..PolicyFlags::default() };
            let rules = Config::discover(&none).unwrap().rules_for(&flags).unwrap();
            assert!(rules.write.is_empty() && !rules.quiet.is_empty(), "{name}");
        }
    }
}
