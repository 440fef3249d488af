//! The answer to `egress status`.

use super::{MAX_PROBLEMS_SHOWN, Node};
use crate::{
    enforce::{Attachment, hazards},
    state::directory::StateDir,
    systemd,
};
use anyhow::Result;
use egress_api::{SandboxStatus, Status};
use egress_config::Config;
use egress_kernel::{Pins, Shortcuts, firewall};
use egress_policy::{Mode, VariableName, names_a_key};
use egress_sys::Environment;
use std::collections::{BTreeMap, BTreeSet};

impl Node {
    pub fn status(&mut self) -> Result<Status> {
        let mut problems = Vec::from_iter(self.proxy.trouble.clone());
        problems.extend(self.failed_reload.clone());
        let (mut rejected, mut sandboxes) = (BTreeMap::new(), Vec::new());
        if self.enforcer.has_interfaces() {
            rejected = firewall::rejected().unwrap_or_default();
            problems.extend(firewall::openings_needed().unwrap_or_default());
        }
        let mut shortcuts = Shortcuts::default();
        for (name, attachment) in self.enforcer.attachments.clone() {
            let Attachment { id, targets, .. } = &attachment;
            let found = hazards::of_targets(targets, &self.enforcer, &mut shortcuts)?
                .into_iter()
                .chain(hazards::of_sockets(targets, &mut self.enforcer));
            let has_gone = !attachment.has_ended && !self.enforcer.containers.is_live(*id);
            let found = found.chain(targets.container.iter().filter(|_| has_gone).map(|container| {
                format!("the veth {} has gone, and a container that is started again has a new one; attach that, or detach {name}", container.interface.escape_debug())
            }));
            let units: Vec<_> = targets.units.iter().cloned().collect();
            let found = found.chain(systemd::problems(&name, &units, &self.enforcer.hierarchy)?);
            problems.extend(
                found.take(MAX_PROBLEMS_SHOWN).map(|hazard| format!("sandbox {name}: {hazard}")),
            );
            let (mode, rejected_packets) = (self.mode_of(*id), rejected.get(id).copied());
            sandboxes.push(SandboxStatus { mode, rejected_packets, ..attachment.status(&name) });
        }
        sandboxes.extend(
            self.runs
                .iter()
                .map(|(id, run)| SandboxStatus::of_run(run.name.clone(), self.mode_of(*id))),
        );
        if !self.enforcer.lost.is_empty() || Pins::all().iter().any(|id| !self.is_taken(*id)) {
            problems.push("some sandboxes are sealed that this state directory has no record of; restore it, or run `egress disable`".into());
        }
        if sandboxes.iter().any(|one| one.targets.need_sealing()) && systemd::is_open_after_boot() {
            problems.push("a reboot would open the sandboxes, since egress-seal.service is not enabled; run `egress install`".into());
        }
        if self.proxy.recorder.is_failing() {
            problems.push("the audit log cannot be written, so requests are refused; free some space in the state directory".into());
        }
        problems.extend(self.proxy.secrets.troubles(None));
        let mut uncovered = uncovered(&self.resolved.config, &self.environment[0]);
        uncovered
            .extend(StateDir::open(&self.locations.state_dir).iter().flat_map(StateDir::uncovered));
        let credentials = self.resolved.config.credentials.iter().map(|one| &one.value);
        uncovered.retain(|name| credentials.clone().all(|one| one.names().all(|own| own != name)));
        let version = Some(env!("CARGO_PKG_VERSION").into());
        Ok(Status {
            healthy: problems.is_empty(),
            running: true,
            pid: Some(std::process::id()),
            version,
            state_dir: Some(self.locations.state_dir.clone()),
            problems,
            credentials: credentials.map(|one| one.name.clone()).collect(),
            uncovered,
            sandboxes,
        })
    }

    pub fn mode_of(&self, id: u32) -> Option<Mode> {
        self.proxy.sandboxes().get(&id).map(|served| served.rules.mode)
    }
}

/// The variables that look like secrets, and that no credential stands in for or is fetched with.
pub fn uncovered(config: &Config, environment: &Environment) -> BTreeSet<VariableName> {
    let mut covered = config.variables();
    covered.extend(config.credentials.iter().flat_map(|one| one.value.names()).cloned());
    let names =
        environment.0.iter().filter_map(|(name, _)| name.to_str()?.parse::<VariableName>().ok());
    let is_secret =
        |name: &str| environment.is_set(name) && names_a_key(name.trim_end_matches('S'));
    names.filter(|name| is_secret(name.as_str()) && !covered.contains(name)).collect()
}
