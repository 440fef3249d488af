//! The proxy's copy of the node's keys, which the supervisor keeps up to date.

use egress_audit::SharedScanner;
use egress_ipc::{Keys, KnownSecret, Secret, SecretId, SecretState, Value};
use egress_policy::VariableName;
use egress_sys as sys;
use foldhash::HashMap;
use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};
use tokio::sync::watch;

/// Longer than a source may take.
const WAIT_TIME: Duration = Duration::from_secs(35);

pub struct SecretCache {
    pub scanner: SharedScanner,
    slots: Mutex<HashMap<SecretId, Slot>>,
    guarded: Mutex<Vec<KnownSecret>>,
}

#[derive(Clone, Default)]
pub struct Slot(watch::Sender<SecretState>);

impl SecretCache {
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
        for (_, ended) in slots.extract_if(|id, _| !keys.states.contains_key(id)) {
            ended.0.send_replace(SecretState { value: None, is_failing: true });
        }
        for (id, state) in keys.states {
            slots.entry(id).or_default().0.send_replace(state);
        }
    }

    pub fn slot(&self, secret_id: SecretId) -> Slot {
        sys::lock(&self.slots).entry(secret_id).or_default().clone()
    }

    pub fn secrets_of(&self, credential: &VariableName) -> Vec<Secret> {
        let guarded = sys::lock(&self.guarded);
        let own = guarded.iter().filter(|one| one.value_of.as_ref() == Some(credential));
        own.map(|one| one.secret.clone()).collect()
    }
}

impl Slot {
    /// Waits while a value is on its way.
    pub async fn value(&self) -> Option<Arc<Value>> {
        let valid = |state: &SecretState| {
            state.value.clone().filter(|value| value.is_valid(SystemTime::now))
        };
        if let Some(value) = valid(&self.0.borrow()) {
            return Some(value);
        }
        let mut changes = self.0.subscribe();
        let settled = changes.wait_for(|state| state.is_failing || valid(state).is_some());
        valid(&*Box::pin(tokio::time::timeout(WAIT_TIME, settled)).await.ok()?.ok()?)
    }
}
