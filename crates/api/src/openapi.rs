//! The API's description in OpenAPI 3.1.

use crate::{
    ApiError,
    routes::{self, JSON, Route},
};
use schemars::{SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

pub fn openapi() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let (mut generator, mut paths) = (settings.into_generator(), json!({}));
    for route in routes::all() {
        paths[route.path][route.method.to_ascii_lowercase()] = describe(&route, &mut generator);
    }
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "egress",
            "version": "1",
            "description": format!("The agent serves this over HTTP/1.1 on the unix socket {}.", routes::SOCKET),
        },
        "paths": paths,
        "components": {"schemas": generator.take_definitions(true)},
    })
}

fn describe(route: &Route, generator: &mut SchemaGenerator) -> Value {
    let in_path = route.path.split('/').filter_map(routes::parameter);
    let mut parameters = Vec::from_iter(in_path.map(
        |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}}),
    ));
    let query = route.query.map(|describe| describe(generator).to_value()).unwrap_or_default();
    for (name, schema) in query["properties"].as_object().into_iter().flatten() {
        parameters.push(json!({"name": name, "in": "query", "description": schema["description"], "schema": schema}));
    }
    let error = json!({"type": "object", "required": ["error"], "properties": {"error": generator.subschema_for::<ApiError>()}});
    let mut operation = json!({
        "operationId": route.id,
        "summary": route.summary,
        "parameters": parameters,
        "responses": {"default": {"description": "It failed.", "content": {JSON: {"schema": error}}}},
    });
    match route.reply {
        Some((media_type, describe)) => {
            operation["responses"]["200"] = json!({"description": "It worked.", "content": {media_type: {"schema": describe(generator)}}});
        }
        None => operation["responses"]["204"] = json!({"description": "It worked."}),
    }
    if let Some(describe) = route.body {
        operation["requestBody"] = json!({"content": {JSON: {"schema": describe(generator)}}});
    }
    operation
}
