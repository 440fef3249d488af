//! What `egress config schema` and `egress config show` print.

use crate::{
    Config, HostDns,
    file::{self, Listen, ProxyUrl, Resolver},
    job::WrittenTeardown,
    spanned::Spanned,
};
use anyhow::Result;
use egress_policy::{Rule, RuleEntry};
use schemars::{Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::Value;
use std::collections::BTreeMap;

pub fn schema() -> Schema {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    settings
        .with_transform(RecursiveTransform(remove_null))
        .into_generator()
        .into_root_schema_for::<file::Config>()
}

impl Config {
    /// Returns it as a file that leaves nothing to defaults, presets or providers. It holds no secret.
    pub fn describe(&self) -> Result<Value> {
        let resolvers = HostDns::read()?.unless(&self.resolvers).into_iter().map(Resolver);
        let (proxy, mut private) = (self.upstream.as_ref(), BTreeMap::<_, Vec<_>>::new());
        for entry in &self.ranges.private.entries {
            private.entry(entry.name.clone()).or_default().push(entry.range.into());
        }
        let written = file::Config {
            mode: self.rules.mode,
            single_use: self.single_use,
            teardown: WrittenTeardown {
                hook: self.hook.as_ref().map(|hook| hook.value.clone().into()),
            },
            publish: self.publish.as_ref().map(Into::into),
            http: file::Http {
                read: entries(&self.rules.read),
                write: entries(&self.rules.write),
                deny: entries(&self.rules.deny),
                quiet: entries(&self.rules.quiet),
                passthrough: entries(&self.rules.passthrough),
            },
            mcp: (self.rules.mcp.iter())
                .map(|rule| (rule.server.clone().into(), file::Mcp { tools: rule.tools.clone() }))
                .collect(),
            presets: self
                .presets
                .iter()
                .map(|(name, rules)| (name.clone().into(), entries(rules)))
                .collect(),
            network: file::Network {
                tcp: entries(&self.rules.tcp),
                private,
                deny_cidrs: self.ranges.added.iter().copied().map(Into::into).collect(),
                builtin_deny_cidrs: self.ranges.built_in,
            },
            dns: file::Dns { resolvers: Some(Vec::from_iter(resolvers).into()) },
            upstream: file::Upstream {
                ca_files: self.ca_files.iter().map(|file| file.value.clone().into()).collect(),
                proxy: proxy.map(|proxy| ProxyUrl(proxy.address.clone())),
                proxy_login: self.proxy_login().map(|login| login.value.clone().into()),
                proxy_target: proxy.map(|proxy| proxy.target).unwrap_or_default(),
            },
            proxy: file::Proxy { listen: self.listen.map(|address| Listen(address).into()) },
            metrics: file::Metrics { listen: self.metrics.map(Listen) },
            audit: self.rotation,
            limits: self.limits,
            run: self.run.clone(),
            credentials: self
                .credentials
                .iter()
                .map(|one| (one.value.name.clone().into(), (&one.value).into()))
                .chain(
                    self.subscriptions
                        .iter()
                        .map(|(name, limits)| (name.clone().into(), limits.clone())),
                )
                .collect(),
        };
        Ok(serde_json::to_value(written)?)
    }
}

fn entries(rules: &[Rule]) -> Vec<Spanned<RuleEntry>> {
    rules.iter().map(|rule| RuleEntry::Rule(rule.clone()).into()).collect()
}

/// TOML has no null, so a key that is optional can only be left out.
fn remove_null(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get_mut("type") {
        types.retain(|kind| kind != "null");
    }
    if let Some(Value::Array(values)) = schema.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
    if let Some(Value::Array(choices)) = schema.get_mut("anyOf") {
        choices.retain(|choice| choice["type"] != "null");
    }
}
