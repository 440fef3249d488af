//! Attaching sandboxes, and letting them go.

use super::{MAX_PROBLEMS_SHOWN, Node};
use crate::{
    enforce::{Attachment, Targets, containers, hazards},
    pki::CaSet,
    proxy::{SandboxParams, bind_listeners},
    run_lock,
    state::{directory::StateDir, single_use},
};
use anyhow::{Result, bail, ensure};
use egress_api::{Code, ListedRule, OrCode};
use egress_config::PolicyFlags;
use egress_ipc::Redirection;
use egress_kernel::Shortcuts;
use egress_policy::{ContainerRules, RuleEntry, SandboxName};
use egress_sys as sys;

impl Node {
    /// Adds targets to a sandbox, new or not. Returns the rules that its new policy lacks, if it has one.
    pub fn attach(
        &mut self,
        name: &SandboxName,
        added: Targets,
        policy: Option<PolicyFlags>,
        seed: Option<String>,
    ) -> Result<Vec<ListedRule>> {
        let old = self.enforcer.attachments.get(name).cloned();
        self.check_name(name, old.as_ref()).or_code(Code::Conflict)?;
        let mut new = match old.clone() {
            Some(old) => old,
            None => Attachment {
                id: self.free_id().or_code(Code::Conflict)?,
                salt: seed.map_or_else(sys::random_hex::<16>, Ok)?,
                ca: Some(self.cas.current.id.clone()),
                policy: PolicyFlags::default(),
                targets: Targets::default(),
                has_ended: false,
            },
        };
        let has_new_policy = policy.is_some();
        new.policy = policy.unwrap_or(new.policy);
        check_container(&new.targets, &added).or_code(Code::Conflict)?;
        new.targets.add(added.clone());
        self.resolved.check(&new.policy, new.targets.explicit).or_code(Code::BadRequest)?;
        if has_new_policy {
            self.check_applicable(&new.policy, Some(&new.targets)).or_code(Code::BadRequest)?;
        }
        self.check(name, &new.targets).or_code(Code::Conflict)?;
        let dropped = old.as_ref().map(|old| self.dropped_rules(&old.policy, &new.policy));
        let mut shortcuts = Shortcuts::default();
        // What was there before is no reason to refuse more confinement.
        let known = old
            .as_ref()
            .map(|old| hazards::of_targets(&old.targets, &self.enforcer, &mut shortcuts))
            .transpose()?
            .unwrap_or_default();
        refuse(
            hazards::of_targets(&new.targets, &self.enforcer, &mut shortcuts)?
                .into_iter()
                .filter(|hazard| !known.contains(hazard))
                .collect(),
        )?;

        if old.is_none() {
            self.proxy.recorder.with(|writer| writer.store.ledgers.start_anew(name))?;
        }
        // Sockets can be judged only once their cgroup is confined. Until they have passed, the old policy stays.
        let is_widened = |old: &&Attachment| old.targets.cgroups != new.targets.cgroups;
        let interim = old
            .as_ref()
            .filter(is_widened)
            .map(|old| Attachment { policy: old.policy.clone(), ..new.clone() });
        let attached = self.set(name, interim.clone().unwrap_or(new.clone())).and_then(|()| {
            let is_new =
                |path: &_| old.as_ref().is_none_or(|old| !old.targets.cgroups.contains(path));
            refuse(hazards::of_sockets(
                &Targets {
                    cgroups: added.cgroups.into_iter().filter(is_new).collect(),
                    ..Targets::default()
                },
                &mut self.enforcer,
            ))
        });
        let attached = attached.and_then(|()| match old {
            None => {
                single_use::take(&self.locations.state_dir, name, self.resolved.config.single_use)
            }
            Some(_) => interim.map_or(Ok(()), |_| self.set(name, new.clone())),
        });
        match (&attached, old) {
            (Ok(()), _) => self.proxy.recorder.event(Some(name), "attach"),
            (Err(_), None) => self.release(name, new.id)?,
            (Err(_), Some(old)) => self.set(name, old)?,
        }
        attached.map(|()| dropped.unwrap_or_default())
    }

    /// Fails if one of these rules could never allow anything. A run has no `targets`.
    pub(super) fn check_applicable(
        &self,
        flags: &PolicyFlags,
        targets: Option<&Targets>,
    ) -> Result<()> {
        if targets.is_some_and(|targets| targets.need_sealing() && targets.cgroups.is_empty()) {
            let mut entries = flags.read.iter().chain(&flags.write).chain(&flags.tcp);
            if let Some(rule) = entries
                .find(|entry| matches!(entry, RuleEntry::Rule(rule) if rule.host.is_localhost()))
            {
                bail!(
                    "the rule \"{rule}\" can never apply: behind an interface, `localhost` is the worker's own; name the host, and pass `--private NAME=ADDRESS`"
                );
            }
        }
        ensure!(
            flags.container == ContainerRules::default()
                || targets.is_none_or(|targets| targets.container.is_some()),
            "--ingress and --service are for one container; name it with --netns"
        );
        self.resolved.config.check_applicable(flags)
    }

    fn check_name(&self, name: &SandboxName, old: Option<&Attachment>) -> Result<()> {
        ensure!(
            run_lock::running()?.iter().all(|(run, _)| run != name),
            "{name} is the name of a run; choose another, or use `egress allow`"
        );
        match old {
            Some(old) if old.has_ended => bail!("{name} is being torn down; choose another name"),
            Some(_) => Ok(()),
            None => single_use::check(&StateDir::open(&self.locations.state_dir)?),
        }
    }

