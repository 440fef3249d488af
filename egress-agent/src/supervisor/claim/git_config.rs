//! Which git settings a job may leave behind: those that cannot make git run anything.

use crate::{supervisor::proxy_child, sys};
use anyhow::Result;
use std::{
    io::{Seek, Write},
    process::Command,
};

/// `*` is any subsection, or at the end any name.
const INERT: &str = "advice.* branch.*.description branch.*.merge branch.*.pushremote branch.*.rebase branch.*.remote \
    color.* commit.gpgsign core.autocrlf core.bare core.eol core.filemode core.ignorecase core.logallrefupdates \
    core.longpaths core.precomposeunicode core.quotepath core.repositoryformatversion core.safecrlf core.sparsecheckout \
    core.sparsecheckoutcone core.symlinks extensions.objectformat extensions.partialclone extensions.refstorage \
    extensions.relativeworktrees extensions.worktreeconfig fetch.prune gc.auto index.sparse init.defaultbranch \
    lfs.*.access lfs.repositoryformatversion pull.ff pull.rebase push.autosetupremote push.default remote.*.fetch \
    remote.*.gh-resolved remote.*.mirror remote.*.partialclonefilter remote.*.promisor remote.*.prune remote.*.push \
    remote.*.pushurl remote.*.tagopt remote.*.url submodule.*.active submodule.*.branch submodule.*.url \
    submodule.active user.email user.name";

#[derive(Clone, PartialEq)]
pub struct Setting {
    /// With its section and name in lower case.
    pub key: String,
    pub value: Option<String>,
}

/// By git itself, without root, since only its reading counts. Includes are not followed.
pub fn parse(text: &[u8]) -> Result<Vec<Setting>> {
    let mut input =
        std::fs::File::from(rustix::fs::memfd_create("config", rustix::fs::MemfdFlags::CLOEXEC)?);
    input.write_all(text).and_then(|()| input.rewind())?;
    let mut git = Command::new("git");
    git.args(["config", "--file", "-", "--no-includes", "--list", "--null"])
        .current_dir("/")
        .stdin(input);
    git.env_clear().env("PATH", sys::DEFAULT_SEARCH_PATH).env("GIT_CONFIG_NOSYSTEM", "1");
    let listed = sys::output(sys::run_as(&mut git, Some(proxy_child::user()?)))?;
    let setting = |entry: &str| {
        let (key, value) =
            entry.split_once('\n').map_or((entry, None), |(key, value)| (key, Some(value.into())));
        Setting { key: key.into(), value }
    };
    Ok(listed.split_terminator('\0').map(setting).collect())
}

/// The files that it includes, and its values of `core.hooksPath`.
pub fn paths_in(text: &[u8]) -> (Vec<String>, Vec<String>) {
    // Most have neither, and so need not cost a process.
    let lower = text.to_ascii_lowercase();
    let has_any = ["hookspath", "include"]
        .iter()
        .any(|word| memchr::memmem::find(&lower, word.as_bytes()).is_some());
    let settings = has_any.then(|| parse(text).ok()).flatten().unwrap_or_default();
    let values = |is_wanted: fn(&&Setting) -> bool| {
        settings.iter().filter(is_wanted).filter_map(|one| one.value.clone()).collect()
    };
    (values(|one| one.is_include()), values(|one| one.key == "core.hookspath"))
}

pub fn write(settings: &[Setting]) -> String {
    let quoted = |text: &str| {
        format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
    };
    let (mut text, mut current) = (String::new(), "");
    for Setting { key, value } in settings {
        let Some((section, name)) = key.rsplit_once('.') else { continue };
        if std::mem::replace(&mut current, section) != section {
            text += &match section.split_once('.') {
                Some((section, subsection)) => format!("[{section} {}]\n", quoted(subsection)),
                None => format!("[{section}]\n"),
            };
        }
        text += &format!(
            "\t{name}{}\n",
            value.as_ref().map(|value| format!(" = {}", quoted(value))).unwrap_or_default()
        );
    }
    text
}

impl Setting {
    pub fn is_inert(&self) -> bool {
        let matches = |pattern: &str| match pattern.split_once('*') {
            Some((start, end)) => {
                self.key.strip_prefix(start).is_some_and(|rest| rest.ends_with(end))
            }
            None => self.key == pattern,
        };
        // Such a remote is a program, or an option of ssh's.
        let is_remote = self.key.ends_with("url") || self.key.ends_with("remote");
        let is_program = self
            .value
            .as_ref()
            .is_some_and(|value| is_remote && (value.contains("::") || value.starts_with('-')));
        INERT.split_whitespace().any(matches) && !is_program
    }

    fn is_include(&self) -> bool {
        self.key == "include.path"
            || self.key.starts_with("includeif.") && self.key.ends_with(".path")
    }
}
