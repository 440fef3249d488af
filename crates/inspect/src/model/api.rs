//! The APIs of `data/apis.toml`, and which endpoint a request is for.

use egress_policy::{Host, NamePattern, is_plain_name, near_miss, serde_as_text};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use std::{collections::BTreeMap, fmt, str::FromStr, sync::LazyLock};

/// Stands for the method of a handshake.
pub const WEBSOCKET: &str = "WEBSOCKET";

static APIS: LazyLock<BTreeMap<String, Api>> =
    LazyLock::new(|| toml::from_str(include_str!("../../data/apis.toml")).expect("the APIs parse"));

#[derive(Clone, Copy, PartialEq)]
pub struct ApiName(&'static str);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Api {
    hosts: Vec<NamePattern>,
    #[serde(default)]
    includes: Vec<String>,
    #[serde(default)]
    roots: Vec<String>,
    asks_for_usage: Option<String>,
    max_domains: Option<usize>,
    #[serde(default)]
    endpoints: Vec<Written>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    path: String,
    cost: Cost,
    #[serde(default)]
    output: Vec<String>,
    #[serde(default)]
    hides_usage: bool,
    #[serde(default)]
    browses: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cost {
    Generation,
    Embedding,
    Media,
    Free,
}

/// An endpoint of inference, as one request has named it.
pub struct Endpoint {
    pub cost: Cost,
    /// The model that the path names.
    pub(super) model: Option<String>,
    /// The fields that limit the output.
    pub(super) output: &'static [String],
    /// The field without which a stream reports no usage.
    pub(super) asks_for_usage: Option<&'static str>,
    /// It reads the web, with no tool.
    pub(super) browses: bool,
    /// The most that a tool's filter takes.
    pub(super) max_domains: usize,
}

/// Returns the APIs that a credential names, or else those of `host`.
pub fn spoken<'a>(
    named: Option<&'a [ApiName]>,
    host: &'a Host,
) -> impl Iterator<Item = &'static Api> + 'a {
    let is_spoken = move |(name, api): &(&String, &Api)| match (named, host) {
        (Some(named), _) => named.iter().any(|one| one.0 == *name),
        (None, Host::Name(host)) => api.hosts.iter().any(|one| one.matches(host.as_str())),
        (None, Host::Ip(_)) => false,
    };
    APIS.iter().filter(is_spoken).map(|(_, api)| api)
}

pub fn find(
    mut apis: impl Iterator<Item = &'static Api>,
    bases: &[String],
    method: &str,
    path: &str,
) -> Option<Endpoint> {
    let segments: Vec<_> = path.split('/').filter(|one| !one.is_empty()).collect();
    let starts = starts(bases, &segments);
    apis.find_map(|api| starts.iter().find_map(|rest| api.find(method, rest, str::eq)))
}

/// Whether a server that decodes paths, drops their parameters or ignores their case could take
/// this for an endpoint that uses tokens.
pub fn is_near(bases: &[String], method: &str, path: &str) -> bool {
    let once = percent_decode_str(path).decode_utf8_lossy();
    let decoded = percent_decode_str(&once).decode_utf8_lossy().to_ascii_lowercase();
    let segments = decoded.split(['/', '\\']).filter_map(|one| one.split(';').next());
    let segments: Vec<_> = segments.filter(|one| !matches!(*one, "" | ".")).collect();
    let is_costly = |rest: &&[&str]| {
        let method = method.to_ascii_uppercase();
        let found =
            APIS.values().find_map(|api| api.find(&method, rest, str::eq_ignore_ascii_case));
        found.is_some_and(|endpoint| endpoint.cost != Cost::Free)
    };
    let is_respelt = decoded != path;
    segments.contains(&"..")
        || (is_respelt || path.contains([';', '\\']) || path.contains("/."))
            && starts(bases, &segments).iter().any(is_costly)
}

/// Whether a segment of a path is an API's version, such as `v1` or `v1beta`.
pub fn is_version(segment: &str) -> bool {
    segment.strip_prefix('v').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()))
}

/// Returns what may be left of a path once a gateway's base and the API's version are taken off.
fn starts<'s>(bases: &[String], segments: &'s [&'s str]) -> Vec<&'s [&'s str]> {
    let beneath = |base: &String| {
        let base: Vec<_> = base.split('/').skip(1).collect();
        let (own, rest) = segments.split_at_checked(base.len())?;
        own.iter().zip(base).all(|(own, base)| own.eq_ignore_ascii_case(base)).then_some(rest)
    };
    let is_plain =
        |segment: &&str| !segment.contains(['%', ';', '\\']) && !segment.starts_with('.');
    let mut starts = Vec::new();
    for rest in bases.iter().filter_map(beneath).chain([segments]) {
        starts.push(rest);
        // Only the first counts, since a worker may have named something of the account's `v1`.
        let version = rest.iter().take_while(|one| is_plain(one)).position(|one| is_version(one));
        starts.extend(version.map(|version| &rest[version + 1..]));
    }
    starts
}

type Same = fn(&str, &str) -> bool;

impl Api {
    fn find(&'static self, method: &str, segments: &[&str], same: Same) -> Option<Endpoint> {
        let all = || [self].into_iter().chain(self.includes.iter().map(|name| &APIS[name]));
        let roots = all().flat_map(|api| &api.roots).map(String::as_str);
        roots.chain([""]).find_map(|root| {
            let (in_root, rest) = strip(root, segments, same)?;
            all().flat_map(|api| &api.endpoints).find_map(|written| {
                let path = written.path.strip_prefix(method)?.strip_prefix(' ')?;
                let (in_path, []) = strip(path, rest, same)? else { return None };
                Some(Endpoint {
                    cost: written.cost,
                    model: in_path.or(in_root.clone()),
                    output: &written.output,
                    browses: written.browses,
                    asks_for_usage: self.asks_for_usage.as_deref().filter(|_| written.hides_usage),
                    max_domains: self.max_domains.unwrap_or(100),
                })
            })
        })
    }
}

/// Returns the model that the start of `segments` names, and the rest, if that start fits `template`.
fn strip<'s>(
    template: &str,
    mut segments: &'s [&'s str],
    same: Same,
) -> Option<(Option<String>, &'s [&'s str])> {
    let mut model = None;
    for part in template.split_terminator('/') {
        let (first, rest) = segments.split_first()?;
        match part.strip_prefix("{model}") {
            _ if part == "{model...}" => {
                return Some((Some(model_name(&segments.join("/"))?), &[]));
            }
            Some(ending) => {
                let (name, own) = first.split_at_checked(first.len().checked_sub(ending.len())?)?;
                model = Some(model_name(name).filter(|_| same(own, ending))?);
            }
            None if same(first, part) => {}
            None => return None,
        }
        segments = rest;
    }
    Some((model, segments))
}

/// Bedrock's names hold colons and slashes, which clients escape.
fn model_name(written: &str) -> Option<String> {
    let name = percent_decode_str(written).decode_utf8().ok()?;
    (is_plain_name(&name) && !name.contains("..")).then(|| name.into())
}

impl FromStr for ApiName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = || APIS.keys().map(String::as_str);
        names().find(|name| *name == text).map(Self).ok_or_else(|| {
            let guess = near_miss(text, names()).map(|meant| format!("; did you mean {meant:?}?"));
            let known = Vec::from_iter(names()).join(", ");
            format!("an API is one of {known}{}", guess.unwrap_or_default())
        })
    }
}

impl fmt::Display for ApiName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }
}

serde_as_text!(ApiName);
