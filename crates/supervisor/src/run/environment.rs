//! The worker's environment: an allowlist, `--env`, placeholders and CA trust.

use super::{Job, view::toolchains};
use crate::{
    node::JoinReply,
    pki::trust::{self, JAVA_OPTIONS},
};
use anyhow::{Result, bail};
use egress_config as config;
use egress_ipc::{KnownSecret, docker};
use egress_policy::VariableName;
use egress_sys::{self as sys, DEFAULT_SEARCH_PATH, Environment};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt::Display,
    os::unix::ffi::OsStrExt,
    path::Path,
};

/// Besides `LC_*` and those that say where tools are. None of these is a place where people keep a key.
const PASSED_ON: &[&str] = &[
    "SHELL",
    "TZ",
    "LANG",
    "LANGUAGE",
    "CI",
    "EDITOR",
    "VISUAL",
    "PAGER",
    "TERM",
    "TERM_PROGRAM",
    "COLORTERM",
    "COLUMNS",
    "LINES",
    "NO_COLOR",
    "FORCE_COLOR",
    "CLICOLOR",
    "CLICOLOR_FORCE",
    "AWS_DEFAULT_REGION",
    "AWS_REGION",
    "CONDA_DEFAULT_ENV",
    "MISE_ENV",
    "PYENV_VERSION",
    "RBENV_VERSION",
    "RUSTUP_TOOLCHAIN",
];

/// `--env NAME[=VALUE]`. Without a value it passes on the caller's, or with `PREFIX*` all of those.
#[derive(Clone, Serialize, Deserialize)]
pub struct Variable {
    name: OsString,
    value: Option<OsString>,
    /// The file that it stands in, or `None` for a flag.
    file: Option<String>,
}

pub struct Sources<'a> {
    pub caller: &'a Environment,
    pub requested: &'a [Variable],
    /// The program would be confused by these placeholders.
    pub unset: &'a [VariableName],
    pub terms: &'a JoinReply,
    /// The variables that any of the node's credentials is read from.
    pub key_variables: Vec<String>,
    /// Those of the caller's that name a registry or an author, without any login.
    pub settings: &'a [(String, String)],
    pub user: Option<&'a str>,
    pub docker_socket: Option<&'a str>,
    pub home: &'a Path,
    pub workspace: &'a Path,
}

impl Variable {
    pub fn parse(text: OsString) -> Result<Self, &'static str> {
        let mut parts = text
            .as_bytes()
            .splitn(2, |byte| *byte == b'=')
            .map(|part| OsStr::from_bytes(part).to_owned());
        let name =
            parts.next().filter(|name| !name.is_empty()).ok_or("expected NAME or NAME=VALUE")?;
        let variable = Self { name, value: parts.next(), file: None };
        let stem = variable.prefix().unwrap_or(variable.name.as_bytes());
        if stem.is_empty() || stem.contains(&b'*') || text.as_bytes().contains(&0) {
            return Err(
                "expected NAME, NAME=VALUE, or the start of a name and a `*`, as in 'APP_*'",
            );
        }
        Ok(variable)
    }

    pub fn set(name: OsString, value: OsString) -> Self {
        Self { name, value: Some(value), file: None }
    }

    pub fn written_in(self, file: impl Display) -> Self {
        Self { file: Some(file.to_string()), ..self }
    }

    fn prefix(&self) -> Option<&[u8]> {
        self.name.as_bytes().strip_suffix(b"*").filter(|_| self.value.is_none())
    }
}

/// Says of each provider's key in the caller's environment that the job does not use.
pub fn unused_keys(
    Job { environment, policy, locations, .. }: &Job,
    terms: &JoinReply,
) -> Vec<String> {
    let config = locations.config_path().display();
    let about = |(own, names): (&VariableName, Vec<VariableName>)| {
        let set = names.iter().find(|name| environment.is_set(name.as_str()))?;
        let is_callers = |one: &KnownSecret| {
            names
                .iter()
                .filter_map(|name| environment.get(name.as_str()))
                .any(|value| value.as_bytes().trim_ascii() == one.secret.expose().as_bytes())
        };
        // The keys that are in use come before those that have been replaced.
        let in_use = (terms.guarded.iter())
            .find(|one| one.value_of.as_ref().is_some_and(|name| names.contains(name)));
        match terms.credentials.iter().any(|one| names.contains(&one.name)) {
            true if in_use.is_some_and(is_callers) => None,
            false if terms.guarded.iter().any(is_callers) => None,
            true => Some(format!(
                "the job uses the key and the server that {config} has for {own}, and not your ${set}"
            )),
            false
                if policy.credentials.is_empty()
                    && terms.readiness.notes.iter().all(|note| !note.contains(own.as_str())) =>
            {
                Some(format!(
                    "your ${set} is not used, since {config} does not name it; add `[credentials.{own}]` there"
                ))
            }
            false => None,
        }
    };
    config::providers().filter(|_| locations.has_config()).filter_map(about).collect()
}

