//! A job's one GitHub repository, and the paths that belong to it.

use crate::{
    Host,
    path::{Case, PathPattern, Reading},
    serde_as_text,
};
use serde::{Deserialize, Serialize};
use std::{fmt, str::FromStr};

/// Its paths name no repository. It gets no token, and takes only links that were given for this one.
const LFS_STORAGE: &str = "github-cloud.s3.amazonaws.com";

/// `OWNER/NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    owner: String,
    name: String,
}

/// Keeps a token to one repository's paths.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RepositoryLimit {
    pub repository: Repository,
    /// A GraphQL query can name any repository, and so can the IDs in the links that page a list. So
    /// those get only a token that GitHub itself keeps to this one.
    pub is_minted: bool,
}

pub(super) struct RepositoryPaths {
    on_api_host: Vec<PathPattern>,
    on_web_host: Vec<PathPattern>,
}

impl Repository {
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl RepositoryPaths {
    pub fn new(RepositoryLimit { repository, is_minted }: &RepositoryLimit) -> Self {
        let parse = |paths: Vec<String>, unnamed: [&str; 2]| {
            let unnamed = unnamed.into_iter().filter(|_| *is_minted);
            let all = paths.iter().map(String::as_str).chain(unnamed);
            all.map(|path| path.parse().expect("a repository's name is a plain path")).collect()
        };
        // An enterprise server has its API on the same host, under /api.
        let web = [("", ""), ("", ".git"), ("api/v3/repos/", "")];
        Self {
            on_api_host: parse(
                vec![format!("repos/{repository}/**")],
                ["graphql", "repositories/*/**"],
            ),
            on_web_host: parse(
                web.map(|(before, after)| format!("{before}{repository}{after}/**")).into(),
                ["api/graphql", "api/v3/repositories/*/**"],
            ),
        }
    }

    pub fn cover(&self, host: &Host, path: &Reading) -> bool {
        let is_api = matches!(host, Host::Name(name) if ["api.", "uploads."].iter().any(|label| name.as_str().starts_with(label)));
        let patterns = if is_api { &self.on_api_host } else { &self.on_web_host };
        // GitHub ignores the case of owners and names.
        patterns.iter().any(|pattern| pattern.matches(path, Case::Ignore))
            || matches!(host, Host::Name(name) if name.as_str() == LFS_STORAGE)
    }
}

impl FromStr for Repository {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |part: &str| {
            part.len() <= 100
                && !part.trim_matches('.').is_empty()
                && part.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
        };
        match text.strip_suffix(".git").unwrap_or(text).split_once('/') {
            Some((owner, name)) if is_name(owner) && is_name(name) => {
                Ok(Self { owner: owner.into(), name: name.into() })
            }
            _ => Err("expected OWNER/NAME, with no host before it"),
        }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}

serde_as_text!(Repository);
