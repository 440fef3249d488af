//! The two locks that keep a Kubernetes pod shut until an agent has captured it. Neither needs the agent.

use crate::pki::{Roots, trust};
use anyhow::{Context, Result};
use egress_config::SystemRoots;
use egress_ipc::cni::{ANNOTATIONS, CONFINED, PODS_DIRECTORY, VERSIONS};
use egress_kernel::{NetNs, Uplink, capture};
use serde_json::{Value, json};
use std::{env, io, path::Path};

/// The first of the codes that the specification leaves to plugins.
const CNI_FAILURE: u32 = 100;

/// Plays a chained CNI plugin, which shuts the veth of a pod that is to be confined.
pub fn plugin() -> Result<()> {
    let config: Value =
        serde_json::from_reader(io::stdin()).context("cannot read the CNI config")?;
    let version = &config["cniVersion"];
    match env::var("CNI_COMMAND").as_deref() {
        Ok("VERSION") => {
            println!("{}", json!({"cniVersion": version, "supportedVersions": VERSIONS}))
        }
        Ok("ADD") => {
            hold_if_confined(&config).inspect_err(|error| {
                let message = format!("egress cannot confine this pod: {error:#}");
                println!("{}", json!({"cniVersion": version, "code": CNI_FAILURE, "msg": message}));
            })?;
            println!("{}", config["prevResult"]);
        }
        // The programs go with the veth.
        _ => {}
    }
    Ok(())
}

/// Ends the wait of a pod's first container, by writing the files that make the others trust `ca`.
pub fn open_gate(ca: &str) -> Result<()> {
    let added = env::var("EGRESS_UPSTREAM_CA").into_iter();
    let files = [SystemRoots::read()?.pem].into_iter().chain(added).collect();
    trust::publish(&Roots { system_path: None, files }, &[ca])
}

fn hold_if_confined(config: &Value) -> Result<()> {
    let arguments = env::var("CNI_ARGS").unwrap_or_default();
    let uid = arguments.split(';').find_map(|pair| pair.strip_prefix("K8S_POD_UID="));
    // A pod that was labelled later has no annotation.
    let is_known = uid.is_some_and(|uid| Path::new(PODS_DIRECTORY).join(uid).is_file());
    if !is_known && config["runtimeConfig"][ANNOTATIONS][CONFINED].is_null() {
        return Ok(());
    }
    let network = NetNs::open(env::var_os("CNI_NETNS").context("CNI_NETNS is not set")?)?;
    capture::hold(&Uplink::of(&network)?.host_end)
}
