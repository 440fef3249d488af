//! Where the feeds post their values, for the supervisor to pass on to the proxy.

use egress_ipc::{FeedId, Fetched, Guarded, Keys, Secret, Supply, Value, fetcher::Failure};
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
pub struct Board {
    state: Mutex<State>,
    changed: Condvar,
    bell: sys::Bell,
    /// Kept here, since the board outlasts a reload.
    pub from_bitwarden: Arc<Mutex<BTreeSet<VariableName>>>,
}

#[derive(Default)]
struct State {
    last_id: FeedId,
    entries: BTreeMap<FeedId, Entry>,
    retired: VecDeque<(Instant, Guarded)>,
    events: Vec<Event>,
    has_new_keys: bool,
}

struct Entry {
    credential: VariableName,
    /// `None` for a value of the whole node.
    sandbox: Option<SandboxName>,
    supply: Supply,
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

impl Board {
    /// However `work` ends, this waits until the feeds that it dropped have done what they must.
    pub fn with<T>(work: impl FnOnce(Arc<Self>) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let bell = sys::Bell::new()?;
        let board = Arc::new(Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            bell,
            from_bitwarden: Arc::default(),
        });
        let outcome = work(board.clone());
        board.wait_until_settled();
        outcome
    }

    /// What has happened since the last call, and whether [`Self::keys`] has changed.
    pub fn take_news(&self) -> (Vec<Event>, bool) {
        self.bell.silence();
        let mut state = sys::lock(&self.state);
        while state.retired.pop_front_if(|(since, _)| since.elapsed() > RETIREMENT_TIME).is_some() {
            state.has_new_keys = true;
        }
        (std::mem::take(&mut state.events), std::mem::take(&mut state.has_new_keys))
    }

    pub fn keys(&self) -> Keys {
        let state = sys::lock(&self.state);
        let current = state.entries.values().flat_map(Entry::guarded);
        Keys {
            supplies: state.entries.iter().map(|(id, entry)| (*id, entry.supply.clone())).collect(),
            guarded: current.chain(state.retired.iter().map(|(_, one)| one.clone())).collect(),
        }
    }

    /// Waits for the feed's first fetch.
    pub fn first_value(&self, id: FeedId) -> Result<Arc<Value>, String> {
        let state = self.wait_while(|state| state.entries[&id].phase == Phase::Starting);
        let entry = &state.entries[&id];
        entry.supply.value.clone().ok_or_else(|| entry.trouble.clone().unwrap_or_default())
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
        let entries =
            state.entries.values().filter(|entry| only.is_none() || entry.sandbox.as_ref() == only);
        let describe = |entry: &Entry| {
            let sandbox = entry.sandbox.as_ref().filter(|_| only.is_none());
            let sandbox = sandbox.map(|name| format!("sandbox {name}: ")).unwrap_or_default();
            Some(format!("{sandbox}credential {}: {}", entry.credential, entry.trouble.as_ref()?))
        };
        entries.filter_map(describe).collect()
    }

    pub fn open(
        &self,
        credential: VariableName,
        sandbox: Option<SandboxName>,
        parents: Vec<Secret>,
        must_finish: bool,
    ) -> FeedId {
        let (supply, phase) = (Supply::default(), Phase::Starting);
        self.change(|state| {
            state.last_id += 1;
            state.entries.insert(
                state.last_id,
                Entry { credential, sandbox, supply, parents, trouble: None, phase, must_finish },
            );
            state.has_new_keys = true;
            state.last_id
        })
    }

