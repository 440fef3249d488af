//! A GitHub App's installation tokens.

use super::{
    Failure, SigningKey,
    https::{self, Answer, Https},
};
use crate::{
    config::{Access, AppId, HttpsUrl},
    credentials::{Fetched, Secret},
    policy::Repository,
    sys::SecretText,
};
use anyhow::{Context, Error, Result, anyhow};
use http::{Method, StatusCode, header};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{collections::BTreeMap, num::NonZeroU64, time::Duration};

/// The most that GitHub accepts.
const PROOF_LIFE: Duration = Duration::from_secs(600);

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

impl Installation {
    pub(super) async fn mint(&self, https: &Https) -> Result<Fetched, Failure> {
        let Self { api, repository, .. } = self;
        let proof = SigningKey::parse(&self.private_key)?.sign(
            None,
            json!({"iss": self.app}),
            PROOF_LIFE,
        )?;
        // A token is asked for by the repository's name alone, so this is what ties it to the owner.
        let path = format!("repos/{repository}/installation");
        let answer = call(https, Method::GET, api, &path, &proof, String::new()).await?;
        answer.check(&[]).with_context(|| match answer.status {
            StatusCode::NOT_FOUND => {
                format!("the app is not installed on {repository}; install it there")
            }
            _ => "check `app_id` and `private_key`".into(),
        })?;
        let installation: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
        let id =
            installation["id"].as_u64().with_context(|| format!("{api} named no installation"))?;
        if self.id.is_some_and(|only| only.get() != id) {
            return Err(anyhow!(
                "{repository} is in installation {id}, not the one that `installation_id` names"
            )
            .into());
        }
        let wanted = json!({"repositories": [repository.name()], "permissions": self.permissions});
        let path = format!("app/installations/{id}/access_tokens");
        let answer = call(https, Method::POST, api, &path, &proof, wanted.to_string()).await?;
        answer.check(&[]).with_context(|| format!("cannot mint a token for {repository}"))?;
        Ok(answer.fetched()?)
    }
}

pub(super) async fn revoke(https: &Https, api: &HttpsUrl, token: &Secret) -> Result<(), Failure> {
    let answer =
        call(https, Method::DELETE, api, "installation/token", token.expose(), String::new())
            .await?;
    match answer.status {
        // It is worthless already.
        StatusCode::UNAUTHORIZED => Ok(()),
        _ => Ok(answer.check(&[token.expose()])?),
    }
}

pub async fn call(
    https: &Https,
    method: Method,
    api: &HttpsUrl,
    path: &str,
    bearer: &str,
    body: String,
) -> Result<Answer> {
    let url =
        format!("{}/{path}", api.as_str().trim_end_matches('/')).parse().map_err(Error::msg)?;
    let headers = https::accepting("application/vnd.github+json")
        .header("x-github-api-version", "2022-11-28")
        .header(header::CONTENT_TYPE, "application/json")
        .header(header::AUTHORIZATION, format!("Bearer {bearer}"));
    https.send(method, &url, headers, body).await
}
