//! The operations on a sandbox's rules and questions, which only its node can carry out.

use super::{Node, no_such_sandbox};
use anyhow::{Result, bail};
use egress_api::{Code, ListedRule, Operation, Reply, RuleSource, Sandbox, SandboxStatus};
use egress_config::{PolicyFlags, WrittenRule};
use egress_policy::SandboxName;
use std::collections::HashSet;

impl Node {
    /// With `only`, the caller has a say in that sandbox and no other.
    pub(super) fn operate(
        &mut self,
        operation: Operation,
        by: &str,
        only: Option<u32>,
    ) -> Result<Reply> {
        if let Operation::Sandbox(name) = &operation
            && let Some(ended) =
                self.enforcer.attachments.get(name).filter(|one| one.has_ended && only.is_none())
        {
            return Ok(Reply::Sandbox(Sandbox { status: ended.status(name), rules: Vec::new() }));
        }
        let id = operation.sandbox().map(|name| self.id_of(name, only)).transpose()?.or(only);
        Ok(match (operation, id) {
            (Operation::Sandbox(name), Some(id)) => Reply::Sandbox(self.describe(&name, id)),
            (Operation::Grants(_), Some(id)) => Reply::Grants(self.decisions(id).grants),
            (Operation::Allow(_, spec), Some(id)) => Reply::Grants(self.allow(id, &spec, by)?),
            (Operation::Revoke(_, grant), Some(id)) => {
                self.revoke(id, &grant, by).map(|()| Reply::Done)?
            }
            (Operation::Pending(_), _) => {
                let questions = self.proxy.questions(id)?.into_iter();
                Reply::Pending(questions.filter(|one| one.waiting > 0).collect())
            }
            (Operation::Answer(question, answer), _) => {
                let Some(question) =
                    self.proxy.questions(id)?.into_iter().find(|one| one.id == question)
                else {
                    bail!(Code::NotFound.because(
                        "no request with that ID is waiting; `egress pending` lists those that are"
                    ));
                };
                self.settle(self.id_of(&question.sandbox, only)?, &question, answer, by)?;
                Reply::Answered(question)
            }
            _ => bail!(Code::Forbidden.because("a node takes no such operation")),
        })
    }

    /// Returns the rules that a sandbox would lose by going from the one policy to the other.
    pub(super) fn dropped_rules(&self, old: &PolicyFlags, new: &PolicyFlags) -> Vec<ListedRule> {
        let kept = HashSet::<_>::from_iter(self.listed(new).map(|one| (one.list, one.rule)));
        self.listed(old)
            .filter(|one| !kept.contains(&(one.list.clone(), one.rule.clone())))
            .collect()
    }

    fn id_of(&self, name: &SandboxName, only: Option<u32>) -> Result<u32> {
        let id = Some(self.served_sandbox(name)?.setup.id)
            .filter(|id| only.is_none_or(|only| only == *id));
        Ok(id.ok_or_else(|| no_such_sandbox(name))?)
    }

    fn describe(&self, name: &SandboxName, id: u32) -> Sandbox {
        let status = match self.enforcer.attachments.get(name) {
            Some(attachment) => SandboxStatus { mode: self.mode_of(id), ..attachment.status(name) },
            None => SandboxStatus::of_run(name.clone(), self.mode_of(id)),
        };
        let served = &self.proxy.sandboxes()[&id];
        let of_keys = served.setup.credentials.iter().zip(&served.rules.credentials).flat_map(
            |(issued, scope)| {
                let listed = |rule| ListedRule {
                    credential: Some(issued.name.clone()),
                    ..ListedRule::new("key", rule, RuleSource::Credential)
                };
                scope.hosts.iter().map(listed)
            },
        );
        let written = self.params_of(id).into_iter().flat_map(|params| self.listed(params.flags));
        let granted = served.decisions.grants.iter().cloned().map(ListedRule::from);
        Sandbox { status, rules: written.chain(of_keys).chain(granted).collect() }
    }

    fn listed(&self, flags: &PolicyFlags) -> impl Iterator<Item = ListedRule> + use<> {
        let ports = flags
            .container
            .ingress
            .iter()
            .map(|port| ListedRule::new("ingress", port, RuleSource::Flag));
        let services = flags
            .container
            .services
            .iter()
            .map(|one| ListedRule::new("service", one, RuleSource::Flag));
        let of_container = Vec::from_iter(ports.chain(services));
        self.resolved
            .config
            .written_rules(flags)
            .into_iter()
            .map(|WrittenRule { list, entry, file }| {
                let source = if file.is_some() { RuleSource::File } else { RuleSource::Flag };
                ListedRule { file, ..ListedRule::new(list, entry, source) }
            })
            .chain(of_container)
    }
}
