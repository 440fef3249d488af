//! A platform's own credential service. `docs/sources.md` has the protocol.

use super::{Https, https};
use egress_ipc::{
    Secret,
    fetcher::{Action, Call, FetchError, Outcome},
};
use http::{Method, StatusCode, header};
use serde_json::json;

pub(super) async fn make(call: Call, https: &Https) -> Outcome {
    let Call { url, token, action, credential, hosts, sandbox, repository, lease } = call;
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
    let checked = answer.check(token.as_slice()).map_err(FetchError::from);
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
