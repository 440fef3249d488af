//! Turns a worker's request into the one that the daemon gets, or refuses it. No I/O: what it has to
//! know of the daemon or of a path, it asks for, and it is then called again with the answer.

use super::{
    facts::{Facts, Judged, Question, Stop, checked_name, is_name, refuse},
    networks,
    routes::{Body, Role, Route},
    shape::{Strict, is_default},
};
use egress_ipc::docker::{LABEL, Shared, with_variables};
use http::{Method, Uri};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

/// Before this version, starting a container could change its settings.
const OLDEST_MINOR_VERSION: u32 = 24;
const LIST_PARAMETERS: [&str; 7] =
    ["changes", "extrahosts", "names", "platform", "platforms", "t", "type"];
/// With these, the daemon would fetch or run something by itself, as root.
const OWN_DAEMON_PARAMETERS: [&str; 4] = ["outputs", "ps_args", "remote", "session"];

/// A request whose endpoint is allowed.
pub struct Call {
    pub route: &'static Route,
    version: String,
    subject: Option<(&'static str, String)>,
    parameters: Vec<(String, String)>,
}

pub struct Approved {
    pub target: String,
    pub json: Option<Value>,
}

impl Call {
    pub fn parse(method: &Method, uri: &Uri) -> Judged<Self> {
        let path = percent_decode_str(uri.path()).decode_utf8_lossy();
        let versioned =
            path.strip_prefix("/v1.").and_then(|rest| Some(rest.split_at(rest.find('/')?)));
        let (version, path) = match versioned.map(|(minor, path)| (minor.parse::<u32>(), path)) {
            Some((Ok(minor @ OLDEST_MINOR_VERSION..), path)) => (format!("/v1.{minor}"), path),
            Some(_) => {
                return refuse(format!("it must be 1.{OLDEST_MINOR_VERSION} or later"))
                    .map_err(|stop| stop.within("version"));
            }
            None => (String::new(), &*path),
        };
        let Some((route, subject)) = Route::find(method, path) else {
            return refuse(format!("{method} {} is not allowed in a sandbox", uri.path()))
                .map_err(|stop| stop.within("endpoint"));
        };
        let mut parameters: Vec<(String, String)> = Vec::new();
        for (name, value) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
            let is_repeated = || {
                !LIST_PARAMETERS.contains(&&*name)
                    && parameters.iter().any(|(other, _)| *other == name)
            };
            let checked = match route.parameters.split_whitespace().any(|known| known == name) {
                true if is_repeated() => refuse("it is given twice"),
                true => Ok(()),
                false
                    if matches!(&*value, "" | "0" | "false" | "null" | "[]" | "{}" | "default") =>
                {
                    continue;
                }
                // Clients for Node send each option both here and in the body.
                false if matches!(route.body, Body::Json(shape) if shape.has_field(&name)) => {
                    continue;
                }
                false => refuse("it is not allowed in a sandbox"),
            };
            checked.map_err(|stop| stop.within(&name))?;
            parameters.push((name.into(), value.into()));
        }
        Ok(Self {
            route,
            version,
            subject: subject.map(|(kind, name)| (kind, name.into())),
            parameters,
        })
    }

    /// `bytes` is the whole body, unless that is an archive.
    pub fn read_body(&self, bytes: &[u8]) -> Judged<Value> {
        let parsed = match bytes.trim_ascii() {
            [] => Ok(Value::Null),
            text => serde_json::from_slice(text)
                .map(|Strict(value)| value)
                .or_else(|error| refuse(error.to_string())),
        };
        let is_echo = |(name, value): (&String, &Value)| {
            is_default(value) || self.parameters.iter().any(|(known, _)| known == name)
        };
        let checked = parsed.and_then(|value| match self.route.body {
            Body::None
                if !value
                    .as_object()
                    .map_or(is_default(&value), |fields| fields.iter().all(is_echo)) =>
            {
                refuse("this endpoint takes none")
            }
            _ => Ok(value),
        });
        checked.map_err(|stop| stop.within("body"))
    }

    pub fn judge(&self, body: &Value, facts: &Facts) -> Judged<Approved> {
        let (shared, role) = (facts.scope.shared(), self.route.role);
        let is_buildkit =
            role == Role::Build && self.parameter("version").is_some_and(|version| version != "1");
        if shared.is_some() && (is_buildkit || matches!(role, Role::BuildKit | Role::OwnDaemonOnly))
        {
            let why =
                "it cannot be checked on a daemon that others use; to build, set DOCKER_BUILDKIT=0";
            return refuse(why)
                .map_err(|stop| stop.within(if is_buildkit { "version" } else { "endpoint" }));
        }
        let mut json = match self.route.body {
            Body::Json(shape) if !body.is_null() => Some(shape.sift(body, facts)?),
            Body::Json(_) => Some(json!({})),
            _ => None,
        };
        if let Some((shared, json)) = shared.zip(json.as_mut()) {
            mark(json, role, shared, facts)?;
        }
        Ok(Approved {
            target: format!("{}{}{}", self.version, self.path(facts)?, self.query(facts)?),
            json,
        })
    }

    fn parameter(&self, wanted: &str) -> Option<&str> {
        let found =
            self.parameters.iter().find(|(name, value)| name == wanted && !value.is_empty());
        found.map(|(_, value)| value.as_str())
    }

