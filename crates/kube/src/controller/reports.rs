//! What the controller writes to the cluster: the conditions of its resources, and each namespace's variables.

use super::{
    Controller,
    cluster::{Cluster, Custom, Key, Variables},
    terms::{self, Offer},
};
use crate::{assignment::CONTROLLER, resources};
use anyhow::{Context, Result};
use k8s_openapi::{
    api::{core::v1::ConfigMap, rbac::v1::ClusterRole},
    apimachinery::pkg::apis::meta::v1::{Condition, OwnerReference, Time},
};
use kube::{
    Api, Resource,
    api::{DynamicObject, Patch, PatchParams},
};
use serde_json::json;
use std::time::Duration;
use tokio::time;

/// The ConfigMap that admission has each container take its variables from.
pub const ENVIRONMENT: &str = "egress-env";

/// So that a burst of changes is dealt with at once.
const PAUSE: Duration = Duration::from_millis(100);
const RETRY_TIME: Duration = Duration::from_secs(5);

enum Report {
    Policy(Key, Vec<Condition>),
    Credential(String, Vec<Condition>),
    Environment(String, Variables),
}

/// A condition's type, its reason while it does not hold, and why it does not.
type Finding = (&'static str, &'static str, Option<String>);

impl Controller {
    pub(super) async fn keep_reporting(&self) -> Result<()> {
        // What the controller makes goes when its role does, with the chart.
        let role = Api::<ClusterRole>::all(self.client.clone()).get(CONTROLLER).await?;
        let owner = role.owner_ref(&()).context("the controller's role has no UID")?;
        let mut changed = self.changed.subscribe();
        loop {
            let (reports, mut has_failed) = (due(&mut self.cluster.borrow_mut()), false);
            for report in reports {
                has_failed |= self.send(report, &owner).await.inspect_err(crate::warn).is_err();
            }
            tokio::select! {
                _ = changed.changed() => time::sleep(PAUSE).await,
                () = time::sleep(RETRY_TIME), if has_failed => {}
            }
            changed.mark_unchanged();
        }
    }

    async fn send(&self, report: Report, owner: &OwnerReference) -> Result<()> {
        let client = self.client.clone();
        let (api, name, conditions): (Api<DynamicObject>, _, _) = match report {
            Report::Policy((namespace, name), all) => {
                (Api::namespaced_with(client, &namespace, &resources::policies()), name, all)
            }
            Report::Credential(name, all) => {
                (Api::all_with(client, &resources::credentials()), name, all)
            }
            Report::Environment(namespace, variables) => {
                let metadata = json!({"name": ENVIRONMENT, "ownerReferences": [owner]});
                let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": variables});
                let (maps, how) = (
                    Api::<ConfigMap>::namespaced(client, &namespace),
                    PatchParams::apply(CONTROLLER).force(),
                );
                let applied = maps.patch(ENVIRONMENT, &how, &Patch::Apply(map)).await;
                return applied
                    .map(drop)
                    .with_context(|| format!("cannot write {ENVIRONMENT} in {namespace}"));
            }
        };
        let patch = Patch::Merge(json!({"status": {"conditions": conditions}}));
        let patched = api.patch_status(&name, &PatchParams::default(), &patch).await;
        patched.map(drop).with_context(|| format!("cannot write the status of {name}"))
    }
}

/// Returns what the cluster does not have yet.
fn due(cluster: &mut Cluster) -> Vec<Report> {
    let (mut reports, mut offers) = (Vec::new(), Vec::new());
    for ((_, name), credential) in &cluster.credentials {
        let fault = Offer::new(credential, cluster).map(|offer| offers.push(offer)).err();
        let findings = [("Ready", "Invalid", fault.map(|error| format!("{error:#}")))];
        reports.extend(news(credential, findings).map(|all| Report::Credential(name.clone(), all)));
    }
    for namespace in cluster.confining_namespaces() {
        let variables = terms::variables(&namespace, &offers, cluster);
        if cluster.environments.get(&(namespace.clone(), ENVIRONMENT.into())) != Some(&variables) {
            reports.push(Report::Environment(namespace, variables));
        }
    }
    for key in Vec::from_iter(cluster.policies.keys().cloned()) {
        let terms = cluster.terms(&key);
        let left_out = (!terms.left_out.is_empty()).then(|| terms.left_out.join("; "));
        let findings =
            [("Ready", "Invalid", terms.fault.clone()), ("ResolvedRefs", "LeftOut", left_out)];
        reports.extend(news(&cluster.policies[&key], findings).map(|all| Report::Policy(key, all)));
    }
    reports
}

/// Returns a resource's conditions, unless it has just those.
fn news(resource: &Custom, findings: impl IntoIterator<Item = Finding>) -> Option<Vec<Condition>> {
    let condition = |(kind, reason, fault): Finding| {
        let (status, reason) = if fault.is_some() { ("False", reason) } else { ("True", kind) };
        let earlier =
            resource.conditions.iter().find(|old| old.type_ == kind && old.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message: format!("{:.2000}", fault.unwrap_or_default()),
            observed_generation: resource.generation,
            last_transition_time: earlier.map_or_else(
                || Time(k8s_openapi::jiff::Timestamp::now()),
                |old| old.last_transition_time.clone(),
            ),
        }
    };
    Some(Vec::from_iter(findings.into_iter().map(condition)))
        .filter(|all| *all != resource.conditions)
}