pub fn for_worker(sources: &Sources) -> Result<Environment> {
    let Sources { caller, terms, key_variables, .. } = sources;
    let is_key_variable = |name: &OsStr| key_variables.iter().any(|key| name == key.as_str());
    let mut variables = BTreeMap::<OsString, OsString>::from([(
        "PATH".into(),
        caller.get("PATH").unwrap_or(DEFAULT_SEARCH_PATH.as_ref()).into(),
    )]);
    let is_passed_on = |name: &OsStr| {
        PASSED_ON.iter().any(|known| name == *known)
            || name.as_bytes().starts_with(b"LC_")
            || toolchains::is_location_variable(name)
    };
    variables.extend(
        caller.0.iter().filter(|(name, _)| is_passed_on(name) && !is_key_variable(name)).cloned(),
    );
    // The workspace is a mount of its own, and its repository may lie above it.
    variables.insert("GIT_DISCOVERY_ACROSS_FILESYSTEM".into(), "1".into());
    variables.extend(sources.settings.iter().map(|(name, value)| (name.into(), value.into())));
    variables
        .extend([("HOME".into(), sources.home.into()), ("PWD".into(), sources.workspace.into())]);
    variables.extend(
        sources
            .user
            .iter()
            .flat_map(|user| ["USER", "LOGNAME"].map(|name| (name.into(), user.into()))),
    );
    variables.extend(
        sources
            .docker_socket
            .into_iter()
            .flat_map(|socket| docker::variables(socket.as_ref(), false))
            .map(|(name, value)| (name.into(), value.into())),
    );

    let mut ours = trust::variables(&terms.credentials);
    ours.retain(|name, _| sources.unset.iter().all(|unset| unset.as_str() != name));
    for variable @ Variable { name, value, file } in sources.requested {
        let Some(prefix) = variable.prefix() else {
            match (objection(name, value.as_deref(), sources, &ours), file, name.display()) {
                (Some((why, fix)), None, shown) => {
                    bail!("--env {shown}: {why}; {}", fix.replace("{it}", "the flag"))
                }
                (Some((why, fix)), Some(file), shown) => {
                    bail!("{file}: {shown}: {why}; {}", fix.replace("{it}", "it"))
                }
                (None, ..) => {}
            }
            variables.extend(
                value.as_deref().or(caller.get(name)).map(|value| (name.clone(), value.into())),
            );
            continue;
        };
        let is_ours = |name: &OsStr| name.to_str().is_some_and(|name| ours.contains_key(name));
        for (own, value) in
            caller.0.iter().filter(|(own, _)| own.as_bytes().starts_with(prefix) && !is_ours(own))
        {
            match objection(own, None, sources, &ours) {
                Some((why, _)) => sys::warn(format_args!(
                    "{} leaves out {}: {why}",
                    name.display(),
                    own.display()
                )),
                None => drop(variables.insert(own.clone(), value.clone())),
            }
        }
    }
    let (name, ours_for_java) = JAVA_OPTIONS;
    let options = variables.entry(name.into()).or_default();
    options.push(if options.is_empty() {
        ours_for_java.into()
    } else {
        format!(" {ours_for_java}")
    });
    variables.extend(ours.into_iter().map(|(name, value)| (name.into(), value.into())));
    Ok(Environment(variables.into_iter().collect()))
}

/// Returns why the job cannot have this variable, and what to do. There, `{it}` is what has asked for it.
fn objection(
    name: &OsStr,
    value: Option<&OsStr>,
    sources: &Sources,
    ours: &BTreeMap<String, String>,
) -> Option<(String, String)> {
    let own = name.to_str().and_then(|name| ours.get(name));
    let value_given = value.or_else(|| sources.caller.get(name));
    let remove = |why: &str| Some((why.into(), "remove {it}".into()));
    // A provider's endpoint is passed on as it is.
    if own.is_some_and(|own| value_given != Some(own.as_ref())) {
        return remove("egress sets this itself, to a placeholder or its CA");
    }
    if value.is_none() && sources.key_variables.iter().any(|key| name == key.as_str()) {
        return remove("a credential is read from this variable, so it stays outside");
    }
    let value = value_given?;
    if own.is_none() && trust::is_undone_by(&name.to_string_lossy(), &value.to_string_lossy()) {
        let why = "this would keep the program from trusting egress's CA";
        return Some((why.into(), "leave the trust store out".into()));
    }
    let holds = |one: &&KnownSecret| {
        memchr::memmem::find(value.as_bytes(), one.secret.expose().as_bytes()).is_some()
    };
    match &sources.terms.guarded.iter().find(holds)?.value_of {
        Some(key) => Some((
            format!("this holds the real key of {key}"),
            format!("remove {{it}}, and use ${key} inside"),
        )),
        None => remove("this holds a secret that a credential is fetched with"),
    }
}
