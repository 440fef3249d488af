//! Makes the agent's sandboxes match the node's assignment.

use super::{
    agent, api,
    controller::Assigned,
    events::Events,
    processes::{PodCgroups, Process},
};
use crate::assignment::{self, Assignment, KEYS_DIRECTORY, Pod};
use anyhow::{Result, ensure};
use egress_api::SandboxSpec;
use egress_ipc::cni::PODS_DIRECTORY;
use egress_policy::Cidr;
use egress_sys::{self as sys, Hierarchy};
use http::Method;
use std::{
    cell::LazyCell,
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};
use tokio::{
    sync::watch,
    time::{self, Instant},
};

/// How often it looks for a pod whose network has been made anew.
const INTERVAL: Duration = Duration::from_millis(250);
/// What has waited for a time is tried again after a tenth of it, within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// A pod's network may be half made when it is first seen, so only a refusal that lasts is reported.
const GRACE: Duration = Duration::from_secs(2);
/// For this long after its end, a pod's records still get its names.
const AFTERLIFE: Duration = Duration::from_secs(10);

const REFUSED: &str = "EgressRefused";

/// By the names of their sandboxes.
pub type Pods = BTreeMap<String, Pod>;

pub struct Sandboxes {
    api: api::Client,
    hierarchy: Rc<Hierarchy>,
    denied: Vec<Cidr>,
    /// By UID.
    held: HashMap<String, Held>,
    ended: Vec<(Pod, Instant)>,
    events: Events,
    publish: watch::Sender<Pods>,
    last_failure: String,
}

struct Held {
    pod: Pod,
    /// What the agent has for it.
    terms: Option<SandboxSpec>,
    /// The process whose network the agent has captured.
    process: Option<Process>,
    /// Since when something is left to do, and when that is next tried.
    waiting: Option<(Instant, Instant)>,
}

impl Sandboxes {
    /// Takes over the pods that an earlier process has held.
    pub fn load(events: Events, publish: watch::Sender<Pods>) -> Result<Self> {
        let mut held = HashMap::new();
        for directory in [PODS_DIRECTORY, KEYS_DIRECTORY] {
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        }
        for file in fs::read_dir(PODS_DIRECTORY)? {
            if let Ok(pod) = serde_json::from_slice::<Pod>(&fs::read(file?.path())?) {
                held.insert(pod.uid.clone(), Held::new(pod));
            }
        }
        let (api, last_failure, ended) = Default::default();
        let denied = agent::applied_ranges();
        let sandboxes = Self {
            api,
            hierarchy: Hierarchy::find()?.into(),
            denied,
            held,
            ended,
            events,
            publish,
            last_failure,
        };
        sandboxes.publish_pods();
        Ok(sandboxes)
    }

    pub async fn follow(mut self, mut assigned: watch::Receiver<Assigned>) -> Result<()> {
        loop {
            let (assignment, mut next) =
                (assigned.borrow_and_update().clone(), Instant::now() + INTERVAL);
            if let Some(assignment) = assignment {
                match self.carry_out(&assignment).await {
                    Ok(()) => {
                        next = self
                            .held
                            .values()
                            .filter_map(|held| Some(held.waiting?.1))
                            .fold(next, Ord::min)
                    }
                    Err(error) => self.tell(&error),
                }
            }
            tokio::select! {
                changed = assigned.changed() => changed?,
                () = time::sleep_until(next) => {}
            }
        }
    }

    async fn carry_out(&mut self, assignment: &Assignment) -> Result<()> {
        self.take_on(assignment)?;
        // No pod is served before the ranges that it must not reach are denied.
        if self.denied != assignment.denied {
            ensure!(api::is_served(), "the agent is not running");
            agent::deny(&assignment.denied)?;
            self.denied = assignment.denied.clone();
        }
        let hierarchy = self.hierarchy.clone();
        let cgroups = LazyCell::new(|| PodCgroups::read(&hierarchy));
        let mut unassigned = HashSet::<_>::from_iter(self.held.keys().cloned());
        for (pod, key) in &assignment.confined {
            unassigned.remove(&pod.uid);
            let (Some(held), Some(terms)) =
                (self.held.get_mut(&pod.uid), assignment.terms.get(key))
            else {
                continue;
            };
            let terms = SandboxSpec { search: pod.search.clone(), ..terms.clone() };
            held.process.take_if(|process| process.has_ended());
            if held.process.is_some() && held.terms.as_ref() == Some(&terms) {
                held.waiting = None;
            } else if held.is_due() {
                let found =
                    held.process.is_none().then(|| cgroups.oldest_process(&pod.uid)).flatten();
                let outcome = held.confine(terms, found, &mut self.api, &self.events).await;
                outcome.unwrap_or_else(|error| self.tell(&error));
            }
        }
        for uid in unassigned {
            let outcome = self.let_go(&uid, assignment.free.contains(&uid)).await;
            outcome.unwrap_or_else(|error| self.tell(&error));
        }
        for file in fs::read_dir(KEYS_DIRECTORY)? {
            let file = file?;
            if !assignment.keys.contains_key(&*file.file_name().to_string_lossy()) {
                fs::remove_file(file.path())?;
            }
        }
        Ok(())
    }

