//! The worker's environment: an allowlist, `--env`, placeholders and CA trust.

#![forbid(unsafe_code)]

use crate::{
    credentials::Guarded,
    supervisor::{
        agent::Grant,
        trust::{self, JAVA_OPTIONS},
    },
    sys::{DEFAULT_SEARCH_PATH, Environment},
};
use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::Path,
};

/// Besides `LC_*`. None of these is a place where people keep a key.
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
    "CARGO_HOME",
    "RUSTUP_HOME",
    "GOPATH",
    "GOROOT",
    "JAVA_HOME",
    "NVM_DIR",
    "PYENV_ROOT",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
];

/// `--env NAME[=VALUE]`. Without a value it passes on the caller's, if there is one.
#[derive(Clone, Serialize, Deserialize)]
pub struct Variable {
    name: OsString,
    value: Option<OsString>,
}

pub struct Sources<'a> {
    pub caller: &'a Environment,
    pub requested: &'a [Variable],
    pub grant: &'a Grant,
    /// The variables that any of the node's credentials is read from.
    pub key_variables: Vec<String>,
    pub user: Option<&'a str>,
    pub docker_socket: Option<&'a str>,
    pub home: &'a Path,
    pub search_path: Option<OsString>,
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
        Ok(Self { name, value: parts.next() })
    }
}

pub fn for_worker(sources: &Sources) -> Result<Environment> {
    let Sources { caller, grant, key_variables, .. } = sources;
    let is_key_variable = |name: &OsStr| key_variables.iter().any(|key| name == key.as_str());
    let mut variables = BTreeMap::<OsString, OsString>::from([(
        "PATH".into(),
        sources.search_path.clone().unwrap_or(DEFAULT_SEARCH_PATH.into()),
    )]);
    let is_passed_on = |name: &OsStr| {
        PASSED_ON.iter().any(|known| name == *known) || name.as_bytes().starts_with(b"LC_")
    };
    variables.extend(
        caller.0.iter().filter(|(name, _)| is_passed_on(name) && !is_key_variable(name)).cloned(),
    );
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
            .flat_map(|socket| crate::docker::variables(socket.as_ref(), false))
            .map(|(name, value)| (name.into(), value.into())),
    );

    let ours = trust::variables(&grant.credentials);
    for Variable { name, value } in sources.requested {
        let shown = name.display();
        let own = name.to_str().and_then(|name| ours.get(name));
        let value_given = value.as_deref().or_else(|| caller.get(name));
        // A provider's endpoint is passed on as it is.
        if own.is_some_and(|own| value_given != Some(own.as_ref())) {
            bail!(
                "--env {shown}: egress sets this itself, to a placeholder or its CA; remove the flag"
            );
        }
        if value.is_none() && is_key_variable(name) {
            bail!(
                "--env {shown}: a credential is read from this variable, so it stays outside; remove the flag"
            );
        }
        let Some(value) = value_given else { continue };
        if own.is_none() && trust::is_undone_by(&name.to_string_lossy(), &value.to_string_lossy()) {
            bail!(
                "--env {shown}: this would keep the program from trusting egress's CA; leave the trust store out"
            );
        }
        let holds = |one: &&Guarded| {
            memchr::memmem::find(value.as_bytes(), one.secret.expose().as_bytes()).is_some()
        };
        match grant.guarded.iter().find(holds).map(|one| &one.value_of) {
            Some(Some(key)) => bail!(
                "--env {shown}: this holds the real key of {key}; remove the flag, and use ${key} inside"
            ),
            Some(None) => bail!(
                "--env {shown}: this holds a secret that a credential is fetched with; remove the flag"
            ),
            None => {}
        }
        variables.insert(name.clone(), value.into());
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
