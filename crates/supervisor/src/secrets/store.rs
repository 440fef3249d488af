//! Where the refresh tasks post their values, for the supervisor to pass on to the proxy.

use egress_ipc::{
    Fetched, Keys, KnownSecret, Secret, SecretId, SecretState, Value, fetcher::FetchError,
};
use egress_policy::{SandboxName, VariableName};
use egress_sys as sys;
use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

/// A value that was replaced may still be valid, so it stays guarded.
const RETIREMENT_TIME: Duration = Duration::from_secs(24 * 60 * 60);
const MAX_RETIRED: usize = 512;

/// Reads as readable when there is news.
pub struct SecretStore {
    state: Mutex<State>,
    changed: Condvar,
    news: sys::EventFd,
    /// Kept here, since the store outlasts a reload.
    pub from_bitwarden: Arc<Mutex<BTreeSet<VariableName>>>,
}

#[derive(Default)]
struct State {
    last_id: SecretId,
    slots: BTreeMap<SecretId, Slot>,
    retired: VecDeque<(Instant, KnownSecret)>,
    events: Vec<Event>,
    has_new_keys: bool,
}

struct Slot {
    credential: VariableName,
    /// `None` for a value of the whole node.
    sandbox: Option<SandboxName>,
    current: SecretState,
    parents: Vec<Secret>,
    trouble: Option<String>,
    phase: Phase,
    must_finish: bool,
}

#[derive(PartialEq)]
enum Phase {
    Starting,
    Running,
    Ending,
}

pub struct Event {
    pub name: &'static str,
    pub credential: VariableName,
    pub sandbox: Option<SandboxName>,
    pub trouble: Option<String>,
}

