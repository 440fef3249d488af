//! Renews a subscription's token, with the request that its own program would send.

use super::{Https, https};
use egress_ipc::{
    Fetched,
    fetcher::{FetchError, LoginGrant},
};
use http::{Method, header};
use std::collections::BTreeMap;

pub(super) async fn renew(grant: &LoginGrant, https: &Https) -> Result<Fetched, FetchError> {
    let mut fields = BTreeMap::from([
        ("grant_type", "refresh_token"),
        ("refresh_token", grant.refresh_token.expose()),
        ("client_id", &grant.client_id),
    ]);
    fields.extend(grant.client_secret.as_deref().map(|secret| ("client_secret", secret)));
    let (media_type, body) = if grant.is_json {
        ("application/json", serde_json::to_string(&fields)?)
    } else {
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish();
        ("application/x-www-form-urlencoded", form)
    };
    let headers = https::accepting("application/json").header(header::CONTENT_TYPE, media_type);
    let answer = https.send(Method::POST, &grant.url, headers, body).await?;
    answer.check(&[grant.refresh_token.expose()])?;
    Ok(answer.fetched()?)
}
