//! Git's identity and harmless options.

use super::{Login, MAX_BYTES, Reader};
use anyhow::anyhow;
use egress_files::git::{
    config::{self, Settings},
    logins, read_file,
};
use gix_config::{
    Source,
    file::{Metadata, includes, init},
    path::interpolate,
};
use std::path::Path;

/// In a sandbox these are harmless too. `*` is any ending.
const LISTED: [&str; 15] = [
    "author.*",
    "committer.*",
    "core.editor",
    "core.pager",
    "delta.*",
    "diff.context",
    "filter.lfs.*",
    "format.pretty",
    "grep.*",
    "help.*",
    "interactive.difffilter",
    "log.*",
    "pager.*",
    "pretty.*",
    "protocol.*",
];
/// These need a key or a file that the job does not have, and git works without them.
const UNWANTED: [&str; 8] = [
    "commit.gpgsign",
    "core.attributesfile",
    "core.excludesfile",
    "credential.",
    "gpg.",
    "include",
    "safe.",
    "user.signingkey",
];

impl Reader<'_> {
    pub fn read_git(&mut self, git_dir: Option<&Path>) {
        let home = self.places.home;
        let usual = ["$XDG_CONFIG_HOME/git/config", "~/.gitconfig"]
            .iter()
            .filter_map(|path| self.places.expand(path))
            .collect();
        let mut settings = Settings::new();
        for path in self.moved(&["GIT_CONFIG_GLOBAL"]).map_or(usual, |path| vec![path]) {
            let Some(text) = self.text_of(&path) else { continue };
            settings = self.with_includes(&path, text.as_bytes(), git_dir).into_iter().fold(
                settings,
                |mut all, (key, values)| {
                    all.entry(key).or_default().extend(values);
                    all
                },
            );
        }
        self.found.on_commit = unlike_the_users(&settings);
        let lists = [("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")];
        let lists = lists.map(|(key, name)| {
            (config::last(&settings, key).and_then(|path| self.places.expand(path)), name)
        });
        settings.retain(|key, values| self.passes_for_git(key, values));
        // A directory that is shown read-only keeps its real owner.
        settings.insert("safe.directory".into(), vec!["*".into()]);
        let text = config::apply(b"", &settings).unwrap_or_default();
        self.found.files.insert(home.join(".gitconfig"), String::from_utf8_lossy(&text).into());
        for (stated, name) in lists {
            let Some(usual) = self.places.expand(&format!("$XDG_CONFIG_HOME/git/{name}")) else {
                continue;
            };
            self.rewrite_from(stated.as_ref().unwrap_or(&usual), &usual, |_, text| Ok(text.into()));
        }
        for name in [
            "EMAIL",
            "GIT_AUTHOR_EMAIL",
            "GIT_AUTHOR_NAME",
            "GIT_COMMITTER_EMAIL",
            "GIT_COMMITTER_NAME",
        ] {
            self.found.variables.extend(self.variable(name).map(|value| (name.into(), value)));
        }
    }

    /// The job's copy of the repository's config lacks these, so the proxy adds them.
    pub(super) fn read_git_logins(&mut self, git_dir: &Path, path: &Path) {
        let Ok(Some(text)) = read_file(path, MAX_BYTES) else { return };
        self.place = path.into();
        let settings = self.with_includes(path, &text, Some(git_dir));
        self.take_logins(path, &settings);
    }

    /// An earlier job may have made this repository, so nothing that it includes is read.
    pub(super) fn read_nested_logins(&mut self, git_dir: &Path) {
        let path = git_dir.join("config");
        let Ok(Some(text)) = read_file(&path, MAX_BYTES) else { return };
        self.place = path.clone();
        self.take_logins(&path, &config::parse(&text).unwrap_or_default());
    }

    fn take_logins(&mut self, path: &Path, settings: &Settings) {
        let before = self.found.logins.len();
        for (key, values) in settings {
            let (section, rest) = key.split_once('.').unwrap_or_default();
            let (subsection, name) = rest.rsplit_once('.').unwrap_or(("", rest));
            match (section, name) {
                ("http", "extraheader") => {
                    let header = values.last().and_then(|line| line.split_once(':'));
                    let value =
                        header.filter(|(name, _)| name.eq_ignore_ascii_case("authorization"));
                    if let Some((scheme, token)) =
                        value.and_then(|(_, value)| value.trim().split_once(' '))
                    {
                        self.log_in(subsection, Login::scheme(&format!("{scheme} {{key}}"), token));
                    }
                }
                ("url", "insteadof" | "pushinsteadof") => self.log_in_by_url(subsection),
                ("lfs" | "remote" | "submodule", "url" | "pushurl") => {
                    for url in values {
                        self.log_in_by_url(url);
                    }
                }
                _ => {}
            }
        }
        for login in &mut self.found.logins[before..] {
            login.is_for_writes = true;
        }
        if !logins::removals(settings).is_empty() {
            self.found.hints.push(format!(
            "the job's copy of {path:?} lacks its logins, which egress adds to the HTTPS requests that `--read` or `--write` allows; to give the job the logins themselves, pass `--rw {path:?}`"
        ));
        }
    }

    fn log_in_by_url(&mut self, url: &str) {
        if logins::without_login(url).is_some() {
            self.without_logins(url);
        }
    }

    fn with_includes(&mut self, path: &Path, text: &[u8], git_dir: Option<&Path>) -> Settings {
        let interpolate =
            interpolate::Context { home_dir: Some(self.places.home), ..Default::default() };
        let conditional = includes::conditional::Context { git_dir, ..Default::default() };
        let includes = includes::Options {
            err_on_missing_config_path: false,
            ..includes::Options::follow(interpolate, conditional)
        };
        let (source, options) = (
            Metadata::from(Source::User).at(path),
            init::Options { includes, ..Default::default() },
        );
        let file = gix_config::File::from_bytes_owned(&mut text.into(), source, options);
        let file = file
            .map_err(|_| self.report(anyhow!("git cannot read it; `git config --list` says why")));
        file.map(|file| config::settings_of(&file)).unwrap_or_default()
    }

    fn passes_for_git(&mut self, key: &str, values: &[String]) -> bool {
        if UNWANTED.iter().any(|start| key.starts_with(start)) {
            return false;
        }
        let is_listed = LISTED.iter().any(|pattern| {
            pattern.strip_suffix('*').map_or(key == *pattern, |start| key.starts_with(start))
        });
        // A shell's alias may have a token in it.
        let is_plain_alias = key.starts_with("alias.")
            && values.iter().all(|value| !value.starts_with('!') && !value.contains("-c "));
        let is_rewrite = key.starts_with("url.") && key.ends_with("insteadof");
        let has_login = |text: &str| text.contains("http") && text.contains('@');
        let passes =
            (config::is_harmless(key, values) || is_listed || is_plain_alias || is_rewrite)
                && (key.ends_with("email")
                    || !has_login(key) && !values.iter().any(|value| has_login(value)));
        if !passes {
            // A subsection may be a URL with a token in it.
            let (section, name) =
                (key.split('.').next().unwrap_or(key), key.rsplit('.').next().unwrap_or(key));
            self.found
                .left_out
                .entry(self.places.home.join(".gitconfig"))
                .or_default()
                .insert(format!("{section}.{name}"));
        }
        passes
    }
}

/// How a job's commits differ from those that the user makes with these settings.
fn unlike_the_users(settings: &Settings) -> Vec<String> {
    let is_on =
        |value: &str| ["true", "yes", "on", "1"].iter().any(|on| value.eq_ignore_ascii_case(on));
    let unsigned = config::last(settings, "commit.gpgsign").filter(|value| is_on(value)).map(|_| {
        "the job has no key, so its commits are not signed as commit.gpgsign asks; to sign them, run `git rebase --force-rebase BASE`".into()
    });
    let unchecked = config::last(settings, "core.hookspath").map(|path| {
        format!("the job's commits did not run the hooks in {path:?}, since it does not get your global core.hooksPath; to have them run, set that in the repository, and pass `--ro` if they lie outside it")
    });
    unsigned.into_iter().chain(unchecked).collect()
}
