//! Git's identity and harmless options.

use super::Reader;
use anyhow::anyhow;
use egress_files::git::config::{self, Settings};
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
            let interpolate = interpolate::Context { home_dir: Some(home), ..Default::default() };
            let conditional = includes::conditional::Context { git_dir, ..Default::default() };
            let includes = includes::Options {
                err_on_missing_config_path: false,
                ..includes::Options::follow(interpolate, conditional)
            };
            let (source, options) = (
                Metadata::from(Source::User).at(&path),
                init::Options { includes, ..Default::default() },
            );
            match gix_config::File::from_bytes_owned(&mut text.as_bytes().into(), source, options) {
                Ok(file) => config::settings_of(&file)
                    .into_iter()
                    .for_each(|(key, values)| settings.entry(key).or_default().extend(values)),
                Err(_) => self
                    .report(anyhow!("git cannot read it; `git config --global --list` says why")),
            }
        }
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
