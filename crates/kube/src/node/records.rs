//! Follows the agent's records. Each goes to the standard output with its pod's names, and a denial becomes an Event.

use super::{STATE_DIRECTORY, api, events::Events, metrics::Metrics, sandboxes::Pods};
use crate::assignment::Pod;
use anyhow::{Result, ensure};
use egress_audit::{Kind, LogLine, Verdict};
use egress_policy::{Reason, verify_targets};
use egress_sys as sys;
use http::Method;
use http_body_util::BodyExt;
use serde_json::json;
use std::{
    fs,
    io::{self, Write},
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::{sync::watch, time};

/// The cluster learns a container's ID a moment after it has started. A record waits for its name until it is this old.
const NAMING_TIME: Duration = Duration::from_secs(5);
/// After a kill, the records of up to this long come again.
const SAVING_INTERVAL: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(250);

struct Follower {
    pods: watch::Receiver<Pods>,
    events: Events,
    metrics: Arc<Mutex<Metrics>>,
    cursor: String,
}

#[derive(serde::Deserialize)]
struct Place {
    cursor: String,
}

/// It has a thread of its own, so that a collector that stalls holds up no pod.
pub fn start(pods: watch::Receiver<Pods>, events: Events, metrics: Arc<Mutex<Metrics>>) {
    let follow = async move {
        let file = Path::new(STATE_DIRECTORY).join("cursor");
        let mut follower = Follower {
            pods,
            events,
            metrics,
            cursor: fs::read_to_string(&file).unwrap_or_default(),
        };
        loop {
            // The agent may be starting or stopping, and its log keeps what is missed.
            let _ = follower.follow(&file).await;
            time::sleep(PAUSE).await;
        }
    };
    std::thread::spawn(move || sys::runtime().map(|runtime| runtime.block_on(follow)));
}

impl Follower {
    async fn follow(&mut self, file: &Path) -> Result<()> {
        let after =
            if self.cursor.is_empty() { String::new() } else { format!("&after={}", self.cursor) };
        let mut api = api::Client::default();
        let response =
            api.send(Method::GET, &format!("/v1/records?follow=true{after}"), Vec::new()).await?;
        if response.status() == http::StatusCode::BAD_REQUEST {
            self.cursor.clear();
        }
        ensure!(response.status().is_success());
        let (mut body, mut unread, mut saved) =
            (response.into_body(), Vec::new(), self.cursor.clone());
        let mut saving = time::interval(SAVING_INTERVAL);
        loop {
            tokio::select! {
                frame = body.frame() => {
                    let Some(frame) = frame else { return Ok(()) };
                    unread.extend(frame?.into_data().unwrap_or_default());
                    let whole = unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
                    for line in String::from_utf8_lossy(unread.drain(..whole).as_slice()).lines() {
                        self.pass_on(line).await?;
                    }
                }
                _ = saving.tick() => {
                    sys::lock(&self.metrics).keep_only(self.pods.borrow().values());
                    if saved != self.cursor && fs::write(file, &self.cursor).is_ok() {
                        saved = self.cursor.clone();
                    }
                }
            }
        }
    }

    async fn pass_on(&mut self, line: &str) -> Result<()> {
        let Some(record) = LogLine::parse(line.as_bytes()) else { return Ok(()) };
        let is_named = |pods: &Pods| {
            record.container.is_empty()
                || pods
                    .get(&*record.sandbox)
                    .is_none_or(|pod| pod.containers.contains_key(&*record.container))
        };
        let age = jiff::Timestamp::now()
            .duration_since(record.time.parse().unwrap_or_default())
            .unsigned_abs();
        let _ = time::timeout(NAMING_TIME.saturating_sub(age), self.pods.wait_for(is_named)).await;
        let pod = self.pods.borrow().get(&*record.sandbox).cloned();
        let Some(pod) = pod else { return self.print(line) };
        let container = pod.containers.get(&*record.container).map_or("", String::as_str);
        // A pod's resolver tries each name in the cluster's domains first.
        if record.kind != Some(Kind::Agent) && record.reason != Reason::SearchDomain.code() {
            sys::lock(&self.metrics).count(&pod, container, &record);
        }
        if let Some(message) = denial(&record, container) {
            self.events.post(&pod, "EgressDenied", message);
        }
        self.print(&with_names(line, &record.container, &pod, container))
    }

    fn print(&mut self, line: &str) -> Result<()> {
        writeln!(io::stdout(), "{line}")?;
        self.cursor = serde_json::from_str::<Place>(line)?.cursor;
        Ok(())
    }
}

/// It edits the text, which keeps the agent's escapes. No value in it has a bare quote, so only a key can match.
fn with_names(line: &str, id: &str, pod: &Pod, container: &str) -> String {
    let mut names = format!(r#"{{"namespace":{},"pod":{},"#, json!(pod.namespace), json!(pod.name));
    if !container.is_empty() {
        names += &format!(r#""container":{},"#, json!(container));
    }
    let line = if id.is_empty() {
        line.into()
    } else {
        line.replacen(r#""container":"#, r#""container_id":"#, 1)
    };
    line.replacen('{', &names, 1)
}

/// Returns what an Event is to say of a record. A refused look-up of an address is followed by the refusal that matters.
fn denial(record: &LogLine, container: &str) -> Option<String> {
    let is_prelude = record.kind == Some(Kind::Dns)
        && [Reason::SearchDomain, Reason::HostNotListed, Reason::DeniedByRule]
            .iter()
            .any(|reason| reason.code() == record.reason);
    let is_probe = record.host.parse().is_ok_and(|host| verify_targets::is_target(&host));
    if record.verdict != Verdict::Deny || is_prelude || is_probe {
        return None;
    }
    let what =
        [&record.method, &record.protocol, &record.query].into_iter().find(|what| !what.is_empty());
    let what = format!("{:.16} {}", what.map_or("a request to", |what| what), record.host);
    let port = record.port.map(|port| format!(":{port}")).unwrap_or_default();
    let from =
        if container.is_empty() { String::new() } else { format!(" from container {container}") };
    Some(format!("refused {}{port}{from}: {}", what.trim_end().escape_default(), record.reason))
}
