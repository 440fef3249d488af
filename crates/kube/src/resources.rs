//! The custom resources. The comments on these types are the descriptions in their schemas.
//!
//! What they have in common with the config stays untyped here, and is read by the config's own parser.

use egress_policy::{HostName, Mode, Repository, VariableName};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::api::{ApiResource, GroupVersionKind};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use std::num::NonZeroU16;

pub const GROUP: &str = "egress.internal";
pub const VERSION: &str = "v1alpha1";
/// On a namespace or a pod, it names the policy.
pub const LABEL: &str = "egress.internal/policy";

type Table = Map<String, Value>;

/// What the pods that name this policy may reach.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PolicySpec {
    /// What becomes of a request that only lacks a rule.
    pub mode: Option<Mode>,
    pub http: Table,
    pub tcp: Vec<Value>,
    pub mcp: Table,
    /// The Services that it reaches by TCP, without the proxy. This is a write grant.
    pub services: Vec<ListedService>,
    /// Where others may connect to it.
    pub ingress: Ingress,
    /// The names of the EgressCredentials that it may use.
    pub credentials: Vec<String>,
    /// OWNER/NAME, the only repository that a GitHub token goes to.
    pub repo: Option<Repository>,
    /// The most tokens that models may read and write for each pod.
    pub max_tokens: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListedService {
    pub name: HostName,
    /// By default it is the policy's.
    pub namespace: Option<HostName>,
    /// By default they are all of its TCP ports.
    pub ports: Option<Vec<NonZeroU16>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ingress {
    /// The pod's own TCP ports.
    pub ports: Vec<NonZeroU16>,
}

/// A key that pods use and never see. It also takes the keys of a credential in the config, but for `source`.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CredentialSpec {
    /// The variable that holds its placeholder. For a known provider, this also gives its hosts.
    pub env: VariableName,
    /// A Secret in the namespace that egress is installed in.
    pub secret_ref: SecretRef,
    /// The namespaces whose policies may name it. An empty selector matches all.
    #[schemars(with = "Table")]
    pub namespace_selector: LabelSelector,
    #[serde(flatten)]
    pub others: Table,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    pub name: String,
    pub key: String,
}

pub fn policies() -> ApiResource {
    resource("EgressPolicy", "egresspolicies")
}

pub fn credentials() -> ApiResource {
    resource("EgressCredential", "egresscredentials")
}

fn resource(kind: &str, plural: &str) -> ApiResource {
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(GROUP, VERSION, kind), plural)
}
