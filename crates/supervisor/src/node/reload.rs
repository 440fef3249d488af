//! Reads the config again, and applies it to every sandbox.

use super::Node;
use crate::{
    enforce::Attachment,
    pki::Roots,
    proxy::{ResolvedConfig, SandboxParams},
    secrets::{SecretStore, SourceContext},
    state::{Locations, directory::StateDir},
};
use anyhow::{Context, Result};
use egress_policy::SandboxName;
use egress_sys::{self as sys, Environment};
use std::sync::Arc;

impl Node {
    /// Everything is read and checked before anything changes.
    pub fn reload(&mut self) -> Result<()> {
        let state = StateDir::open(&self.locations.state_dir)?;
        let (stored, attachments) = (state.environment()?, Attachment::load_all(&state)?);
        drop(state);
        // A key that `setup` has stored since is newer than the one that the agent started with.
        let [mut own, stored_before] = self.environment.clone();
        own.0.retain(|(name, _)| stored.get(name) == stored_before.get(name));
        let environment = [own, stored];
        let salt = |name: &SandboxName, one: &Attachment| {
            attachments.get(name).map_or(&one.salt, |stored| &stored.salt).clone()
        };
        let salts: Vec<_> =
            self.enforcer.attachments.iter().map(|(name, one)| salt(name, one)).collect();
        let attached = self
            .enforcer
            .attachments
            .iter()
            .zip(&salts)
            .filter(|((_, one), _)| !one.has_ended)
            .map(|((name, one), salt)| SandboxParams { salt, ..one.params(name, &self.cas) });
        let wanted = attached
            .chain(self.runs.iter().map(|(id, run)| run.terms.params(*id, &run.name, &self.cas)));
        let (secrets, before) = (self.proxy.secrets.clone(), self.proxy.sandboxes().clone());
        // The sources may take long to answer.
        let (resolved, roots, setups) = self.proxy.handle_events_during(|| {
            let (resolved, roots) = resolve_config(&self.locations, &environment, secrets.clone())?;
            let setups = wanted.map(|wanted| {
                let (name, before) = (wanted.name, before.get(&wanted.id));
                resolved.sandbox(wanted, before).with_context(|| format!("sandbox {name}"))
            });
            let setups: Vec<_> = setups.collect::<Result<_>>()?;
            setups
                .iter()
                .try_for_each(|one| one.await_leases(before.get(&one.setup.id), &secrets))?;
            Ok((resolved, roots, setups))
        })?;
        let listeners = self.proxy.prepare_node_listeners(&resolved.config)?;
        self.proxy.configure(resolved.node.clone(), setups)?;
        self.proxy.open_node_listeners(listeners)?;
        self.proxy.recorder.with(|writer| writer.store.log.rotation = resolved.config.rotation);

        for (name, one) in &mut self.enforcer.attachments {
            one.salt = salt(name, one);
        }
        (self.resolved, self.roots, self.environment) = (resolved, roots, environment);
        self.failed_reload = None;
        self.proxy.recorder.event(None, "reload");
        self.update_kernel().and(self.publish_trust()).and(self.update_filters())
    }

    /// Reloads for a signal, whose sender hears no answer. So a failure is kept for `egress status`.
    pub fn reload_on_signal(&mut self) {
        if let Err(error) = self.reload() {
            let failure = format!("the last reload failed, so the old policy stays: {error:#}");
            sys::warn(&failure);
            self.failed_reload = Some(failure);
        }
    }
}

pub fn resolve_config(
    locations: &Locations,
    [own, stored]: &[Environment; 2],
    secrets: Arc<SecretStore>,
) -> Result<(ResolvedConfig, Roots)> {
    let environment = own.or(stored);
    let config = locations.read_config(&environment)?;
    let roots = Roots::read(&config, &environment)?;
    let context = SourceContext::new(locations, environment);
    Ok((ResolvedConfig::new(config, &[], context, &roots, secrets)?, roots))
}
