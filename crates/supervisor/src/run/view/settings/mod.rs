//! The user's settings for git and package managers, as a job gets them: without their secrets.
//!
//! A setting passes if it is a number, a switch, or on its tool's list. The logins that are taken
//! out are noted, so that the proxy can add them.

mod cargo;
mod filter;
mod git;
mod maven;
mod node;
mod python;

use super::toolchains::{Places, is_within};
use anyhow::Result;
use egress_files::git::read_file;
use serde_json::Value;
use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};
use url::Url;
use zeroize::Zeroizing;

const MAX_BYTES: u64 = 1 << 20;

/// In any letter case. `*` stands for the name of a registry.
const REGISTRY_VARIABLES: &str = "BUN_CONFIG_REGISTRY CARGO_REGISTRIES_*_INDEX CARGO_REGISTRY_DEFAULT COREPACK_NPM_REGISTRY \
    GOFLAGS GONOPROXY GONOSUMDB GOPRIVATE GOPROXY GOSUMDB GOTOOLCHAIN NPM_CONFIG_*REGISTRY PIP_EXTRA_INDEX_URL PIP_INDEX_URL \
    PNPM_CONFIG_*REGISTRY UV_DEFAULT_INDEX UV_EXTRA_INDEX_URL UV_INDEX UV_INDEX_URL YARN_NPM_REGISTRY_SERVER YARN_REGISTRY";

#[derive(Default)]
pub struct UserSettings {
    pub files: BTreeMap<PathBuf, String>,
    pub variables: Vec<(String, String)>,
    pub logins: Vec<Login>,
    /// Directories that a setting names, and in which its tool expects to write.
    pub stores: Vec<PathBuf>,
    /// The settings that did not pass, by their file.
    pub left_out: BTreeMap<PathBuf, BTreeSet<String>>,
    /// Why a file could not be used.
    pub problems: Vec<String>,
    /// To be said if the job makes a commit.
    pub on_commit: Vec<String>,
    /// To be said if the job fails.
    pub hints: Vec<String>,
}

/// How a tool proves itself to a registry.
pub struct Login {
    pub registry: Url,
    pub header: String,
    /// The header's value, with `{key}` in place of the secret.
    pub template: String,
    pub secret: Zeroizing<String>,
    /// The file or variable that it came from.
    pub place: String,
    /// It is a checkout's own, and so goes with the pushes that a rule allows.
    pub is_for_writes: bool,
}

struct Reader<'a> {
    places: Places<'a>,
    /// The job sees the files in these as they are.
    trees: &'a [PathBuf],
    /// The file or variable that is being read.
    place: PathBuf,
    registries: Vec<Url>,
    found: UserSettings,
}

impl UserSettings {
    /// `repository` is the git directory of the workspace, on which git's settings may depend, and its config.
    /// `nested` are the git directories of the checkouts in it.
    pub fn read(
        places: Places,
        trees: &[PathBuf],
        workspace: &Path,
        repository: Option<(&Path, &Path)>,
        nested: &[PathBuf],
    ) -> Self {
        let mut reader = Reader {
            places,
            trees,
            place: PathBuf::new(),
            registries: Vec::new(),
            found: Self::default(),
        };
        reader.read_variables();
        reader.read_git(repository.map(|(git_dir, _)| git_dir));
        reader.read_node(workspace);
        reader.read_python();
        reader.read_cargo();
        reader.rewrite("~/.m2/settings.xml", Reader::maven);
        reader.rewrite("$XDG_CONFIG_HOME/go/env", |reader, text| Ok(reader.go(text)));
        reader.rewrite("$XDG_CONFIG_HOME/mise/config.toml", |reader, text| {
            reader.toml(text, &["tools", "settings"], |_, _| {})
        });
        reader.read_netrc();
        repository.inspect(|(git_dir, config)| reader.read_git_logins(git_dir, config));
        nested.iter().for_each(|git_dir| reader.read_nested_logins(git_dir));
        reader.found
    }
}

impl Login {
    fn scheme(template: &str, secret: &str) -> Proof {
        Proof {
            header: "authorization".into(),
            template: template.into(),
            secret: Zeroizing::new(secret.into()),
        }
    }

    fn bearer(token: &str) -> Proof {
        Self::scheme("Bearer {key}", token)
    }

    /// Some registries take their token as the user's name.
    fn basic(user: &str, password: &str) -> Proof {
        match password {
            "" => Self::scheme("Basic {key}:", user),
            _ => Self::scheme(&format!("Basic {user}:{{key}}"), password),
        }
    }
}

/// A [`Login`] that has no registry yet.
struct Proof {
    header: String,
    template: String,
    secret: Zeroizing<String>,
}

