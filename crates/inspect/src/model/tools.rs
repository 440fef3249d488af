//! The tools of `data/tools.toml`, and what becomes of one that reaches the internet.

use crate::json::fold;
use egress_policy::{Domains, HostName, List, NamePattern, Policy};
use foldhash::HashSet;
use serde::Deserialize;
use serde_json::Value;
use std::sync::LazyLock;

/// No provider takes a filter with more entries.
const MAX_FILTER: usize = 200;

static TOOLS: LazyLock<Table> = LazyLock::new(|| {
    let mut table: Table =
        toml::from_str(include_str!("../../data/tools.toml")).expect("the tools parse");
    for pattern in table.tool.iter_mut().flat_map(|spec| &mut spec.types) {
        *pattern = folded(pattern);
    }
    let exact = |spec: &Spec| {
        Vec::from_iter(
            spec.types.iter().map(NamePattern::to_string).filter(|kind| !kind.contains('*')),
        )
    };
    table.harmless = table.tool.iter().take(1).flat_map(exact).collect();
    table.reading =
        table.tool.iter().filter(|spec| spec.reach == Reach::Read).flat_map(exact).collect();
    table
});

#[derive(Deserialize)]
struct Table {
    tool: Vec<Spec>,
    /// The types that most requests have by the dozen.
    #[serde(skip)]
    harmless: HashSet<String>,
    #[serde(skip)]
    reading: HashSet<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub name: String,
    pub reach: Reach,
    types: Vec<NamePattern>,
    #[serde(default)]
    when: Vec<String>,
    allow: Option<String>,
    block: Option<String>,
    optional: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reach {
    None,
    Read,
    Write,
    Connector,
}

pub enum Fate {
    Keep,
    /// It passes in this form.
    Narrow(Value),
    Remove,
}

/// Whether a tool of this type brings nothing from the provider's side, whatever else it says.
pub fn is_harmless(kind: &str) -> bool {
    TOOLS.harmless.contains(kind)
        || specs(kind).next().is_some_and(|spec| std::ptr::eq(spec, &TOOLS.tool[0]))
}

pub fn reads_the_web(folded_key: &str) -> bool {
    TOOLS.reading.contains(folded_key)
}

pub fn spec(kind: &str, tool: &Value) -> Option<&'static Spec> {
    let holds = |when: &String| match when.split_once('=') {
        Some((path, value)) => get(tool, path).is_some_and(|found| found == value),
        None => get(tool, when).is_some(),
    };
    specs(kind).find(|spec| spec.when.iter().all(holds))
}

/// Whether `provider_tools` has one of a tool's names.
pub fn is_named(provider_tools: &[NamePattern], names: &[&str]) -> bool {
    provider_tools.iter().map(folded).any(|one| names.iter().any(|name| one.matches(&fold(name))))
}

fn specs(kind: &str) -> impl Iterator<Item = &'static Spec> + use<> {
    let kind = fold(kind);
    TOOLS.tool.iter().filter(move |spec| spec.types.iter().any(|one| one.matches(&kind)))
}

fn folded(pattern: &NamePattern) -> NamePattern {
    NamePattern::new(&fold(&pattern.to_string()))
}

/// Whether a tool with this reach and no filter may pass.
pub fn may_pass_unfiltered(reach: Reach, is_named: bool, policy: &Policy) -> bool {
    match reach {
        Reach::None => true,
        Reach::Connector => is_named,
        Reach::Read => is_open(reach, is_named, policy) && policy.domains(List::Read).denies_none(),
        Reach::Write => is_named && policy.domains(List::Write).denies_none(),
    }
}

/// Whether it may reach every host that no `deny` rule covers.
fn is_open(reach: Reach, is_named: bool, policy: &Policy) -> bool {
    is_named || reach == Reach::Read && policy.domains(List::Read).allows_any()
}

