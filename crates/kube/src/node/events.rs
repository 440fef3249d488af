//! Posts warnings as Events on pods, so few that no pod can flood the API server.

use crate::assignment::{NODES, Pod};
use anyhow::Result;
use governor::{Quota, RateLimiter};
use k8s_openapi::api::core::v1::Event;
use kube::{Api, Client, api::PostParams};
use lru::LruCache;
use serde_json::json;
use std::{
    num::{NonZeroU32, NonZeroUsize},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};
use tokio::sync::mpsc;

/// A pod gets five at once, and then one a minute.
const FOR_EACH_POD: Quota =
    Quota::per_minute(NonZeroU32::MIN).allow_burst(NonZeroU32::new(5).unwrap());
/// The same warning is not posted again within this time.
const REPEAT_TIME: Duration = Duration::from_secs(600);
const MAX_REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// The node posts one after another, with this pause. What finds no room to wait is dropped.
const PAUSE: Duration = Duration::from_millis(200);
const MAX_WAITING: usize = 256;

#[derive(Clone)]
pub struct Events {
    sender: mpsc::Sender<(Pod, &'static str, String)>,
    limits: Arc<Mutex<Limits>>,
}

struct Limits {
    /// By UID.
    of_pods: LruCache<String, governor::DefaultDirectRateLimiter>,
    posted: LruCache<(String, String), Instant>,
}

impl Events {
    /// The future does the posting.
    pub fn start(client: Client, node: String) -> (Self, impl Future<Output = Result<()>>) {
        let (sender, mut waiting) = mpsc::channel::<(Pod, _, _)>(MAX_WAITING);
        let posting = async move {
            while let Some((pod, reason, message)) = waiting.recv().await {
                let now = jiff::Timestamp::now().to_string();
                let event: Event = serde_json::from_value(json!({
                    "metadata": {"generateName": format!("{:.200}-", pod.name)},
                    "involvedObject": {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid},
                    "type": "Warning",
                    "reason": reason,
                    "message": message,
                    "source": {"component": NODES, "host": node},
                    "count": 1,
                    "firstTimestamp": now,
                    "lastTimestamp": now,
                }))?;
                if let Err(error) = Api::namespaced(client.clone(), &pod.namespace)
                    .create(&PostParams::default(), &event)
                    .await
                {
                    egress_sys::warn(format_args!("cannot post an Event on {}: {error}", pod.name));
                }
                tokio::time::sleep(PAUSE).await;
            }
            Ok(())
        };
        let limits = Limits {
            of_pods: LruCache::sparse(MAX_REMEMBERED),
            posted: LruCache::sparse(MAX_REMEMBERED),
        };
        (Self { sender, limits: Arc::new(limits.into()) }, posting)
    }

    pub fn post(&self, pod: &Pod, reason: &'static str, message: String) {
        let (mut limits, message) = (egress_sys::lock(&self.limits), format!("{message:.500}"));
        let key = (pod.uid.clone(), message.clone());
        if limits.posted.get(&key).is_none_or(|at| at.elapsed() > REPEAT_TIME)
            && limits
                .of_pods
                .get_or_insert(pod.uid.clone(), || RateLimiter::direct(FOR_EACH_POD))
                .check()
                .is_ok()
            && self.sender.try_send((pod.clone(), reason, message)).is_ok()
        {
            limits.posted.put(key, Instant::now());
        }
    }
}
