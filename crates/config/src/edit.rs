//! The config file while `setup` changes it. Comments and layout stay as they are.

use crate::{Bitwarden, Config, Credential, Document, SourceKind};
use anyhow::{Context, Result};
use egress_sys::{self as sys, Environment};
use serde::Serialize;
use std::{
    fs, io,
    os::unix::fs::{MetadataExt, lchown},
    path::{Path, PathBuf},
};
use toml_edit::{DocumentMut, InlineTable, Item, Table, Value};

pub struct Draft {
    path: PathBuf,
    /// `None` if there is no file yet.
    original: Option<Document>,
    edited: Option<DocumentMut>,
}

impl Draft {
    pub fn open(path: &Path) -> Result<Self> {
        let original = path.symlink_metadata().is_ok().then(|| Document::read(path)).transpose()?;
        let edited = original.is_none().then(|| include_str!("egress.toml").parse()).transpose()?;
        Ok(Self { path: path.into(), original, edited })
    }

    pub fn is_new(&self) -> bool {
        self.original.is_none()
    }

    /// Call it before any change, since only this says well what is wrong with a file.
    pub fn parse(&self, environment: &Environment) -> Result<Config> {
        Config::parse(&Document::new(self.path.clone(), self.text()), environment)
    }

    pub fn read_from_environment(&mut self, credential: &Credential) {
        let source = match &credential.source.kind {
            SourceKind::Stored(stored) => to_value(stored).ok(),
            _ => None,
        };
        self.table_of(credential)["source"] = source.map(Item::Value).unwrap_or_default();
    }

    pub fn read_from_bitwarden(
        &mut self,
        credential: &Credential,
        source: &Bitwarden,
    ) -> Result<()> {
        let is_so_already = matches!(&credential.source.kind, SourceKind::Bitwarden(own) if own.project == source.project);
        if !is_so_already {
            let source = InlineTable::from_iter([("bitwarden", to_value(source)?)]);
            self.table_of(credential)["source"] = Item::Value(source.into());
        }
        Ok(())
    }

    pub fn forget_source(&mut self, credential: &Credential) {
        self.table_of(credential).as_table_like_mut().map(|table| table.remove("source"));
    }

    /// Returns whether anything was written.
    pub fn save(self) -> Result<bool> {
        let written = self.edited.is_some().then(|| {
            self.path.parent().map(fs::create_dir_all).transpose()?;
            // A link keeps its target.
            overwrite(&self.path.canonicalize().unwrap_or(self.path.clone()), &self.text(), 0o600)
        });
        Ok(written
            .transpose()
            .with_context(|| format!("cannot write {}", self.path.display()))?
            .is_some())
    }

    fn text(&self) -> String {
        match (&self.edited, &self.original) {
            (Some(edited), _) => edited.to_string(),
            (None, original) => original.as_ref().map(Document::text).unwrap_or_default().into(),
        }
    }

    fn table_of(&mut self, credential: &Credential) -> &mut Item {
        let text = self.text();
        let document =
            self.edited.get_or_insert_with(|| text.parse().expect("it has been parsed before"));
        let mut table = Table::new();
        table.set_implicit(true);
        let all = document.entry("credentials").or_insert(table.into());
        let name = credential.name.as_str();
        if all.is_table() && all.get(name).is_none() {
            document["credentials"][name] = table_at_end(document).into();
        }
        &mut document["credentials"][name]
    }
}

/// Makes a table to be added to `document`. The comments at the end of the file stay above it.
pub(super) fn table_at_end(document: &mut DocumentMut) -> Table {
    let (mut table, comments) = (Table::new(), document.trailing().as_str().unwrap_or_default());
    if !comments.is_empty() {
        table.decor_mut().set_prefix(format!("{comments}\n"));
    }
    document.set_trailing("");
    table
}

/// A file keeps its owner and mode, and no link at `path` is followed. `mode` is that of a new file.
pub(super) fn overwrite(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let old = path.symlink_metadata().ok().filter(fs::Metadata::is_file);
    sys::write_atomically(
        path,
        text.as_bytes(),
        old.as_ref().map_or(mode, |old| old.mode() & 0o777),
    )?;
    // A user who is not root can give it only a group that they are in.
    let give_back = |old: fs::Metadata| {
        lchown(path, Some(old.uid()), Some(old.gid()))
            .or_else(|_| lchown(path, Some(old.uid()), None))
    };
    old.map_or(Ok(()), give_back)
}

fn to_value(value: &impl Serialize) -> Result<Value> {
    Ok(value.serialize(toml_edit::ser::ValueSerializer::new())?)
}
