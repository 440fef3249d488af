//! Uploads files by the batch API of Git LFS, to the repository's own server whatever `.lfsconfig` says.

use super::large_files::{LargeFiles, Pointer};
use crate::fetcher::{Answer, Https};
use anyhow::{Context, Error, Result, bail};
use egress_ipc::{plain_words, publisher::Destination};
use egress_policy::HttpsUrl;
use http::{Method, Request, header};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";
/// The most that GitHub takes in one request.
const BATCH: usize = 100;

pub struct Server<'a> {
    pub https: &'a Https,
    pub to: &'a Destination,
    /// The user and password, in Base64.
    pub login: &'a str,
}

#[derive(Deserialize)]
struct Batch {
    objects: Vec<Object>,
}

#[derive(Deserialize)]
struct Object {
    oid: String,
    /// There are none if the server has it already.
    actions: Option<Actions>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Actions {
    upload: Option<Action>,
    verify: Option<Action>,
}

#[derive(Deserialize)]
struct Action {
    href: String,
    header: Option<BTreeMap<String, String>>,
}

impl Server<'_> {
    /// Each of `files` says whether it has been searched for secrets. No other is sent.
    pub async fn upload(&self, files: &BTreeMap<Pointer, bool>, store: &LargeFiles) -> Result<()> {
        let base = self.to.git.as_str().trim_end_matches('/');
        let href = format!("{base}/{}.git/info/lfs/objects/batch", self.to.repository);
        let endpoint = Action { href, header: None };
        for chunk in Vec::from_iter(files).chunks(BATCH) {
            let objects: Vec<_> = chunk.iter().map(|(pointer, _)| describe(pointer)).collect();
            let request =
                json!({"operation": "upload", "transfers": ["basic"], "objects": objects});
            let answer = self.send(Method::POST, &endpoint, request.to_string().into()).await?;
            let Batch { objects } =
                serde_json::from_slice(&answer.body).ok().context("the answer is not a batch")?;
            for (pointer, is_searched) in chunk {
                let object = objects.iter().find(|one| one.oid == pointer.id.to_string());
                let object = object.with_context(|| format!("the answer lacks {}", pointer.id))?;
                self.upload_one(pointer, object, is_searched.then_some(store)).await?;
            }
        }
        Ok(())
    }

    async fn upload_one(
        &self,
        pointer: &Pointer,
        object: &Object,
        store: Option<&LargeFiles>,
    ) -> Result<()> {
        let id = &pointer.id;
        if let Some(error) = &object.error {
            let said = error["message"].as_str().unwrap_or_default();
            bail!("the server refused {id}: {}", plain_words(said, self.secrets().into_iter()));
        }
        let Some(Actions { upload: Some(upload), verify }) = &object.actions else { return Ok(()) };
        let bytes = store.map(|store| store.read(pointer)).transpose()?.flatten();
        let bytes = bytes.with_context(|| {
            format!(
                "neither the server nor the repository has {id}; run `git lfs fetch` in the sandbox"
            )
        })?;
        self.send(Method::PUT, upload, bytes).await?;
        if let Some(verify) = verify {
            self.send(Method::POST, verify, describe(pointer).to_string().into()).await?;
        }
        Ok(())
    }

    async fn send(
        &self,
        method: Method,
        Action { href, header }: &Action,
        body: Vec<u8>,
    ) -> Result<Answer> {
        let (url, query) = href.split_at(href.find('?').unwrap_or(href.len()));
        let url: HttpsUrl = url.parse().map_err(Error::msg).context("the server's link")?;
        let kind = if method == Method::PUT { "application/octet-stream" } else { MEDIA_TYPE };
        let mut headers = BTreeMap::from([
            (header::ACCEPT.to_string(), MEDIA_TYPE.into()),
            (header::CONTENT_TYPE.to_string(), kind.into()),
        ]);
        // The files are often stored on another host, which must not get the token.
        if (url.host(), url.port()) == (self.to.git.host(), self.to.git.port()) {
            headers.insert(header::AUTHORIZATION.to_string(), format!("Basic {}", self.login));
        }
        let given = header.iter().flatten();
        headers.extend(given.map(|(name, value)| (name.to_ascii_lowercase(), value.clone())));
        let headers =
            headers.iter().fold(Request::builder(), |all, (name, value)| all.header(name, value));
        let answer = self.https.send_with_query(method, &url, query, headers, body).await?;
        answer.check(&self.secrets()).map(|()| answer)
    }

    fn secrets(&self) -> [&str; 2] {
        [self.to.token.expose(), self.login]
    }
}

fn describe(Pointer { id, size }: &Pointer) -> Value {
    json!({"oid": id, "size": size})
}
