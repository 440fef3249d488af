//! Gives a job what its profile names: a login, and the user's settings without their secrets.

mod host;
mod logins;

use self::{host::HostFiles, logins::Chosen};
use super::{Job, Variable, view::Given};
use anyhow::{Context, Result, anyhow, ensure};
use egress_config::{
    Config, Document,
    profile::{KeyPlace, Profile, Setting},
};
use egress_ipc::Issued;
use egress_policy::VariableName;
use egress_sys::{self as sys, Environment, Ids};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, btree_map::Entry},
    path::{Path, PathBuf},
};

/// Claude Code knows a key by this many of its last characters.
const KEY_END_LENGTH: usize = 20;

#[derive(Serialize, Deserialize)]
pub struct NamedProfile {
    pub name: String,
    pub document: Document,
}

/// What is left to do for a profile, once the job has its files.
#[derive(Default)]
pub struct Applied {
    /// It has added one of the user's, which the agent does not have.
    pub has_own_key: bool,
    /// The files of the user's logins that the job would otherwise see.
    pub hidden: Vec<PathBuf>,
    /// Those that it has a copy of.
    pub copied: Vec<PathBuf>,
    pub variables: Vec<Variable>,
    pub unset: Vec<VariableName>,
}

/// What a profile adds to.
pub struct Target<'a> {
    pub given: &'a mut Given,
    pub config: &'a mut Config,
    /// The variables that the credentials are read from.
    pub keys: &'a mut Environment,
    /// Determines the placeholders.
    pub salt: &'a str,
}

pub fn apply(job: &Job, name: &str, profile: &Profile, owner: Ids, to: Target) -> Result<Applied> {
    let Target { given, config, keys, salt } = to;
    let (home, trees) = (given.home.clone(), given.named.all());
    let writable = given.named.writable.clone();
    let host = HostFiles::new(job, &profile.moved, &home, owner, &writable);
    let chosen = logins::choose(job, profile, &host, config, keys);
    let mut applied = Applied::default();
    for place in profile.login.iter().flat_map(|login| &login.from) {
        if let KeyPlace::File { file, .. } = place {
            applied.hidden.extend(host.find(file));
        }
    }

    let repository = given.repositories.own.as_ref().and_then(|own| own.common.parent());
    let project: Vec<_> = [job.workspace.as_path()].into_iter().chain(repository).collect();
    let mut wanted = Vec::from_iter(profile.settings.iter().map(|file| (file, String::new())));
    for Chosen { login, credential, is_own, .. } in &chosen {
        let placeholder = Issued::placeholder(credential, salt);
        for text in &login.env {
            let variable = Variable::parse(fill(text, &placeholder).into());
            let variable = variable.map_err(|why| anyhow!("the profile {name}: `env`: {why}"))?;
            applied.variables.push(variable.written_in(format_args!("the profile {name}")));
        }
        applied.unset.extend_from_slice(&login.unset);
        applied.has_own_key |= is_own;
        wanted.extend(login.settings.iter().map(|file| (file, placeholder.clone())));
    }
    let (mut files, mut left_out) = (BTreeMap::<PathBuf, Setting>::new(), Vec::new());
    for (file, placeholder) in wanted {
        let path = host.jobs_path(&file.path).with_context(|| not_a_path(name, &file.path))?;
        let settings = match (files.entry(path), host.settings(&file.path)) {
            (Entry::Occupied(earlier), _) => earlier.into_mut(),
            (Entry::Vacant(_), None) if file.set.is_none() => continue,
            (Entry::Vacant(new), hosts) => {
                let (copied, secrets) = file.scrub(&hosts.unwrap_or_default(), &project);
                if !secrets.is_empty() {
                    left_out.push(format!("{} in {}", secrets.join(", "), file.path));
                }
                new.insert(copied)
            }
        };
        if let Some(set) = &file.set {
            settings.merge(set.map_texts(&|text| fill(text, &placeholder)));
        }
    }
    for (path, settings) in files {
        let text = settings.to_text(&path).with_context(|| format!("cannot copy {path:?}"))?;
        let mut secrets = chosen.iter().flat_map(|one| &one.secrets);
        ensure!(
            !secrets.any(|secret| text.contains(secret.as_str())),
            "the profile {name} would copy a real key with {path:?}; name its field under `drop`"
        );
        if applied.hidden.contains(&path) && trees.iter().any(|tree| path.starts_with(tree)) {
            sys::warn(format_args!(
                "the job cannot read {path:?}, and has no stand-in for it in a directory that it is given; give it less, or pass `--profile none`"
            ));
        }
        applied.copied.push(path.clone());
        given.settings.files.insert(path, text);
    }
    for written in &profile.share {
        let path = host.jobs_path(written).with_context(|| not_a_path(name, written))?;
        if !trees.iter().any(|tree| path.starts_with(tree)) {
            share(&host, written, path, given);
        }
    }

    // Elsewhere a stand-in may have the same path.
    applied.hidden.retain(|path| given.has(path));

    let sources = Vec::from_iter(chosen.iter().map(|one| one.source.as_str())).join(" and ");
    match (&*sources, &profile.how_to_log_in) {
        ("", Some(how)) => {
            let with_config = if job.locations.has_config() {
                format!(" and name it in {}", job.locations.config_path().display())
            } else {
                String::new()
            };
            sys::warn(format_args!("using the profile {name}, with no login; {how}{with_config}"))
        }
        _ if job.options.is_quiet => {}
        ("", None) => sys::warn(format_args!("using the profile {name}")),
        _ => sys::warn(format_args!("using the profile {name}, with {sources}")),
    }
    if !left_out.is_empty() && !job.options.is_quiet {
        let fields = left_out.join("; ").replace(char::is_control, "?");
        sys::warn(format_args!("the job goes without what may be secrets: {fields}"));
    }
    Ok(applied)
}

/// A directory is shown like a toolchain's, and a file is copied.
fn share(host: &HostFiles, written: &str, path: PathBuf, given: &mut Given) {
    let Some(real) = host.find(written) else { return };
    if !real.is_dir() {
        given.settings.files.extend(host.text(&real).map(|text| (path, text.to_string())));
        return;
    }
    let tools = &mut given.toolchains;
    if path != real {
        tools.links.insert(path, real.clone());
    }
    // Installers of skills keep one copy of each, and link to it from every agent's directory.
    let skills = host.linked_skills(&real);
    for directory in [real].into_iter().chain(skills) {
        if !tools.show(&directory)
            && !given.trees.iter().any(|tree| directory.starts_with(&tree.path))
        {
            tools.tools.retain(|other| !other.starts_with(&directory));
            tools.tools.push(directory);
        }
    }
}

fn fill(text: &str, placeholder: &str) -> String {
    text.replace("{placeholder}", placeholder).replace("{placeholder_end}", key_end(placeholder))
}

fn key_end(key: &str) -> &str {
    &key[key.floor_char_boundary(key.len().saturating_sub(KEY_END_LENGTH))..]
}

fn not_a_path(name: &str, written: &str) -> String {
    format!("the profile {name}: {:?} is no path; start it with `~/`", Path::new(written))
}
