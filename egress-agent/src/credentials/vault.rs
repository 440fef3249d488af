//! The proxy's copy of the node's keys, which the supervisor keeps up to date.

use super::{Secret, Value};
use crate::{audit::SharedScanner, config::VariableName, sys};
use egress_scan::Scanner;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};
use tokio::sync::watch;

/// Longer than a source may take.
const WAIT_TIME: Duration = Duration::from_secs(35);

/// One source at work. No two are given the same, so a key never meets terms that were meant for another.
pub type FeedId = u64;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Keys {
    pub supplies: BTreeMap<FeedId, Supply>,
    pub guarded: Vec<Guarded>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Supply {
    pub value: Option<Arc<Value>>,
    /// Whether the last fetch failed. If it did not, and there is no valid value, one is on its way.
    pub is_failing: bool,
}

/// A secret that must not leave: a credential's value, an earlier one, or one that fetches them.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Guarded {
    /// `None` for one that fetches values.
    pub value_of: Option<VariableName>,
    pub secret: Secret,
}

pub struct Vault {
    pub scanner: SharedScanner,
    slots: Mutex<HashMap<FeedId, Slot>>,
    guarded: Mutex<Vec<Guarded>>,
}

#[derive(Clone, Default)]
pub(super) struct Slot(watch::Sender<Supply>);

impl Keys {
    pub fn scanner(&self) -> Scanner {
        Scanner::new(self.guarded.iter().map(|one| one.secret.expose()))
    }
}

impl Vault {
    pub fn new() -> Arc<Self> {
        let scanner = Arc::new(Arc::new(Keys::default().scanner()).into());
        Arc::new(Self { scanner, slots: Mutex::default(), guarded: Mutex::default() })
    }

    /// The guards know a value before any request can carry it.
    pub fn update(&self, keys: Keys) {
        let mut guarded = sys::lock(&self.guarded);
        if *guarded != keys.guarded {
            self.scanner.store(keys.scanner().into());
            *guarded = keys.guarded;
        }
        let mut slots = sys::lock(&self.slots);
        for (_, ended) in slots.extract_if(|id, _| !keys.supplies.contains_key(id)) {
            ended.0.send_replace(Supply { value: None, is_failing: true });
        }
        for (id, supply) in keys.supplies {
            slots.entry(id).or_default().0.send_replace(supply);
        }
    }

    pub(super) fn slot(&self, feed: FeedId) -> Slot {
        sys::lock(&self.slots).entry(feed).or_default().clone()
    }

    pub(super) fn secrets_of(&self, credential: &VariableName) -> Vec<Secret> {
        let guarded = sys::lock(&self.guarded);
        let own = guarded.iter().filter(|one| one.value_of.as_ref() == Some(credential));
        own.map(|one| one.secret.clone()).collect()
    }
}

impl Slot {
    /// Waits while a value is on its way.
    pub async fn value(&self) -> Option<Arc<Value>> {
        let valid =
            |supply: &Supply| supply.value.clone().filter(|value| value.is_valid(SystemTime::now));
        if let Some(value) = valid(&self.0.borrow()) {
            return Some(value);
        }
        let mut changes = self.0.subscribe();
        let settled = changes.wait_for(|supply| supply.is_failing || valid(supply).is_some());
        valid(&*Box::pin(tokio::time::timeout(WAIT_TIME, settled)).await.ok()?.ok()?)
    }
}