impl Reader<'_> {
    /// `None` if there is no such file, or the job is given it as it is.
    fn text_of(&mut self, path: &Path) -> Option<Zeroizing<String>> {
        let real = path.canonicalize().ok().filter(|_| !is_within(path, self.trees))?;
        self.place = path.into();
        let bytes = read_file(&real, MAX_BYTES)
            .map_err(|error| self.report(error.into()))
            .ok()?
            .map(Zeroizing::new)?;
        if bytes.contains(&0) {
            self.report(anyhow::anyhow!("it is not UTF-8 text; save it as UTF-8"));
            return None;
        }
        Some(Zeroizing::new(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').into()))
    }

    /// Gives the job what `clean` makes of the file.
    fn rewrite(&mut self, written: &str, clean: impl FnOnce(&mut Self, &str) -> Result<String>) {
        if let Some(path) = self.places.expand(written) {
            self.rewrite_from(&path, &path, clean);
        }
    }

    fn rewrite_from(
        &mut self,
        source: &Path,
        target: &Path,
        clean: impl FnOnce(&mut Self, &str) -> Result<String>,
    ) {
        match self.text_of(source).map(|text| clean(self, &text)) {
            Some(Ok(text)) => drop(self.found.files.insert(target.into(), text)),
            Some(Err(error)) => self.report(error),
            None => {}
        }
    }

    /// A parser's own message could quote a secret, so callers give their own.
    fn report(&mut self, error: anyhow::Error) {
        let place = &self.place;
        self.found
            .problems
            .push(format!("the job gets none of the settings in {place:?}: {error}"));
    }

    fn variable(&self, name: &str) -> Option<String> {
        Some(self.places.environment.get(name)?.to_str()?.into())
            .filter(|value: &String| !value.is_empty())
    }

    /// The file that one of these variables names.
    fn moved(&self, variables: &[&str]) -> Option<PathBuf> {
        variables
            .iter()
            .find_map(|name| self.variable(name))
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    }

    /// `text` with each `${NAME}`, `${NAME:-default}` and `${env.NAME}` filled in.
    fn expand(&self, text: &str) -> Zeroizing<String> {
        let mut parts = text.split("${");
        let mut expanded = Zeroizing::new(String::from(parts.next().unwrap_or_default()));
        for part in parts {
            let (inner, rest) = part.split_once('}').unwrap_or(("", part));
            let (name, default) =
                inner.split_once(":-").or(inner.split_once('-')).unwrap_or((inner, ""));
            let value = self.variable(name.trim_start_matches("env.").trim_end_matches('?'));
            expanded.extend([value.as_deref().unwrap_or(default), rest]);
        }
        expanded
    }

    fn log_in(&mut self, registry: &str, Proof { header, template, secret }: Proof) {
        let registry = Url::parse(registry.trim().trim_start_matches("sparse+"))
            .ok()
            .filter(|_| !secret.is_empty());
        let place = self.place.display().to_string();
        self.found.logins.extend(registry.map(|registry| Login {
            registry,
            header,
            template,
            secret,
            place,
            is_for_writes: false,
        }));
    }

    fn read_variables(&mut self) {
        for (name, value) in &self.places.environment.0 {
            let Some((name, value)) =
                name.to_str().zip(value.to_str()).filter(|(name, _)| is_registry_variable(name))
            else {
                continue;
            };
            self.place = format!("${name}").into();
            let value = self.without_logins(value);
            self.found.variables.push((name.into(), value));
        }
    }

    fn go(&mut self, text: &str) -> String {
        let settings = text.lines().filter_map(|line| line.split_once('='));
        settings
            .filter_map(|(name, value)| {
                Some(format!("{name}={}\n", self.pass(name, value, is_registry_variable(name))?))
            })
            .collect()
    }

    /// pip, uv and Go look there for the login of a registry that has none in its URL.
    fn read_netrc(&mut self) {
        let path = self.moved(&["NETRC"]).unwrap_or(self.places.home.join(".netrc"));
        let Some(text) = (!self.registries.is_empty()).then(|| self.text_of(&path)).flatten()
        else {
            return;
        };
        let words: Vec<_> = text.split_whitespace().map(|word| word.trim_matches('"')).collect();
        for entry in words.split(|word| matches!(*word, "machine" | "default")).skip(1) {
            let after =
                |name| entry.windows(2).find(|pair| pair[0] == name).map_or("", |pair| pair[1]);
            let own: Vec<_> = self
                .registries
                .iter()
                .filter(|registry| registry.host_str() == entry.first().copied())
                .cloned()
                .collect();
            for registry in &own {
                self.log_in(registry.as_str(), Login::basic(after("login"), after("password")));
            }
        }
    }
}

fn is_registry_variable(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    REGISTRY_VARIABLES.split_whitespace().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => name == pattern,
    })
}

fn parse_toml(text: &str) -> Result<Value> {
    toml::from_str(text).map_err(|error: toml::de::Error| {
        let line = text.as_bytes()[..error.span().map_or(0, |span| span.start)]
            .split(|byte| *byte == b'\n')
            .count();
        anyhow::anyhow!("line {line} is not valid TOML; mend it")
    })
}

#[cfg(test)]
mod tests;
