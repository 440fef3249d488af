//! Makes one new branch on GitHub, and a pull request for it.
//!
//! The push is one request that holds the checked objects. `git push` would read them a second time,
//! from a repository that can lie, and would have to be given the token.

use super::{
    large_files::{LargeFiles, Pointer},
    lfs,
    objects::{Id, Kind},
};
use crate::fetcher::{Answer, Https, call as call_github};
use anyhow::{Context, Error, Result, bail, ensure};
use aws_lc_rs::digest;
use base64::prelude::*;
use egress_ipc::{
    plain_words,
    publisher::{BranchName, Destination},
};
use egress_sys as sys;
use flate2::{Compression, write::ZlibEncoder};
use http::{Method, Request, StatusCode, header};
use serde_json::{Value, json};
use std::{collections::BTreeMap, io::Write, time::Duration};

const MAX_PACK_BYTES: usize = 512 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Whole objects, with no deltas.
#[derive(Default)]
pub struct Pack {
    objects: u32,
    bytes: Vec<u8>,
    /// The files of Git LFS that they point to, and whether each was there to be searched.
    large: BTreeMap<Pointer, bool>,
}

pub struct GitHub<'d> {
    https: Https,
    to: &'d Destination,
}

impl Pack {
    pub fn add(&mut self, kind: Kind, object: &[u8]) -> Result<()> {
        // The kind and four bits of the size, and then seven bits in each byte.
        let (mut byte, mut size) =
            ((kind as u8) << 4 | (object.len() & 0xf) as u8, object.len() >> 4);
        while size > 0 {
            self.bytes.push(byte | 0x80);
            (byte, size) = ((size & 0x7f) as u8, size >> 7);
        }
        self.bytes.push(byte);
        let mut compressor = ZlibEncoder::new(&mut self.bytes, Compression::fast());
        compressor.write_all(object).and_then(|()| compressor.finish())?;
        self.objects += 1;
        ensure!(
            self.bytes.len() <= MAX_PACK_BYTES,
            "the change is over {} MiB",
            MAX_PACK_BYTES >> 20
        );
        Ok(())
    }

    /// Returns its contents, if it is new and the repository has it.
    pub fn add_large(&mut self, pointer: Pointer, store: &LargeFiles) -> Result<Option<Vec<u8>>> {
        if self.large.contains_key(&pointer) {
            return Ok(None);
        }
        let bytes = store.read(&pointer)?;
        self.large.insert(pointer, bytes.is_some());
        Ok(bytes)
    }

    fn after(self, command: &str) -> Vec<u8> {
        let mut request = format!("{:04x}{command}0000", command.len() + 4).into_bytes();
        let start = request.len();
        for part in &[&b"PACK"[..], &2u32.to_be_bytes(), &self.objects.to_be_bytes(), &self.bytes] {
            request.extend_from_slice(part);
        }
        let sum = digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, &request[start..]);
        request.extend_from_slice(sum.as_ref());
        request
    }
}