    /// Stores the keys and notes the pods, before the agent hears of either.
    fn take_on(&mut self, assignment: &Assignment) -> Result<()> {
        for (name, key) in &assignment.keys {
            let file = Path::new(KEYS_DIRECTORY).join(name);
            if !file.exists() {
                sys::write_atomically(&file, key.as_bytes(), 0o600)?;
            }
        }
        let mut has_changed =
            self.ended.extract_if(.., |(_, at)| at.elapsed() > AFTERLIFE).count() > 0;
        for (pod, _) in &assignment.confined {
            if !self.held.contains_key(&pod.uid) {
                sys::write_atomically(&file_of(&pod.uid), &serde_json::to_vec(pod)?, 0o600)?;
                has_changed = true;
            }
            let held = self.held.entry(pod.uid.clone()).or_insert_with(|| Held::new(pod.clone()));
            has_changed |= held.pod != *pod;
            held.pod.clone_from(pod);
        }
        if has_changed {
            self.publish_pods();
        }
        Ok(())
    }

    /// A pod that has lost its label is released. One that has left the cluster stays sealed until its veth has gone.
    async fn let_go(&mut self, uid: &str, is_free: bool) -> Result<()> {
        let Some(held) = self.held.get_mut(uid) else { return Ok(()) };
        // Each try is on record, so they are spaced more widely.
        if !held.is_due_after(|waited| waited.clamp(INTERVAL, MAX_PAUSE * 15)) {
            return Ok(());
        }
        (held.terms, held.process) = (None, None);
        let path = format!("/v1/sandboxes/{}", held.pod.sandbox()?);
        let is_done = if is_free {
            let reply = self.api.call(Method::DELETE, &path, Vec::new()).await?;
            reply.err().is_none_or(|refusal| refusal.status == http::StatusCode::NOT_FOUND)
        } else {
            let steps =
                self.api.call(Method::POST, &format!("{path}/teardown"), Vec::new()).await?;
            steps.is_ok_and(|steps| steps["ok"] == true)
        };
        if is_done {
            sys::if_found(fs::remove_file(file_of(uid)))?;
            self.ended.extend(self.held.remove(uid).map(|held| (held.pod, Instant::now())));
        }
        Ok(())
    }

    fn publish_pods(&self) {
        let pods =
            self.ended.iter().map(|(pod, _)| pod).chain(self.held.values().map(|held| &held.pod));
        let named = pods.filter_map(|pod| Some((pod.sandbox().ok()?.to_string(), pod.clone())));
        self.publish.send_replace(named.collect());
    }

    fn tell(&mut self, error: &anyhow::Error) {
        let failure = format!("{error:#}");
        if failure != self.last_failure {
            sys::warn(&failure);
            self.last_failure = failure;
        }
    }
}

impl Held {
    fn new(pod: Pod) -> Self {
        Self { pod, terms: None, process: None, waiting: None }
    }

    fn is_due(&mut self) -> bool {
        self.is_due_after(|waited| (waited / 10).clamp(MIN_PAUSE, MAX_PAUSE))
    }

    /// If it is, the next try is set to come after `pause`, which is told how long this has waited.
    fn is_due_after(&mut self, pause: impl Fn(Duration) -> Duration) -> bool {
        let now = Instant::now();
        let (since, next) = self.waiting.get_or_insert((now, now));
        let is_due = *next <= now;
        if is_due {
            *next = now + pause(now - *since);
        }
        is_due
    }

    /// Neither terms that the agent refuses nor a network that it cannot take may leave earlier terms in force.
    async fn confine(
        &mut self,
        terms: SandboxSpec,
        found: Option<Process>,
        api: &mut api::Client,
        events: &Events,
    ) -> Result<()> {
        if self.pod.is_on_host {
            let message = "this pod is not confined, since it uses its node's network; delete it";
            events.post(&self.pod, REFUSED, message.into());
            return Ok(());
        }
        let path = format!("/v1/sandboxes/{}", self.pod.sandbox()?);
        let closed = assignment::closed(terms.seed.clone(), terms.local_domain.clone());
        // Without a network there is no sandbox yet, unless an earlier process has made it.
        let has_sandbox = self.process.is_some() || self.terms.is_some();
        let networks = found
            .iter()
            .map(|process| Some(process.network()))
            .chain((has_sandbox || found.is_some()).then_some(None));
        for netns in Vec::from_iter(networks) {
            for tried in [&terms, &closed] {
                if netns.is_none() && self.terms.as_ref() == Some(tried) {
                    return Ok(());
                }
                let body =
                    serde_json::to_vec(&SandboxSpec { netns: netns.clone(), ..tried.clone() })?;
                match api.call(Method::PUT, &path, body).await? {
                    Ok(_) => {
                        self.terms = Some(tried.clone());
                        self.process = found.filter(|_| netns.is_some()).or(self.process.take());
                        return Ok(());
                    }
                    Err(refusal)
                        if self.waiting.is_some_and(|(since, _)| since.elapsed() > GRACE) =>
                    {
                        events.post(&self.pod, REFUSED, refusal.message)
                    }
                    Err(_) => {}
                }
            }
        }
        Ok(())
    }
}

fn file_of(uid: &str) -> PathBuf {
    Path::new(PODS_DIRECTORY).join(uid)
}
