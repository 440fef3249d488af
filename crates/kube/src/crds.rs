//! The definitions of the custom resources, derived from their types and from the config's.

use crate::resources::{self, CredentialSpec, GROUP, PolicySpec, VERSION};
use anyhow::{Context, Result};
use kube::api::ApiResource;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Map, Value, json};

/// A field that the API server dropped could be a misspelt `deny`. So it keeps them all, and the controller reports it.
const KEEP_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";

/// Returns the text of `deploy/helm/egress/files/crds.yaml`.
pub fn render() -> Result<String> {
    let config = egress_config::schema().to_value();
    let config = &config["properties"];
    let mut policy = schema_of::<PolicySpec>();
    policy["properties"]["http"] = config["http"].clone();
    policy["properties"]["mcp"] = config["mcp"].clone();
    policy["properties"]["tcp"] = config["network"]["properties"]["tcp"].clone();
    let mut credential = schema_of::<CredentialSpec>();
    let shared = config["credentials"]["additionalProperties"]["properties"].as_object();
    for (key, schema) in shared.context("the config's schema has no credentials")? {
        if key != "source" {
            credential["properties"][key] = schema.clone();
        }
    }
    let all = [
        definition(&resources::policies(), "Namespaced", &policy),
        definition(&resources::credentials(), "Cluster", &credential),
    ];
    all.iter().map(|one| Ok(format!("---\n{}\n", serde_json::to_string_pretty(one)?))).collect()
}

fn schema_of<T: JsonSchema>() -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

fn definition(resource: &ApiResource, scope: &str, spec: &Value) -> Value {
    let column = |name, condition: &str, field: &str| {
        let path = format!(".status.conditions[?(@.type==\"{condition}\")].{field}");
        json!({"name": name, "type": "string", "jsonPath": path})
    };
    let mut columns =
        vec![column("Ready", "Ready", "status"), column("Problem", "Ready", "message")];
    columns.extend((scope == "Namespaced").then(|| column("Left out", "ResolvedRefs", "message")));
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{}.{GROUP}", resource.plural),
            // Removing a definition would remove its users' resources.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": {"kind": resource.kind, "plural": resource.plural},
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": {
                    "type": "object",
                    "properties": {"spec": structural(spec), "status": {"type": "object", KEEP_UNKNOWN: true}},
                }},
            }],
        },
    })
}

/// Keeps the part of a JSON Schema that Kubernetes takes. A value that has several forms is left open.
fn structural(schema: &Value) -> Value {
    let mut kept = Map::new();
    for key in ["description", "required", "minimum", "maximum"] {
        kept.extend(schema.get(key).map(|value| (key.to_owned(), value.clone())));
    }
    let kinds =
        schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let kinds =
        Vec::from_iter(kinds.iter().filter_map(Value::as_str).filter(|kind| *kind != "null"));
    let (key, value) = match (&kinds[..], &schema["properties"], &schema["additionalProperties"]) {
        (["array"], ..) => ("items", structural(&schema["items"])),
        (["object"], Value::Object(fields), _) => {
            kept.insert(KEEP_UNKNOWN.into(), true.into());
            (
                "properties",
                fields.iter().map(|(name, one)| (name.clone(), structural(one))).collect(),
            )
        }
        (["object"], _, each @ Value::Object(_)) => ("additionalProperties", structural(each)),
        ([kind], ..) if *kind != "object" => ("type", json!(kind)),
        _ => (KEEP_UNKNOWN, true.into()),
    };
    kept.insert(key.into(), value);
    if let [kind] = kinds[..] {
        kept.insert("type".into(), kind.into());
    }
    kept.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_chart_has_the_current_definitions() {
        assert!(
            super::render().unwrap() == include_str!("../../../deploy/helm/egress/files/crds.yaml"),
            "run `cargo run -p egress-kube crds > deploy/helm/egress/files/crds.yaml`"
        );
    }
}
