//! A process's variables.

use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use zeroize::Zeroize;

pub const DEFAULT_SEARCH_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// They may hold keys, so this is never printed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Environment(pub Vec<(OsString, OsString)>);

impl Environment {
    pub fn own() -> Self {
        Self(std::env::vars_os().collect())
    }

    /// These variables, and those of `fallback` for the names that they lack.
    pub fn or(&self, fallback: &Self) -> Self {
        Self([self.0.as_slice(), &fallback.0].concat())
    }

    /// An empty variable counts as unset, which is how CI systems pass on a missing secret.
    pub fn is_set(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| !value.is_empty())
    }

    /// Of two with one name, the first counts.
    pub fn get(&self, name: impl AsRef<OsStr>) -> Option<&OsStr> {
        self.0.iter().find(|(key, _)| key == name.as_ref()).map(|(_, value)| value.as_os_str())
    }
}

impl Drop for Environment {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|(_, value)| value.into_encoded_bytes().zeroize());
    }
}
