//! The one rule for binds, mounts and volumes: of the host's files, only the workspace.

use super::{
    facts::{Facts, Judged, Question, Stop, checked_name, refuse},
    shape::is_default,
};
use egress_ipc::docker::{SOCKET, Scope};
use serde_json::Value;
use std::path::Path;

const BIND_OPTIONS: [&str; 10] =
    ["ro", "rw", "z", "Z", "nocopy", "cached", "consistent", "delegated", "private", "rprivate"];
const TMPFS_OPTIONS: [&str; 15] = [
    "",
    "ro",
    "rw",
    "exec",
    "noexec",
    "nodev",
    "nosuid",
    "suid",
    "noatime",
    "relatime",
    "size",
    "mode",
    "uid",
    "gid",
    "nr_inodes",
];

/// `[SOURCE:]TARGET[:OPTIONS]`.
pub fn bind(facts: &Facts, text: &str) -> Judged<String> {
    let Some((source, rest)) = text.split_once(':') else { return Ok(text.into()) };
    if let Some((_, options)) = rest.split_once(':') {
        only_these(&BIND_OPTIONS, options)?;
    }
    let source =
        if source.starts_with('/') { host_path(facts, source) } else { volume(facts, source) }?;
    Ok(format!("{source}:{rest}"))
}

pub fn mount(facts: &Facts, mut mount: Value) -> Judged<Value> {
    let source = match (mount["Type"].as_str(), &mount["Source"]) {
        (Some("volume" | "tmpfs"), source) if is_default(source) => return Ok(mount),
        (Some("image"), _) => return Ok(mount),
        (Some("volume"), Value::String(name)) => volume(facts, name),
        (Some("bind"), Value::String(path)) => host_path(facts, path),
        _ => refuse("it does not go with this `Type`"),
    };
    mount["Source"] = source.map_err(|stop| stop.within("Source"))?.into();
    Ok(mount)
}

/// The local driver hands these to `mount`.
pub fn driver_options(facts: &Facts, options: Value) -> Judged<Value> {
    let Some(fields) = options.as_object().filter(|fields| !fields.is_empty()) else {
        return Ok(Value::Null);
    };
    if let Some(name) = fields.keys().find(|name| !["device", "o", "type"].contains(&name.as_str()))
    {
        return refuse("it is not allowed in a sandbox").map_err(|stop| stop.within(name));
    }
    let [kind, flags, device] =
        ["type", "o", "device"].map(|name| options[name].as_str().unwrap_or_default());
    let device = match flags.split(',').any(|flag| matches!(flag, "bind" | "rbind")) {
        true => only_these(&["bind", "rbind", "ro", "rw"], flags)
            .and_then(|()| host_path(facts, device))?,
        false if kind == "tmpfs" => only_these(&TMPFS_OPTIONS, flags).map(|()| "tmpfs".into())?,
        false => return refuse("a volume is a plain one, a tmpfs, or a bind of the workspace"),
    };
    Ok(serde_json::json!({"type": kind, "o": flags, "device": device}))
}

pub fn tmpfs(_: &Facts, mounts: Value) -> Judged<Value> {
    let mut options = mounts.as_object().into_iter().flat_map(|mounts| mounts.values());
    options.try_for_each(|options| only_these(&TMPFS_OPTIONS, options.as_str().unwrap_or("?")))?;
    Ok(mounts)
}

fn only_these(allowed: &[&str], options: &str) -> Judged<()> {
    let is_allowed =
        |option: &&str| allowed.contains(&option.split('=').next().unwrap_or_default());
    match options.split(',').find(|option| !is_allowed(option)) {
        Some(option) => refuse(format!("the option {option:?} is not allowed")),
        None => Ok(()),
    }
}

/// With its symlinks resolved.
fn host_path(facts: &Facts, path: &str) -> Judged<String> {
    let Scope::Own { workspace } = facts.scope else {
        return refuse(
            "this daemon sees the whole host, so no path can be bound; use a volume, or `docker cp`",
        );
    };
    if path == SOCKET || path.strip_prefix("/var") == Some(SOCKET) {
        return Ok(SOCKET.into());
    }
    match facts.answer(Question::Path(path.into()))?.as_str() {
        // The daemon splits a bind at each colon.
        Some(real) if Path::new(real).starts_with(workspace) && !real.contains(':') => {
            Ok(real.into())
        }
        _ => refuse(format!("{path:?} is not in the workspace, {}", workspace.display())),
    }
}

fn volume(facts: &Facts, name: &str) -> Judged<String> {
    if facts.scope.shared().is_some() {
        match facts
            .own(Question::Volume { name: checked_name(name)?.into(), is_needed: true }, "/Labels")
        {
            Err(Stop::Refused { .. }) if facts.answer(Question::Mounted(name.into()))? == true => {}
            owned => _ = owned?,
        }
    }
    Ok(name.into())
}
