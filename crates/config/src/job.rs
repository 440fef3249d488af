//! What happens after a job: its change is published, and its node may be deleted.

use crate::{
    Access, Credential, Document, Located, SourceKind, credential, source::Source, spanned::Spanned,
};
use anyhow::{Error, Result};
use egress_policy::{HttpsUrl, Repository, VariableName};
use egress_sys::Environment;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::path::Path;

pub const GITHUB_API: &str = "https://api.github.com";

#[serde_with::skip_serializing_none]
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table")]
pub struct WrittenTeardown {
    /// A program and its arguments, which ask for a single-use node's deletion.
    #[schemars(length(min = 1))]
    pub hook: Option<Spanned<Vec<String>>>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with a `source`")]
pub struct WrittenPublish {
    source: Spanned<Source>,
    /// `OWNER/NAME`, the only repository.
    repo: Option<Repository>,
    /// By default it is `https://api.github.com`.
    api_url: Option<HttpsUrl>,
    /// By default it is `https://github.com`.
    git_url: Option<HttpsUrl>,
}

pub struct Publish {
    /// It is among no sandbox's.
    pub credential: Located<Credential>,
    pub repo: Option<Repository>,
    pub api_url: HttpsUrl,
    pub git_url: HttpsUrl,
}

impl WrittenTeardown {
    pub(super) fn hook(
        self,
        single_use: bool,
        document: &Document,
        directory: &Path,
    ) -> Result<Option<Located<Vec<String>>>> {
        let Some(hook) = self.hook else { return Ok(None) };
        let mut value = hook.get_ref().clone();
        match value.first_mut() {
            None => return Err(document.error(&hook, "expected a program and its arguments")),
            Some(_) if !single_use => {
                return Err(document.error(&hook, "it runs only on a single-use node; put `single_use = true` above the first [table]"));
            }
            Some(program) if program.contains('/') => {
                *program = directory.join(&program).to_string_lossy().into()
            }
            Some(_) => {}
        }
        Ok(Some(Located { value, place: document.place(hook.span().start) }))
    }
}

impl WrittenPublish {
    pub(super) fn check(
        self,
        offered: &[Located<Credential>],
        document: &Document,
        directory: &Path,
    ) -> Result<Publish> {
        let mut source = self.source.get_ref().clone();
        source.anchor(directory);
        let mut api_url = self.api_url;
        if let SourceKind::GithubApp(app) = &mut source.kind {
            app.permissions.get_or_insert_with(|| {
                ["contents", "pull_requests"].map(|name| (name.into(), Access::Write)).into()
            });
            app.api_url = app.api_url.take().or(api_url);
            api_url = app.api_url.clone();
        }
        // A source that mints or leases gives each asker another key.
        if let Some(same) =
            offered.iter().find(|one| !source.is_leased() && one.value.source.kind == source.kind)
        {
            let why = format!(
                "workers are offered this key as {}; give [publish] a key of its own",
                same.value.name
            );
            return Err(document.error(&self.source, why));
        }
        let is_github = |url: &HttpsUrl| url.as_str().trim_end_matches('/') == GITHUB_API;
        if self.git_url.is_none() && !api_url.iter().all(is_github) {
            let why = "this key is for another server than github.com; add that server's `git_url` to [publish]";
            return Err(document.error(&self.source, why));
        }
        let or = |url: Option<HttpsUrl>, usual: &str| {
            url.map_or_else(|| usual.parse().map_err(Error::msg), Ok)
        };
        let (api_url, git_url) =
            (or(api_url, GITHUB_API)?, or(self.git_url, "https://github.com")?);
        let written = credential::Written::of([&api_url, &git_url].map(HttpsUrl::host), source);
        let value = Credential::new(
            VariableName::known("EGRESS_PUBLISH"),
            written,
            &Environment::default(),
        )?;
        let credential = Located { value, place: document.place(self.source.span().start) };
        Ok(Publish { credential, repo: self.repo, api_url, git_url })
    }
}

impl From<&Publish> for WrittenPublish {
    fn from(publish: &Publish) -> Self {
        Self {
            source: publish.credential.value.source.clone().into(),
            repo: publish.repo.clone(),
            api_url: Some(publish.api_url.clone()),
            git_url: Some(publish.git_url.clone()),
        }
    }
}
