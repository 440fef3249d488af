//! A platform's own credential service. `docs/sources.md` has the protocol.

use super::{
    Failure, Outcome,
    https::{self, Https},
};
use crate::{
    config::{HttpsUrl, SandboxName, VariableName},
    credentials::Secret,
    policy::{Repository, Rule},
    sys::SecretText,
};
use http::{Method, StatusCode, header};
use serde::{Deserialize, Serialize};
use serde_json::json;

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

impl Call {
    pub(super) async fn make(self, https: &Https) -> Outcome {
        let Self { url, token, action, credential, hosts, sandbox, repository, lease } = self;
        let mut headers =
            https::accepting("application/json").header(header::CONTENT_TYPE, "application/json");
        let token = token.as_ref().map(Secret::expose);
        if let Some(token) = token {
            headers = headers.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let body = json!({
            "version": 1, "action": action, "credential": credential, "hosts": hosts,
            "sandbox": sandbox, "repository": repository, "lease": lease,
        });
        let answer = https.send(Method::POST, &url, headers, body.to_string()).await?;
        let checked = answer.check(token.as_slice()).map_err(Failure::from);
        match (action, answer.status) {
            (Action::Revoke, StatusCode::GONE) => Ok(None),
            (Action::Revoke, _) => checked.map(|()| None),
            (Action::Issue, status) => {
                let is_revoked = matches!(status, StatusCode::FORBIDDEN | StatusCode::GONE);
                checked.map_err(|failure| failure.withdrawing(is_revoked))?;
                Ok(Some(answer.fetched()?))
            }
        }
    }
}
