//! What GitHub Actions' files say.

use std::collections::{BTreeSet, HashMap};
use yaml_rust2::{Event, Yaml, YamlLoader, parser::Parser};

const MAX_DEPTH: usize = 100;
/// With aliases spelt out, where each node counts as a byte more than its text.
const MAX_BYTES: usize = 1 << 20;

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
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_BYTES)?;
        let text = Some(text.trim_start_matches('\u{feff}')).filter(|text| is_modest(text))?;
        let mut workflow = Self::default();
        for document in YamlLoader::load_from_str(text).ok()? {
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

/// The loader recurses, and copies whatever an anchor or an alias stands for.
fn is_modest(text: &str) -> bool {
    let (mut parser, mut open, mut sizes, mut total) =
        (Parser::new_from_str(text), Vec::new(), HashMap::new(), 0);
    while open.len() <= MAX_DEPTH && total <= MAX_BYTES {
        let (anchor, start) = match parser.next_token() {
            Err(_) => break,
            Ok((Event::StreamEnd, _)) => return true,
            Ok((Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _), _)) => {
                open.push((anchor, total));
                continue;
            }
            Ok((Event::SequenceEnd | Event::MappingEnd, _)) => open.pop().unwrap_or_default(),
            Ok((Event::Scalar(text, _, anchor, _), _)) => {
                total += text.len();
                (anchor, total - text.len())
            }
            Ok((Event::Alias(anchor), _)) => {
                total += sizes.get(&anchor).unwrap_or(&0);
                (0, total)
            }
            Ok(_) => continue,
        };
        total += 1;
        sizes.insert(anchor, total - start);
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aliases_are_followed_unless_they_explode_and_so_is_nesting() {
        let aliased = Workflow::parse(b"a: &a {uses: ./x}\nb: *a").unwrap();
        assert_eq!(aliased.uses, ["./x"; 2]);
        let levels = (1..40).map(|n| format!("k{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
        let bomb = format!("k0: &a0 x\n{}", levels.collect::<String>());
        assert!(Workflow::parse(bomb.as_bytes()).is_none());
        assert!(Workflow::parse("- ".repeat(200_000).as_bytes()).is_none());
    }
}
