//! Finds the links in the answer to a request that was made with a key.

use super::{
    ResponseBody,
    response::{self, Watch},
};
use crate::{
    context::RequestContext,
    inject::Link,
    leak,
    upstream::{Outbound, UpstreamBody},
};
use egress_net::{ForwardError, Target, UpstreamErrorKind};
use egress_policy::{CredentialId, ReadOnlyPost, media_type};
use http::{
    HeaderMap, HeaderName, HeaderValue, Response,
    header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, Entry},
    request::Parts,
};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;
use std::rc::Rc;

/// tus and Google's storage use the first, and Google's other APIs the rest.
const LINK_HEADERS: [&str; 3] = ["location", "x-goog-upload-control-url", "x-goog-upload-url"];
/// An LFS server takes a kilobyte or two for each object.
const MAX_BATCH_BYTES: usize = 16 << 20;

pub struct LinkFinder {
    credential: CredentialId,
    is_write: bool,
    is_lfs_batch: bool,
    /// A batch's `Authorization`, as the worker has it.
    login: Option<HeaderValue>,
}

impl LinkFinder {
    /// `head` has had its keys put in. `None` if its answer can have no link that matters.
    pub fn new(head: &Parts, outbound: &Outbound, context: &RequestContext) -> Option<Self> {
        let (credential, is_write) = (context.credential.get()?, !outbound.is_read);
        let is_lfs_batch =
            ReadOnlyPost::at(&outbound.target.host, head) == Some(ReadOnlyPost::LfsDownload);
        let login = head.headers.get(AUTHORIZATION).filter(|_| is_lfs_batch);
        let login =
            login.and_then(|login| context.config.keyring.with_placeholder(credential, login));
        (is_write || is_lfs_batch).then_some(Self { credential, is_write, is_lfs_batch, login })
    }

    /// Each link is known before the worker has it.
    pub async fn pass_on(
        self,
        mut response: Response<UpstreamBody>,
        origin: &Target,
        watch: Option<Watch>,
        context: &Rc<RequestContext>,
    ) -> Result<Response<ResponseBody>, ForwardError> {
        // A redirect may lead wherever the request says.
        if !response.status().is_success() {
            return response::pass_on(response, watch, context).await;
        }
        let is_short =
            response.body().length().is_none_or(|length| length <= MAX_BATCH_BYTES as u64);
        let keyring = &context.config.keyring;
        let add = |url: &[u8], headers: &HeaderMap| {
            if let Some(link) =
                Link::parse(url, &origin.host, origin.port).filter(|_| self.is_write)
            {
                let links = &context.downstream.shard.sandbox.links;
                keyring.add_link(self.credential, &link, headers, links);
            }
        };
        for name in LINK_HEADERS {
            if let Entry::Occupied(mut url) = response.headers_mut().entry(name) {
                keyring.take_back_from_link(self.credential, url.get_mut());
                add(url.get().as_bytes(), &HeaderMap::new());
            }
        }
        let response = response::pass_on(response, watch, context).await?;
        if !(self.is_lfs_batch && is_short)
            || media_type(response.headers()) != ReadOnlyPost::LfsDownload.media_type()
        {
            return Ok(response);
        }
        let (mut head, body) = response.into_parts();
        let body = Limited::new(body, MAX_BATCH_BYTES).collect().await.map_err(|error| {
            UpstreamErrorKind::Http
                .because(format!("its list of LFS objects cannot be read: {error}"))
        })?;
        let mut body = body.to_bytes();
        let text = leak::unpack(&head.headers, body.clone(), MAX_BATCH_BYTES).unwrap_or_default();
        let (mut batch, mut is_changed) =
            (serde_json::from_slice(&text).unwrap_or_default(), false);
        for (name, action) in actions(&mut batch) {
            is_changed |= self.restore_login(action).is_some();
            if let Some((url, headers)) = request_of(action).filter(|_| name != "download") {
                add(url.as_bytes(), &headers);
            }
        }
        if is_changed {
            body = batch.to_string().into();
            head.headers.remove(CONTENT_ENCODING);
            head.headers.remove(CONTENT_LENGTH);
        }
        Ok(Response::from_parts(head, ResponseBody::Own(body.into())))
    }

    /// GitLab and Gitea tell the client to repeat its own login, which the response guard has masked.
    fn restore_login(&self, action: &mut Value) -> Option<()> {
        let login = self.login.as_ref()?.to_str().ok()?;
        let stated = action.pointer_mut("/header/Authorization")?;
        stated.as_str()?.contains("****").then(|| *stated = login.into())
    }
}

/// What the answer to a batch tells Git LFS to do: `download`, `upload` or `verify`.
fn actions(batch: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    let objects = batch.get_mut("objects").and_then(Value::as_array_mut).into_iter().flatten();
    objects.filter_map(|object| object.get_mut("actions")?.as_object_mut()).flatten()
}

fn request_of(action: &Value) -> Option<(&str, HeaderMap)> {
    let mut headers = HeaderMap::new();
    for (name, value) in action["header"].as_object().into_iter().flatten() {
        let name = HeaderName::try_from(name).ok()?;
        headers.try_append(name, value.as_str()?.trim().parse().ok()?).ok()?;
    }
    Some((action["href"].as_str()?, headers))
}
