//! The two forms of npm's audit: versions by package, and the older tree that Yarn and pnpm send.

use super::is_name;
use serde::Deserialize;
use serde_with::{Map, serde_as};

/// npm's own limit for a name; versions are shorter.
const MAX_WORD_BYTES: usize = 256;
const MAX_METADATA: usize = 16;

/// As pairs, since a map would hide all but the last of a name that is given twice.
#[serde_as]
#[derive(Deserialize)]
pub struct Versions(#[serde_as(as = "Map<_, _>")] Vec<(String, Vec<String>)>);

#[serde_as]
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tree {
    name: Option<String>,
    version: Option<String>,
    integrity: Option<String>,
    resolved: Option<String>,
    from: Option<String>,
    #[serde_as(as = "Map<_, _>")]
    requires: Vec<(String, String)>,
    #[serde_as(as = "Map<_, _>")]
    dependencies: Vec<(String, Tree)>,
    #[serde_as(as = "Map<_, _>")]
    metadata: Vec<(String, Option<String>)>,
    install: Vec<String>,
    remove: Vec<String>,
    #[serde(rename = "lockfileVersion")]
    _lockfile_version: u8,
    #[serde(rename = "dev")]
    _dev: bool,
    #[serde(rename = "devOptional")]
    _dev_optional: bool,
    #[serde(rename = "optional")]
    _optional: bool,
    #[serde(rename = "peer")]
    _peer: bool,
    #[serde(rename = "bundled")]
    _bundled: bool,
    #[serde(rename = "extraneous")]
    _extraneous: bool,
}

impl Versions {
    pub fn are_plain(self) -> bool {
        self.0.iter().all(|(name, versions)| {
            is_word(name) && versions.iter().all(|version| is_word(version))
        })
    }
}

impl Tree {
    /// serde_json bounds its depth.
    pub fn is_plain(&self) -> bool {
        let own = [&self.name, &self.version, &self.integrity, &self.resolved, &self.from];
        let metadata =
            self.metadata.iter().flat_map(|(name, value)| [name].into_iter().chain(value));
        own.into_iter().flatten().chain(metadata).all(|text| is_name(text))
            && self.metadata.len() <= MAX_METADATA
            && self.install.iter().chain(&self.remove).all(|name| is_word(name))
            && self.requires.iter().all(|(name, range)| is_word(name) && is_name(range))
            && self.dependencies.iter().all(|(name, tree)| is_word(name) && tree.is_plain())
    }
}

fn is_word(text: &str) -> bool {
    text.len() <= MAX_WORD_BYTES && text.bytes().all(|byte| byte.is_ascii_graphic())
}