    /// After a failure, the last value serves until it expires, or for `grace` if it states no expiry.
    pub fn post(
        &self,
        id: FeedId,
        fetched: Result<Fetched, Failure>,
        mut parents: Vec<Secret>,
        grace: Duration,
    ) {
        self.change(|state| {
            let Some(entry) =
                state.entries.get_mut(&id).filter(|entry| entry.phase != Phase::Ending)
            else {
                return;
            };
            let (before, guarded) = (entry.supply.clone(), entry.guarded());
            let (value, trouble) = match fetched {
                Ok(Fetched { value, refresh_token, .. }) => {
                    parents.extend(refresh_token);
                    (Some(value), None)
                }
                Err(Failure { message, withdraws }) => {
                    let last = before.value.as_deref().filter(|_| !withdraws).cloned();
                    let lapse = |last: Value| Value {
                        expires: last.expires.or(Some(SystemTime::now() + grace)),
                        ..last
                    };
                    (last.map(lapse), Some(message))
                }
            };
            entry.supply = Supply { value: value.map(Arc::new), is_failing: trouble.is_some() };
            if !parents.is_empty() {
                entry.parents = parents;
            }
            let was_running = std::mem::replace(&mut entry.phase, Phase::Running) == Phase::Running;
            let name = match (&trouble, entry.supply == before) {
                (Some(_), _) if trouble != entry.trouble && was_running => {
                    Some("credential-failed")
                }
                (None, false) if was_running => Some("credential-refreshed"),
                _ => None,
            };
            entry.trouble = trouble;
            state.events.extend(name.map(|name| entry.event(name, entry.trouble.clone())));
            state.has_new_keys |= entry.supply != before || entry.guarded() != guarded;
            state.retire(guarded);
        })
    }

    pub fn withdraw(&self, id: FeedId) {
        self.change(|state| {
            let Some(entry) = state.entries.get_mut(&id) else { return };
            let guarded = entry.guarded();
            (entry.phase, entry.trouble) = (Phase::Ending, None);
            (entry.supply, entry.parents) = (Supply { value: None, is_failing: true }, Vec::new());
            state.has_new_keys = true;
            state.retire(guarded);
        })
    }

    pub fn close(&self, id: FeedId, revoked: Result<bool, Failure>) {
        self.withdraw(id);
        self.change(|state| {
            let Some(entry) = state.entries.remove(&id) else { return };
            state.events.extend(match revoked {
                Ok(any) => any.then(|| entry.event("credential-revoked", None)),
                Err(Failure { message, .. }) => Some(entry.event(
                    "credential-not-revoked",
                    Some(format!("it stays valid until it expires: {message}")),
                )),
            });
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let outcome = change(&mut sys::lock(&self.state));
        self.changed.notify_all();
        self.bell.ring();
        outcome
    }

    fn wait_while(&self, is_waiting: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_while(sys::lock(&self.state), |state| is_waiting(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl AsFd for Board {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl State {
    fn is_busy(&self, only: Option<&SandboxName>) -> bool {
        let is_meant =
            |entry: &Entry| entry.must_finish && (only.is_none() || entry.sandbox.as_ref() == only);
        self.entries.values().any(|entry| is_meant(entry) && entry.phase != Phase::Running)
    }

    /// Those of `secrets` that no feed has any longer.
    fn retire(&mut self, secrets: Vec<Guarded>) {
        for secret in secrets {
            if !self.entries.values().any(|entry| entry.secrets().any(|own| *own == secret.secret))
            {
                self.retired.retain(|(_, other)| *other != secret);
                self.retired.push_back((Instant::now(), secret));
            }
        }
        self.retired.drain(..self.retired.len().saturating_sub(MAX_RETIRED));
    }
}

impl Entry {
    fn secrets(&self) -> impl Iterator<Item = &Secret> {
        self.supply.value.iter().flat_map(|value| value.secrets()).chain(&self.parents)
    }

    fn guarded(&self) -> Vec<Guarded> {
        let own = self.supply.value.iter().flat_map(|value| value.secrets());
        let own = own.map(|secret| (Some(self.credential.clone()), secret));
        let all = own.chain(self.parents.iter().map(|secret| (None, secret)));
        all.map(|(value_of, secret)| Guarded { value_of, secret: secret.clone() }).collect()
    }

    fn event(&self, name: &'static str, trouble: Option<String>) -> Event {
        Event { name, credential: self.credential.clone(), sandbox: self.sandbox.clone(), trouble }
    }
}
