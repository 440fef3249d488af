//! Adds rules to a policy file, or to the config. Comments and layout stay as they are.

use crate::{Document, document, edit, file};
use anyhow::{Context, Result, bail};
use egress_policy::{List, RuleEntry};
use egress_sys as sys;
use rustix::{
    fs::{Access, CWD, Mode, OFlags, ResolveFlags},
    io::Errno,
};
use std::{
    ffi::OsString,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};
use toml_edit::{Array, DocumentMut, Value};

/// It may lie where a job can put a symlink at any moment. So none is followed, and its directory is kept open.
pub struct PolicyFile {
    path: PathBuf,
    directory: OwnedFd,
    name: OsString,
}

impl PolicyFile {
    /// Fails now if adding to the file would. One that is missing is made later.
    pub fn open(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let (parent, name) = path.parent().zip(path.file_name()).context("name a file")?;
        std::fs::create_dir_all(parent)
            .with_context(|| format!("cannot make {}", parent.display()))?;
        let file = Self {
            directory: open_unlinked(CWD, parent)
                .with_context(|| format!("cannot use {}", parent.display()))?,
            name: name.into(),
            path,
        };
        file.read()?;
        // It is replaced by a new file, so its directory has to be writable too.
        for part in
            [sys::path_of(&file.directory), file.place()].iter().filter(|part| part.exists())
        {
            rustix::fs::access(part, Access::WRITE_OK)
                .with_context(|| format!("cannot write {}", file.path.display()))?;
        }
        Ok(file)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn add<'r>(&self, rules: impl IntoIterator<Item = (List, &'r RuleEntry)>) -> Result<()> {
        let written =
            edit::overwrite(&self.place(), &with_rules(self.read()?.text(), rules)?, 0o644);
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn place(&self) -> PathBuf {
        sys::path_of(&self.directory).join(&self.name)
    }

    fn read(&self) -> Result<Document> {
        if self.place().symlink_metadata().is_err() {
            return Ok(Document::default());
        }
        let opened = open_unlinked(&self.directory, self.name.as_ref());
        let text =
            opened.and_then(|file| sys::read_text(&sys::path_of(&file), document::MAX_BYTES));
        let document = Document::new(
            self.path.clone(),
            text.with_context(|| format!("cannot read {}", self.path.display()))?,
        );
        // A policy file is a config with fewer keys.
        document.parse::<file::Config>().map(|_| document)
    }
}

fn open_unlinked(start: impl AsFd, path: &Path) -> Result<OwnedFd> {
    match rustix::fs::openat2(
        start,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    ) {
        Err(Errno::LOOP) => bail!("it goes through a symlink; name the path that this leads to"),
        opened => Ok(opened?),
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
