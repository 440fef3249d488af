//! Which networks a container may join, and which containers it may share with.

use super::{
    facts::{Facts, Judged, Question, Stop, checked_name, refuse},
    schema,
    shape::is_default,
};
use egress_ipc::docker::bridge_of;
use serde_json::Value;

const BRIDGE_OPTIONS: [&str; 4] = [
    "com.docker.network.bridge.enable_icc",
    "com.docker.network.bridge.enable_ip_masquerade",
    "com.docker.network.bridge.host_binding_ipv4",
    "com.docker.network.driver.mtu",
];
/// Testcontainers for Node names its networks with this many random digits.
const SHORT_ID_DIGITS: usize = 12;
/// Both are about the container's own end of its link.
const ENDPOINT_OPTIONS: [&str; 2] =
    ["com.docker.network.endpoint.ifname", "com.docker.network.endpoint.sysctls"];

/// On a shared daemon it gives the whole ID, so that the name cannot come to mean another.
pub fn container(facts: &Facts, name: &str) -> Judged<String> {
    let name = checked_name(name.trim_start_matches('/'))?;
    match facts.scope.shared() {
        None => Ok(name.into()),
        Some(_) => Ok(facts.own(Question::Container(name.into()), "/Config/Labels")?["Id"]
            .as_str()
            .unwrap_or_default()
            .into()),
    }
}

/// `CONTAINER[:MORE]`.
pub fn link(facts: &Facts, text: &str) -> Judged<String> {
    match text.split_once(':') {
        Some((name, more)) => Ok(format!("{}:{more}", container(facts, name)?)),
        None => container(facts, text),
    }
}

pub fn ipc_mode(facts: &Facts, mode: &str) -> Judged<String> {
    if matches!(mode, "none" | "private" | "shareable") {
        Ok(mode.into())
    } else {
        pid_mode(facts, mode)
    }
}

pub fn pid_mode(facts: &Facts, mode: &str) -> Judged<String> {
    match mode.strip_prefix("container:") {
        Some(name) => Ok(format!("container:{}", container(facts, name)?)),
        None if mode.is_empty() => Ok(mode.into()),
        None => refuse("a container shares no namespace with the host"),
    }
}

pub fn network_mode(facts: &Facts, mode: &str) -> Judged<String> {
    match mode {
        _ if mode.starts_with("container:") => pid_mode(facts, mode),
        "" | "default" => network(facts, "bridge").map(|_| mode.into()),
        _ => network(facts, mode),
    }
}

pub fn network_id(facts: &Facts, id: &str) -> Judged<String> {
    if id.is_empty() { Ok(id.into()) } else { network(facts, id) }
}

/// It goes by what the daemon says that the network is, since the host's has an ID too.
pub fn network(facts: &Facts, name: &str) -> Judged<String> {
    let bridges = facts.scope.shared().and_then(|shared| shared.bridges.as_ref());
    if name == "none" || name == "bridge" && bridges.is_none() {
        return Ok(name.into());
    }
    let found = facts.existing(Question::Network(checked_name(name)?.into()))?;
    if found["Driver"] != "bridge" {
        return refuse("a container joins only bridge networks, and never the host's");
    }
    let bridge = bridge_of(found).unwrap_or_default();
    if bridges.is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(&bridge))) {
        Ok(name.into())
    } else {
        refuse(format!(
            "the network {name} is not in this sandbox; attach it with --docker-network"
        ))
    }
}

pub fn endpoints(facts: &Facts, endpoints: Value) -> Judged<Value> {
    let Value::Object(endpoints) = endpoints else { return refuse("it has the wrong type") };
    let sift = |(name, endpoint): (String, Value)| {
        let sifted = network_mode(facts, &name)
            .and_then(|own| Ok((own, schema::ENDPOINT.sift(&endpoint, facts)?)));
        sifted.map_err(|stop: Stop| stop.within(&name))
    };
    endpoints.into_iter().map(sift).collect::<Judged<_>>().map(Value::Object)
}

pub fn network_name(facts: &Facts, name: &str) -> Judged<String> {
    let bridges = facts.scope.shared().and_then(|shared| shared.bridges.as_ref());
    match name {
        _ if bridges.is_some_and(|patterns| {
            !patterns.iter().any(|one| one.exact().is_none() && one.matches("br-"))
        }) =>
        {
            refuse(
                "a new network would not be confined; attach the sandbox with `--interface 'br-*'`",
            )
        }
        _ if may_start_an_id(facts, name)? => {
            refuse("it could be taken for an ID; use a letter after f in it")
        }
        _ => checked_name(name).map(String::from),
    }
}

/// Once a network is removed, the daemon takes its name for the start of another network's ID.
fn may_start_an_id(facts: &Facts, name: &str) -> Judged<bool> {
    if !name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        return Ok(false);
    }
    let other = match facts.scope.shared() {
        // A job's own daemon has no other that is closed to it.
        None => "host",
        // A network that is made later could have such an ID by chance.
        Some(_) if name.len() < SHORT_ID_DIGITS => return Ok(true),
        Some(_) => name,
    };
    let id = facts.answer(Question::Network(other.into()))?["Id"].as_str();
    Ok(id.is_some_and(|id| id.starts_with(name)))
}

pub fn bridge_options(_: &Facts, options: Value) -> Judged<Value> {
    only_options(&BRIDGE_OPTIONS, options)
}

pub fn endpoint_options(_: &Facts, options: Value) -> Judged<Value> {
    only_options(&ENDPOINT_OPTIONS, options)
}

fn only_options(allowed: &[&str], options: Value) -> Judged<Value> {
    let mut names = options.as_object().into_iter().flat_map(|options| options.keys());
    match names.find(|name| !allowed.contains(&name.as_str())) {
        Some(name) => refuse("it is not allowed in a sandbox").map_err(|stop| stop.within(name)),
        None => Ok(options),
    }
}

/// For what would take a port or a route from the host.
pub fn unless_on_host(facts: &Facts, value: Value) -> Judged<Value> {
    let is_on_host = facts.scope.shared().is_some_and(|shared| shared.bridges.is_some());
    // A binding with nothing in it still publishes its port.
    let is_empty = match &value {
        Value::Object(fields) => fields.is_empty(),
        Value::Array(items) => items.is_empty(),
        plain => is_default(plain),
    };
    if is_on_host && !is_empty {
        refuse("this daemon is on the host's own network, so it would change that")
    } else {
        Ok(value)
    }
}
