//! Adds rules to a policy file, or to the config. Comments and layout stay as they are.

use crate::{Document, edit, file};
use anyhow::{Context, Result, ensure};
use egress_policy::{List, RuleEntry};
use std::path::{Path, PathBuf};
use toml_edit::{Array, DocumentMut, Value};

pub struct PolicyFile(PathBuf);

impl PolicyFile {
    /// Fails now if adding to the file would. One that is missing is made later.
    pub fn open(path: &Path) -> Result<Self> {
        let file = Self(std::path::absolute(path)?);
        file.read()?;
        // It is replaced by a new file, so its directory has to be writable too.
        let existing = file.0.ancestors().filter(|part| part.exists());
        for part in existing.take(1 + usize::from(file.0.exists())) {
            let writable = rustix::fs::access(part, rustix::fs::Access::WRITE_OK);
            writable.with_context(|| format!("cannot write {}", part.display()))?;
        }
        Ok(file)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn add<'r>(&self, rules: impl IntoIterator<Item = (List, &'r RuleEntry)>) -> Result<()> {
        edit::overwrite(&self.0, &with_rules(self.read()?.text(), rules)?, 0o644)
    }

    fn read(&self) -> Result<Document> {
        if self.0.symlink_metadata().is_err() {
            return Ok(Document::default());
        }
        ensure!(self.0.is_file(), "{} is not a regular file; name one", self.0.display());
        let document = Document::read(&self.0)?;
        // A policy file is a config with fewer keys.
        document.parse::<file::Config>().map(|_| document)
    }
}

fn with_rules<'r>(
    text: &str,
    rules: impl IntoIterator<Item = (List, &'r RuleEntry)>,
) -> Result<String> {
    let mut document: DocumentMut = text.parse()?;
    for (list, entry) in rules {
        let name = if list == List::Tcp { "network" } else { "http" };
        if !document.contains_key(name) {
            let table = edit::table_at_end(&mut document);
            document[name] = table.into();
        }
        let entries =
            document[name][<&str>::from(list)].or_insert(Value::from(Array::new()).into());
        let entries = entries.as_array_mut().with_context(|| format!("`{list}` is not a list"))?;
        let is_same =
            |own: &Value| own.as_str().is_some_and(|own| own.parse().as_ref() == Ok(entry));
        if !entries.iter().any(is_same) {
            append(entries, &entry.to_string());
        }
    }
    let edited = document.to_string();
    Ok(if text.contains("\r\n") {
        edited.replace("\r\n", "\n").replace('\n', "\r\n")
    } else {
        edited
    })
}

/// In a list with a line for each rule, it gets a line too, after the last one's comment.
fn append(entries: &mut Array, rule: &str) {
    let after_last = entries.iter().last().and_then(|last| last.decor().suffix()?.as_str());
    let end = [after_last, entries.trailing().as_str()].map(Option::unwrap_or_default).concat();
    let Some((comments, before_bracket)) = end.rsplit_once('\n') else { return entries.push(rule) };
    let before_last = entries.iter().last().and_then(|last| last.decor().prefix()?.as_str());
    let indent = before_last.and_then(|text| Some(text.rsplit_once('\n')?.1)).unwrap_or("  ");
    let value = Value::from(rule).decorated(format!("{comments}\n{indent}"), "");
    if let Some(last) = entries.iter_mut().last() {
        last.decor_mut().set_suffix("");
    }
    entries.push_formatted(value);
    entries.set_trailing(format!("\n{before_bracket}"));
    entries.set_trailing_comma(true);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_is_added_once_and_each_comment_stays_with_its_line() {
        for (before, after) in [
            ("", "[http]\nread = [\"b.example\"]\n"),
            ("# Mine\n", "# Mine\n\n[http]\nread = [\"b.example\"]\n"),
            (
                "[http]\nread = ['a.example'] # why\n",
                "[http]\nread = ['a.example', \"b.example\"] # why\n",
            ),
            ("[http]\nread = ['B.example']\n", "[http]\nread = ['B.example']\n"),
            ("http.read = []\n", "http.read = [\"b.example\"]\n"),
            ("[http]\r\nread = []\r\n", "[http]\r\nread = [\"b.example\"]\r\n"),
            (
                "[http]\nread = [\n    'a.example',  # why\n]\n",
                "[http]\nread = [\n    'a.example',  # why\n    \"b.example\",\n]\n",
            ),
            (
                "[http]\nread = [\n  'a.example'  # why\n]\n",
                "[http]\nread = [\n  'a.example',  # why\n  \"b.example\",\n]\n",
            ),
        ] {
            let added = with_rules(before, [(List::Read, &"b.example".parse().unwrap())]);
            assert_eq!(added.unwrap(), after);
        }
    }
}