impl Spec {
    pub fn fate(&self, tool: &Value, is_named: bool, policy: &Policy, max_domains: usize) -> Fate {
        if may_pass_unfiltered(self.reach, is_named, policy) {
            return Fate::Keep;
        }
        let domains =
            policy.domains(if self.reach == Reach::Read { List::Read } else { List::Write });
        let is_open = is_open(self.reach, is_named, policy);
        let asked = self.allow.as_deref().and_then(|allow| get(tool, allow)?.as_array());
        let asked = asked.filter(|asked| !asked.is_empty());
        let blocked = self.block.as_deref().and_then(|block| get(tool, block)?.as_array());
        let blocked = blocked.map(Vec::as_slice).unwrap_or_default();
        // A tool that is given by its name alone has no room for a filter.
        if !tool.is_object() || blocked.len().max(asked.map_or(0, Vec::len)) > MAX_FILTER {
            return Fate::Remove;
        }
        let mut narrowed = tool.clone();
        if let (true, None, Some(block), Some(denied)) =
            (is_open, asked, &self.block, domains.denied())
            && denied.len() + blocked.len() <= max_domains
        {
            let added = denied.iter().map(|name| Value::from(name.as_str()));
            let all = blocked.iter().cloned().chain(added.filter(|name| !blocked.contains(name)));
            put(&mut narrowed, block, Some(all.collect()));
            put(&mut narrowed, self.allow.as_deref().unwrap_or_default(), None);
            return Fate::Narrow(narrowed);
        }
        let mut allowed = match asked {
            Some(asked) => within(asked, domains, is_open),
            // Hosted code has a network only where it asks for one.
            None if self.reach == Reach::Write || self.allow.is_none() => Vec::new(),
            None => domains.allowed().take(MAX_FILTER).map(|name| name.as_str().into()).collect(),
        };
        allowed.truncate(MAX_FILTER);
        allowed.retain(|entry| !blocked.iter().any(|other| overlap(entry, other)));
        allowed.truncate(max_domains);
        match (&self.allow, &self.optional) {
            (Some(allow), _) if !allowed.is_empty() => {
                put(&mut narrowed, allow, Some(allowed.into()));
                // A tool takes only one of its two filters.
                put(&mut narrowed, self.block.as_deref().unwrap_or_default(), None);
            }
            (_, Some(optional)) => put(&mut narrowed, optional, None),
            _ => return Fate::Remove,
        }
        if narrowed == *tool { Fate::Keep } else { Fate::Narrow(narrowed) }
    }
}

/// Returns what the sandbox may reach of the domains that the tool's own filter has.
fn within(asked: &[Value], domains: &Domains, is_open: bool) -> Vec<Value> {
    let mut kept = Vec::new();
    for (entry, name) in asked.iter().filter_map(|entry| Some((entry, domain(entry)?))) {
        if domains.covers(&name) || is_open && !domains.touches_denied(&name) {
            kept.push(entry.clone());
        } else if entry.as_str().is_some_and(|text| !text.contains('/')) {
            let beneath = domains.allowed().filter(|own| own.is_under(name.as_str()));
            kept.extend(beneath.take(MAX_FILTER).map(|own| own.as_str().into()));
        }
    }
    kept
}

/// An entry of a filter is a domain, perhaps with a path.
fn domain(entry: &Value) -> Option<HostName> {
    entry.as_str()?.split('/').next()?.parse().ok()
}

fn overlap(one: &Value, other: &Value) -> bool {
    domain(one).zip(domain(other)).is_some_and(|(one, other)| {
        one == other || one.is_under(other.as_str()) || other.is_under(one.as_str())
    })
}

/// Follows a path of keys, however they are spelt. A null is as good as nothing.
pub fn get<'v>(value: &'v Value, path: &str) -> Option<&'v Value> {
    let found = path.split('.').try_fold(value, |value, key| {
        let key = fold(key);
        value.as_object()?.iter().find(|(own, _)| fold(own) == key).map(|(_, value)| value)
    });
    found.filter(|value| !value.is_null())
}

/// Sets or removes the field at `path`, in place of any other spelling of it.
pub fn put(value: &mut Value, path: &str, new: Option<Value>) {
    let (key, rest) = path.split_once('.').map_or((path, None), |(key, rest)| (key, Some(rest)));
    if !value.is_object() && new.is_some() {
        *value = Value::Object(Default::default());
    }
    let Some(object) = value.as_object_mut() else { return };
    let spelt = object.keys().find(|own| fold(own) == fold(key)).cloned();
    let old = spelt.and_then(|own| object.remove(&own));
    let new = match rest {
        Some(_) if old.is_none() && new.is_none() => None,
        Some(rest) => {
            let mut inner = old.unwrap_or_default();
            put(&mut inner, rest, new);
            Some(inner)
        }
        None => new,
    };
    object.extend(new.map(|new| (key.to_owned(), new)));
}
