//! Where a credential's value comes from.

use crate::login_file::LoginFile;
use egress_policy::{HttpsUrl, ProjectId, VariableName};
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::{
    collections::BTreeMap,
    num::{NonZeroU32, NonZeroU64},
    path::{Path, PathBuf},
};

#[serde_with::skip_serializing_none]
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Written")]
#[schemars(with = "Written")]
pub struct Source {
    #[serde(flatten)]
    pub kind: SourceKind,
    /// What a command gets besides its minimal environment.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pass_env: Vec<VariableName>,
    pub refresh_seconds: Option<NonZeroU32>,
}

#[derive(Clone, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SourceKind {
    Command(Vec<String>),
    Service(Service),
    Bitwarden(Bitwarden),
    GithubApp(GithubApp),
    Oauth2(Box<OAuth2>),
    /// Only a profile has this.
    #[serde(skip)]
    Login(Box<LoginFile>),
    #[serde(untagged)]
    Stored(Stored),
}

/// A secret that is at hand on this host.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", try_from = "WrittenStored")]
#[schemars(with = "WrittenStored")]
pub enum Stored {
    Env(VariableName),
    File(PathBuf),
}

#[serde_with::skip_serializing_none]
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "{{ url = \"https://…\", token = {{ file = \"PATH\" }} }}"
)]
pub struct Service {
    pub url: HttpsUrl,
    pub token: Option<Stored>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "{{ project = \"ID\" }}")]
pub struct Bitwarden {
    pub project: ProjectId,
    /// By default the credential's name, or one of its aliases.
    pub key: Option<String>,
    #[serde(default = "Bitwarden::usual_token")]
    pub access_token: Stored,
    pub server_url: Option<HttpsUrl>,
    #[serde(default)]
    pub allow_env_fallback: bool,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "{{ app_id = \"ID\", private_key = {{ file = \"PATH\" }} }}"
)]
pub struct GithubApp {
    pub app_id: AppId,
    pub private_key: Stored,
    pub installation_id: Option<NonZeroU64>,
    pub permissions: Option<BTreeMap<String, Access>>,
    pub api_url: Option<HttpsUrl>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected the app's ID or its client ID")]
pub enum AppId {
    Number(u64),
    Text(String),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
    Admin,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with `token_url` or `service_account`")]
pub struct OAuth2 {
    pub token_url: Option<TokenUrl>,
    pub client_id: Option<String>,
    pub client_secret: Option<Stored>,
    #[serde(default)]
    pub client_auth: ClientAuth,
    pub refresh_token: Option<Stored>,
    /// Google's JSON key file.
    pub service_account: Option<Stored>,
    /// The user whom a service account acts for.
    pub subject: Option<String>,
    #[serde(default)]
    pub scopes: Vec<String>,
    pub audience: Option<String>,
}

/// RFC 6749 lets it have a query, which is kept apart since it may hold a key.
#[derive(Clone, PartialEq)]
pub struct TokenUrl {
    pub url: HttpsUrl,
    /// With its `?`, or empty.
    pub query: String,
}

impl std::str::FromStr for TokenUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (url, query) = text.split_at(text.find('?').unwrap_or(text.len()));
        let query = query.trim_end();
        if !query.chars().all(|c| c.is_ascii_alphanumeric() || "?&=%+-._~:/@,;!$()*".contains(c)) {
            return Err("expected a query that is percent-encoded, and no fragment".into());
        }
        Ok(Self { url: url.parse()?, query: query.into() })
    }
}

impl std::fmt::Display for TokenUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}{}", self.url, self.query)
    }
}

egress_policy::serde_as_text!(TokenUrl);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ClientAuth {
    #[default]
    Basic,
    Body,
}

/// Where the key comes from. It has one kind.
// As an enum, serde would quote an unknown variant, which may be a pasted key.
#[derive(Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table such as {{ env = \"NAME\" }} or {{ file = \"PATH\" }}"
)]
#[schemars(transform = require_one_kind)]
struct Written {
    env: Option<VariableName>,
    file: Option<PathBuf>,
    /// A program and its arguments. It prints a key, or JSON with one.
    command: Option<Vec<String>>,
    /// The platform's own credential service.
    service: Option<Service>,
    /// Bitwarden Secrets Manager.
    bitwarden: Option<Bitwarden>,
    /// An installation token for the job's repository.
    github_app: Option<GithubApp>,
    /// An OAuth 2.0 access token.
    oauth2: Option<Box<OAuth2>>,
    /// The variables that a command or `bws` gets.
    #[serde(default)]
    pass_env: Vec<VariableName>,
    /// Ask the source again at least this often.
    refresh_seconds: Option<NonZeroU32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "{{ env = \"NAME\" }} or {{ file = \"PATH\" }}")]
#[schemars(transform = require_one_kind)]
struct WrittenStored {
    env: Option<VariableName>,
    file: Option<PathBuf>,
}

impl Source {
    pub fn env(name: VariableName) -> Self {
        let kind = SourceKind::Stored(Stored::Env(name));
        Self { kind, pass_env: Vec::new(), refresh_seconds: None }
    }

    /// Whether each sandbox gets a value of its own, which is revoked when it ends.
    pub fn is_leased(&self) -> bool {
        matches!(self.kind, SourceKind::Service(_) | SourceKind::GithubApp(_))
    }

