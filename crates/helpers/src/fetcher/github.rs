//! A GitHub App's installation tokens.

use super::{Answer, Https, https};
use anyhow::{Context, Error, Result, anyhow};
use egress_ipc::{
    Fetched, Secret, SigningKey,
    fetcher::{FetchError, Installation},
};
use egress_policy::HttpsUrl;
use http::{Method, StatusCode, header};
use serde_json::{Value, json};
use std::time::Duration;

/// The most that GitHub accepts.
const PROOF_LIFE: Duration = Duration::from_secs(600);

pub(super) async fn revoke(
    https: &Https,
    api: &HttpsUrl,
    token: &Secret,
) -> Result<(), FetchError> {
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

pub(super) async fn mint(wanted: &Installation, https: &Https) -> Result<Fetched, FetchError> {
    let Installation { api, repository, .. } = wanted;
    let proof = SigningKey::parse(&wanted.private_key)?.sign(
        None,
        json!({"iss": wanted.app}),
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
    let id = installation["id"].as_u64().with_context(|| format!("{api} named no installation"))?;
    if wanted.id.is_some_and(|only| only.get() != id) {
        return Err(anyhow!(
            "{repository} is in installation {id}, not the one that `installation_id` names"
        )
        .into());
    }
    let body = json!({"repositories": [repository.name()], "permissions": wanted.permissions});
    let path = format!("app/installations/{id}/access_tokens");
    let answer = call(https, Method::POST, api, &path, &proof, body.to_string()).await?;
    answer.check(&[]).with_context(|| format!("cannot mint a token for {repository}"))?;
    Ok(answer.fetched()?)
}