    fn path(&self, facts: &Facts) -> Judged<String> {
        let (_, pattern) = self.route.pattern.split_once(' ').unwrap_or_default();
        let Some((kind, name)) = &self.subject else { return Ok(pattern.into()) };
        let is_shared = facts.scope.shared().is_some();
        let (network, volume) = (
            Question::Network(name.clone()),
            Question::Volume { name: name.clone(), is_needed: false },
        );
        let checked = || match *kind {
            // Clients try a name as each kind of object, and go on to the next only after a 404.
            "container" if !is_name(name.trim_start_matches('/')) => {
                Err(Question::Container(name.clone()).missing())
            }
            "network" | "any network" | "own network" if !is_name(name) => Err(network.missing()),
            "volume" if !is_name(name) => Err(volume.missing()),
            "plugin" => Err(Stop::Missing(format!("plugin {name:?} not found"))),
            "container" => networks::container(facts, name),
            "network" => networks::network(facts, name),
            "own network" if is_shared => {
                Ok(facts.own(network, "/Labels")?["Id"].as_str().unwrap_or_default().into())
            }
            "volume" if is_shared => facts.own(volume, "/Labels").map(|_| name.clone()),
            "image" => name
                .split(['/', ':', '@'])
                .try_for_each(|part| checked_name(part.trim_start_matches('_')).map(drop))
                .map(|()| name.clone()),
            _ => checked_name(name).map(String::from),
        };
        Ok(pattern.replace(&format!("{{{kind}}}"), &checked().map_err(|stop| stop.within(kind))?))
    }

    fn query(&self, facts: &Facts) -> Judged<String> {
        let (shared, role, mut parameters) =
            (facts.scope.shared(), self.route.role, self.parameters.clone());
        // These count even when they are left out.
        let implied = [(Role::Build, "networkmode"), (Role::Filtered, "filters")];
        for (_, name) in implied.into_iter().filter(|(own, _)| shared.is_some() && *own == role) {
            if parameters.iter().all(|(other, _)| other != name) {
                parameters.push((name.into(), String::new()));
            }
        }
        // With its container gone, nothing would show whose an anonymous volume is.
        if shared.is_some() && role == Role::RemoveContainer {
            parameters.retain(|(name, _)| name != "v");
            parameters.push(("v".into(), "1".into()));
        }
        let mut query = form_urlencoded::Serializer::for_suffix(String::from("?"), 1);
        for (name, value) in parameters {
            let checked = match (name.as_str(), shared) {
                ("container", _) => networks::container(facts, &value),
                ("networkmode", _) => networks::network_mode(facts, &value),
                ("filters", Some(shared)) if role == Role::Filtered => with_label(&value, shared),
                (name, Some(_))
                    if OWN_DAEMON_PARAMETERS.contains(&name) && !matches!(&*value, "" | "null") =>
                {
                    refuse("it is not allowed on a daemon that others use")
                }
                _ => Ok(value),
            };
            query.append_pair(&name, &checked.map_err(|stop| stop.within(&name))?);
        }
        Ok(query.finish().trim_end_matches('?').into())
    }
}

/// Labels what is made on a shared daemon, and gives a container what a run's `runc` wrapper would.
fn mark(body: &mut Value, role: Role, shared: &Shared, facts: &Facts) -> Judged<()> {
    if !matches!(role, Role::Labelled | Role::CreateContainer) {
        return Ok(());
    }
    let mut labels = body["Labels"].as_object().cloned().unwrap_or_default();
    labels.insert(LABEL.into(), shared.sandbox.as_str().into());
    body["Labels"] = labels.into();
    if role == Role::CreateContainer {
        if body["HostConfig"]["NetworkMode"].is_null() {
            networks::network_mode(facts, "")
                .map_err(|stop| stop.within("HostConfig.NetworkMode"))?;
        }
        // The daemon's default may be a remote driver, which the options could steer.
        let driver = &mut body["HostConfig"]["LogConfig"]["Type"];
        if is_default(driver) {
            *driver = "json-file".into();
        }
        body["Env"] = with_variables(&body["Env"], &shared.variables);
        let mut binds = body["HostConfig"]["Binds"].as_array().cloned().unwrap_or_default();
        binds.push(format!("{0}:{0}:ro", shared.trust.display()).into());
        body["HostConfig"]["Binds"] = binds.into();
    }
    Ok(())
}

/// The daemon takes each filter's values as a list or as a set, and wants all of the labels to match.
fn with_label(filters: &str, shared: &Shared) -> Judged<String> {
    let parsed = if filters.is_empty() {
        Ok(Default::default())
    } else {
        serde_json::from_str::<BTreeMap<String, Value>>(filters)
    };
    let as_set = |values: Value| match values {
        Value::Object(set) => set,
        list => list
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|value| Some((value.as_str()?.into(), true.into())))
            .collect(),
    };
    let parsed = parsed.or_else(|error| refuse(error.to_string()))?;
    let mut sets: BTreeMap<_, Map<_, _>> =
        parsed.into_iter().map(|(name, values)| (name, as_set(values))).collect();
    sets.entry("label".into())
        .or_default()
        .insert(format!("{LABEL}={}", shared.sandbox), true.into());
    Ok(json!(sets).to_string())
}

#[cfg(test)]
mod tests;
