//! The node's keys, as the supervisor passes them to the proxy.

use crate::{Secret, Value};
use egress_policy::VariableName;
use egress_scan::Scanner;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, sync::Arc};

/// One source at work. No two are given the same, so a key never meets terms that were meant for another.
pub type SecretId = u64;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Keys {
    pub states: BTreeMap<SecretId, SecretState>,
    /// Those that are in use, and then those that have been replaced.
    pub guarded: Vec<KnownSecret>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SecretState {
    pub value: Option<Arc<Value>>,
    /// Whether the last fetch failed. If it did not, and there is no valid value, one is on its way.
    pub is_failing: bool,
}

/// A secret that must not leave: a credential's value, an earlier one, or one that fetches them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownSecret {
    /// `None` for one that fetches values.
    pub value_of: Option<VariableName>,
    pub secret: Secret,
}

impl Keys {
    pub fn scanner(&self) -> Scanner {
        Scanner::new(self.guarded.iter().map(|one| one.secret.expose()))
    }
}
