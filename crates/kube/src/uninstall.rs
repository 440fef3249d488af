//! The chart's last step. Stopping a node's pod leaves its sandboxes sealed, so each is first made to clean up.

use crate::assignment::NODES;
use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
    runtime::wait::await_condition,
};
use serde_json::json;
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(240);

pub async fn run() -> Result<()> {
    let sets = Api::<DaemonSet>::default_namespaced(Client::try_default().await?);
    let patch = json!({"spec": {
        "updateStrategy": {"rollingUpdate": {"maxUnavailable": "100%"}},
        "template": {"spec": {"containers": [{"name": "egress", "args": ["clean"]}]}},
    }});
    let generation = sets
        .patch(NODES, &PatchParams::default(), &Patch::Strategic(patch))
        .await?
        .metadata
        .generation;
    let is_clean = |set: Option<&DaemonSet>| {
        set.and_then(|set| set.status.as_ref()).is_some_and(|status| {
            let counts = [status.updated_number_scheduled, status.number_available];
            status.observed_generation >= generation
                && counts.map(Option::unwrap_or_default) == [status.desired_number_scheduled; 2]
        })
    };
    let waited = tokio::time::timeout(PATIENCE, await_condition(sets, NODES, is_clean)).await;
    waited.context("some nodes are not clean, and the others have released their pods; mend or delete them, or leave them as they are with `helm uninstall --no-hooks`")??;
    Ok(())
}