    /// The value itself, or the secrets that it is fetched with.
    pub fn stored(&self) -> Vec<Stored> {
        self.clone().stored_mut().into_iter().map(|stored| stored.clone()).collect()
    }

    /// Makes its relative paths start at `directory`.
    pub(super) fn anchor(&mut self, directory: &Path) {
        if let SourceKind::Command(words) = &mut self.kind
            && words[0].contains('/')
        {
            words[0] = directory.join(&words[0]).to_string_lossy().into();
        }
        for stored in self.stored_mut() {
            stored.anchor(directory);
        }
    }

    fn stored_mut(&mut self) -> Vec<&mut Stored> {
        match &mut self.kind {
            SourceKind::Stored(stored) => vec![stored],
            SourceKind::Command(_) | SourceKind::Login(_) => Vec::new(),
            SourceKind::Service(service) => service.token.iter_mut().collect(),
            SourceKind::Bitwarden(bitwarden) => vec![&mut bitwarden.access_token],
            SourceKind::GithubApp(app) => vec![&mut app.private_key],
            SourceKind::Oauth2(grant) => {
                let OAuth2 { client_secret, refresh_token, service_account, .. } = &mut **grant;
                [client_secret, refresh_token, service_account].into_iter().flatten().collect()
            }
        }
    }
}

impl Stored {
    pub fn variable(&self) -> Option<&VariableName> {
        if let Self::Env(name) = self { Some(name) } else { None }
    }

    pub fn file(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }

    pub(super) fn anchor(&mut self, directory: &Path) {
        if let Self::File(path) = self {
            *path = directory.join(&path);
        }
    }
}

impl Bitwarden {
    pub fn new(project: ProjectId) -> Self {
        let access_token = Self::usual_token();
        Self { project, key: None, access_token, server_url: None, allow_env_fallback: false }
    }

    fn usual_token() -> Stored {
        Stored::Env(VariableName::known("BWS_ACCESS_TOKEN"))
    }
}

impl OAuth2 {
    fn check(&self) -> Result<(), &'static str> {
        let has_secret = self.client_secret.is_some() || self.refresh_token.is_some();
        match self.service_account {
            Some(_) if has_secret || self.client_id.is_some() => {
                Err("`service_account` takes no client or refresh token; remove one or the other")
            }
            Some(_) if self.scopes.is_empty() => Err("`service_account` needs `scopes`; add them"),
            Some(_) => Ok(()),
            None if self.token_url.is_none() || self.client_id.is_none() || !has_secret => Err(
                "`oauth2` needs `token_url`, `client_id`, and `client_secret` or `refresh_token`; \
                 or else `service_account`",
            ),
            None if self.subject.is_some() => Err("`subject` goes only with `service_account`"),
            None => Ok(()),
        }
    }
}

impl TryFrom<Written> for Source {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        let kinds = [
            written.env.map(Stored::Env).map(SourceKind::Stored),
            written.file.map(Stored::File).map(SourceKind::Stored),
            written.command.map(SourceKind::Command),
            written.service.map(SourceKind::Service),
            written.bitwarden.map(SourceKind::Bitwarden),
            written.github_app.map(SourceKind::GithubApp),
            written.oauth2.map(SourceKind::Oauth2),
        ];
        let Ok([kind]) = <[_; 1]>::try_from(kinds.into_iter().flatten().collect::<Vec<_>>()) else {
            return Err("a source has one of `env`, `file`, `command`, `service`, `bitwarden`, \
                        `github_app` and `oauth2`; give just one");
        };
        match &kind {
            SourceKind::Command(words) if words.first().is_none_or(String::is_empty) => Err(
                "`command` is a program and its arguments, as in [\"op\", \"read\", \"op://…\"]",
            ),
            SourceKind::Command(_) | SourceKind::Bitwarden(_) => Ok(()),
            _ if !written.pass_env.is_empty() => {
                Err("`pass_env` goes only with `command` or `bitwarden`")
            }
            SourceKind::Stored(_) if written.refresh_seconds.is_some() => {
                Err("`env` and `file` take no `refresh_seconds`; a file is followed as it changes")
            }
            SourceKind::Oauth2(grant) => grant.check(),
            _ => Ok(()),
        }?;
        Ok(Self { kind, pass_env: written.pass_env, refresh_seconds: written.refresh_seconds })
    }
}

impl TryFrom<WrittenStored> for Stored {
    type Error = &'static str;

    fn try_from(written: WrittenStored) -> Result<Self, Self::Error> {
        match (written.env, written.file) {
            (Some(name), None) => Ok(Self::Env(name)),
            (None, Some(path)) => Ok(Self::File(path)),
            _ => Err("a secret has either `env` or `file`; give one"),
        }
    }
}

fn require_one_kind(schema: &mut Schema) {
    let keys = schema
        .get("properties")
        .and_then(|all| all.as_object())
        .into_iter()
        .flat_map(|all| all.keys());
    let kinds = keys.filter(|key| !["pass_env", "refresh_seconds"].contains(&key.as_str()));
    let choices: Vec<_> = kinds.map(|kind| json!({"required": [kind]})).collect();
    schema.insert("oneOf".into(), choices.into());
}
