//! The user's own directory of egress: their profiles, and the rules that they have saved for projects.

use crate::cli::flags::refuse_planted_link;
use anyhow::{Context, Result};
use egress_config::{Document, profile::Profile};
use egress_supervisor::run::NamedProfile;
use egress_sys as sys;
use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf, absolute},
};

const NO_PROFILE: &str = "none";
const MAX_NAME_CHARS: usize = 40;

/// It holds `None` if the user has no such directory outside the workspace.
pub struct UserFiles(pub Option<PathBuf>);

impl UserFiles {
    pub fn find(workspace: &Path) -> Self {
        let stated = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let configs = stated("XDG_CONFIG_HOME").or_else(|| Some(stated("HOME")?.join(".config")));
        // Nothing is loaded from the workspace unasked.
        let outside = |(real, links): (PathBuf, Vec<(PathBuf, PathBuf)>)| {
            let mut parts = links.iter().map(|(link, _)| link).chain([&real]);
            (!parts.any(|part| part.starts_with(workspace))).then(|| real.clone())
        };
        Self(configs.and_then(|configs| sys::trace(&configs.join("egress"))).and_then(outside))
    }

    /// Returns where the rules for this workspace are saved. The file need not exist.
    pub fn project(&self, workspace: &Path) -> Option<PathBuf> {
        let name = workspace.file_name()?.to_str()?.chars().take(MAX_NAME_CHARS);
        let name: String = name.map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let sum = egress_ipc::derive("project", workspace.to_str()?);
        Some(self.0.as_ref()?.join(format!("projects/{name}-{}.toml", &sum[..16])))
    }

    /// Returns the profile that `--profile` names, or else the one with the program's name.
    pub fn profile(&self, flag: Option<&str>, program: &OsStr) -> Result<Option<NamedProfile>> {
        match flag {
            Some(NO_PROFILE) => Ok(None),
            Some(file) if file.contains('/') || file.ends_with(".toml") => {
                refuse_planted_link(file.as_ref()).context("--profile")?;
                let document = Document::read(&absolute(file)?).context("--profile")?;
                Ok(Some(NamedProfile { name: file.into(), document }))
            }
            Some(name) => self.named(name)?.map(Some).with_context(|| {
                let built_in = Profile::built_in_names().join(", ");
                format!("--profile: there is no profile {name:?}; pass one of {built_in}, a file, or none")
            }),
            None => match Path::new(program).file_name().and_then(OsStr::to_str) {
                Some(name) => self.named(name),
                None => Ok(None),
            },
        }
    }

    fn named(&self, name: &str) -> Result<Option<NamedProfile>> {
        let own = self.0.as_ref().map(|own| own.join(format!("profiles/{name}.toml")));
        let document = read_if_there(own.as_deref())?.or_else(|| Profile::built_in(name));
        Ok(document.map(|document| NamedProfile { name: name.into(), document }))
    }
}

pub fn read_if_there(path: Option<&Path>) -> Result<Option<Document>> {
    path.filter(|path| path.exists()).map(Document::read).transpose()
}