impl SecretStore {
    /// However `work` ends, this waits until the refresh tasks that it dropped have done what they must.
    pub fn with<T>(work: impl FnOnce(Arc<Self>) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let news = sys::EventFd::new()?;
        let secrets = Arc::new(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            news,
            from_bitwarden: Arc::default(),
        });
        let outcome = work(secrets.clone());
        secrets.wait_until_settled();
        outcome
    }

    /// What has happened since the last call, and whether [`Self::keys`] has changed.
    pub fn take_news(&self) -> (Vec<Event>, bool) {
        self.news.clear();
        let mut state = sys::lock(&self.state);
        while state.retired.pop_front_if(|(since, _)| since.elapsed() > RETIREMENT_TIME).is_some() {
            state.has_new_keys = true;
        }
        (std::mem::take(&mut state.events), std::mem::take(&mut state.has_new_keys))
    }

    pub fn keys(&self) -> Keys {
        let state = sys::lock(&self.state);
        let current = state.slots.values().flat_map(Slot::guarded);
        Keys {
            states: state.slots.iter().map(|(id, slot)| (*id, slot.current.clone())).collect(),
            guarded: current.chain(state.retired.iter().map(|(_, one)| one.clone())).collect(),
        }
    }

    /// Waits for the refresh task's first fetch.
    pub fn first_value(&self, id: SecretId) -> Result<Arc<Value>, String> {
        let state = self.wait_while(|state| state.slots[&id].phase == Phase::Starting);
        let slot = &state.slots[&id];
        slot.current.value.clone().ok_or_else(|| slot.trouble.clone().unwrap_or_default())
    }

    /// Whether none of the sandbox's values is being fetched for the first time, or revoked.
    pub fn is_settled(&self, sandbox: &SandboxName) -> bool {
        !sys::lock(&self.state).is_busy(Some(sandbox))
    }

    /// The same for all sandboxes, and for the node's refresh tokens.
    pub fn wait_until_settled(&self) {
        drop(self.wait_while(|state| state.is_busy(None)));
    }

    /// Why fetches are failing: for this sandbox's own values, or with `None` for all.
    pub fn troubles(&self, only: Option<&SandboxName>) -> Vec<String> {
        let state = sys::lock(&self.state);
        let slots =
            state.slots.values().filter(|slot| only.is_none() || slot.sandbox.as_ref() == only);
        let describe = |slot: &Slot| {
            let sandbox = slot.sandbox.as_ref().filter(|_| only.is_none());
            let sandbox = sandbox.map(|name| format!("sandbox {name}: ")).unwrap_or_default();
            Some(format!("{sandbox}credential {}: {}", slot.credential, slot.trouble.as_ref()?))
        };
        slots.filter_map(describe).collect()
    }

    pub fn open(
        &self,
        credential: VariableName,
        sandbox: Option<SandboxName>,
        parents: Vec<Secret>,
        must_finish: bool,
    ) -> SecretId {
        let (current, phase) = (SecretState::default(), Phase::Starting);
        self.change(|state| {
            state.last_id += 1;
            state.slots.insert(
                state.last_id,
                Slot { credential, sandbox, current, parents, trouble: None, phase, must_finish },
            );
            state.has_new_keys = true;
            state.last_id
        })
    }

    /// After a failure, the last value serves until it expires, or for `grace` if it states no expiry.
    pub fn post(
        &self,
        id: SecretId,
        fetched: Result<Fetched, FetchError>,
        mut parents: Vec<Secret>,
        grace: Duration,
    ) {
        self.change(|state| {
            let Some(slot) = state.slots.get_mut(&id).filter(|slot| slot.phase != Phase::Ending)
            else {
                return;
            };
            let (before, guarded) = (slot.current.clone(), slot.guarded());
            let (value, trouble) = match fetched {
                Ok(Fetched { value, refresh_token, .. }) => {
                    parents.extend(refresh_token);
                    (Some(value), None)
                }
                Err(FetchError { message, withdraws }) => {
                    let last = before.value.as_deref().filter(|_| !withdraws).cloned();
                    let lapse = |last: Value| Value {
                        expires: last.expires.or(Some(SystemTime::now() + grace)),
                        ..last
                    };
                    (last.map(lapse), Some(message))
                }
            };
            slot.current =
                SecretState { value: value.map(Arc::new), is_failing: trouble.is_some() };
            if !parents.is_empty() {
                slot.parents = parents;
            }
            let was_running = std::mem::replace(&mut slot.phase, Phase::Running) == Phase::Running;
            let name = match (&trouble, slot.current == before) {
                (Some(_), _) if trouble != slot.trouble && was_running => Some("credential-failed"),
                (None, false) if was_running => Some("credential-refreshed"),
                _ => None,
            };
            slot.trouble = trouble;
            state.events.extend(name.map(|name| slot.event(name, slot.trouble.clone())));
            state.has_new_keys |= slot.current != before || slot.guarded() != guarded;
            state.retire(guarded);
        })
    }

    pub fn withdraw(&self, id: SecretId) {
        self.change(|state| {
            let Some(slot) = state.slots.get_mut(&id) else { return };
            let guarded = slot.guarded();
            (slot.phase, slot.trouble) = (Phase::Ending, None);
            (slot.current, slot.parents) =
                (SecretState { value: None, is_failing: true }, Vec::new());
            state.has_new_keys = true;
            state.retire(guarded);
        })
    }

    pub fn close(&self, id: SecretId, revoked: Result<bool, FetchError>) {
        self.withdraw(id);
        self.change(|state| {
            let Some(slot) = state.slots.remove(&id) else { return };
            state.events.extend(match revoked {
                Ok(any) => any.then(|| slot.event("credential-revoked", None)),
                Err(FetchError { message, .. }) => Some(slot.event(
                    "credential-not-revoked",
                    Some(format!("it stays valid until it expires: {message}")),
                )),
            });
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut sys::lock(&self.state));
        self.changed.notify_all();
        self.news.notify();
        outcome
    }

    fn wait_while(&self, is_waiting: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_while(sys::lock(&self.state), |state| is_waiting(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for SecretStore {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.news.as_fd()
    }
}

impl State {
    fn is_busy(&self, only: Option<&SandboxName>) -> bool {
        let is_meant =
            |slot: &Slot| slot.must_finish && (only.is_none() || slot.sandbox.as_ref() == only);
        self.slots.values().any(|slot| is_meant(slot) && slot.phase != Phase::Running)
    }

    /// Those of `secrets` that no refresh task has any longer.
    fn retire(&mut self, secrets: Vec<KnownSecret>) {
        for secret in secrets {
            if !self.slots.values().any(|slot| slot.secrets().any(|own| *own == secret.secret)) {
                self.retired.retain(|(_, other)| *other != secret);
                self.retired.push_back((Instant::now(), secret));
            }
        }
        self.retired.drain(..self.retired.len().saturating_sub(MAX_RETIRED));
    }
}

impl Slot {
    fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.current.value.iter().flat_map(|value| value.secrets()).chain(&self.parents)
    }

    fn guarded(&self) -> Vec<KnownSecret> {
        let own = self.current.value.iter().flat_map(|value| value.secrets());
        let own = own.map(|secret| (Some(self.credential.clone()), secret));
        let all = own.chain(self.parents.iter().map(|secret| (None, secret)));
        all.map(|(value_of, secret)| KnownSecret { value_of, secret: secret.clone() }).collect()
    }

    fn event(&self, name: &'static str, trouble: Option<String>) -> Event {
        Event { name, credential: self.credential.clone(), sandbox: self.sandbox.clone(), trouble }
    }
}