impl GitHub<'_> {
    /// Returns the pull request's URL.
    pub fn publish(
        to: &Destination,
        base: (Id, bool),
        head: Id,
        (pack, store): (Pack, &LargeFiles),
        branch: &BranchName,
        title: &str,
    ) -> Result<String> {
        let work = async {
            let github = GitHub { https: Https::new(to.route.clone())?, to };
            let into = github.check_base(base).await?;
            github.push(head, pack, store, branch).await?;
            let proposal = json!({"title": title, "body": to.proposal.body, "head": branch, "base": into, "draft": to.proposal.is_draft});
            let opened =
                github.json(github.call(Method::POST, "/pulls", proposal.to_string()).await?);
            let opened = opened.with_context(|| {
                format!("{branch} is pushed, but its pull request could not be opened")
            })?;
            Ok(opened["html_url"].as_str().unwrap_or_default().into())
        };
        let runtime = sys::runtime()?;
        runtime
            .block_on(async { tokio::time::timeout(TIME_LIMIT, work).await })
            .context("GitHub did not answer in time")?
    }

    /// The job could have chosen a base that has its change to CI already. Returns the branch that it is on.
    async fn check_base(&self, (base, is_fixed): (Id, bool)) -> Result<BranchName> {
        let into = match self.to.proposal.into.clone() {
            Some(into) => into,
            None => {
                let repository = self.json(self.call(Method::GET, "", String::new()).await?)?;
                repository["default_branch"]
                    .as_str()
                    .unwrap_or_default()
                    .parse()
                    .map_err(Error::msg)
                    .context("name the branch with --into")?
            }
        };
        // This way round the answer lists no commits, however far the branch has moved on.
        let answer = self
            .call(Method::GET, &format!("/compare/refs/heads/{into}...{base}"), String::new())
            .await?;
        let compared = (answer.status != StatusCode::NOT_FOUND)
            .then(|| self.json(answer))
            .transpose()?
            .unwrap_or_default();
        let is_on_branch = matches!(compared["status"].as_str(), Some("behind" | "identical"));
        // An older commit would bring back workflows that have since been changed.
        ensure!(
            is_fixed || compared["status"] != "behind",
            "the base {base} is not the tip of {into}, and the job could have moved its name; give --base as a full ID"
        );
        ensure!(
            is_on_branch,
            "the base {base} is not on the branch {into} of {}; name the commit that the job started from",
            self.to.repository
        );
        Ok(into)
    }

    async fn push(
        &self,
        head: Id,
        pack: Pack,
        store: &LargeFiles,
        branch: &BranchName,
    ) -> Result<()> {
        let existing =
            self.call(Method::GET, &format!("/git/ref/heads/{branch}"), String::new()).await?;
        if existing.status != StatusCode::NOT_FOUND {
            // An earlier try may have got this far.
            ensure!(
                self.json(existing)?["object"]["sha"] == head.to_string(),
                "the branch {branch} exists; choose another with --branch"
            );
            return Ok(());
        }
        let Destination { git, repository, token, .. } = self.to;
        let url =
            format!("{}/{repository}.git/git-receive-pack", git.as_str().trim_end_matches('/'))
                .parse()
                .map_err(Error::msg)?;
        let login = BASE64_STANDARD.encode(format!("x-access-token:{}", token.expose()));
        let server = lfs::Server { https: &self.https, to: self.to, login: &login };
        server.upload(&pack.large, store).await.context("cannot send the LFS objects")?;
        let headers = Request::builder()
            .header(header::CONTENT_TYPE, "application/x-git-receive-pack-request")
            .header(header::ACCEPT, "application/x-git-receive-pack-result")
            .header(header::AUTHORIZATION, format!("Basic {login}"));
        // With zeros as the old ID, the server makes the branch only if there is none.
        let command = format!("{:040} {head} refs/heads/{branch}\0 report-status", 0);
        let answer = self.https.send(Method::POST, &url, headers, pack.after(&command)).await?;
        answer.check(&[token.expose(), &login])?;
        let report = String::from_utf8_lossy(&answer.body);
        if !report.contains("unpack ok\n") || !report.contains(&format!("ok refs/heads/{branch}\n"))
        {
            bail!(
                "the push was refused: {}",
                plain_words(&report, [token.expose(), &login].into_iter())
            );
        }
        Ok(())
    }

    async fn call(&self, method: Method, path: &str, body: String) -> Result<Answer> {
        let Destination { api, repository, token, .. } = self.to;
        call_github(
            &self.https,
            method,
            api,
            &format!("repos/{repository}{path}"),
            token.expose(),
            body,
        )
        .await
    }

    fn json(&self, answer: Answer) -> Result<Value> {
        answer.check(&[self.to.token.expose()])?;
        serde_json::from_slice(&answer.body)
            .context("GitHub's answer is not JSON; check `publish.api_url`")
    }
}
