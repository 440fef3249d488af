//! OAuth 2.0's token endpoint (RFC 6749), and Google's service accounts at it (RFC 7523).

use super::{Https, https};
use anyhow::Result;
use base64::prelude::*;
use egress_config::ClientAuth;
use egress_ipc::{
    Fetched, Secret, SigningKey,
    fetcher::{Client, FetchError, Grant},
};
use http::{Method, header};
use serde_json::json;
use std::time::Duration;

/// The most that Google accepts.
const ASSERTION_LIFE: Duration = Duration::from_secs(3600);

/// Section 2.3.1 has both halves form-encoded first.
fn basic(id: &str, secret: &str) -> String {
    let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
    format!("Basic {}", BASE64_STANDARD.encode([id, secret].map(encode).join(":")))
}

pub(super) async fn redeem(grant: &Grant, https: &Https) -> Result<Fetched, FetchError> {
    let mut headers = https::accepting("application/json")
        .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
    let (mut form, mut sent) = (form_urlencoded::Serializer::new(String::new()), Vec::new());
    let scope = Some(grant.scopes.join(" ")).filter(|scope| !scope.is_empty());
    match &grant.client {
        Client::Registered { id, secret, auth, refresh_token } => {
            let [secret, refresh_token] =
                [secret, refresh_token].map(|one| one.as_ref().map(Secret::expose));
            sent.extend([secret, refresh_token].into_iter().flatten());
            let kind = if refresh_token.is_some() { "refresh_token" } else { "client_credentials" };
            let mut fields = vec![
                ("grant_type", Some(kind)),
                ("refresh_token", refresh_token),
                ("scope", scope.as_deref()),
                ("audience", grant.audience.as_deref()),
            ];
            match (secret, auth) {
                (Some(secret), ClientAuth::Basic) => {
                    headers = headers.header(header::AUTHORIZATION, basic(id, secret))
                }
                _ => fields.extend([("client_id", Some(id.as_str())), ("client_secret", secret)]),
            }
            form.extend_pairs(fields.into_iter().filter_map(|(name, value)| Some((name, value?))));
        }
        Client::Google { account, subject } => {
            let mut claims =
                json!({"iss": account.client_email, "scope": scope, "aud": account.token_uri});
            if let Some(subject) = &subject {
                claims["sub"] = subject.as_str().into();
            }
            let key = SigningKey::parse(&account.private_key)?;
            form.append_pair("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer")
                .append_pair(
                    "assertion",
                    &key.sign(account.private_key_id.as_deref(), claims, ASSERTION_LIFE)?,
                );
        }
    }
    let answer = https
        .send_with_query(Method::POST, &grant.url, &grant.query, headers, form.finish())
        .await?;
    answer.check(&sent)?;
    Ok(answer.fetched()?)
}
