//! The repositories that a job works in directly: nested ones, submodules, and those that it makes.
//!
//! Git takes settings and hooks only from a directory that has both `objects` and `refs`. No such
//! directory of the host's gets any from the job but those that are harmless.

use super::{
    Bound,
    rules::{Kind, is_hook, is_index},
};
use crate::git::{HOSTS_STORES, config, index, logins, read_file, state};
use anyhow::Result;
use egress_sys as sys;
use std::{
    ffi::{OsStr, OsString},
    fs::File,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

const CHECKOUT: &str = "core.worktree";

/// What the job can reach, which a repository may point to.
pub struct Reach<'a> {
    pub trees: &'a [Bound],
    /// The git directories that the job has private copies of.
    pub layers: &'a [PathBuf],
}

/// What the host's file is to hold after a job's change.
pub struct Carried {
    pub text: Vec<u8>,
    /// The job need not have a version of its own.
    pub is_whole: bool,
}

impl Reach<'_> {
    /// A `.git` is guarded from its first moment, so that a copy can be made in any order.
    pub fn is_repository(&self, directory: &Path) -> bool {
        let has = |name| Bound::open_raw(self.trees, &directory.join(name)).is_ok();
        directory.ends_with(".git") || has("objects") && has("refs") || has("commondir")
    }

    /// Whether git takes the directory above `path` for a repository's or a worktree's once it has that name.
    pub fn is_completed_by(&self, path: &Path) -> bool {
        let has = |name| Bound::open_raw(self.trees, &path.with_file_name(name)).is_ok();
        match path.file_name().unwrap_or_default().to_ascii_lowercase().as_bytes() {
            b"objects" => has("refs"),
            b"refs" => has("objects"),
            name => name == b"commondir",
        }
    }

    /// Whether git would run nothing if it took the host's `directory` for a repository's.
    pub fn is_harmless(&self, directory: &Path) -> bool {
        let Ok(opened) = Bound::open_raw(self.trees, directory) else { return true };
        let [config, hooks] = ["config", "hooks"].map(|name| sys::path_of(&opened).join(name));
        let has_harmless_config = || match read_file(&config, config::MAX_BYTES) {
            Ok(Some(text)) => is_harmless_config(&text),
            // A FIFO could say anything later.
            Ok(None) => config.is_dir() || !config.exists(),
            Err(_) => false,
        };
        let is_vetted = |name: &OsString| {
            let path = sys::path_of(&opened).join(name);
            match read_file(&path, index::MAX_BYTES) {
                Ok(Some(text)) => index::vetted(name, &text) == Some(text),
                Ok(None) => path.is_dir(),
                Err(_) => false,
            }
        };
        indexes_in(&opened).iter().all(is_vetted)
            && !hooks.is_symlink()
            && !hooks
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .any(|one| is_hook(&one.file_name()))
            && has_harmless_config()
    }

    /// The job has changed its version of the file at `path` from `before` to `after`.
    pub fn carry(
        &self,
        kind: Kind,
        path: &Path,
        hosts: &[u8],
        before: &[u8],
        after: &[u8],
    ) -> Result<Carried> {
        let directory = path.parent().unwrap_or(path);
        let text = match kind {
            Kind::Settings | Kind::GitHooks => hosts.into(),
            Kind::GitTodo => state::harmless_part(path, after).unwrap_or_default(),
            Kind::GitIndex => {
                let vetted = index::vetted(path.file_name().unwrap_or_default(), after);
                return Ok(Carried {
                    is_whole: vetted.is_some(),
                    text: vetted.unwrap_or(hosts.into()),
                });
            }
            Kind::GitAlternates => {
                let stores = after.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
                let lines = stores.map(|line| self.store_on_host(directory.parent()?, line));
                let lines: Vec<_> = lines.collect();
                let is_whole = lines.iter().all(Option::is_some);
                return Ok(Carried {
                    text: lines.into_iter().flatten().collect::<Vec<_>>().concat(),
                    is_whole,
                });
            }
            // It may be an ordinary file that only has this name.
            Kind::GitConfig if hosts == before && is_harmless_config(after) => after.into(),
            Kind::GitConfig => {
                let Ok(mut jobs) = config::parse(after) else {
                    return Ok(Carried { text: hosts.into(), is_whole: false });
                };
                let mut changes =
                    config::changes(&config::parse(before).unwrap_or_default(), &jobs);
                // It could name any directory for a checkout to overwrite, and a submodule works without it.
                if directory.iter().any(|part| part == "modules") && changes.contains_key(CHECKOUT)
                {
                    changes.insert(CHECKOUT.into(), Vec::new());
                    jobs.remove(CHECKOUT);
                }
                changes.retain(|key, values| {
                    config::is_harmless(key, values) || key == CHECKOUT && values.is_empty()
                });
                let text = config::apply(hosts, &changes)?;
                anyhow::ensure!(text.len() as u64 <= config::MAX_BYTES, "it would be too large");
                return Ok(Carried {
                    is_whole: !jobs.is_empty()
                        && logins::without(&config::parse(&text)?) == logins::without(&jobs),
                    text,
                });
            }
        };
        Ok(Carried { is_whole: text == after, text })
    }

    /// A clone of a private copy borrows from that copy's mounts, which the host does not have.
    fn store_on_host(&self, own: &Path, line: &[u8]) -> Option<Vec<u8>> {
        let store = sys::normalize(&own.join(OsStr::from_bytes(line)));
        let lender = self.layers.iter().find(|common| {
            store.starts_with(common.join(HOSTS_STORES)) || store == common.join("objects")
        });
        let store = match lender {
            Some(common) => common.join("objects"),
            None => Bound::open_raw(self.trees, &store.join("pack")).ok().map(|_| store)?,
        };
        Some([store.as_os_str().as_bytes(), b"\n"].concat())
    }
}

pub fn indexes_in(directory: &File) -> Vec<OsString> {
    let entries = sys::path_of(directory).read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name()).filter(|name| is_index(name)).collect()
}

fn is_harmless_config(text: &[u8]) -> bool {
    let are_harmless = |settings: config::Settings| {
        settings.iter().all(|(key, values)| config::is_harmless(key, values))
    };
    // Parsers differ on these bytes.
    !text.iter().any(|byte| matches!(byte, b'\r' | b'\0' | b'\\'))
        && config::parse(text).is_ok_and(are_harmless)
}
