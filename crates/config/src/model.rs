//! The keys of a credential that take either a word or a list.

use egress_inspect::model::{ApiName, Endpoints};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_untagged::UntaggedEnumVisitor;
use std::borrow::Cow;

const INFERENCE: &str = "inference";
const ALL: &str = "all";

#[derive(Clone, Serialize)]
pub struct WrittenApis(pub Vec<ApiName>);

#[derive(Clone)]
pub struct WrittenEndpoints(pub Endpoints);

impl<'de> Deserialize<'de> for WrittenApis {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("the name of an API, or a list of them")
            .string(|name| Ok(vec![name.parse().map_err(Error::custom)?]))
            .seq(|names| names.deserialize())
            .deserialize(deserializer)
            .map(Self)
    }
}

impl<'de> Deserialize<'de> for WrittenEndpoints {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = r#""inference", "all", or a list of rules like ["POST */v1/files"]"#;
        UntaggedEnumVisitor::new()
            .expecting(EXPECTED)
            .string(|word| match word {
                INFERENCE => Ok(Endpoints::Inference(Vec::new())),
                ALL => Ok(Endpoints::All),
                _ => Err(Error::custom(format_args!("expected {EXPECTED}"))),
            })
            .seq(|rules| rules.deserialize().map(Endpoints::Inference))
            .deserialize(deserializer)
            .map(Self)
    }
}

impl Serialize for WrittenEndpoints {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Endpoints::All => ALL.serialize(serializer),
            Endpoints::Inference(rules) if rules.is_empty() => INFERENCE.serialize(serializer),
            Endpoints::Inference(rules) => rules.serialize(serializer),
        }
    }
}

impl JsonSchema for WrittenApis {
    fn schema_name() -> Cow<'static, str> {
        "Apis".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["string", "array"], "items": {"type": "string"}})
    }
}

impl JsonSchema for WrittenEndpoints {
    fn schema_name() -> Cow<'static, str> {
        "Endpoints".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"enum": [INFERENCE, ALL]}, {"type": "array", "items": {"type": "string"}}]})
    }
}