    pub fn detach(&mut self, name: &SandboxName) -> Result<()> {
        self.release(name, self.attachment(name)?.id)?;
        self.proxy.recorder.event(Some(name), "detach");
        Ok(())
    }

    /// It stays sealed, through a restart too, and nothing serves it any more.
    pub fn end(&mut self, name: &SandboxName) -> Result<()> {
        let ended = Attachment { has_ended: true, ..self.attachment(name)?.clone() };
        let id = ended.id;
        // Even if that cannot be stored, its network and keys must go now.
        let stored = self.enforcer.set(&self.locations.state_dir, name, Some(ended));
        self.proxy.remove(id)?;
        self.proxy.recorder.event(Some(name), "teardown");
        self.update_filters().and(stored)
    }

    pub fn check(&self, name: &SandboxName, targets: &Targets) -> Result<()> {
        ensure!(
            !targets.explicit || *targets == Targets { explicit: true, ..Targets::default() },
            "a confined worker cannot reach the explicit proxy; give --explicit a sandbox of its own"
        );
        let own = self.enforcer.hierarchy.directory_of("self")?;
        ensure!(
            !targets.holds(&own),
            "the agent itself runs in that cgroup, at {}; attach one beside it",
            own.display()
        );
        ensure!(
            targets.docker_socket.is_none() || !targets.cgroups.is_empty(),
            "only a sandbox's own processes may use its Docker filter; attach their --cgroup or --unit too"
        );
        if let Some(nested) = targets.nested_cgroup() {
            bail!(
                "{} lies within another cgroup of this sandbox; attach only the outer one",
                nested.display()
            );
        }
        if let Some(shared) = self.enforcer.lost.values().find_map(|lost| targets.overlap(lost)) {
            bail!(
                "{shared} is sealed for a sandbox that the state directory has no record of; restore it, or run `egress disable`"
            );
        }
        for (other, attachment) in
            self.enforcer.attachments.iter().filter(|(other, _)| *other != name)
        {
            if let Some(shared) = targets.overlap(&attachment.targets) {
                bail!(
                    "{shared} would be in the sandbox {other} too; attach it there, or detach {other}"
                );
            }
        }
        Ok(())
    }

    /// The listeners stand before anything is steered to them.
    pub fn set(&mut self, name: &SandboxName, attachment: Attachment) -> Result<()> {
        self.serve(name, &attachment)?;
        self.update_kernel()?;
        self.enforcer.set(&self.locations.state_dir, name, Some(attachment))?;
        self.update_filters()
    }

    pub fn release(&mut self, name: &SandboxName, id: u32) -> Result<()> {
        self.enforcer.set(&self.locations.state_dir, name, None)?;
        self.proxy.remove(id)?;
        self.update_kernel().and(self.update_filters())
    }

    pub fn serve(&mut self, name: &SandboxName, attachment: &Attachment) -> Result<()> {
        let Attachment { id, targets, .. } = attachment;
        let served = self
            .resolved
            .sandbox(attachment.params(name, &self.cas), self.proxy.sandboxes().get(id))?;
        self.proxy.put(served)?;
        self.proxy.recorder.with(|writer| {
            if let Some(metrics) = &mut writer.metrics {
                metrics.name(name)
            }
        });
        let redirections = [
            (Redirection::Ebpf, targets.all_cgroups().next().is_some()),
            (Redirection::Nat, targets.has_interfaces()),
        ];
        for (redirection, is_needed) in redirections {
            if is_needed && !self.proxy.listens(*id, redirection) {
                self.proxy.listen(*id, bind_listeners(redirection, *id)?)?;
            }
        }
        if targets.container.is_some() && !self.proxy.listens(*id, Redirection::Capture) {
            let hub = self.enforcer.containers.hub(&mut self.enforcer.programs)?;
            self.proxy.listen(*id, hub.enter(|| bind_listeners(Redirection::Capture, *id))?)?;
        }
        Ok(())
    }
}

/// A sandbox has one container, and another may take its place only once it has gone.
fn check_container(held: &Targets, added: &Targets) -> Result<()> {
    if let (Some(old), Some(new)) = (&held.container, &added.container) {
        ensure!(
            old.index == new.index || containers::link_of(old)?.is_none(),
            "this sandbox has the container behind {}; give each container a sandbox of its own",
            old.interface.escape_debug()
        );
    }
    Ok(())
}

fn refuse(hazards: Vec<String>) -> Result<()> {
    let shown = hazards[..hazards.len().min(MAX_PROBLEMS_SHOWN)].join("\n  ");
    ensure!(
        hazards.is_empty(),
        Code::Conflict
            .because(format_args!("there is a way out that egress cannot cover:\n  {shown}"))
    );
    Ok(())
}

impl Attachment {
    pub fn params<'a>(&'a self, name: &'a SandboxName, cas: &'a CaSet) -> SandboxParams<'a> {
        SandboxParams {
            id: self.id,
            name,
            flags: &self.policy,
            salt: &self.salt,
            is_explicit: self.targets.explicit,
            is_container: self.targets.container.is_some(),
            ca: cas.signer(self.ca.as_ref(), jiff::Timestamp::now()),
            decisions: None,
        }
    }
}
