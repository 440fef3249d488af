//! What GitHub Actions' files say.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use yaml_rust2::{Yaml, YamlLoader};

/// The events on which a workflow runs a pushed branch's code, or may check it out.
const TRIGGERS: [&str; 7] = [
    "create",
    "issue_comment",
    "merge_group",
    "pull_request",
    "pull_request_target",
    "push",
    "workflow_run",
];

#[derive(Default)]
pub struct Workflow {
    /// The value of each `uses`.
    pub uses: Vec<String>,
    pub triggers: Vec<String>,
    pub secrets: BTreeSet<String>,
}

impl Workflow {
    /// It reads an action's metadata too.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok()?;
        let mut workflow = Self::default();
        for document in YamlLoader::load_from_str(text.trim_start_matches('\u{feff}')).ok()? {
            let events: Vec<_> = match &document["on"] {
                Yaml::Hash(events) => events.keys().collect(),
                Yaml::Array(events) => events.iter().collect(),
                event => vec![event],
            };
            let triggers = events
                .into_iter()
                .filter_map(Yaml::as_str)
                .filter(|event| TRIGGERS.contains(event));
            workflow.triggers.extend(triggers.map(String::from));
            workflow.search("", &document);
        }
        Some(workflow)
    }

    fn search(&mut self, key: &str, value: &Yaml) {
        match (key.to_lowercase().as_str(), value) {
            (_, Yaml::Hash(fields)) => fields
                .iter()
                .for_each(|(key, value)| self.search(key.as_str().unwrap_or_default(), value)),
            (_, Yaml::Array(items)) => items.iter().for_each(|item| self.search(key, item)),
            ("uses", Yaml::String(action)) => self.uses.push(action.trim().into()),
            ("secrets", Yaml::String(how)) if how == "inherit" => {
                _ = self.secrets.insert("all secrets".into())
            }
            ("id-token" | "permissions", Yaml::String(access)) if access.starts_with("write") => {
                _ = self.secrets.insert("an OIDC token".into())
            }
            (_, Yaml::String(text)) => {
                let expressions =
                    text.split("${{").skip(1).filter_map(|rest| rest.split("}}").next());
                for after in expressions.flat_map(|expression| expression.split("secrets").skip(1))
                {
                    let is_in_name = |c: &char| c.is_ascii_alphanumeric() || *c == '_';
                    let name: String = after
                        .trim_start_matches(['.', '[', '\''])
                        .chars()
                        .take_while(is_in_name)
                        .collect();
                    self.secrets.insert(if name.is_empty() { "all secrets".into() } else { name });
                }
            }
            _ => {}
        }
    }
}
