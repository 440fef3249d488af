//! Holds the requests that only lack a rule, until a person has answered for them.
//!
//! An approval for more than one request comes as a config that has the rule, and a rejection as
//! one that lists the topic. So both outlast this process.

use super::{Sandbox, SandboxConfig};
use crate::gauge::{Counted, Gauge};
use egress_api::Question;
use egress_audit::{Actor, EventSubject, Record};
use egress_policy::{List, Proposal, RuleEntry, Topic, Wanted};
use egress_sys as sys;
use std::sync::{Arc, Mutex};
use tokio::{
    sync::watch,
    time::{self, Instant},
};

/// No more than a person can look through.
const MAX_OPEN: usize = 16;
/// A job that has had this many rejections is trying to wear its person out.
const MAX_REJECTIONS: usize = 32;

#[derive(Default)]
pub struct Questions {
    open: Mutex<Vec<Open>>,
    changed: watch::Sender<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Approved {
    Once,
    /// A rule has come to allow it.
    ByRule,
}

/// It stays when its requests have gone, so that a client that tries again finds it.
struct Open {
    shown: Question,
    wanted: Wanted,
    topic: Topic,
    deadline: Instant,
    waiting: Gauge,
    is_approved_once: bool,
}

enum Turn {
    Pass(Approved),
    Wait(Instant, Counted),
}

impl Questions {
    pub fn list(&self) -> Vec<Question> {
        let open = sys::lock(&self.open);
        let unanswered = open.iter().filter(|one| !one.is_approved_once);
        unanswered
            .map(|one| Question { waiting: one.waiting.count(), ..one.shown.clone() })
            .collect()
    }

    pub fn approve_once(&self, id: &str) {
        if let Some(one) = sys::lock(&self.open).iter_mut().find(|one| one.shown.id == id) {
            one.is_approved_once = true;
        }
        self.changed.send_replace(());
    }

    /// Closes the questions that `config` answers, and has each request that waits look again.
    pub(super) fn settle(&self, config: &SandboxConfig) {
        let is_open = |one: &Open| {
            config.policy.propose(&one.wanted).is_some() && !config.rejected.contains(&one.topic)
        };
        sys::lock(&self.open).retain(is_open);
        self.changed.send_replace(());
    }
}

impl Sandbox {
    /// Waits for the answer. The error is a sentence on why there was none, or why it was no.
    pub async fn ask(
        self: &Arc<Self>,
        wanted: &Wanted,
        actor: Option<&Actor>,
    ) -> Result<Approved, &'static str> {
        let mut changed = self.questions.changed.subscribe();
        let mut opened = None;
        let mut turn = self.take_turn(wanted, actor, &mut opened)?;
        loop {
            let deadline = match &turn {
                Turn::Pass(approved) => return Ok(*approved),
                Turn::Wait(deadline, _waiting) => *deadline,
            };
            if time::timeout_at(deadline, changed.changed()).await.is_err() {
                return Err("A person was asked, and has not answered in time. ");
            }
            turn = self.take_turn(wanted, actor, &mut opened)?;
        }
    }

