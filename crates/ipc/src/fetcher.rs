//! What the supervisor asks of the fetcher, which gets one key from a network source.

use crate::{Fetched, Route, Secret, SigningKey};
use anyhow::{Context, Result};
use egress_config::{Access, AppId, ClientAuth};
use egress_policy::{HttpsUrl, Repository, Rule, SandboxName, VariableName};
use egress_sys::{Channel, Ids, SecretText};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, num::NonZeroU64, time::Duration};

/// For all the requests of one request.
pub const FETCH_TIME: Duration = Duration::from_secs(20);

/// The supervisor's end. A revocation is answered with `None`.
pub type FetchChannel = Channel<FetchRequest, Outcome>;

pub type Outcome = Result<Option<Fetched>, FetchError>;

#[derive(Serialize, Deserialize)]
pub struct FetchRequest {
    /// `None` if the caller is not root.
    pub user: Option<Ids>,
    pub route: Route,
    pub task: Task,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Task {
    Service(Call),
    MintGithubToken(Installation),
    RevokeGithubToken { api: HttpsUrl, token: Secret },
    OAuth2(Grant),
    RenewLogin(LoginGrant),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FetchError {
    /// It holds no secret.
    pub message: String,
    /// The source has said that the last value is no longer to be used.
    pub withdraws: bool,
}

impl FetchError {
    pub fn withdrawing(self, withdraws: bool) -> Self {
        Self { withdraws, ..self }
    }
}

impl<E: Into<anyhow::Error>> From<E> for FetchError {
    fn from(error: E) -> Self {
        Self { message: format!("{:#}", error.into()), withdraws: false }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Installation {
    pub api: HttpsUrl,
    pub app: AppId,
    pub private_key: SecretText,
    /// The only installation that the repository may be in.
    pub id: Option<NonZeroU64>,
    pub repository: Repository,
    pub permissions: BTreeMap<String, Access>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Call {
    pub url: HttpsUrl,
    pub token: Option<Secret>,
    pub action: Action,
    pub credential: VariableName,
    pub hosts: Vec<Rule>,
    pub sandbox: SandboxName,
    pub repository: Option<Repository>,
    pub lease: Option<SecretText>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Issue,
    Revoke,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Grant {
    pub url: HttpsUrl,
    /// With its `?`, or empty.
    pub query: String,
    pub scopes: Vec<String>,
    pub audience: Option<String>,
    pub client: Client,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LoginGrant {
    pub url: HttpsUrl,
    pub client_id: String,
    pub client_secret: Option<String>,
    /// The request is JSON, and not a form.
    pub is_json: bool,
    pub refresh_token: Secret,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Client {
    Registered {
        id: String,
        secret: Option<Secret>,
        auth: ClientAuth,
        refresh_token: Option<Secret>,
    },
    Google {
        account: ServiceAccount,
        subject: Option<String>,
    },
}

/// The fields of Google's key file that are needed.
#[derive(Clone, Serialize, Deserialize)]
pub struct ServiceAccount {
    pub client_email: String,
    pub private_key: SecretText,
    pub private_key_id: Option<String>,
    pub token_uri: HttpsUrl,
}

impl ServiceAccount {
    pub fn parse(json: &SecretText) -> Result<Self> {
        // The parser's own message could quote the key.
        let account: Self = serde_json::from_str(json.expose())
            .ok()
            .context("it is no service account's JSON key; use the file as it was downloaded")?;
        SigningKey::parse(&account.private_key).map(|_| account)
    }
}
