//! Gives a running sandbox more rules, takes them back, and answers its questions.

use super::Node;
use crate::{
    proxy::{SandboxParams, ServedSandbox},
    state::{Decisions, DecisionsFile},
};
use anyhow::{Context, Error, Result, bail, ensure};
use egress_api::{Answer, Approval, Code, Grant, GrantSpec, Lifetime, OrCode, Question};
use egress_audit::{EventSubject, Record};
use egress_config::PolicyFlags;
use egress_policy::{List, Rule, RuleEntry, Topic};
use egress_sys as sys;
use jiff::Timestamp;
use std::time::Duration;

/// For each sandbox. Each change stores them all.
const MAX_GRANTS: usize = 1_000;

impl Node {
    /// A rule that it has been granted before gets the new lifetime.
    pub(super) fn allow(&mut self, id: u32, spec: &GrantSpec, by: &str) -> Result<Vec<Grant>> {
        let count = spec.rules().count();
        ensure!(
            (1..=MAX_GRANTS).contains(&count),
            Code::BadRequest.because(format_args!(
                "name from 1 to {MAX_GRANTS} rules, under `read`, `write` or `tcp`"
            ))
        );
        let grant = |(list, rule): (List, &RuleEntry)| {
            Ok(new_grant(sys::random_hex::<4>()?, list, rule, spec.lifetime, by))
        };
        let grants = spec.rules().map(grant).collect::<Result<Vec<_>>>()?;
        let served = self.with_grants(id, &grants)?;
        self.decisions_file(id).store(&served.decisions)?;
        for grant in &grants {
            self.record_grant(id, "granted", grant);
        }
        self.apply(served).map(|()| grants)
    }

    pub(super) fn revoke(&mut self, id: u32, grant: &str, by: &str) -> Result<()> {
        let Some(found) = self.decisions(id).grants.into_iter().find(|one| one.id == grant) else {
            bail!(Code::NotFound.because(
                "the sandbox has no grant with that ID; `egress status NAME` lists its rules"
            ));
        };
        self.record_grant(id, "revoked", &Grant { by: by.into(), ..found });
        self.remove_grants(id, |one| one.id == grant)?
            .context("it is revoked, but a restart of the agent would bring it back")
    }

    pub(super) fn settle(
        &mut self,
        id: u32,
        question: &Question,
        answer: Answer,
        by: &str,
    ) -> Result<()> {
        let answered =
            |lifetime| new_grant(question.id.clone(), question.list, &question.rule, lifetime, by);
        let (event, grant, served) = match answer {
            Answer::Approve(Approval { once: true, lifetime }) => {
                ensure!(
                    lifetime.is_none(),
                    Code::BadRequest.because("give `once` or `for`, and not both")
                );
                self.record_grant(id, "approved-once", &answered(None));
                return self.proxy.approve_once(id, question.id.clone());
            }
            Answer::Approve(Approval { lifetime, .. }) => {
                let grant = answered(lifetime);
                ("approved", grant.clone(), self.with_grants(id, &[grant])?)
            }
            Answer::Reject => {
                let (mut decisions, list) = (self.decisions(id), question.list);
                let destination = Rule::for_target(question.host.parse()?, question.port, list);
                decisions.rejected.push(Topic { list, destination });
                ("rejected", answered(None), self.with_decisions(id, decisions)?)
            }
        };
        self.decisions_file(id).store(&served.decisions)?;
        self.record_grant(id, event, &grant);
        self.apply(served)
    }

    pub(super) fn until_next_expiry(&self) -> Duration {
        let grants = self.proxy.sandboxes().values().flat_map(|one| &one.decisions.grants);
        let left = |until: Timestamp| {
            until.duration_since(Timestamp::now()).try_into().unwrap_or_default()
        };
        grants.filter_map(|grant| grant.until).min().map_or(Duration::MAX, left)
    }

    pub(super) fn expire_grants(&mut self) -> Result<()> {
        let now = Timestamp::now();
        let sandboxes = self
            .proxy
            .sandboxes()
            .iter()
            .filter(|(_, one)| one.decisions.grants.iter().any(|grant| grant.has_ended(now)));
        for id in Vec::from_iter(sandboxes.map(|(id, _)| *id)) {
            for grant in self.decisions(id).grants.iter().filter(|grant| grant.has_ended(now)) {
                self.record_grant(id, "expired", grant);
            }
            // One that stays in the file has ended there too.
            drop(self.remove_grants(id, |grant| grant.has_ended(now))?);
        }
        Ok(())
    }