    /// `opened` is the ID of the question that shows this very request. Only that request can pass once.
    fn take_turn(
        self: &Arc<Self>,
        wanted: &Wanted,
        actor: Option<&Actor>,
        opened: &mut Option<String>,
    ) -> Result<Turn, &'static str> {
        // The config is read under the lock, so that no question is opened that a newer one has settled.
        let mut open = sys::lock(&self.questions.open);
        let config = self.config.load();
        if config.policy.allows(wanted) {
            return Ok(Turn::Pass(Approved::ByRule));
        }
        let proposal = config.proposal(wanted).ok_or("")?;
        if config.rejected.contains(&proposal.topic) {
            return Err("A person has rejected this. ");
        }
        if let Some(place) = open
            .iter()
            .position(|one| one.is_approved_once && opened.as_ref() == Some(&one.shown.id))
        {
            open.remove(place);
            return Ok(Turn::Pass(Approved::Once));
        }
        let is_like = |one: &&Open| one.topic == proposal.topic && !one.is_approved_once;
        if let Some(one) = open.iter().find(is_like) {
            return Ok(Turn::Wait(one.deadline, one.waiting.add_one()));
        }
        if open.len() >= MAX_OPEN || config.rejected.len() >= MAX_REJECTIONS {
            return Err("Nobody was asked, since this job has raised too many questions. ");
        }
        let shown = question(&config, wanted, &proposal, actor).ok_or("")?;
        let (deadline, waiting) =
            (Instant::now() + config.limits.ask_seconds.seconds(), Gauge::default());
        let turn = Turn::Wait(deadline, waiting.add_one());
        open.push(Open {
            shown: shown.clone(),
            wanted: wanted.clone(),
            topic: proposal.topic,
            deadline,
            waiting,
            is_approved_once: false,
        });
        // Recording may wait for the log, and the supervisor must be able to list the questions meanwhile.
        drop(open);
        *opened = Some(shown.id.clone());
        self.record_question("asked", &shown, wanted, actor);
        tokio::task::spawn_local(self.clone().close_at(deadline, shown.id));
        Ok(turn)
    }

    async fn close_at(self: Arc<Self>, deadline: Instant, id: String) {
        time::sleep_until(deadline).await;
        let closed =
            sys::lock(&self.questions.open).extract_if(.., |one| one.shown.id == id).next();
        if let Some(one) = closed.filter(|one| !one.is_approved_once) {
            self.record_question("unanswered", &one.shown, &one.wanted, None);
        }
    }

    fn record_question(
        &self,
        event: &str,
        shown: &Question,
        wanted: &Wanted,
        actor: Option<&Actor>,
    ) {
        let ((host, port), rule) = (wanted.destination(), shown.rule.to_string());
        self.config.load().audit.record(&Record {
            subject: Some(EventSubject {
                id: &shown.id,
                rule: &rule,
                by: None,
                until: Some(shown.until),
            }),
            list: Some(shown.list),
            host: Some(host),
            port: Some(port),
            method: shown.method.as_deref(),
            path: shown.path.as_deref(),
            actor,
            ..Record::event(event)
        });
    }
}

impl SandboxConfig {
    /// Returns `None` for what nobody is to be asked about.
    fn proposal(&self, wanted: &Wanted) -> Option<Proposal> {
        let (host, port) = wanted.destination();
        self.dialler.ranges.vet_unresolved(host, port, &self.dialler.own_addresses().ok()?).ok()?;
        self.policy.propose(wanted)
    }
}

fn question(
    config: &SandboxConfig,
    wanted: &Wanted,
    proposal: &Proposal,
    actor: Option<&Actor>,
) -> Option<Question> {
    let ((host, port), list) = (wanted.destination(), proposal.topic.list);
    let shown = |text: &str| config.audit.redact(text);
    let (method, path) = match wanted {
        Wanted::Request { method, path, .. } => (Some(shown(method.as_str())), Some(shown(path))),
        Wanted::Flow { .. } => (None, None),
    };
    let (pid, process, container, source) = Actor::fields(actor);
    let (process, container) = (process.map(shown), container.map(shown));
    let writers = proposal.writers.iter().map(|id| config.keyring.name(*id));
    let mut warnings = Vec::from_iter(
        writers.map(|name| format!("This lets the job write with the managed key {name}.")),
    );
    if list == List::Write && proposal.rule.has_every_path() {
        warnings.push("The rule covers every path of this host.".into());
    }
    if list == List::Tcp {
        warnings.push(
            "This opens a flow that egress does not read, so anything can leave by it.".into(),
        );
    }
    Some(Question {
        id: sys::random_hex::<4>().ok()?,
        sandbox: config.audit.sandbox().parse().ok()?,
        host: host.to_string(),
        port,
        method,
        path,
        process,
        pid,
        container,
        source,
        list,
        rule: RuleEntry::Rule(proposal.rule.clone()),
        warnings,
        waiting: 0,
        until: jiff::Timestamp::now() + config.limits.ask_seconds.seconds(),
    })
}