    /// Takes up what an earlier agent has stored. Grants that cannot be used keep no sandbox from being served.
    pub(super) fn restore_decisions(&mut self, id: u32) -> Result<()> {
        let restore = || {
            let (mut decisions, now) = (self.decisions_file(id).load()?, Timestamp::now());
            if decisions.grants.is_empty() && decisions.rejected.is_empty() {
                return Ok(None);
            }
            let ended =
                Vec::from_iter(decisions.grants.extract_if(.., |grant| grant.has_ended(now)));
            for grant in &ended {
                self.record_grant(id, "expired", grant);
            }
            if !ended.is_empty() {
                // On a full disk, the next start drops them again.
                let _ = self.decisions_file(id).store(&decisions);
            }
            self.with_decisions(id, decisions).map(Some)
        };
        match restore() {
            Ok(served) => served.map_or(Ok(()), |served| self.apply(served)),
            Err(error) => {
                let (name, error) = (&self.proxy.sandboxes()[&id].setup.name, format!("{error:#}"));
                sys::warn(format_args!("the grants of {name} are dropped: {error}"));
                self.proxy.recorder.add(
                    Some(name),
                    &Record { error: Some(&error), ..Record::event("grants-dropped") },
                );
                // So that they do not come back with another config.
                let _ = self.decisions_file(id).store(&Decisions::default());
                Ok(())
            }
        }
    }

    pub(super) fn decisions(&self, id: u32) -> Decisions {
        self.proxy.sandboxes()[&id].decisions.clone()
    }

    pub(super) fn params_of(&self, id: u32) -> Option<SandboxParams<'_>> {
        let attached = || {
            self.enforcer
                .attachments
                .iter()
                .find(|(_, one)| one.id == id)
                .map(|(name, one)| one.params(name, &self.cas))
        };
        self.runs.get(&id).map(|run| run.terms.params(id, &run.name, &self.cas)).or_else(attached)
    }

    /// They go even if that cannot be stored, which the inner error then says.
    fn remove_grants(&mut self, id: u32, is_gone: impl Fn(&Grant) -> bool) -> Result<Result<()>> {
        let mut decisions = self.decisions(id);
        decisions.grants.retain(|grant| !is_gone(grant));
        self.apply(self.with_decisions(id, decisions.clone())?)?;
        Ok(self.decisions_file(id).store(&decisions))
    }

    fn with_grants(&self, id: u32, grants: &[Grant]) -> Result<ServedSandbox> {
        let (mut decisions, own) = (self.decisions(id), &self.proxy.sandboxes()[&id].rules);
        for grant in grants {
            let rules = self
                .resolved
                .config
                .presets
                .expand(&grant.rule)
                .map_err(Error::msg)
                .or_code(Code::BadRequest)?;
            if let Some(deny) =
                own.denying().find(|deny| rules.iter().all(|rule| deny.shuts_out(rule)))
            {
                bail!(Code::Conflict.because(format_args!(
                    "the deny rule \"{deny}\" covers {}, and no grant beats it",
                    grant.rule
                )));
            }
            decisions.grants.retain(|old| (old.list, &old.rule) != (grant.list, &grant.rule));
            decisions.grants.push(grant.clone());
        }
        ensure!(
            decisions.grants.len() <= MAX_GRANTS,
            Code::Conflict
                .because(format_args!("a sandbox has at most {MAX_GRANTS} grants; revoke some"))
        );
        let private =
            self.params_of(id).map(|params| params.flags.private.clone()).unwrap_or_default();
        let added = Decisions { grants: grants.into(), ..Decisions::default() }
            .added_to(&PolicyFlags { private, ..PolicyFlags::default() });
        let targets =
            self.enforcer.attachments.values().find(|one| one.id == id).map(|one| &one.targets);
        self.check_applicable(&added, targets)
            .and_then(|()| self.with_decisions(id, decisions))
            .or_code(Code::BadRequest)
    }

    /// Works out how the sandbox would be served, and changes nothing.
    fn with_decisions(&self, id: u32, decisions: Decisions) -> Result<ServedSandbox> {
        let params = self.params_of(id).context("the sandbox has gone")?;
        self.resolved.sandbox(
            SandboxParams { decisions: Some(decisions), ..params },
            self.proxy.sandboxes().get(&id),
        )
    }

    fn apply(&mut self, served: ServedSandbox) -> Result<()> {
        let has_new_ports = self.proxy.sandboxes()[&served.setup.id].ports != served.ports;
        self.proxy.put(served)?;
        if has_new_ports { self.update_kernel() } else { Ok(()) }
    }

    fn decisions_file(&self, id: u32) -> DecisionsFile {
        let name = &self.proxy.sandboxes()[&id].setup.name;
        match self.runs.get(&id) {
            Some(run) => DecisionsFile::of_run(name, &run.terms.salt),
            None => DecisionsFile::of_attached(name, &self.locations.state_dir),
        }
    }

    fn record_grant(&self, sandbox: u32, event: &str, Grant { id, list, rule, by, until }: &Grant) {
        let (name, rule) = (&self.proxy.sandboxes()[&sandbox].setup.name, rule.to_string());
        let subject = Some(EventSubject { id, rule: &rule, by: Some(by), until: *until });
        self.proxy
            .recorder
            .add(Some(name), &Record { subject, list: Some(*list), ..Record::event(event) });
    }
}

fn new_grant(
    id: String,
    list: List,
    rule: &RuleEntry,
    lifetime: Option<Lifetime>,
    by: &str,
) -> Grant {
    let until = lifetime.map(|lifetime| Timestamp::now() + lifetime.duration());
    Grant { id, list, rule: rule.clone(), by: by.into(), until }
}
